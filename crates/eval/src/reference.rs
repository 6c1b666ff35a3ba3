//! The decoder in f32 on candle. It holds one layer at a time, since 24B parameters in f32 are 94 GB.
//!
//! It follows the architecture as the devices do, and shares none of their arithmetic.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope;
use mkml_flywheel::{Activation, Layer, MatrixId, Operation, Role, Shape};
use mkml_loader::{Checkpoint, LinearTensors};

pub struct Reference {
    /// For each sequence, the residual stream after the last layer.
    states: Vec<Tensor>,
    head: Linear,
}

impl Reference {
    pub fn run(checkpoint: &Checkpoint, sequences: &[&[u32]], mut finished_layer: impl FnMut()) -> Result<Self> {
        let mut states = sequences.iter().map(|tokens| embed(checkpoint, tokens)).collect::<Result<Vec<_>>>()?;
        for (index, layer) in checkpoint.architecture().layers().iter().enumerate() {
            let weights = LayerWeights::load(checkpoint, index)?;
            for state in &mut states {
                *state = weights.forward(checkpoint.shape(), layer, state)?;
            }
            finished_layer();
        }
        Ok(Self { states, head: Linear::load(&checkpoint.weights.linear(MatrixId::Head), checkpoint.shape())? })
    }

    pub fn logits(&self, sequence: usize, rows: Range<usize>) -> Result<Vec<Vec<f32>>> {
        self.head.forward(&self.states[sequence].narrow(0, rows.start, rows.len())?)?[0].to_vec2()
    }
}

struct Linear {
    input_norm: Option<Tensor>,
    norm_epsilon: f32,
    weights: Vec<Tensor>,
    biases: Vec<Tensor>,
}

impl Linear {
    fn load(tensors: &LinearTensors, shape: &Shape) -> Result<Self> {
        Ok(Self {
            input_norm: tensors.input_norm.as_ref().map(load).transpose()?,
            norm_epsilon: shape.norm_epsilon,
            weights: tensors.weights.iter().map(load).collect::<Result<_>>()?,
            biases: tensors.biases.iter().map(load).collect::<Result<_>>()?,
        })
    }

    /// Gives an output for each of its projections.
    fn forward(&self, input: &Tensor) -> Result<Vec<Tensor>> {
        let input = match &self.input_norm {
            Some(norm) => rms_norm(input, norm, self.norm_epsilon)?,
            None => input.clone(),
        };
        let mut outputs = self.weights.iter().map(|weight| input.matmul(&weight.t()?)).collect::<Result<Vec<_>>>()?;
        for (output, bias) in outputs.iter_mut().zip(&self.biases) {
            *output = output.broadcast_add(bias)?;
        }
        Ok(outputs)
    }
}

struct LayerWeights {
    /// In the order of [`Role::LAYER`].
    linears: Vec<Linear>,
    query_norm: Option<Tensor>,
    key_norm: Option<Tensor>,
}

impl LayerWeights {
    fn load(checkpoint: &Checkpoint, index: usize) -> Result<Self> {
        let tensors = Role::LAYER.map(|role| checkpoint.weights.linear(MatrixId::Layer(index, role)));
        let qk_norm = tensors[Role::Qkv as usize].qk_norm.as_ref();
        Ok(Self {
            linears: tensors.iter().map(|linear| Linear::load(linear, checkpoint.shape())).collect::<Result<_>>()?,
            query_norm: qk_norm.map(|norm| load(&norm.query)).transpose()?,
            key_norm: qk_norm.map(|norm| load(&norm.key)).transpose()?,
        })
    }

    fn forward(&self, shape: &Shape, layer: &Layer, state: &Tensor) -> Result<Tensor> {
        let mut residual = state.clone();
        // What the last operation gave.
        let mut latest = Vec::new();
        for operation in Layer::OPERATIONS {
            latest = match *operation {
                Operation::Attention => vec![self.attend(shape, layer, &latest)?],
                Operation::Linear(role) if role.is_normed() => {
                    let outputs = self.linears[role as usize].forward(&residual)?;
                    if role == Role::GateUp { vec![activate(shape.activation, &outputs)?] } else { outputs }
                }
                Operation::Linear(role) => {
                    residual = residual.add(&self.linears[role as usize].forward(&latest[0])?[0])?;
                    Vec::new()
                }
            };
        }
        Ok(residual)
    }

