//! `GPT2ForSequenceClassification`, rewritten for a decoder that has only RMSNorm.
//!
//! All that is added to the residual stream is centred first, so the stream's RMS is its standard deviation and
//! LayerNorm needs no mean. A norm's bias goes into that of the matrix after it.

use std::collections::HashMap;

use mkml_flywheel::{Activation, Architecture, Layer, Role, Shape};
use mkml_loader::{Source, Tensor, Tensors};
use mkml_model::encode::FloatRows;
use mkml_model::random;
use serde::Deserialize;

use crate::causal::{Blueprint, Embedding, FloatLinear, Label, Network};
use crate::classifier::{REWARD_LABELS, Reading, label_count};
use crate::{Error, Result};

const SCORE: &str = "score.weight";

#[derive(Deserialize)]
struct Config {
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
    n_inner: Option<usize>,
    n_positions: usize,
    vocab_size: usize,
    layer_norm_epsilon: Option<f32>,
    activation_function: Option<String>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
}

fn shape(source: &Source) -> Result<Shape> {
    let config: Config = source.config()?;
    let is_tanh_gelu = |name: &str| ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"].contains(&name);
    let refusals = [
        ("activation_function other than gelu_new", !config.activation_function.as_deref().is_none_or(is_tanh_gelu)),
        ("scale_attn_weights false", config.scale_attn_weights == Some(false)),
        ("scale_attn_by_inverse_layer_idx", config.scale_attn_by_inverse_layer_idx == Some(true)),
    ];
    if let Some((setting, _)) = refusals.into_iter().find(|(_, present)| *present) {
        return Err(Error::Unsupported(format!("{setting} is not supported")));
    }
    let shape = Shape {
        layers: config.n_layer,
        hidden: config.n_embd,
        intermediate: config.n_inner.unwrap_or(config.n_embd.saturating_mul(4)),
        heads: config.n_head,
        kv_heads: config.n_head,
        head_dim: config.n_embd / config.n_head.max(1),
        vocabulary: config.vocab_size,
        max_positions: config.n_positions,
        norm_epsilon: config.layer_norm_epsilon.unwrap_or(1e-5),
        activation: Activation::Gelu,
        tied_head: false,
    };
    shape.validate().map(|()| shape).map_err(Error::Unsupported)
}

/// A role's module, and the norm before it.
fn modules(role: Role) -> (&'static str, Option<&'static str>) {
    match role {
        Role::Qkv => ("attn.c_attn", Some("ln_1")),
        Role::AttentionOut => ("attn.c_proj", None),
        Role::GateUp => ("mlp.c_fc", Some("ln_2")),
        _ => ("mlp.c_proj", None),
    }
}

/// Every tensor's name and dimensions.
fn inventory(shape: &Shape, labels: usize) -> Vec<(String, Vec<usize>)> {
    let module = |name: String, dims: Vec<usize>| {
        [(format!("{name}.bias"), vec![dims[dims.len() - 1]]), (format!("{name}.weight"), dims)]
    };
    let tables = [("wte.weight", shape.vocabulary), ("wpe.weight", shape.max_positions), (SCORE, labels)];
    let mut tensors: Vec<_> = tables.map(|(name, rows)| (name.into(), vec![rows, shape.hidden])).into();
    tensors.extend(module("ln_f".into(), vec![shape.hidden]));
    for (layer, role) in (0..shape.layers).flat_map(|layer| Role::LAYER.map(|role| (layer, role))) {
        let (matrix, norm) = modules(role);
        tensors.extend(module(format!("h.{layer}.{matrix}"), vec![shape.columns(role), shape.rows(role)]));
        tensors.extend(norm.into_iter().flat_map(|norm| module(format!("h.{layer}.{norm}"), vec![shape.hidden])));
    }
    tensors
}

