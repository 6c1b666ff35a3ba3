//! Memory on the card, and host memory that the card can reach.

use std::slice;

use bytemuck::Pod;
use bytesize::ByteSize;
use cudarc::driver::sys;
use mkml_model::{Error, Result};

use super::{Context, Raw};

/// Of memory on the card.
pub(crate) type Address = u64;

impl Context {
    pub fn free_and_total_bytes(self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (free, total))
    }
}

/// Its contents start undefined.
pub(crate) struct Memory {
    context: Context,
    pub address: Address,
    pub bytes: usize,
}

impl Memory {
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(context, cuMemAlloc_v2(&mut address, bytes.max(1))) }.map_err(|error| {
            let Ok((free, _)) = context.free_and_total_bytes() else { return error };
            let [needed, free] = [bytes, free].map(|bytes| ByteSize(bytes as u64).display().si());
            Error::OutOfMemory(format!(
                "cannot allocate {needed} on the GPU, which has {free} free ({error}). Stop other programs on it, \
                 or lower --max-num-batched-tokens or the KV cache's size"
            ))
        })?;
        Ok(Self { context, address, bytes })
    }

    pub fn of<T>(context: Context, count: usize) -> Result<Self> {
        Self::new(context, count * size_of::<T>())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the allocation. A failure here repeats one that was reported.
        let _ = unsafe { call!(self.context, cuMemFree_v2(self.address)) };
    }
}

/// Page-locked, so that copies to and from it do not hold the host up.
pub(crate) struct Pinned {
    context: Context,
    start: Raw<u8>,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        let mut start = Raw::<u8>::null();
        // SAFETY: the pointer is to a local, and the driver then gives that many bytes.
        unsafe {
            call!(context, cuMemHostAlloc((&raw mut start.0).cast(), bytes.max(1), 0))?;
            start.0.write_bytes(0, bytes);
        }
        Ok(Self { context, start, bytes })
    }

    pub fn values<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the memory is ours, initialized, and aligned for any type.
        unsafe { slice::from_raw_parts_mut(self.start.0.cast(), self.bytes / size_of::<T>()) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: as for `Memory`.
        let _ = unsafe { call!(self.context, cuMemFreeHost(self.start.0.cast())) };
    }
}
