//! Aligned buffers, and a way for tasks to write disjoint parts of one.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::{ptr, slice};

use bytemuck::Pod;
use memmap2::MmapMut;
use mkml_model::{Error, Result};

pub(crate) const CACHE_LINE: usize = 64;

/// Zeroed memory that is backed as it is touched, by huge pages where the system has them.
pub(crate) fn huge_pages(bytes: usize) -> Result<MmapMut> {
    let map = MmapMut::map_anon(bytes).map_err(|e| Error::Device(format!("cannot allocate {bytes} bytes: {e}")))?;
    // Only a hint: small pages work too.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

/// A buffer in [`huge_pages`].
pub(crate) struct Pages<T> {
    map: MmapMut,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self { map: huge_pages(len.saturating_mul(size_of::<T>()).max(1))?, len, element: PhantomData })
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[..self.len * size_of::<T>()])
    }
}

/// A slice that several tasks write, each in its own places.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the callers of `part` promise that no element is shared.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub fn prefetch(&self, range: Range<usize>) {
        prefetch_bytes::<_MM_HINT_T0>(self.start.wrapping_add(range.start).cast(), range.len() * size_of::<T>());
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and unshared by the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

/// Asks for as many bytes as `value` has, `distance` bytes beyond it.
#[inline(always)]
pub(crate) fn prefetch<T: ?Sized>(value: &T, distance: usize) {
    prefetch_bytes::<_MM_HINT_T0>(ptr::from_ref(value).cast::<i8>().wrapping_add(distance), size_of_val(value));
}

/// As [`prefetch`], but only as far as L2, which reads faster from main memory.
#[inline(always)]
pub(crate) fn prefetch_to_l2<T: ?Sized>(value: &T, distance: usize) {
    prefetch_bytes::<_MM_HINT_T1>(ptr::from_ref(value).cast::<i8>().wrapping_add(distance), size_of_val(value));
}

#[inline(always)]
fn prefetch_bytes<const HINT: i32>(start: *const i8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        // SAFETY: a prefetch cannot fault, whatever the address.
        unsafe { _mm_prefetch::<HINT>(start.wrapping_add(CACHE_LINE * line)) }
    }
}