pub(crate) fn stored(source: &Source) -> Result<Blueprint> {
    let reading = Reading::of(source)?;
    let shape = shape(source)?;
    let mut tensors = Tensors::open(source)?;
    let wanted = inventory(&shape, label_count(tensors.get(SCORE), SCORE, REWARD_LABELS)?).into_iter();
    let taken = wanted
        .map(|(name, dims)| Ok((name.clone(), tensors.take(&name, &dims)?)))
        .collect::<Result<HashMap<_, Tensor>>>()?;
    // Older checkpoints store the causal mask.
    tensors.finish(|name| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"))?;
    Ok(blueprint(shape, reading, move |name| {
        let values = taken[name].to_vec();
        taken[name].release();
        values
    }))
}

pub(crate) fn random(source: &Source, reading: Reading) -> Result<Blueprint> {
    let shape = Shape { vocabulary: reading.encoder.vocabulary_size(), ..shape(source)? };
    let sizes: HashMap<_, _> = inventory(&shape, 1).into_iter().collect();
    Ok(blueprint(shape, reading, move |name| {
        random::floats(&mut fastrand::Rng::with_seed(1), sizes[name].iter().product(), 0.1)
    }))
}

fn blueprint(shape: Shape, reading: Reading, read: impl Fn(&str) -> Vec<f32> + Send + 'static) -> Blueprint {
    let layer = Layer { biases: Role::LAYER.into(), ..Layer::default() };
    Blueprint::new(Architecture::uniform(shape.clone(), layer), Box::new(Gpt2 { shape, read }), reading)
}

fn centre(values: &mut [f32]) {
    let mean = values.iter().sum::<f32>() / values.len() as f32;
    values.iter_mut().for_each(|value| *value -= mean);
}

struct Gpt2<Read> {
    shape: Shape,
    read: Read,
}

impl<Read: Fn(&str) -> Vec<f32> + Send> Gpt2<Read> {
    fn weight_and_bias(&self, module: &str) -> [Vec<f32>; 2] {
        ["weight", "bias"].map(|part| (self.read)(&format!("{module}.{part}")))
    }
}

impl<Read: Fn(&str) -> Vec<f32> + Send> Network for Gpt2<Read> {
    fn embedding(&self) -> Embedding {
        let hidden = self.shape.hidden;
        let [mut tokens, mut positions] = ["wte.weight", "wpe.weight"].map(&self.read);
        tokens.chunks_mut(hidden).chain(positions.chunks_mut(hidden)).for_each(centre);
        Box::new(move |row, out| {
            let token = &tokens[row.token as usize * hidden..];
            let position = &positions[row.position as usize * hidden..];
            out.iter_mut().zip(token.iter().zip(position)).for_each(|(out, (token, position))| *out = token + position);
        })
    }

    fn linear(&self, layer: usize, role: Role) -> Result<FloatLinear<'_>> {
        let (matrix, norm) = modules(role);
        let rows = self.shape.rows(role);
        let [mut by_column, mut biases] = self.weight_and_bias(&format!("h.{layer}.{matrix}"));
        let norm = if let Some(norm) = norm {
            let [gains, shifts] = self.weight_and_bias(&format!("h.{layer}.{norm}"));
            for (column, shift) in by_column.chunks(rows).zip(shifts) {
                biases.iter_mut().zip(column).for_each(|(bias, weight)| *bias += shift * weight);
            }
            gains
        } else {
            by_column.chunks_mut(rows).chain([&mut biases[..]]).for_each(centre);
            vec![1.0; self.shape.columns(role)]
        };
        Ok(FloatLinear { weights: Box::new(Conv1d { by_column, rows }), norm, biases, qk_norm: None })
    }

    fn head(&self) -> Result<Vec<Label>> {
        let [gains, shifts] = self.weight_and_bias("ln_f");
        let times = |row: &[f32], factors: &[f32]| row.iter().zip(factors).map(|(a, b)| a * b).collect::<Vec<_>>();
        let label = |row| Label { weights: times(row, &gains), bias: times(row, &shifts).iter().sum() };
        Ok((self.read)(SCORE).chunks(self.shape.hidden).map(label).collect())
    }

    /// With one pass, a score is now and then off by much of the scores' range. No one matrix is the cause.
    fn needs_second_passes(&self) -> bool {
        true
    }
}

/// GPT-2 stores its matrices transposed.
struct Conv1d {
    by_column: Vec<f32>,
    rows: usize,
}

impl FloatRows for Conv1d {
    fn rows(&self) -> usize {
        self.rows
    }

    fn columns(&self) -> usize {
        self.by_column.len() / self.rows
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        out.iter_mut().zip(self.by_column[row..].iter().step_by(self.rows)).for_each(|(out, &value)| *out = value);
    }
}
