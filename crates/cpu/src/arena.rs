//! Memory for weights. A small model's matrices are each less than a huge page, so they share mappings.

use std::ops::{Deref, Range};
use std::slice;
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use mkml_model::Result;

use crate::memory::{CACHE_LINE, huge_pages};

const MAPPING_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Arena {
    mapping: Weak<MmapRaw>,
    used: usize,
}

/// A mapping is freed with the last of its parts.
pub(crate) struct Part {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Arena {
    pub fn copy(&mut self, bytes: &[u8]) -> Result<Part> {
        let mapping = match self.mapping.upgrade().filter(|mapping| self.used + bytes.len() <= mapping.len()) {
            Some(mapping) => mapping,
            None => {
                self.used = 0;
                Arc::new(huge_pages(bytes.len().max(MAPPING_BYTES))?.into())
            }
        };
        self.mapping = Arc::downgrade(&mapping);
        let range = self.used..self.used + bytes.len();
        self.used = range.end.next_multiple_of(CACHE_LINE);
        // SAFETY: the range lies within the mapping, and after those of all earlier parts.
        unsafe { mapping.as_mut_ptr().add(range.start).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Part { mapping, range })
    }
}

impl Deref for Part {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies within the mapping, and is never written again.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().add(self.range.start), self.range.len()) }
    }
}

#[test]
fn parts_are_aligned_and_alone_keep_their_mapping() {
    let mut arena = Arena::default();
    let lengths = [3, 0, 100, MAPPING_BYTES - 192, 1, MAPPING_BYTES + 1, 0, 5];
    let parts = lengths.map(|len| arena.copy(&vec![len as u8; len]).unwrap());
    for (part, len) in parts.iter().zip(lengths) {
        assert!(part.as_ptr().addr() % CACHE_LINE == 0 && **part == vec![len as u8; len]);
    }
    assert!(Arc::ptr_eq(&parts[0].mapping, &parts[3].mapping));
    drop(parts);
    assert!(arena.mapping.upgrade().is_none());
}
