//! The MLP's activation as a launch of its own, for a matrix with a second pass.

use std::sync::Arc;

use mkml_flywheel::{Role, Shape};
use mkml_model::{Buffer, Result};

use crate::Gpu;
use crate::driver::{Kernel, Memory};
use crate::frame::Frame;
use crate::variant::Variant;

pub(super) struct LateActivation {
    kernel: Arc<Kernel>,
    width: usize,
    /// Where the passes add up their products.
    pub products: Memory,
}

impl LateActivation {
    pub fn new(gpu: &Gpu, shape: &Shape, most_rows: usize) -> Result<Self> {
        Ok(Self {
            kernel: gpu.kernel(&Variant::activate(shape))?,
            width: Buffer::Gated.width(shape),
            products: Memory::of::<f32>(gpu.card.context, most_rows * shape.rows(Role::GateUp))?,
        })
    }

    pub fn apply(&self, frame: &Frame) -> Result<()> {
        let pairs = frame.rows * self.width / 2;
        // SAFETY: the arguments are those of activate.cu, and both buffers hold the frame's rows.
        unsafe {
            self.kernel.launch(
                &frame.stream,
                [pairs.div_ceil(self.kernel.threads()), 1],
                [&self.products.address, &(pairs as u32), &frame.buffer(Buffer::Gated)],
            )
        }
    }
}
