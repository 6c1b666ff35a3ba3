//! The boundary with the CUDA driver: owned handles, and errors that name the call.

/// Calls the driver in a context, which any thread may do.
macro_rules! call {
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.bind().and_then(|()| $crate::driver::check(stringify!($name), sys::$name($($argument),*)))
    };
}

mod card;
mod kernel;
mod memory;
mod stream;

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys;
use mkml_model::{Error, Result};

pub(crate) use self::card::Card;
pub(crate) use self::kernel::Kernel;
pub(crate) use self::memory::{Address, Memory, Pinned};
pub(crate) use self::stream::{Event, Graph, Stream};

/// A handle of the driver's.
struct Raw<T>(*mut T);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: and its calls are thread-safe.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    fn null() -> Self {
        Self(ptr::null_mut())
    }
}

/// A card's primary context, which is kept for the life of the process.
#[derive(Clone, Copy)]
pub(crate) struct Context(usize);

impl Context {
    fn bind(self) -> Result<()> {
        // SAFETY: the context is never released.
        check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(self.0 as sys::CUcontext) })
    }
}

fn check(call: &str, status: sys::CUresult) -> Result<()> {
    if status == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut name = ptr::null();
    // SAFETY: the driver gives a static string, or null for a code that it does not know.
    let name = unsafe {
        let _ = sys::cuGetErrorName(status, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    Err(Error::Device(format!("{call} failed with {}", name.to_string_lossy())))
}
