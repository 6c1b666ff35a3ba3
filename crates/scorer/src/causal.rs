//! A decoder with a classifier's head, on a device. It scores a context and its reply at their last token.
//!
//! The layers are quantized to s0 as they load. Embeddings and the head are small jobs, and stay on the host in f32.

use mkml_flywheel::{Architecture, MatrixId, QkNorm, Role, Shape};
use mkml_loader::{PromptText, TextEncoder};
use mkml_model::encode::{FloatRows, MatrixQuantizer};
use mkml_model::{BLOCK_TOKENS, BlockId, Buffer, Capacity, Device, Layers, Row, Step, configure_layer};
use mkml_quantizer::{Calibrator, Windows, encode_second_pass};

use crate::classifier::{Classifier, Reading};
use crate::scorer::Duty;
use crate::{Context, Result, Scorer};

/// A longer sequence loses the end of its reply.
const MAX_TOKENS: usize = 4096;
const STEP_ROWS: usize = 1024;
const STEP_REPLIES: usize = 64;

/// Writes a row's place in the residual stream. It holds no file, since it serves for as long as the server runs.
pub(crate) type Embedding = Box<dyn Fn(&Row, &mut [f32]) + Send>;

/// The unquantized weights, which are dropped once they are loaded.
pub(crate) trait Network: Send {
    fn embedding(&self) -> Embedding;

    fn linear(&self, layer: usize, role: Role) -> Result<FloatLinear<'_>>;

    /// From the RMS-normalized residual stream to the labels.
    fn head(&self) -> Result<Vec<Label>>;

    /// Whether every matrix gets a second pass, which doubles its bytes and its time.
    fn needs_second_passes(&self) -> bool {
        false
    }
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
    /// What the device must be built for, with [`Blueprint::capacity`].
    pub architecture: Architecture,
    network: Box<dyn Network>,
    reading: Reading,
}

impl Blueprint {
    pub(crate) fn new(architecture: Architecture, network: Box<dyn Network>, reading: Reading) -> Self {
        Self { architecture, network, reading }
    }

    pub fn capacity(&self) -> Capacity {
        Capacity { rows: STEP_ROWS, outputs: 1, context: max_tokens(self.architecture.shape()).max(STEP_ROWS) }
    }

    pub fn load<D: Device + 'static>(self, device: D, matrix_encoder: Box<dyn MatrixQuantizer<D>>) -> Result<Scorer> {
        let Self { architecture, network, reading } = self;
        let shape = architecture.shape().clone();
        let step = Windows { count: 4, tokens: STEP_ROWS / 4 }.cut(mkml_quantizer::TEXT, &reading.encoder, &shape)?;
        let embedding = network.embedding();
        let mut calibrator = Calibrator::new(device, matrix_encoder, &shape, step, &embedding)?;
        let mut qk_norms = Vec::new();
        let layers = Layers::load(shape.layers, |layer, role| -> Result<_> {
            let FloatLinear { weights, norm, biases, qk_norm } = network.linear(layer, role)?;
            if role == Role::Qkv {
                calibrator.begin_layer(&architecture.layers()[layer], qk_norm.clone())?;
                qk_norms.push(qk_norm);
            }
            let mut matrix = calibrator.encode(MatrixId::Layer(layer, role), &*weights, &norm, 0)?;
            matrix.biases = biases.into();
            matrix.second_pass = network.needs_second_passes().then(|| encode_second_pass(&*weights, &matrix));
            Ok(calibrator.advance(role, &matrix)?)
        })?;
        let mut device = calibrator.into_device();
        for (layer, qk_norm) in qk_norms.into_iter().enumerate() {
            configure_layer(&mut device, layer, &architecture.layers()[layer], qk_norm)?;
        }
        layers.tune(&mut device)?;
        device.allocate_kv(kv_blocks(&shape))?;
        let causal = Causal { head: network.head()?, pad_token: reading.pad_token, shape, embedding, layers, device };
        Scorer::start(Box::new(causal), reading, Duty::Reward)
    }
}

