//! Copies between evenly spaced rows on the card and one run of pinned memory.

use std::ptr;

use cudarc::driver::sys::{self, CUmemorytype};
use mkml_model::Result;

use super::{Address, Stream};

/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH` of every card. A layer of an H200's KV pool is longer, and then rows go one by one.
const MAX_PITCH: usize = i32::MAX as usize;

#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub start: Address,
    pub count: usize,
    /// The length of each row.
    pub bytes: usize,
    /// The distance between the starts of two rows.
    pub pitch: usize,
}

impl Rows {
    fn addresses(self) -> impl Iterator<Item = Address> {
        (self.start..).step_by(self.pitch).take(self.count)
    }

    /// The copy from these rows to `host`.
    fn download(self, host: *mut u8) -> sys::CUDA_MEMCPY2D {
        sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: ptr::null(),
            srcDevice: self.start,
            srcArray: ptr::null_mut(),
            srcPitch: self.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            dstHost: host.cast(),
            dstDevice: 0,
            dstArray: ptr::null_mut(),
            dstPitch: self.bytes,
            WidthInBytes: self.bytes,
            Height: self.count,
        }
    }

    /// The copy from `host` to these rows.
    fn upload(self, host: *const u8) -> sys::CUDA_MEMCPY2D {
        sys::CUDA_MEMCPY2D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: host.cast(),
            srcDevice: 0,
            srcPitch: self.bytes,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstDevice: self.start,
            dstPitch: self.pitch,
            ..self.download(ptr::null_mut())
        }
    }
}

impl Stream {
    /// # Safety
    /// `host` must not change until the stream has got this far.
    pub unsafe fn begin_upload_rows(&self, to: Rows, host: &[u8]) -> Result<()> {
        assert_eq!(host.len(), to.count * to.bytes);
        // SAFETY: the caller's promise. The driver checks the card's side.
        unsafe {
            if to.pitch > MAX_PITCH {
                return to.addresses().zip(host.chunks(to.bytes)).try_for_each(|(to, row)| self.begin_upload(to, row));
            }
            call!(self.context, cuMemcpy2DAsync_v2(&to.upload(host.as_ptr()), self.raw.0))
        }
    }

    /// # Safety
    /// `host` must not be used until the stream has got this far.
    pub unsafe fn begin_download_rows(&self, host: &mut [u8], from: Rows) -> Result<()> {
        assert_eq!(host.len(), from.count * from.bytes);
        // SAFETY: the caller's promise. The driver checks the card's side.
        unsafe {
            if from.pitch > MAX_PITCH {
                let mut rows = host.chunks_mut(from.bytes).zip(from.addresses());
                return rows.try_for_each(|(row, from)| self.begin_download(row, from));
            }
            call!(self.context, cuMemcpy2DAsync_v2(&from.download(host.as_mut_ptr()), self.raw.0))
        }
    }
}
