//! Holds the buffers, queues each operation's kernels, and replays decode steps as graphs.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use mkml_flywheel::{Matrix, Role, Shape};
use mkml_model::{Buffer, Capacity, Device, Result, Sample, Step};

use crate::Gpu;
use crate::attention::Attention;
use crate::driver::{Address, Graph, Kernel, Memory, Stream};
use crate::packing::PackedStep;
use crate::product::Multiplier;
use crate::sampling::Sampler;
use crate::transfer::Uploader;
use crate::variant::Variant;
use crate::weights::Weights;

/// A graph serves this many row counts. An mma takes eight tokens anyway, so the padding is free.
const GRAPH_ROWS: usize = 8;

/// What an operation runs on.
pub(crate) struct Frame {
    pub stream: Arc<Stream>,
    pub step: Address,
    /// In a graph, this counts padding, whose results nothing reads.
    pub rows: usize,
    pub is_captured: bool,
    buffers: Vec<Memory>,
}

impl Frame {
    pub fn buffer(&self, buffer: Buffer) -> Address {
        self.buffers[buffer as usize].address
    }
}

pub struct Cuda {
    /// By padded row count. First, so that they go before what they point at.
    graphs: HashMap<usize, Graph>,
    pub(crate) gpu: Arc<Gpu>,
    shape: Shape,
    capacity: Capacity,
    pub(crate) frame: Frame,
    pub(crate) uploader: Uploader,
    packed: PackedStep,
    embed: Arc<Kernel>,
    keep_outputs: Arc<Kernel>,
    pub(crate) multiplier: Multiplier,
    pub(crate) attention: Attention,
    sampler: Sampler,
    draws: usize,
    /// Whether a step has been queued, and not yet waited for.
    is_busy: bool,
}

impl Cuda {
    pub fn new(gpu: &Arc<Gpu>, shape: &Shape, capacity: Capacity) -> Result<Self> {
        gpu.prepare(&Variant::all(shape))?;
        let [rows, outputs] = [capacity.rows, capacity.outputs].map(|count| count.next_multiple_of(GRAPH_ROWS));
        let (capacity, context) = (Capacity { rows, outputs, ..capacity }, gpu.card.context);
        let (stream, mut uploader) = (Arc::new(Stream::new(context)?), Uploader::new(context)?);
        let buffers = Buffer::ALL.iter().map(|buffer| Memory::of::<f32>(context, buffer.len(shape, capacity)));
        Ok(Self {
            graphs: HashMap::new(),
            gpu: gpu.clone(),
            shape: shape.clone(),
            capacity,
            packed: PackedStep::new(context)?,
            embed: gpu.kernel(&Variant::embed(shape))?,
            keep_outputs: gpu.kernel(&Variant::keep_outputs())?,
            multiplier: Multiplier::new(gpu, shape, capacity, &stream)?,
            attention: Attention::new(gpu, shape, capacity, &stream, &mut uploader)?,
            sampler: Sampler::new(gpu, shape, capacity)?,
            frame: Frame { stream, step: 0, rows: 0, is_captured: false, buffers: buffers.collect::<Result<_>>()? },
            uploader,
            draws: 0,
            is_busy: false,
        })
    }

    fn wait(&mut self) -> Result<()> {
        if mem::take(&mut self.is_busy) { self.frame.stream.synchronize() } else { Ok(()) }
    }

    fn replay(&mut self, rows: usize, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if !self.graphs.contains_key(&rows) {
            (self.frame.rows, self.frame.is_captured) = (rows, true);
            let graph = self.frame.stream.clone().capture(|| operations(self));
            self.frame.is_captured = false;
            self.graphs.insert(rows, graph?);
        }
        // SAFETY: graphs are dropped whenever one of our buffers moves, and `repeatable` vouches for the weights.
        unsafe { self.graphs[&rows].launch(&self.frame.stream) }
    }
}

impl Device for Cuda {
    type Matrix = Weights;

    fn describe(&self) -> String {
        self.gpu.to_string()
    }

    fn load(&mut self, matrix: &Matrix) -> Result<Weights> {
        Weights::upload(matrix, &self.frame.stream, &mut self.uploader)
    }

