//! Finds a card, and what it can do.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use mkml_model::Result;

use super::{Context, check};

pub(crate) struct Card {
    pub context: Context,
    pub name: String,
    /// 89 for sm_89.
    pub architecture: u32,
    pub multiprocessors: usize,
}

impl Card {
    /// The CUDA version of the driver, as 12040 for 12.4. `None` without a driver, where any other call would panic.
    pub fn driver_version() -> Option<Result<i32>> {
        let mut version = 0;
        // SAFETY: loading the driver's library has no other effect, and the pointer is to a local.
        unsafe {
            sys::is_culib_present()
                .then(|| check("cuDriverGetVersion", sys::cuDriverGetVersion(&mut version)).map(|()| version))
        }
    }

    pub fn count() -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            check("cuInit", sys::cuInit(0))?;
            check("cuDeviceGetCount", sys::cuDeviceGetCount(&mut count))?;
        }
        Ok(count as usize)
    }

    pub fn open(ordinal: usize) -> Result<Self> {
        let (mut device, mut context, mut name) = (0, ptr::null_mut(), [0u8; 256]);
        // SAFETY: each pointer is to a local of the size given.
        unsafe {
            check("cuDeviceGet", sys::cuDeviceGet(&mut device, ordinal as i32))?;
            check("cuDeviceGetName", sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            check("cuDevicePrimaryCtxRetain", sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            check("cuDeviceGetAttribute", unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) })
                .map(|()| value as u32)
        };
        Ok(Self {
            context: Context(context as usize),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            architecture: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        })
    }
}
