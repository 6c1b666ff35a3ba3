//! What an operation runs on.

use std::sync::Arc;

use mkml_flywheel::Shape;
use mkml_model::{Buffer, Capacity, Result};

use crate::driver::{Address, Memory, Stream};
use crate::optimization::{Optimization, Optimizations};

/// The MLP's activations are most of a prefill's traffic, and are rounded to int8 next. They can overflow f16.
pub(crate) fn is_bf16(buffer: Buffer) -> bool {
    buffer == Buffer::Gated
}

fn value_bytes(buffer: Buffer) -> usize {
    if is_bf16(buffer) { 2 } else { 4 }
}

pub(crate) struct Frame {
    pub stream: Arc<Stream>,
    pub step: Address,
    /// In a graph, this counts padding, whose results nothing reads.
    pub rows: usize,
    pub is_captured: bool,
    optimizations: Optimizations,
    buffers: Vec<Memory>,
}

impl Frame {
    pub fn new(stream: Arc<Stream>, shape: &Shape, capacity: Capacity) -> Result<Self> {
        let allocate = |&buffer| Memory::new(stream.context, value_bytes(buffer) * buffer.len(shape, capacity));
        let buffers = Buffer::ALL.iter().map(allocate).collect::<Result<_>>()?;
        Ok(Self { stream, step: 0, rows: 0, is_captured: false, optimizations: Optimizations::NONE, buffers })
    }

    pub fn buffer(&self, buffer: Buffer) -> Address {
        self.buffers[buffer as usize].address
    }

    pub fn optimizations(&self) -> Optimizations {
        self.optimizations
    }

    pub fn optimize(&mut self, optimizations: Optimizations) {
        self.optimizations = optimizations;
        self.stream.set_overlap(optimizations.contains(Optimization::KernelOverlap));
    }

    /// Clears a buffer's first values, runs `work`, and returns the bytes that it left there.
    pub fn output_of(&self, buffer: Buffer, values: usize, work: impl FnOnce() -> Result<()>) -> Result<Vec<u8>> {
        let bytes = values * value_bytes(buffer);
        self.stream.clear_start(&self.buffers[buffer as usize], bytes)?;
        work()?;
        self.stream.download(self.buffer(buffer), bytes)
    }
}
