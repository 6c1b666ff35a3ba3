//! Shares a coming matrix out among a decode step's small kernels, which bring it into L2 while memory would idle.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::driver::Address;
use crate::frame::Frame;
use crate::weights::GpuMatrix;

/// With more rows, the small kernels have memory traffic of their own, and the GEMMs are less bound by it.
const MOST_ROWS: usize = 32;
const BLOCKS: u32 = 32;

/// As in `prefetch.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Prefetch {
    pub start: Address,
    pub bytes: u32,
    pub blocks: u32,
}

impl Prefetch {
    pub const NONE: Self = Self { start: 0, bytes: 0, blocks: 0 };

    /// What the kernel's grid must grow by.
    pub fn blocks(self) -> usize {
        self.blocks as usize
    }

    pub fn in_multiples_of(self, blocks: usize) -> Self {
        Self { blocks: self.blocks.next_multiple_of(blocks as u32), ..self }
    }
}

/// What is left to fetch of a matrix.
#[derive(Default)]
pub(crate) struct Prefetcher(Range<Address>);

impl Prefetcher {
    /// Carries on where it was, if that is the matrix that it is at.
    pub fn aim_at(&mut self, weights: &GpuMatrix) {
        let codes = weights.leading_codes();
        if self.0.end != codes.end {
            self.0 = codes;
        }
    }

    pub fn take(&mut self, frame: &Frame, bytes: usize) -> Prefetch {
        let bytes = (self.0.end - self.0.start).min(bytes as Address);
        if !frame.is_captured || frame.rows > MOST_ROWS || bytes == 0 {
            return Prefetch::NONE;
        }
        let start = self.0.start;
        self.0.start += bytes;
        Prefetch { start, bytes: bytes as u32, blocks: BLOCKS }
    }
}
