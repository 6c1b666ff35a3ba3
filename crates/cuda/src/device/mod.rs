//! Holds the buffers, queues each operation's kernels, and replays decode steps as graphs.

mod settings;
pub(crate) mod tuning;

use std::mem;
use std::sync::Arc;

use half::bf16;
use mkml_flywheel::{Architecture, Matrix, MatrixId, Role};
use mkml_model::{AdapterSlots, AttentionParams, Buffer, Capacity, Device, HostKv, Result, Sample, Step};

pub(crate) use self::settings::Settings;
use crate::adapters::Adapters;
use crate::attention::Attention;
use crate::driver::{Kernel, Priority, Stream};
use crate::exchange::Exchange;
use crate::frame::{Frame, is_bf16};
use crate::gemm::Gemm;
use crate::graphs::{Graphs, StepKind};
use crate::host_cache::HostCache;
use crate::prefetch::{Prefetch, Prefetcher};
use crate::sampling::Sampler;
use crate::tiling::BASELINE;
use crate::transfer::Uploader;
use crate::variant::Variant;
use crate::weights::GpuMatrix;
use crate::{Gpu, Optimization};

/// Rows are padded to a multiple of this, which an mma takes anyway. So one graph serves that many row counts.
const ROW_GROUP: usize = 8;

pub struct Cuda {
    /// First, so that they go before what they point at.
    graphs: Graphs,
    host_cache: Option<HostCache>,
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) architecture: Architecture,
    pub(crate) capacity: Capacity,
    pub(crate) settings: Settings,
    pub(crate) frame: Frame,
    pub(crate) uploader: Uploader,
    exchange: Exchange,
    prefetcher: Prefetcher,
    embed: Arc<Kernel>,
    keep_outputs: Arc<Kernel>,
    pub(crate) gemm: Gemm,
    adapters: Option<Adapters>,
    pub(crate) attention: Attention,
    pub(crate) sampler: Sampler,
}

impl Cuda {
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// A device starts on the baseline. Tuning adds the optimizations that pass their trials.
    pub fn new(gpu: &Arc<Gpu>, architecture: &Architecture, capacity: Capacity) -> Result<Self> {
        Self::with_priority(gpu, architecture, capacity, Priority::Usual)
    }

    /// For a small model whose kernels should go before those of the card's other devices, such as a reward model.
    pub fn urgent(gpu: &Arc<Gpu>, architecture: &Architecture, capacity: Capacity) -> Result<Self> {
        Self::with_priority(gpu, architecture, capacity, Priority::Highest)
    }

    /// With kernel overlap and run-ahead on trust, for checks of them.
    pub fn optimized(gpu: &Arc<Gpu>, architecture: &Architecture, capacity: Capacity) -> Result<Self> {
        let mut device = Self::new(gpu, architecture, capacity)?;
        device.apply(Settings::of(gpu.allowed()));
        Ok(device)
    }

    fn with_priority(
        gpu: &Arc<Gpu>,
        architecture: &Architecture,
        capacity: Capacity,
        priority: Priority,
    ) -> Result<Self> {
        gpu.prepare(&[&BASELINE.map(|tiling| tiling.variant())[..], &Variant::for_model(architecture)].concat())?;
        let shape = architecture.shape();
        let capacity = Capacity {
            rows: capacity.rows.next_multiple_of(ROW_GROUP),
            outputs: capacity.outputs.next_multiple_of(ROW_GROUP),
            ..capacity
        };
        let context = gpu.card.context;
        let stream = Arc::new(Stream::new(context, priority)?);
        let mut uploader = Uploader::new(context)?;
        Ok(Self {
            graphs: Graphs::default(),
            host_cache: None,
            gpu: gpu.clone(),
            architecture: architecture.clone(),
            capacity,
            settings: Settings::default(),
            exchange: Exchange::new(context, capacity.outputs)?,
            prefetcher: Prefetcher::default(),
            embed: gpu.kernel(&Variant::embed(shape))?,
            keep_outputs: gpu.kernel(&Variant::keep_outputs())?,
            gemm: Gemm::new(gpu, shape, capacity, &stream)?,
            adapters: None,
            attention: Attention::new(gpu, architecture, capacity, &stream, &mut uploader)?,
            sampler: Sampler::new(gpu, shape, capacity)?,
            frame: Frame::new(stream, shape, capacity)?,
            uploader,
        })
    }

    pub(crate) fn apply(&mut self, settings: Settings) {
        self.graphs.clear();
        self.frame.optimize(settings.optimizations);
        self.settings = settings;
    }

    pub(crate) fn clear_kv(&self) -> Result<()> {
        self.frame.stream.clear(self.attention.whole_pool()?)
    }

