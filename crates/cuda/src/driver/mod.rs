//! The boundary with the CUDA driver: owned handles, and errors that name the call.

/// Calls the driver, and gives its status. cudarc gives only the signature, since its result is a closed enum and
/// drivers keep adding codes.
macro_rules! status {
    (@any $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let signature: unsafe fn($(status!(@any $argument)),*) -> _ = sys::$name;
        $crate::driver::entry::find(signature, stringify!($name), &ADDRESS).map(|function| function($($argument),*))
    }};
}

/// Calls the driver.
macro_rules! driver {
    ($name:ident($($argument:expr),*)) => {
        status!($name($($argument),*)).and_then(|code| $crate::driver::entry::check(stringify!($name), code))
    };
}

/// Calls the driver in a context, which any thread may do.
macro_rules! call {
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.bind().and_then(|()| driver!($name($($argument),*)))
    };
}

/// Asks the driver whether some work has finished.
macro_rules! is_done {
    ($context:expr, $name:ident($argument:expr)) => {
        $context.bind().and_then(|()| status!($name($argument))).and_then(|code| {
            let is_pending = code == sys::CUresult::CUDA_ERROR_NOT_READY as u32;
            if is_pending { Ok(false) } else { $crate::driver::entry::check(stringify!($name), code).map(|()| true) }
        })
    };
}

mod card;
mod context;
mod entry;
mod kernel;
mod memory;
mod rows;
mod stream;
mod tensor_map;

use std::ptr;

pub(crate) use self::card::Card;
pub(crate) use self::context::{Context, with_wait_limit};
pub(crate) use self::kernel::Kernel;
pub(crate) use self::memory::{Address, Memory, Pinned};
pub(crate) use self::rows::Rows;
pub(crate) use self::stream::{Event, Graph, Priority, Stream};
pub(crate) use self::tensor_map::{Dimension, TensorMap};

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