    fn attend(&self, shape: &Shape, layer: &Layer, qkv: &[Tensor]) -> Result<Tensor> {
        let [queries, keys, values] = qkv else { bail!("attention takes three projections") };
        let tokens = queries.dim(0)?;
        let dim = shape.head_dim;
        let heads = |projected: &Tensor| projected.reshape((1, tokens, (), dim))?.transpose(1, 2)?.contiguous();
        let mut queries = prepare(shape, layer, heads(queries)?, self.query_norm.as_ref())?;
        let keys = prepare(shape, layer, heads(keys)?, self.key_norm.as_ref())?;
        if let Some(scale) = layer.query_scale {
            let scales = Tensor::from_iter((0..tokens as u32).map(|position| scale.at(position)), &Device::Cpu)?;
            queries = queries.broadcast_mul(&scales.unsqueeze(1)?)?;
        }

        let window = layer.window.unwrap_or(tokens);
        let mask =
            |query: usize, key: usize| if key <= query && query - key < window { 0.0 } else { f32::NEG_INFINITY };
        let mask = Tensor::from_iter((0..tokens * tokens).map(|at| mask(at / tokens, at % tokens)), &Device::Cpu)?;

        // The heads that share keys are stacked as further rows of queries.
        let queries = (queries / (dim as f64).sqrt())?.reshape((1, shape.kv_heads, (), dim))?;
        let scores = queries.matmul(&keys.t()?)?;
        let masked = scores.reshape(((), tokens * tokens))?.broadcast_add(&mask)?.reshape(scores.shape())?;
        let mixed = softmax_last_dim(&masked)?.matmul(&heads(values)?)?;
        mixed.reshape((shape.heads, tokens, dim))?.transpose(0, 1)?.reshape((tokens, shape.query_width()))
    }
}

/// Normalizes and turns queries or keys.
fn prepare(shape: &Shape, layer: &Layer, mut heads: Tensor, norm: Option<&Tensor>) -> Result<Tensor> {
    if let Some(norm) = norm {
        heads = rms_norm(&heads, norm, shape.norm_epsilon)?;
    }
    let Some(rotary) = layer.rope else { return Ok(heads) };
    let positions = Tensor::arange(0.0f32, heads.dim(2)? as f32, &Device::Cpu)?.unsqueeze(1)?;
    let angles = positions.broadcast_mul(&Tensor::new(rotary.frequencies(shape.head_dim), &Device::Cpu)?)?;
    rope(&heads, &angles.cos()?, &angles.sin()?)? * f64::from(rotary.attention_factor())
}

fn activate(activation: Activation, outputs: &[Tensor]) -> Result<Tensor> {
    match (activation, outputs) {
        (Activation::Swiglu, [gate, up]) => gate.silu()?.mul(up),
        _ => bail!("no checkpoint's layer has {activation:?} on {} projections", outputs.len()),
    }
}

fn load(tensor: &mkml_loader::Tensor) -> Result<Tensor> {
    let values = tensor.to_vec();
    tensor.release();
    Tensor::from_vec(values, tensor.dims(), &Device::Cpu)
}

fn embed(checkpoint: &Checkpoint, tokens: &[u32]) -> Result<Tensor> {
    let shape = checkpoint.shape();
    let mut values = vec![0.0; tokens.len() * shape.hidden];
    for (&token, out) in tokens.iter().zip(values.chunks_mut(shape.hidden)) {
        if token as usize >= shape.vocabulary {
            bail!("the text has token {token}, which the model lacks");
        }
        checkpoint.weights.embedding.read(token as usize, out);
    }
    Tensor::from_vec(values, (tokens.len(), shape.hidden), &Device::Cpu)
}
