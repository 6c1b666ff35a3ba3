//! Finds a card, and what it can do.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use mkml_model::Result;

use super::Context;

pub(crate) struct Card {
    pub context: Context,
    pub name: String,
    /// 89 for sm_89.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// Of a multiprocessor. Each block that it runs takes 1 KB more than it asks for.
    pub shared_bytes: usize,
    pub l2_bytes: usize,
}

impl Card {
    /// The CUDA version of the driver, as 12040 for 12.4. `None` without a driver, where any other call would panic.
    pub fn driver_version() -> Option<Result<i32>> {
        let mut version = 0;
        // SAFETY: loading the driver's library has no other effect, and the pointer is to a local.
        unsafe { sys::is_culib_present().then(|| driver!(cuDriverGetVersion(&mut version)).map(|()| version)) }
    }

    pub fn count() -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            driver!(cuInit(0))?;
            driver!(cuDeviceGetCount(&mut count))?;
        }
        Ok(count as usize)
    }

    pub fn open(ordinal: usize) -> Result<Self> {
        let (mut device, mut context, mut name) = (0, ptr::null_mut(), [0u8; 256]);
        // SAFETY: each pointer is to a local of the size given.
        unsafe {
            driver!(cuDeviceGet(&mut device, ordinal as i32))?;
            driver!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            // By default a wait spins, and so would take a whole core of a pod's quota.
            driver!(cuDevicePrimaryCtxSetFlags_v2(device, sys::CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32))?;
            driver!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        Ok(Self {
            context: Context::new(context),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            architecture: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)? as usize,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
        })
    }
}
