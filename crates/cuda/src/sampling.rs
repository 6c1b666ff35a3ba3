//! Samples on the card, so that the logits never leave it.

use std::sync::Arc;

use mkml_flywheel::Shape;
use mkml_model::{Buffer, Capacity, Result, Sample};

use crate::Gpu;
use crate::driver::{Kernel, Memory};
use crate::frame::Frame;
use crate::variant::Variant;

pub(crate) struct Sampler {
    kernel: Arc<Kernel>,
    /// One fills a multiprocessor, and has a row of both scratch buffers.
    blocks: usize,
    edited_logits: Memory,
    shortlists: Memory,
    pub samples: Memory,
    /// Each row's token, as the embedding found it.
    pub inputs: Memory,
}

impl Sampler {
    pub fn new(gpu: &Gpu, shape: &Shape, capacity: Capacity) -> Result<Self> {
        let (context, width) = (gpu.card.context, Buffer::Logits.width(shape));
        let blocks = gpu.card.multiprocessors.min(capacity.outputs);
        Ok(Self {
            kernel: gpu.kernel(&Variant::sample(shape))?,
            blocks,
            edited_logits: Memory::of::<f32>(context, blocks * width)?,
            shortlists: Memory::of::<u32>(context, blocks * width)?,
            samples: Memory::of::<Sample>(context, capacity.outputs)?,
            inputs: Memory::of::<u32>(context, capacity.rows)?,
        })
    }

    pub fn sample(&self, frame: &Frame, draws: usize) -> Result<()> {
        let logits = frame.buffer(Buffer::Logits);
        // SAFETY: the arguments are those of sample.cu.
        unsafe {
            self.kernel.launch(
                &frame.stream,
                [draws.min(self.blocks), 1],
                [
                    &frame.step,
                    &self.inputs.address,
                    &logits,
                    &self.edited_logits.address,
                    &self.shortlists.address,
                    &self.samples.address,
                ],
            )
        }
    }
}
