//! Quantizes a linear layer's input, and multiplies.

mod activation;
pub(crate) mod arguments;
pub(crate) mod input;
mod plan;
mod tuning;

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::Zeroable;
use mkml_flywheel::{Role, Shape};
use mkml_model::{Buffer, Capacity, Epilogue, Result};

use self::activation::LateActivation;
use self::arguments::{GemmArguments, TensorMaps};
use self::input::{InputBuffers, Inputs, Quantized};
pub(crate) use self::plan::by_rule;
use self::plan::{BUCKETS, GemmPlan, GemmPlans, Partition, bucket};
use crate::adapters::{Expand, Shrink};
use crate::driver::{Address, Kernel, Memory, Stream};
use crate::frame::Frame;
use crate::prefetch::Prefetch;
use crate::tiling::{BASELINE, Tiling};
use crate::variant::Variant;
use crate::weights::GpuMatrix;
use crate::{Gpu, Optimization};

/// One GEMM of a linear layer.
struct Pass<'a> {
    weights: &'a GpuMatrix,
    input: Quantized,
    epilogue: Epilogue,
    out: Address,
    expand: Option<Expand>,
}

struct TiledKernel {
    tiling: Tiling,
    kernel: Arc<Kernel>,
    /// Its variant for adapters, once there are any and a plan needs it.
    adapting: Option<Arc<Kernel>>,
    /// How many of its blocks the card runs at once.
    wave: usize,
}

/// The kernels that plans can name, and the scratch space of their split-K.
struct Kernels {
    all: Vec<TiledKernel>,
    partial_sums: Memory,
    arrivals: Memory,
}

impl Kernels {
    fn load(gpu: &Gpu, stream: &Stream, tilings: &[Tiling]) -> Result<Self> {
        gpu.prepare_tilings(tilings, Tiling::variant)?;
        let load = |&tiling: &Tiling| {
            let kernel = gpu.kernel(&tiling.variant())?;
            let wave = kernel.occupancy()?.max(1) * gpu.card.multiprocessors;
            Ok(TiledKernel { tiling, kernel, adapting: None, wave })
        };
        let all = tilings.iter().map(load).collect::<Result<Vec<_>>>()?;
        // A GEMM's splits number a wave at most.
        let for_a_wave = |each: fn(Tiling) -> usize| {
            let count = all.iter().map(|kernel| kernel.wave * each(kernel.tiling)).fold(0, usize::max);
            Memory::of::<i32>(stream.context, count)
        };
        let partial_sums = for_a_wave(|tiling| tiling.rows() * tiling.tokens())?;
        let arrivals = for_a_wave(Tiling::warps)?;
        stream.clear(&arrivals)?;
        Ok(Self { all, partial_sums, arrivals })
    }

    fn tilings(&self) -> Vec<Tiling> {
        self.all.iter().map(|kernel| kernel.tiling).collect()
    }

    fn plan_by_rule(&self, bucket: usize) -> GemmPlan {
        let tiling = by_rule(&self.tilings(), BUCKETS[bucket]);
        GemmPlan { tiling, wave: self.all[tiling].wave }
    }

    fn plans_by_rule(&self) -> GemmPlans {
        std::array::from_fn(|bucket| self.plan_by_rule(bucket))
    }
}

pub(crate) struct Gemm {
    shape: Shape,
    /// Indexed by [`Role`].
    quantizers: Vec<Arc<Kernel>>,
    /// Those that also shrink the rows for their adapters.
    adapting_quantizers: Vec<Arc<Kernel>>,
    plans: [GemmPlans; Role::ALL.len()],
    kernels: Kernels,
    input: InputBuffers,
    /// Once a matrix has a second pass.
    second_input: Option<InputBuffers>,
    /// Present once a `gate_up` matrix has a second pass.
    late_activation: Option<LateActivation>,
    /// Tells apart the matrices that have been tuned for.
    pub tuned_for: String,
}

impl Gemm {
    /// It starts with the baseline's tilings.
    pub fn new(gpu: &Gpu, shape: &Shape, capacity: Capacity, stream: &Stream) -> Result<Self> {
        let kernels = Kernels::load(gpu, stream, &BASELINE)?;
        let quantizers = Role::ALL.iter().map(|&role| gpu.kernel(&Variant::quantize(shape, role)));
        Ok(Self {
            shape: shape.clone(),
            quantizers: quantizers.collect::<Result<_>>()?,
            adapting_quantizers: Vec::new(),
            plans: [kernels.plans_by_rule(); Role::ALL.len()],
            kernels,
            input: InputBuffers::new(stream.context, shape, capacity.rows)?,
            second_input: None,
            late_activation: None,
            tuned_for: String::new(),
        })
    }

