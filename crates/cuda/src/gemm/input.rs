//! The buffers that hold a GEMM's quantized input.

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::{Role, Shape};
use mkml_model::Result;

use crate::driver::{Address, Context, Memory};

/// Of a `TokenSummary` in `step.cuh`.
pub(crate) const SUMMARY_BYTES: usize = 8;

/// As in `step.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Quantized {
    pub activations: Address,
    pub summaries: Address,
}

/// Where each of a matrix's passes finds its input.
#[derive(Clone, Copy, Default)]
pub(crate) struct Inputs {
    pub first: Quantized,
    /// Null if it has only one.
    pub second: Quantized,
}

pub(super) struct InputBuffers {
    activations: Memory,
    summaries: Memory,
}

impl InputBuffers {
    pub fn new(context: Context, shape: &Shape, rows: usize) -> Result<Self> {
        let most_columns = Role::ALL.iter().map(|&role| shape.columns(role)).fold(0, usize::max);
        Ok(Self {
            activations: Memory::new(context, rows * most_columns)?,
            summaries: Memory::new(context, rows * SUMMARY_BYTES)?,
        })
    }

    pub fn addresses(&self) -> Quantized {
        Quantized { activations: self.activations.address, summaries: self.summaries.address }
    }
}
