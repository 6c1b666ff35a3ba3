//! The KV pool, and the launches of rope, attention and the merge.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::{Architecture, Shape};
use mkml_model::{AttentionParams, Buffer, Capacity, Error, Result, Step, kv_block_bytes};

use crate::Gpu;
use crate::driver::{Address, Context, Kernel, Memory, Stream};
use crate::exchange::Lists;
use crate::frame::Frame;
use crate::gemm::input::Inputs;
use crate::kv_splits::{KvSplits, MAX_PARTIALS};
use crate::prefetch::Prefetch;
use crate::transfer::Uploader;
use crate::variant::Variant;

const MAX_GRID_Y: usize = 65_535;
const MAX_HEAD_DIM: usize = 128;

/// As in `step.cuh`. What a layer lacks is zero, and its kernels do not read it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LayerConstants {
    pub frequencies: [f32; MAX_HEAD_DIM / 2],
    pub query_norm: [f32; MAX_HEAD_DIM],
    pub key_norm: [f32; MAX_HEAD_DIM],
    pub norm_epsilon: f32,
    pub query_factor: f32,
    pub query_beta: f32,
    pub query_period: u32,
}

impl LayerConstants {
    fn new(shape: &Shape, params: &AttentionParams) -> Self {
        let mut constants = Self::zeroed();
        if let Some(frequencies) = params.frequencies() {
            constants.frequencies[..frequencies.len()].copy_from_slice(frequencies);
        }
        if let Some(norm) = params.qk_norm() {
            constants.query_norm[..norm.query.len()].copy_from_slice(&norm.query);
            constants.key_norm[..norm.key.len()].copy_from_slice(&norm.key);
            constants.norm_epsilon = shape.norm_epsilon;
        }
        constants.query_factor = params.query_factor();
        constants.query_beta = params.query_scale().map_or(0.0, |scale| scale.beta);
        constants.query_period = params.query_scale().map_or(1, |scale| scale.period);
        constants
    }
}

/// Layers that attend alike share one.
struct AttentionLayer {
    params: AttentionParams,
    rope: Arc<Kernel>,
    attend: Arc<Kernel>,
    constants: Memory,
}

impl AttentionLayer {
    fn among(
        others: &[Arc<Self>],
        gpu: &Gpu,
        shape: &Shape,
        params: &AttentionParams,
        stream: &Stream,
        uploader: &mut Uploader,
    ) -> Result<Arc<Self>> {
        if let Some(alike) = others.iter().find(|other| other.params == *params) {
            return Ok(alike.clone());
        }
        Ok(Arc::new(Self {
            params: params.clone(),
            rope: gpu.kernel(&Variant::rope(shape, params))?,
            attend: gpu.kernel(&Variant::attend(shape, params))?,
            constants: uploader.copy_of(stream, &[LayerConstants::new(shape, params)])?,
        }))
    }
}

fn plans_for(layers: &[Arc<AttentionLayer>]) -> Vec<KvSplits> {
    BTreeSet::from_iter(layers.iter().map(|layer| layer.params.window())).into_iter().map(KvSplits::new).collect()
}

pub(crate) struct Attention {
    shape: Shape,
    layers: Vec<Arc<AttentionLayer>>,
    merge: Arc<Kernel>,
    partial_sums: Memory,
    partial_weights: Memory,
    partial_capacity: usize,
    pub pool: Option<Memory>,
    /// One for each window that the layers have.
    pub plans: Vec<KvSplits>,
    /// The step, as the last layer saw it, while its decode rows' results are still in parts. Merging waits, to share a
    /// launch with quantizing.
    unmerged: Option<Address>,
}

impl Attention {
    pub fn new(
        gpu: &Gpu,
        architecture: &Architecture,
        capacity: Capacity,
        stream: &Stream,
        uploader: &mut Uploader,
    ) -> Result<Self> {
        let context = gpu.card.context;
        let partial_capacity = capacity.outputs * MAX_PARTIALS;
        let shape = architecture.shape();
        let mut layers = Vec::new();
        for params in AttentionParams::of_layers(architecture) {
            layers.push(AttentionLayer::among(&layers, gpu, shape, &params, stream, uploader)?);
        }
        Ok(Self {
            shape: shape.clone(),
            plans: plans_for(&layers),
            layers,
            merge: gpu.kernel(&Variant::merge(shape))?,
            partial_sums: Memory::of::<f32>(context, partial_capacity * shape.query_width())?,
            partial_weights: Memory::of::<[f32; 2]>(context, partial_capacity * shape.heads)?,
            partial_capacity,
            pool: None,
            unmerged: None,
        })
    }