    /// Replaces the kernels, and plans by rule. Graphs must go first.
    pub fn switch_to(&mut self, gpu: &Gpu, stream: &Stream, tilings: &[Tiling]) -> Result<()> {
        if self.kernels.tilings() != tilings {
            stream.synchronize()?;
            self.kernels = Kernels::load(gpu, stream, tilings)?;
            self.plans.fill(self.kernels.plans_by_rule());
        }
        Ok(())
    }

    /// Uses one tiling for every GEMM, as if the card ran `wave` of its blocks at once, to check it.
    pub fn insist_on(&mut self, gpu: &Gpu, stream: &Stream, tiling: Tiling, wave: usize) -> Result<()> {
        self.switch_to(gpu, stream, &[tiling])?;
        self.kernels.all[0].wave = wave;
        self.plans.fill(self.kernels.plans_by_rule());
        Ok(())
    }

    /// Builds the adapters' variant of each kernel that the layers' plans use.
    pub fn prepare_for_adapters(&mut self, gpu: &Gpu, most_rows: usize) -> Result<()> {
        let plans = Role::LAYER.iter().flat_map(|&role| &self.plans[role as usize][..=bucket(most_rows)]);
        let planned = BTreeSet::from_iter(plans.map(|plan| plan.tiling));
        let tilings = Vec::from_iter(planned.iter().map(|&index| self.kernels.all[index].tiling));
        let quantizers = Role::LAYER.map(|role| Variant::quantize(&self.shape, role).adapting());
        gpu.prepare(&quantizers)?;
        gpu.prepare_tilings(&tilings, Tiling::adapting_variant)?;
        self.adapting_quantizers = quantizers.iter().map(|variant| gpu.kernel(variant)).collect::<Result<_>>()?;
        for (index, tiling) in planned.into_iter().zip(tilings) {
            self.kernels.all[index].adapting = Some(gpu.kernel(&tiling.adapting_variant())?);
        }
        Ok(())
    }

    pub fn prepare_for_second_pass(&mut self, gpu: &Gpu, weights: &GpuMatrix, most_rows: usize) -> Result<()> {
        let shape = &self.shape;
        if self.second_input.is_none() {
            self.second_input = Some(InputBuffers::new(gpu.card.context, shape, most_rows)?);
        }
        let is_activated = [weights.rows, weights.columns] == [shape.rows(Role::GateUp), shape.columns(Role::GateUp)];
        if is_activated && self.late_activation.is_none() {
            self.late_activation = Some(LateActivation::new(gpu, shape, most_rows)?);
        }
        Ok(())
    }

    pub fn inputs(&self, weights: &GpuMatrix) -> Inputs {
        let second = self.second_input.as_ref().filter(|_| weights.second_pass.is_some());
        Inputs { first: self.input.addresses(), second: second.map(InputBuffers::addresses).unwrap_or_default() }
    }

    pub fn quantize(&self, frame: &Frame, role: Role, weights: &GpuMatrix, prefetch: Prefetch) -> Result<()> {
        self.quantize_with(&self.quantizers[role as usize], frame, role, weights, prefetch, Shrink::zeroed())
    }

    /// Quantizes and multiplies, in the same two launches as without adapters.
    pub fn adapted_linear(
        &self,
        frame: &Frame,
        role: Role,
        weights: &GpuMatrix,
        prefetch: Prefetch,
        (shrink, expand): (Shrink, Expand),
    ) -> Result<()> {
        self.quantize_with(&self.adapting_quantizers[role as usize], frame, role, weights, prefetch, shrink)?;
        self.run_passes(frame, role, weights, Some(expand))
    }