    fn replay(&mut self, step: &Step, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let rows = step.rows.len().next_multiple_of(ROW_GROUP);
        let kind = StepKind { rows, has_adapters: self.has_adapters(), has_drafts: self.attention.stores_first() };
        if self.graphs.get(kind).is_none() {
            self.frame.rows = rows;
            self.frame.is_captured = true;
            let graph = self.frame.stream.clone().capture(|| operations(self));
            self.frame.is_captured = false;
            self.graphs.insert(kind, graph?);
        }
        let graph = self.graphs.get(kind).expect("its weights were borrowed for this call");
        // SAFETY: its weights are alive, and graphs are dropped whenever one of our buffers moves.
        unsafe { graph.launch(&self.frame.stream) }?;
        self.exchange.fetch_samples(&self.frame.stream, self.sampler.samples.address, step.draws.len())
    }

    fn has_adapters(&self) -> bool {
        self.adapters.as_ref().is_some_and(Adapters::are_in_use)
    }

    /// What the kernel before a matrix's GEMM is to prefetch.
    fn approach(&mut self, role: Role, matrix: &GpuMatrix) -> Prefetch {
        self.note_use(matrix);
        if role != Role::AttentionOut {
            self.prefetcher.aim_at(matrix);
        }
        self.prefetcher.take(&self.frame, self.settings.prefetch_before[role as usize])
    }

    fn note_use(&mut self, weights: &GpuMatrix) {
        if self.frame.is_captured {
            self.graphs.note_use(weights);
        }
    }
}

impl Device for Cuda {
    type Matrix = GpuMatrix;

    fn describe(&self) -> String {
        self.gpu.to_string()
    }

    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn load(&mut self, matrix: &Matrix) -> Result<GpuMatrix> {
        let mut weights = GpuMatrix::upload(matrix, &self.frame.stream, &mut self.uploader)?;
        if let Some(second) = matrix.second_matrix() {
            self.gemm.prepare_for_second_pass(&self.gpu, &weights, self.capacity.rows)?;
            weights.second_pass = Some(self.load(&second)?.into());
        }
        Ok(weights)
    }

    fn configure_attention(&mut self, layer: usize, params: &AttentionParams) -> Result<()> {
        self.graphs.clear();
        self.frame.stream.synchronize()?;
        self.attention.configure(&self.gpu, layer, params, &self.frame.stream, &mut self.uploader)
    }

    fn tune(&mut self, role: Role, matrices: &[&GpuMatrix]) -> Result<()> {
        self.tune_gemm(role, matrices)
    }

