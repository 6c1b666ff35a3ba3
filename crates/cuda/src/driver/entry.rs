//! The driver's entry points, with their results as plain numbers.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;
use std::{mem, ptr};

use cudarc::driver::sys;
use mkml_model::{Error, Result};

/// The type of one of cudarc's functions.
pub(super) trait Signature {
    type Raw: Copy;
}

macro_rules! signatures {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Signature for unsafe fn($first, $($rest),*) -> sys::CUresult {
            type Raw = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        signatures!($($rest)*);
    };
}

signatures!(A B C D E F G H I J K L);

/// # Safety
/// The driver must be present, and `name` must have that signature.
pub(super) unsafe fn find<S: Signature>(_: S, name: &str, address: &OnceLock<Option<usize>>) -> Result<S::Raw> {
    // SAFETY: the caller's promise. The library is never unloaded.
    unsafe {
        let address = address.get_or_init(|| sys::culib().get::<usize>(name).ok().map(|symbol| *symbol));
        let address = address.ok_or_else(|| Error::Device(format!("the driver lacks {name}")))?;
        Ok(mem::transmute_copy(&address))
    }
}

pub(super) fn check(call: &str, code: u32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let name = error_name(code).unwrap_or_else(|| format!("error {code}"));
    let is_out_of_memory = code == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
    let message = format!("{call} failed with {name}");
    Err(if is_out_of_memory { Error::OutOfMemory(message) } else { Error::Device(message) })
}

fn error_name(code: u32) -> Option<String> {
    let mut name = ptr::null();
    // SAFETY: that is its signature. It gives a static string, or null for a code that it does not know.
    unsafe {
        sys::culib().get::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>("cuGetErrorName").ok()?(
            code, &mut name,
        );
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into())
    }
}
