//! Samples on the card, and brings only the results back.

use std::sync::Arc;

use mkml_flywheel::Shape;
use mkml_model::{Buffer, Capacity, Result, Sample};

use crate::Gpu;
use crate::device::Frame;
use crate::driver::{Kernel, Memory, Pinned};
use crate::variant::Variant;

pub(crate) struct Sampler {
    kernel: Arc<Kernel>,
    /// One fills a multiprocessor, and has a row of both scratch buffers.
    blocks: usize,
    edited_logits: Memory,
    shortlists: Memory,
    samples: Memory,
    /// Valid once the stream has finished.
    pub results: Pinned,
}

impl Sampler {
    pub fn new(gpu: &Gpu, shape: &Shape, capacity: Capacity) -> Result<Self> {
        let (context, width) = (gpu.card.context, Buffer::Logits.width(shape));
        let blocks = gpu.card.multiprocessors.min(capacity.outputs);
        Ok(Self {
            kernel: gpu.kernel(&Variant::sample(shape.vocabulary, width))?,
            blocks,
            edited_logits: Memory::of::<f32>(context, blocks * width)?,
            shortlists: Memory::of::<u32>(context, blocks * width)?,
            samples: Memory::of::<Sample>(context, capacity.outputs)?,
            results: Pinned::new(context, capacity.outputs * size_of::<Sample>())?,
        })
    }

    pub fn sample(&mut self, frame: &Frame, draws: usize) -> Result<()> {
        if draws == 0 {
            return Ok(());
        }
        let (logits, samples) = (frame.buffer(Buffer::Logits), self.samples.address);
        let (edited, shortlists) = (self.edited_logits.address, self.shortlists.address);
        let results = &mut self.results.values::<Sample>()[..draws];
        // SAFETY: the arguments are those of sample.cu. The results are read after a wait.
        unsafe {
            self.kernel.launch(
                &frame.stream,
                [draws.min(self.blocks), 1],
                [&frame.step, &logits, &edited, &shortlists, &samples],
            )?;
            frame.stream.begin_download(results, samples)
        }
    }
}
