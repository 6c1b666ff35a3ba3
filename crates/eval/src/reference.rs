//! The decoder in f32 on candle. It holds one layer at a time, since 24B parameters in f32 are 94 GB.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope;
use mkml_flywheel::Shape;
use mkml_loader::{Checkpoint, Part};

pub struct Reference {
    /// For each sequence, what reaches the head.
    states: Vec<Tensor>,
    head: Tensor,
}

impl Reference {
    pub fn run(checkpoint: &Checkpoint, sequences: &[&[u32]], mut finished_layer: impl FnMut()) -> Result<Self> {
        let Checkpoint { shape, weights, .. } = checkpoint;
        let mut states = sequences.iter().map(|tokens| embed(checkpoint, tokens)).collect::<Result<Vec<_>>>()?;
        for layer in 0..shape.layers {
            let part = |part| load(weights.part(layer, part));
            let (norm, out) = (part(Part::AttentionNorm)?, part(Part::AttentionOut)?);
            let projections = [part(Part::Query)?, part(Part::Key)?, part(Part::Value)?];
            for state in &mut states {
                let attended = attend(shape, &rms_norm(state, &norm, shape.norm_epsilon)?, &projections)?;
                *state = state.add(&linear(&attended, &out)?)?;
            }
            let (norm, gate, up, down) = (part(Part::MlpNorm)?, part(Part::Gate)?, part(Part::Up)?, part(Part::Down)?);
            for state in &mut states {
                let input = rms_norm(state, &norm, shape.norm_epsilon)?;
                *state = state.add(&linear(&linear(&input, &gate)?.silu()?.mul(&linear(&input, &up)?)?, &down)?)?;
            }
            finished_layer();
        }
        let norm = load(&weights.final_norm)?;
        let states = states.iter().map(|state| rms_norm(state, &norm, shape.norm_epsilon)).collect::<Result<_>>()?;
        Ok(Self { states, head: load(&weights.head)? })
    }

    pub fn logits(&self, sequence: usize, rows: Range<usize>) -> Result<Vec<Vec<f32>>> {
        linear(&self.states[sequence].narrow(0, rows.start, rows.len())?, &self.head)?.to_vec2()
    }
}

fn load(tensor: &mkml_loader::Tensor) -> Result<Tensor> {
    let values = tensor.to_vec();
    tensor.release();
    Tensor::from_vec(values, tensor.dims(), &Device::Cpu)
}

fn linear(input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    input.matmul(&weight.t()?)
}

fn embed(Checkpoint { shape, weights, .. }: &Checkpoint, tokens: &[u32]) -> Result<Tensor> {
    let mut values = vec![0.0; tokens.len() * shape.hidden];
    for (&token, out) in tokens.iter().zip(values.chunks_mut(shape.hidden)) {
        if token as usize >= shape.vocabulary {
            bail!("the text has token {token}, which the model lacks");
        }
        weights.embedding.read(token as usize, out);
    }
    Tensor::from_vec(values, (tokens.len(), shape.hidden), &Device::Cpu)
}

fn attend(shape: &Shape, input: &Tensor, [query, key, value]: &[Tensor; 3]) -> Result<Tensor> {
    let (tokens, dim) = (input.dim(0)?, shape.head_dim);
    let positions = Tensor::arange(0.0f32, tokens as f32, &Device::Cpu)?.unsqueeze(1)?;
    let angles = positions.broadcast_mul(&Tensor::new(shape.rope_frequencies(), &Device::Cpu)?)?;
    let heads = |weight| linear(input, weight)?.reshape((1, tokens, (), dim))?.transpose(1, 2)?.contiguous();
    let turned = |weight| rope(&heads(weight)?, &angles.cos()?, &angles.sin()?);

    let window = shape.sliding_window.unwrap_or(tokens);
    let mask = |query: usize, key: usize| if key <= query && query - key < window { 0.0 } else { f32::NEG_INFINITY };
    let mask = Tensor::from_iter((0..tokens * tokens).map(|at| mask(at / tokens, at % tokens)), &Device::Cpu)?;

    // The heads that share keys are stacked as further rows of queries.
    let queries = (turned(query)? / (dim as f64).sqrt())?.reshape((1, shape.kv_heads, (), dim))?;
    let scores = queries.matmul(&turned(key)?.t()?)?;
    let masked = scores.reshape(((), tokens * tokens))?.broadcast_add(&mask)?.reshape(scores.shape())?;
    let mixed = softmax_last_dim(&masked)?.matmul(&heads(value)?)?;
    mixed.reshape((shape.heads, tokens, dim))?.transpose(0, 1)?.reshape((tokens, shape.query_width()))
}