    fn holds_bf16(&self, buffer: Buffer) -> bool {
        is_bf16(buffer)
    }

    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.graphs.clear();
        self.host_cache = None;
        self.frame.stream.synchronize()?;
        self.attention.allocate_kv(self.gpu.card.context, blocks)
    }

    fn allocate_host_kv(&mut self, slots: usize) -> Result<()> {
        self.host_cache =
            Some(HostCache::new(&self.gpu, self.architecture.shape(), self.attention.whole_pool()?, slots)?);
        Ok(())
    }

    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        self.host_cache.as_mut().map(|cache| cache as _)
    }

    fn allocate_adapters(&mut self, slots: usize, max_rank: usize) -> Result<()> {
        self.graphs.clear();
        self.frame.stream.synchronize()?;
        self.gemm.prepare_for_adapters(&self.gpu, self.capacity.rows)?;
        self.adapters =
            Some(Adapters::new(self.architecture.shape(), self.capacity, &self.frame.stream, slots, max_rank)?);
        Ok(())
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        self.adapters.as_mut().map(|adapters| adapters as _)
    }

    fn execute(
        &mut self,
        step: &Step,
        repeatable: bool,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let rows = step.rows.len();
        assert!(rows <= self.capacity.rows && step.draws.len() <= self.capacity.outputs, "the step is too large");
        self.attention.prepare(step);
        self.prefetcher = Prefetcher::default();
        self.adapters.iter_mut().for_each(|adapters| adapters.begin_step(step));
        let adapters = self.adapters.as_ref().map(Adapters::lists).unwrap_or_default();
        let address = self.exchange.send(&self.frame.stream, step, &self.attention.plans, adapters)?;
        if mem::replace(&mut self.frame.step, address) != address {
            self.graphs.clear();
        }

        let only_decodes = rows > 0 && step.groups.iter().all(|group| step.is_decode(group));
        if repeatable && only_decodes && step.outputs.len() == rows && step.draws.len() == rows {
            return self.replay(step, operations);
        }
        self.frame.rows = rows;
        operations(self)
    }

    fn embed(&mut self, _: &Step, table: &GpuMatrix) -> Result<()> {
        self.note_use(table);
        let Frame { stream, step, rows, .. } = &self.frame;
        let residual = self.frame.buffer(Buffer::Residual);
        // SAFETY: the arguments are those of embed.cu, and the engine admits only tokens that the table has.
        unsafe {
            self.embed.launch(
                stream,
                [*rows, 1],
                [
                    step,
                    &self.sampler.samples.address,
                    &table.bytes,
                    &table.scales,
                    &table.lookup_gains,
                    &residual,
                    &self.sampler.inputs.address,
                ],
            )
        }
    }

    fn anticipate(&mut self, matrix: &GpuMatrix) {
        self.note_use(matrix);
        self.prefetcher.aim_at(matrix);
    }

    fn linear(&mut self, id: MatrixId, matrix: &GpuMatrix) -> Result<()> {
        let role = id.role();
        let prefetch = self.approach(role, matrix);
        if let Some((layer, adapters)) = id.layer().zip(self.adapters.as_ref().filter(|adapters| adapters.are_in_use()))
        {
            // A needs attention's merged rows, so the merge is a launch of its own.
            self.attention.merge(&self.frame)?;
            let arguments = adapters.arguments(&self.frame, layer, role);
            return self.gemm.adapted_linear(&self.frame, role, matrix, prefetch, arguments);
        }
        if role == Role::AttentionOut && self.attention.is_unmerged() {
            self.attention.merge_and_quantize(&self.frame, matrix.gains, self.gemm.inputs(matrix), prefetch)?;
        } else {
            self.gemm.quantize(&self.frame, role, matrix, prefetch)?;
        }
        self.gemm.multiply(&self.frame, role, matrix)
    }

    fn attend(&mut self, _: &Step, layer: usize) -> Result<()> {
        self.attention.store(&self.frame, layer)?;
        let prefetch = self.prefetcher.take(&self.frame, self.settings.prefetch_in_attention);
        self.attention.attend(&self.frame, layer, prefetch)
    }

    fn keep_outputs(&mut self, step: &Step) -> Result<()> {
        self.adapters.iter_mut().for_each(Adapters::keep_outputs);
        let first_moved = (0u32..).zip(&step.outputs).position(|(to, &from)| to != from);
        if first_moved.is_some() {
            self.attention.merge(&self.frame)?;
        }
        if !self.frame.is_captured {
            self.frame.rows = step.outputs.len();
        }
        let Some(first_moved) = first_moved else { return Ok(()) };
        let quads = |buffer: Buffer| buffer.width(self.architecture.shape()) as u32 / 4;
        let widest = quads(Buffer::Residual).max(quads(Buffer::Attended)) as usize;
        // SAFETY: the arguments are those of keep_outputs.cu.
        unsafe {
            self.keep_outputs.launch(
                &self.frame.stream,
                [widest.div_ceil(self.keep_outputs.threads()), 2],
                [
                    &self.frame.step,
                    &(first_moved as u32),
                    &self.frame.buffer(Buffer::Residual),
                    &quads(Buffer::Residual),
                    &self.frame.buffer(Buffer::Attended),
                    &quads(Buffer::Attended),
                ],
            )
        }
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        if self.frame.is_captured {
            // The copy to the host stays out of the graph, since its target changes with each step.
            return self.sampler.sample(&self.frame, self.frame.rows);
        }
        self.sampler.sample(&self.frame, step.draws.len())?;
        self.exchange.fetch_samples(&self.frame.stream, self.sampler.samples.address, step.draws.len())
    }

    fn samples(&mut self) -> Result<&[Sample]> {
        self.exchange.samples()
    }

    fn runs_ahead(&self) -> bool {
        self.settings.optimizations.contains(Optimization::RunAhead)
    }

    fn earlier_samples(&mut self) -> Result<&[Sample]> {
        self.exchange.earlier_samples()
    }

    fn read_into(&mut self, buffer: Buffer, rows: usize, out: &mut Vec<f32>) -> Result<()> {
        self.attention.merge(&self.frame)?;
        let from = self.frame.buffer(buffer);
        let count = rows * buffer.width(self.architecture.shape());
        // The old values go first, so that two sets are never held.
        *out = Vec::new();
        *out = match is_bf16(buffer) {
            true => self.frame.stream.download(from, count)?.into_iter().map(bf16::to_f32).collect(),
            false => self.frame.stream.download(from, count)?,
        };
        Ok(())
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        assert!(values.len() <= buffer.len(self.architecture.shape(), self.capacity), "the buffer is too small");
        self.attention.merge(&self.frame)?;
        let to = self.frame.buffer(buffer);
        if is_bf16(buffer) {
            self.uploader.upload(&self.frame.stream, to, &Vec::from_iter(values.iter().copied().map(bf16::from_f32)))
        } else {
            self.uploader.upload(&self.frame.stream, to, values)
        }
    }
}