    fn quantize_with(
        &self,
        kernel: &Kernel,
        frame: &Frame,
        role: Role,
        weights: &GpuMatrix,
        prefetch: Prefetch,
        shrink: Shrink,
    ) -> Result<()> {
        let input = frame.buffer(Buffer::input_of(role));
        let epsilon = if role.is_normed() { self.shape.norm_epsilon } else { 0.0 };
        let Inputs { first, second } = self.inputs(weights);
        // SAFETY: the arguments are those of quantize.cu, and the buffers hold the frame's rows.
        unsafe {
            kernel.launch(
                &frame.stream,
                [frame.rows + shrink.blocks as usize + prefetch.blocks(), 1],
                [&input, &weights.gains, &epsilon, &first, &second, &prefetch, &shrink],
            )
        }
    }

    pub fn multiply(&self, frame: &Frame, role: Role, weights: &GpuMatrix) -> Result<()> {
        self.run_passes(frame, role, weights, None)
    }

    fn run_passes(&self, frame: &Frame, role: Role, weights: &GpuMatrix, expand: Option<Expand>) -> Result<()> {
        let mut plan = self.plans[role as usize][bucket(frame.rows)];
        if !self.tiling_of(plan).is_within(frame.optimizations()) {
            plan = self.kernels.plan_by_rule(bucket(frame.rows));
        }
        let mut first = Pass { expand, ..self.first_pass(frame, role, weights) };
        let Some(second) = &weights.second_pass else { return self.multiply_by(plan, frame, first) };
        let activation = self.late_activation.as_ref().filter(|_| role == Role::GateUp && frame.rows > 0);
        if let Some(activation) = activation {
            assert!(expand.is_none(), "only a stored model has adapters, and its gate_up has no second pass");
            first = Pass { epilogue: Epilogue::Store, out: activation.products.address, ..first };
        }
        let input = self.inputs(weights).second;
        let second = Pass { weights: second, input, epilogue: Epilogue::Add, out: first.out, expand: None };
        self.multiply_by(plan, frame, first)?;
        self.multiply_by(plan, frame, second)?;
        activation.map_or(Ok(()), |activation| activation.apply(frame))
    }

    fn tiling_of(&self, plan: GemmPlan) -> Tiling {
        self.kernels.all[plan.tiling].tiling
    }

    fn first_pass<'a>(&self, frame: &Frame, role: Role, weights: &'a GpuMatrix) -> Pass<'a> {
        let (epilogue, out) = (Epilogue::of(role, &self.shape), frame.buffer(Buffer::output_of(role)));
        Pass { weights, input: self.input.addresses(), epilogue, out, expand: None }
    }

    fn multiply_by(&self, plan: GemmPlan, frame: &Frame, pass: Pass) -> Result<()> {
        if frame.rows == 0 {
            return Ok(());
        }
        let Pass { weights, input, epilogue, out, expand } = pass;
        let TiledKernel { tiling, kernel, adapting, wave } = &self.kernels.all[plan.tiling];
        let kernel = if expand.is_some() { adapting.as_ref().expect("adapters come after tuning") } else { kernel };
        let partition = Partition::new(*tiling, plan.wave, weights, frame.rows);
        let is_read_once = frame.rows <= tiling.tokens();
        let gemm = GemmArguments {
            nibbles: weights.nibbles,
            headers: weights.headers,
            bytes: weights.bytes,
            row_scales: weights.scales,
            biases: weights.biases,
            activations: input.activations,
            summaries: input.summaries,
            out,
            partial_sums: self.kernels.partial_sums.address,
            arrivals: self.kernels.arrivals.address,
            rows: weights.rows as u32,
            four_bit_rows: weights.four_bit_rows as u32,
            columns: weights.columns as u32,
            tokens: frame.rows as u32,
            epilogue: epilogue as u32,
            whole_tiles: partition.whole_tiles as u32,
            split_tiles: partition.split_tiles as u32,
            splits: partition.splits as u32,
            evicts_first: (frame.optimizations().contains(Optimization::EvictFirst) && is_read_once).into(),
            padding: 0,
            expand: expand.unwrap_or(Expand::zeroed()),
        };
        if !tiling.is_wgmma() {
            // SAFETY: the argument is that of multiply.cu, and the matrix has its role's dimensions.
            return unsafe { kernel.launch(&frame.stream, [partition.tasks(), 1], [&gemm]) };
        }
        let maps = TensorMaps::new(frame.stream.context, &gemm, *tiling)?;
        // SAFETY: as above, for multiply_wgmma.cu.
        unsafe { kernel.launch(&frame.stream, [partition.tasks().min(*wave), 1], [&maps, &gemm]) }
    }
}
