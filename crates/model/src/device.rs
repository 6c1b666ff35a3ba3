//! The fused operations that a back end provides.

use mkml_flywheel::{Activation, Architecture, Matrix, MatrixId, Role, Shape};

use crate::{AdapterSlots, AttentionParams, BLOCK_TOKENS, Error, HostKv, Result, Sample, Step};

/// The largest step that a device sizes its buffers for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub rows: usize,
    /// Rows of logits, and draws.
    pub outputs: usize,
    /// Positions in one sequence.
    pub context: usize,
}

/// The activations that a device holds between operations, a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Residual,
    Qkv,
    /// What attention gave.
    Attended,
    /// What the MLP's activation gave.
    Gated,
    Logits,
}

impl Buffer {
    pub const ALL: [Self; 5] = [Self::Residual, Self::Qkv, Self::Attended, Self::Gated, Self::Logits];

    pub fn input_of(role: Role) -> Self {
        match role {
            Role::Qkv | Role::GateUp | Role::Head => Self::Residual,
            Role::AttentionOut => Self::Attended,
            Role::Down => Self::Gated,
        }
    }

    /// The residual stream is added to; the others are overwritten.
    pub fn output_of(role: Role) -> Self {
        match role {
            Role::Qkv => Self::Qkv,
            Role::GateUp => Self::Gated,
            Role::AttentionOut | Role::Down => Self::Residual,
            Role::Head => Self::Logits,
        }
    }

    pub fn width(self, shape: &Shape) -> usize {
        match self {
            Self::Residual => shape.hidden,
            Self::Qkv => shape.rows(Role::Qkv),
            Self::Attended => shape.query_width(),
            Self::Gated => shape.intermediate,
            Self::Logits => shape.rows(Role::Head),
        }
    }

    /// How many values it must hold.
    pub fn len(self, shape: &Shape, capacity: Capacity) -> usize {
        self.width(shape) * if self == Self::Logits { capacity.outputs } else { capacity.rows }
    }
}

/// A GEMM's epilogue: what becomes of its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    Store,
    Add,
    /// SiLU(gate) × up.
    Gate,
    Gelu,
}

impl Epilogue {
    /// In its tanh form, GELU is x × sigmoid(x × (a + b x²)) for these a and b.
    pub const GELU: [f32; 2] = [1.595_769_2, 0.071_354_816];

    pub fn of(role: Role, shape: &Shape) -> Self {
        match (Buffer::output_of(role), shape.activation) {
            (Buffer::Residual, _) => Self::Add,
            (Buffer::Gated, Activation::Swiglu) => Self::Gate,
            (Buffer::Gated, Activation::Gelu) => Self::Gelu,
            _ => Self::Store,
        }
    }
}

/// Keys and values of one block, in f16, over all layers.
pub fn kv_block_bytes(shape: &Shape) -> usize {
    shape.layers * BLOCK_TOKENS * 2 * shape.kv_width() * size_of::<half::f16>()
}

/// A back end, built for one [`Architecture`] and [`Capacity`].
///
/// A row's results must depend on its own request alone: not on the other rows, nor on how its prompt was chunked.
pub trait Device: Send + Sized {
    type Matrix: Send;

    /// Names the hardware and the kernels in use.
    fn describe(&self) -> String;

    fn architecture(&self) -> &Architecture;

    fn load(&mut self, matrix: &Matrix) -> Result<Self::Matrix>;

    /// Gives a layer the weights of its norms of queries and keys, or has the layer stand in for another.
    fn configure_attention(&mut self, layer: usize, params: &AttentionParams) -> Result<()>;

    /// Lets the device find its fastest way to multiply by a role's matrices. Overwrites the buffers.
    fn tune(&mut self, _role: Role, _matrices: &[&Self::Matrix]) -> Result<()> {
        Ok(())
    }

    /// Whether it rounds a buffer's values to bf16.
    fn holds_bf16(&self, _buffer: Buffer) -> bool {
        false
    }

    /// Replaces the KV pool.
    fn allocate_kv(&mut self, blocks: usize) -> Result<()>;

    /// Makes room in host memory for so many of the pool's blocks. A new pool starts without any.
    fn allocate_host_kv(&mut self, _slots: usize) -> Result<()> {
        Err(Error::Device(format!("{} has no host cache", self.describe())))
    }

    /// `None` if it has made no such room.
    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        None
    }

    /// Makes room for so many adapters, of up to this rank in every projection. It comes after tuning.
    fn allocate_adapters(&mut self, slots: usize, max_rank: usize) -> Result<()>;

    /// `None` if it has no room for any.
    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots>;

    /// Takes the step's rows, and runs `operations` on them.
    ///
    /// A device may record the operations once and replay them, so with `repeatable` they must be
    /// the same on each call.
    fn execute(
        &mut self,
        step: &Step,
        repeatable: bool,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()>;

    /// Fills the residual stream from the rows' tokens.
    fn embed(&mut self, step: &Step, table: &Self::Matrix) -> Result<()>;

    /// Normalizes if the matrix's role says so, smooths, rotates and quantizes the role's input, then multiplies. What
    /// each row's adapter has for the matrix is added before the epilogue, and a second pass after it, except
    /// that the MLP's activation comes last.
    fn linear(&mut self, id: MatrixId, matrix: &Self::Matrix) -> Result<()>;

    /// Names the next large matrix, so that the device may start to fetch it during the small operations before.
    fn anticipate(&mut self, _matrix: &Self::Matrix) {}

    /// Prepares the rows' queries and keys as the layer is configured, stores their keys and values, and attends.
    fn attend(&mut self, step: &Step, layer: usize) -> Result<()>;

    /// Drops all but the step's output rows from the residual stream and from what attention gave.
    fn keep_outputs(&mut self, step: &Step) -> Result<()>;

    /// Makes the step's draws from the logits.
    fn sample(&mut self, step: &Step) -> Result<()>;

    /// Waits for the work so far, and returns a sample for each draw.
    fn samples(&mut self) -> Result<&[Sample]>;

    /// Whether it takes a step before the last one's samples have been read, and the tokens of [`Row::DRAWN`].
    ///
    /// [`Row::DRAWN`]: crate::Row::DRAWN
    fn runs_ahead(&self) -> bool {
        false
    }

    /// For a device that runs ahead: waits for the step before the last, and returns its samples.
    fn earlier_samples(&mut self) -> Result<&[Sample]> {
        Err(Error::Device("this device runs one step at a time".into()))
    }

    /// Copies a buffer's leading rows out, for calibration, evaluation and checks.
    fn read_into(&mut self, buffer: Buffer, rows: usize, out: &mut Vec<f32>) -> Result<()>;

    fn read(&mut self, buffer: Buffer, rows: usize) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        self.read_into(buffer, rows, &mut values).map(|()| values)
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()>;
}
