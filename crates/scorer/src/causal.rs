//! A decoder with a classifier's head, on a device. It scores the context, a space and the reply, at their last token.
//!
//! The layers are quantized to s0 as they load. Embeddings and the head are small jobs, and stay on the host in f32.

use mkml_flywheel::{Architecture, MatrixId, QkNorm, Role, Shape};
use mkml_loader::{Marked, TextEncoder};
use mkml_model::encode::{Encoder, FloatRows};
use mkml_model::{BLOCK_TOKENS, BlockId, Buffer, Capacity, Device, Layers, Row, Step, configure_layer};
use mkml_quantizer::{Calibrator, Windows};

use crate::{Classifier, Result, Scorer};

/// A longer sequence loses the end of its reply.
const MAX_TOKENS: usize = 1024;
const STEP_REPLIES: usize = 64;
/// The context, one step's rows, and a partial block for each of its replies.
const KV_BLOCKS: usize = 2 * MAX_TOKENS / BLOCK_TOKENS + STEP_REPLIES;

/// Writes a row's place in the residual stream. It holds no file, since it serves for as long as the server runs.
pub(crate) type Embedding = Box<dyn Fn(&Row, &mut [f32]) + Send>;

/// The unquantized weights, which are dropped once they are loaded.
pub(crate) trait Network: Send {
    fn embedding(&self) -> Embedding;

    fn linear(&self, layer: usize, role: Role) -> Result<FloatLinear<'_>>;

    /// From the RMS-normalized residual stream to the labels.
    fn head(&self) -> Result<Vec<Label>>;
}

pub(crate) struct FloatLinear<'a> {
    pub weights: Box<dyn FloatRows + 'a>,
    pub norm: Vec<f32>,
    pub biases: Vec<f32>,
    pub qk_norm: Option<QkNorm>,
}

pub(crate) struct Label {
    pub weights: Vec<f32>,
    pub bias: f32,
}

/// A classifier that has yet to be given a device.
pub struct Blueprint {
    /// What the device must be built for, with [`Blueprint::CAPACITY`].
    pub shape: Shape,
    architecture: Architecture,
    network: Box<dyn Network>,
    encoder: TextEncoder,
}

impl Blueprint {
    pub const CAPACITY: Capacity = Capacity { rows: MAX_TOKENS, outputs: 1, context: MAX_TOKENS };

    pub(crate) fn new(architecture: Architecture, network: Box<dyn Network>, encoder: TextEncoder) -> Self {
        Self { shape: architecture.shape().clone(), architecture, network, encoder }
    }

    pub fn architecture(&self) -> Architecture {
        self.architecture.with_shape(&self.shape)
    }

    pub fn load<D: Device + 'static>(self, device: D, matrix_encoder: Box<dyn Encoder<D>>) -> Result<Scorer> {
        let architecture = self.architecture();
        let Self { shape, network, encoder, .. } = self;
        let step = Windows { count: 4, tokens: MAX_TOKENS / 4 }.cut(mkml_quantizer::TEXT, &encoder, &shape)?;
        let embedding = network.embedding();
        let mut calibrator = Calibrator::new(device, matrix_encoder, &shape, step, &embedding)?;
        let mut qk_norms = Vec::new();
        let layers = Layers::load(shape.layers, |layer, role| -> Result<_> {
            let FloatLinear { weights, norm, biases, qk_norm } = network.linear(layer, role)?;
            if role == Role::Qkv {
                calibrator.begin_layer(&architecture, layer, qk_norm.clone())?;
                qk_norms.push(qk_norm);
            }
            let mut matrix = calibrator.encode(MatrixId::Layer(layer, role), &*weights, &norm, 0)?;
            matrix.biases = biases.into();
            Ok(calibrator.advance(role, &matrix)?)
        })?;
        let mut device = calibrator.into_device();
        for (layer, qk_norm) in qk_norms.into_iter().enumerate() {
            configure_layer(&mut device, layer, &architecture, layer, qk_norm)?;
        }
        layers.tune(&mut device)?;
        device.allocate_kv(KV_BLOCKS)?;
        Scorer::start(Causal { head: network.head()?, shape, embedding, layers, device }, encoder)
    }
}

struct Causal<D: Device> {
    shape: Shape,
    embedding: Embedding,
    head: Vec<Label>,
    layers: Layers<D::Matrix>,
    device: D,
}

impl<D: Device> Classifier for Causal<D> {
    fn max_tokens(&self) -> usize {
        MAX_TOKENS.min(self.shape.max_positions)
    }

    fn logits(&mut self, encoder: &TextEncoder, context: &Marked, replies: &[String]) -> Result<Vec<Vec<f32>>> {
        let sequence = |reply: &String| {
            let mut text = context.clone();
            text.push_template(" ");
            text.push_literal(reply);
            let mut tokens = encoder.encode(&text, true)?;
            tokens.retain(|&token| (token as usize) < self.shape.vocabulary);
            tokens.resize(tokens.len().clamp(1, self.max_tokens()), 0);
            Ok(tokens)
        };
        let sequences = replies.iter().map(sequence).collect::<Result<Vec<_>>>()?;
        let mut logits = Vec::new();
        for step in steps(&sequences) {
            logits.extend(self.run(&step)?);
        }
        Ok(logits)
    }
}

impl<D: Device> Causal<D> {
    fn run(&mut self, step: &Step) -> Result<Vec<Vec<f32>>> {
        let Shape { hidden, norm_epsilon, .. } = self.shape;
        let mut residual = vec![0.0; step.rows.len() * hidden];
        step.rows.iter().zip(residual.chunks_mut(hidden)).for_each(|(row, out)| (self.embedding)(row, out));
        self.device.write(Buffer::Residual, &residual)?;
        self.device.execute(step, false, |device| self.layers.forward(device, step))?;
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let logits = |state: &[f32]| {
            let rms = (dot(state, state) / hidden as f32 + norm_epsilon).sqrt();
            self.head.iter().map(|label| dot(state, &label.weights) / rms + label.bias).collect()
        };
        Ok(self.device.read(Buffer::Residual, step.outputs.len())?.chunks(hidden).map(logits).collect())
    }
}

/// Computes the whole blocks that all sequences start with once, then as many of their ends a step as fit.
fn steps(sequences: &[Vec<u32>]) -> Vec<Step> {
    let Some(first) = sequences.first() else { return Vec::new() };
    let in_common = |other: &Vec<u32>| first.iter().zip(&other[..other.len() - 1]).take_while(|(a, b)| a == b).count();
    let shared_blocks = sequences.iter().map(in_common).fold(usize::MAX, usize::min) / BLOCK_TOKENS;
    let shared = shared_blocks * BLOCK_TOKENS;
    let blocks: Vec<_> = (0..KV_BLOCKS as u32).map(BlockId).collect();
    let (shared_table, spare) = blocks.split_at(shared_blocks);

    let mut steps = Vec::new();
    let mut step = Step::default();
    let mut free = spare;
    if shared > 0 {
        step.push_prefill(&first[..shared], 0..shared, shared_table);
    }
    for tokens in sequences {
        if step.rows.len() + tokens.len() - shared > MAX_TOKENS || step.outputs.len() == STEP_REPLIES {
            steps.push(std::mem::take(&mut step));
            free = spare;
        }
        let own;
        (own, free) = free.split_at((tokens.len() - shared).div_ceil(BLOCK_TOKENS));
        let rows = step.push_prefill(tokens, shared..tokens.len(), &[shared_table, own].concat());
        step.push_output(rows.end - 1);
    }
    steps.push(step);
    steps
}
