//! Quantizes a linear layer's input, and multiplies.

mod tiling;
mod tuning;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::{Role, Shape};
use mkml_model::{Buffer, Capacity, Result, Sink};

use self::tiling::{BUCKETS, Partition, bucket};
pub(crate) use self::tiling::{Plan, TILINGS};
use crate::Gpu;
use crate::device::Frame;
use crate::driver::{Address, Kernel, Memory, Stream};
use crate::variant::Variant;
use crate::weights::Weights;

type Plans = [Plan; BUCKETS.len()];

/// As in `multiply.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Product {
    nibbles: Address,
    headers: Address,
    bytes: Address,
    row_scales: Address,
    biases: Address,
    activations: Address,
    summaries: Address,
    out: Address,
    partial_sums: Address,
    arrivals: Address,
    rows: u32,
    four_bit_rows: u32,
    columns: u32,
    tokens: u32,
    sink: u32,
    whole_patches: u32,
    split_patches: u32,
    splits: u32,
}

/// Where the next product finds its input.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quantized {
    pub activations: Address,
    pub summaries: Address,
}

pub(crate) struct Multiplier {
    shape: Shape,
    /// Indexed by [`Role`].
    quantizers: Vec<Arc<Kernel>>,
    plans: [Plans; Role::ALL.len()],
    /// Indexed as [`TILINGS`].
    kernels: Vec<Arc<Kernel>>,
    waves: Vec<usize>,
    activations: Memory,
    summaries: Memory,
    partial_sums: Memory,
    arrivals: Memory,
}

impl Multiplier {
    pub fn new(gpu: &Gpu, shape: &Shape, capacity: Capacity, stream: &Stream) -> Result<Self> {
        let (context, columns) = (gpu.card.context, Role::ALL.map(|role| shape.columns(role)));
        let kernels = TILINGS.iter().map(|tiling| gpu.kernel(&tiling.variant())).collect::<Result<Vec<_>>>()?;
        let wave = |kernel: &Arc<Kernel>| Ok(kernel.occupancy()?.max(1) * gpu.card.multiprocessors);
        let waves = kernels.iter().map(wave).collect::<Result<Vec<_>>>()?;
        // A split patch takes at least two blocks of its wave.
        let split_sums = TILINGS.iter().zip(&waves).map(|(tiling, wave)| wave / 2 * tiling.rows() * tiling.tokens());
        let partial_sums = Memory::of::<i32>(context, split_sums.fold(0, usize::max))?;
        let arrivals = Memory::of::<i32>(context, waves.iter().copied().fold(0, usize::max))?;
        stream.clear(&partial_sums)?;
        stream.clear(&arrivals)?;
        Ok(Self {
            shape: shape.clone(),
            quantizers: columns
                .iter()
                .map(|&columns| gpu.kernel(&Variant::quantize(columns)))
                .collect::<Result<_>>()?,
            plans: Role::ALL.map(|_| tuning::by_rule(&waves)),
            kernels,
            waves,
            activations: Memory::new(context, capacity.rows * columns.into_iter().fold(0, usize::max))?,
            summaries: Memory::of::<[u32; 2]>(context, capacity.rows)?,
            partial_sums,
            arrivals,
        })
    }

    /// Uses one plan for every product, to check it.
    pub fn insist_on(&mut self, plan: Plan) {
        self.plans.as_flattened_mut().fill(plan);
    }

    pub fn input(&self) -> Quantized {
        Quantized { activations: self.activations.address, summaries: self.summaries.address }
    }

    pub fn quantize(&self, frame: &Frame, role: Role, weights: &Weights) -> Result<()> {
        let (input, epsilon) =
            (frame.buffer(Buffer::input_of(role)), if role.is_normed() { self.shape.norm_epsilon } else { 0.0 });
        let (kernel, Quantized { activations, summaries }) = (&self.quantizers[role as usize], self.input());
        // SAFETY: the arguments are those of quantize.cu, and the buffers hold the frame's rows.
        unsafe {
            kernel.launch(&frame.stream, [frame.rows, 1], [&input, &weights.gains, &epsilon, &activations, &summaries])
        }
    }

    pub fn multiply(&self, frame: &Frame, role: Role, weights: &Weights) -> Result<()> {
        self.multiply_by(self.plans[role as usize][bucket(frame.rows)], frame, role, weights, frame.rows)
    }

    fn multiply_by(&self, plan: Plan, frame: &Frame, role: Role, weights: &Weights, tokens: usize) -> Result<()> {
        let Weights { rows, four_bit_rows, columns, .. } = *weights;
        let Partition { whole_patches, split_patches, splits } =
            plan.partition([four_bit_rows, rows - four_bit_rows], columns, tokens);
        let product = Product {
            nibbles: weights.nibbles,
            headers: weights.headers,
            bytes: weights.bytes,
            row_scales: weights.scales,
            biases: weights.biases,
            activations: self.activations.address,
            summaries: self.summaries.address,
            out: frame.buffer(Buffer::output_of(role)),
            partial_sums: self.partial_sums.address,
            arrivals: self.arrivals.address,
            rows: rows as u32,
            four_bit_rows: four_bit_rows as u32,
            columns: columns as u32,
            tokens: tokens as u32,
            sink: Sink::of(role, &self.shape) as u32,
            whole_patches: whole_patches as u32,
            split_patches: split_patches as u32,
            splits: splits as u32,
        };
        // SAFETY: the argument is that of multiply.cu, and the matrix has its role's dimensions.
        unsafe {
            self.kernels[plan.tiling].launch(&frame.stream, [whole_patches + split_patches * splits, 1], [&product])
        }
    }
}