fn max_tokens(shape: &Shape) -> usize {
    MAX_TOKENS.min(shape.max_positions)
}

/// The longest sequence, one step's rows, and a partial block for each of the step's replies.
fn kv_blocks(shape: &Shape) -> usize {
    (max_tokens(shape) + STEP_ROWS).div_ceil(BLOCK_TOKENS) + STEP_REPLIES
}

struct Causal<D: Device> {
    shape: Shape,
    embedding: Embedding,
    head: Vec<Label>,
    pad_token: Option<u32>,
    layers: Layers<D::Matrix>,
    device: D,
}

impl<D: Device> Classifier for Causal<D> {
    fn max_tokens(&self) -> usize {
        max_tokens(&self.shape)
    }

    fn logits(&mut self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>> {
        let sequence = |reply: &String| {
            let mut tokens = match context {
                Context::Text(text) => self.continued(encoder, text, reply)?,
                Context::Chat(chat) => chat.ids(encoder, reply, self.max_tokens())?,
            };
            tokens.retain(|&token| (token as usize) < self.shape.vocabulary);
            let last = tokens.iter().rposition(|&token| Some(token) != self.pad_token);
            tokens.resize(last.map_or(1, |last| last + 1), 0);
            Ok(tokens)
        };
        let sequences = replies.iter().map(sequence).collect::<Result<Vec<_>>>()?;
        let mut logits = Vec::new();
        for step in steps(&sequences, kv_blocks(&self.shape)) {
            logits.extend(self.run(&step)?);
        }
        Ok(logits)
    }
}

impl<D: Device> Causal<D> {
    /// The text, a space and the reply, as the model's tokenizer gives them.
    fn continued(&self, encoder: &TextEncoder, text: &PromptText, reply: &str) -> Result<Vec<u32>> {
        let mut text = text.clone();
        text.push_template(" ");
        text.push_literal(reply.trim());
        let mut tokens = encoder.encode(&text, true)?;
        tokens.truncate(self.max_tokens().saturating_sub(encoder.appended().len()));
        tokens.extend(encoder.appended());
        Ok(tokens)
    }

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
fn steps(sequences: &[Vec<u32>], kv_blocks: usize) -> Vec<Step> {
    let Some(first) = sequences.first() else { return Vec::new() };
    let in_common = |other: &Vec<u32>| first.iter().zip(&other[..other.len() - 1]).take_while(|(a, b)| a == b).count();
    let shared_blocks = sequences.iter().map(in_common).fold(usize::MAX, usize::min) / BLOCK_TOKENS;
    let shared = shared_blocks * BLOCK_TOKENS;
    let blocks: Vec<_> = (0..kv_blocks as u32).map(BlockId).collect();
    let (shared_table, spare) = blocks.split_at(shared_blocks);

    let mut steps = vec![Step::default()];
    prefill(&mut steps, &first[..shared], 0, shared_table);
    let mut free = spare;
    for tokens in sequences {
        let step = steps.last().expect("there is always one");
        let is_full = step.rows.len() + tokens.len() - shared > STEP_ROWS || step.outputs.len() == STEP_REPLIES;
        if is_full && !step.rows.is_empty() {
            steps.push(Step::default());
            free = spare;
        }
        let own;
        (own, free) = free.split_at((tokens.len() - shared).div_ceil(BLOCK_TOKENS));
        prefill(&mut steps, tokens, shared, &[shared_table, own].concat());
        let step = steps.last_mut().expect("there is always one");
        step.push_output(step.rows.len() - 1);
    }
    steps
}

/// Adds a sequence's tokens from `start` on to the last step, and to new ones once that is full.
fn prefill(steps: &mut Vec<Step>, tokens: &[u32], mut start: usize, table: &[BlockId]) {
    while start < tokens.len() {
        if steps.last().is_some_and(|step| step.rows.len() == STEP_ROWS) {
            steps.push(Step::default());
        }
        let step = steps.last_mut().expect("there is always one");
        let end = tokens.len().min(start + STEP_ROWS - step.rows.len());
        step.push_prefill(tokens, start..end, table);
        start = end;
    }
}