    fn tune(&mut self, role: Role, matrices: &[&Weights]) -> Result<()> {
        let Capacity { rows, outputs, .. } = self.capacity;
        if self.gpu.autotunes {
            self.graphs.clear();
            let most_tokens = if role == Role::Head { rows.min(outputs) } else { rows };
            self.multiplier.tune(&self.gpu, &self.frame, role, matrices, most_tokens)?;
        }
        Ok(())
    }

    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.graphs.clear();
        self.attention.allocate_kv(self.gpu.card.context, blocks)
    }

    fn execute(
        &mut self,
        step: &Step,
        repeatable: bool,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let rows = step.rows.len();
        assert!(rows <= self.capacity.rows && step.draws.len() <= self.capacity.outputs, "the step is too large");
        self.wait()?;
        self.attention.prepare(step);
        (self.is_busy, self.draws) = (true, step.draws.len());
        // SAFETY: the wait is above.
        unsafe { self.packed.upload(&self.frame.stream, step, &self.attention.plan) }?;
        if mem::replace(&mut self.frame.step, self.packed.address()) != self.frame.step {
            self.graphs.clear();
        }

        let only_decodes = rows > 0 && step.groups.iter().all(|group| step.is_decode(group));
        if repeatable && only_decodes && [step.outputs.len(), step.draws.len()] == [rows; 2] {
            return self.replay(rows.next_multiple_of(GRAPH_ROWS), operations);
        }
        self.frame.rows = rows;
        operations(self)
    }

    fn embed(&mut self, _: &Step, table: &Weights) -> Result<()> {
        let (Frame { stream, step, rows, .. }, residual) = (&self.frame, self.frame.buffer(Buffer::Residual));
        // SAFETY: the arguments are those of embed.cu, and the engine admits only tokens that the table has.
        unsafe {
            self.embed.launch(stream, [*rows, 1], [step, &table.bytes, &table.scales, &table.lookup_gains, &residual])
        }
    }

    fn linear(&mut self, role: Role, matrix: &Weights) -> Result<()> {
        if role == Role::AttentionOut && self.attention.is_unmerged {
            self.attention.merge_and_quantize(&self.frame, matrix.gains, self.multiplier.input())?;
        } else {
            self.multiplier.quantize(&self.frame, role, matrix)?;
        }
        self.multiplier.multiply(&self.frame, role, matrix)
    }

    fn attend(&mut self, _: &Step, layer: usize) -> Result<()> {
        self.attention.store(&self.frame, layer)?;
        self.attention.attend(&self.frame, layer)
    }

    fn keep_outputs(&mut self, step: &Step) -> Result<()> {
        let first_moved = (0u32..).zip(&step.outputs).position(|(to, &from)| to != from);
        if first_moved.is_some() {
            self.attention.merge(&self.frame)?;
        }
        if !self.frame.is_captured {
            self.frame.rows = step.outputs.len();
        }
        let Some(first_moved) = first_moved else { return Ok(()) };
        let [(residual, residual_width), (attended, attended_width)] = [Buffer::Residual, Buffer::Attended]
            .map(|buffer| (self.frame.buffer(buffer), buffer.width(&self.shape) as u32 / 4));
        let grid = [(residual_width.max(attended_width) as usize).div_ceil(self.keep_outputs.threads()), 2];
        let (Frame { stream, step, .. }, first_moved) = (&self.frame, first_moved as u32);
        // SAFETY: the arguments are those of keep_outputs.cu.
        unsafe {
            self.keep_outputs.launch(
                stream,
                grid,
                [step, &first_moved, &residual, &residual_width, &attended, &attended_width],
            )
        }
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        self.sampler.sample(&self.frame, if self.frame.is_captured { self.frame.rows } else { step.draws.len() })
    }

    fn samples(&mut self) -> Result<&[Sample]> {
        self.wait()?;
        Ok(&self.sampler.results.values()[..self.draws])
    }

    fn read(&mut self, buffer: Buffer, rows: usize) -> Result<Vec<f32>> {
        self.attention.merge(&self.frame)?;
        self.frame.stream.download(self.frame.buffer(buffer), rows * buffer.width(&self.shape))
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        assert!(values.len() <= buffer.len(&self.shape, self.capacity), "the buffer is too small");
        self.attention.merge(&self.frame)?;
        self.uploader.upload(&self.frame.stream, self.frame.buffer(buffer), values)
    }
}