    /// It may free what the layer had, so graphs must be gone and the stream idle.
    pub fn configure(
        &mut self,
        gpu: &Gpu,
        layer: usize,
        params: &AttentionParams,
        stream: &Stream,
        uploader: &mut Uploader,
    ) -> Result<()> {
        self.layers[layer] = AttentionLayer::among(&self.layers, gpu, &self.shape, params, stream, uploader)?;
        self.plans = plans_for(&self.layers);
        Ok(())
    }

    pub fn allocate_kv(&mut self, context: Context, blocks: usize) -> Result<()> {
        self.pool = None;
        self.pool = Some(Memory::new(context, blocks * kv_block_bytes(&self.shape))?);
        Ok(())
    }

    pub fn prepare(&mut self, step: &Step) {
        for plan in &mut self.plans {
            plan.make(&self.shape, step);
            assert!(plan.partial_count <= self.partial_capacity, "more decode rows than outputs");
        }
        self.unmerged = None;
    }

    /// Whether the step has prompts or drafts. Otherwise each row stores its own key and value as it attends.
    pub fn stores_first(&self) -> bool {
        self.plans[0].stores_first
    }

    pub fn store(&self, frame: &Frame, layer: usize) -> Result<()> {
        if !self.stores_first() {
            return Ok(());
        }
        let AttentionLayer { rope, constants, .. } = &*self.layers[layer];
        let qkv = frame.buffer(Buffer::Qkv);
        let grid = [frame.rows, (2 * self.shape.kv_width() / 8).div_ceil(rope.threads())];
        // SAFETY: the arguments are those of rope.cu, and the step's slots are in the pool.
        unsafe { rope.launch(&frame.stream, grid, [&frame.step, &qkv, &constants.address, &self.pool(layer)?]) }
    }

    pub fn attend(&mut self, frame: &Frame, layer: usize, prefetch: Prefetch) -> Result<()> {
        let AttentionLayer { params, attend, constants, .. } = &*self.layers[layer];
        let index = self.plans.iter().position(|plan| plan.window == params.window()).expect("a plan for each window");
        let plan = &self.plans[index];
        let step = Lists::address(frame.step, index);
        let kv_heads = self.shape.kv_heads;
        let prefetch = prefetch.in_multiples_of(kv_heads);
        // A graph's grid must suit any step of its size. This is what requests of eight candidates need; blocks loop.
        let splits = if frame.is_captured { 3 * frame.rows } else { plan.splits.len() };
        let grid = [kv_heads, (splits + prefetch.blocks() / kv_heads).min(MAX_GRID_Y)];
        self.unmerged = if plan.partial_count > 0 { Some(step) } else { None };
        // SAFETY: the arguments are those of attend.cu, and the plan's partials fit.
        unsafe {
            attend.launch(
                &frame.stream,
                grid,
                [
                    &step,
                    &frame.buffer(Buffer::Qkv),
                    &constants.address,
                    &self.pool(layer)?,
                    &frame.buffer(Buffer::Attended),
                    &self.partial_sums.address,
                    &self.partial_weights.address,
                    &prefetch,
                ],
            )
        }
    }

    pub fn is_unmerged(&self) -> bool {
        self.unmerged.is_some()
    }

    /// Leaves every row's whole result in [`Buffer::Attended`].
    pub fn merge(&mut self, frame: &Frame) -> Result<()> {
        self.merge_and_quantize(frame, 0, Inputs::default(), Prefetch::NONE)
    }

    /// Does nothing unless there is something to merge.
    pub fn merge_and_quantize(&mut self, frame: &Frame, gains: Address, out: Inputs, prefetch: Prefetch) -> Result<()> {
        let Some(step) = self.unmerged.take() else { return Ok(()) };
        // SAFETY: the arguments are those of merge.cu, and the buffers hold the frame's rows.
        unsafe {
            self.merge.launch(
                &frame.stream,
                [frame.rows + prefetch.blocks(), 1],
                [
                    &step,
                    &self.partial_sums.address,
                    &self.partial_weights.address,
                    &frame.buffer(Buffer::Attended),
                    &gains,
                    &out.first,
                    &out.second,
                    &prefetch,
                ],
            )
        }
    }

    pub fn whole_pool(&self) -> Result<&Memory> {
        self.pool.as_ref().ok_or_else(|| Error::Device("the KV pool has not been allocated".into()))
    }

    fn pool(&self, layer: usize) -> Result<Address> {
        let pool = self.whole_pool()?;
        Ok(pool.address + (layer * (pool.bytes / self.shape.layers)) as Address)
    }
}
