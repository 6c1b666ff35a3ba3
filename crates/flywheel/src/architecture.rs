//! What each layer of a decoder computes. Everything that runs a model follows this description.

use serde::{Deserialize, Serialize};

use crate::{Activation, Role, Rotary, Shape};

/// A decoder: its sizes, and a description of each layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    shape: Shape,
    layers: Vec<Layer>,
}

/// Attention and then an MLP, each of which reads the normalized residual stream and adds to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layer {
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub rope: Option<Rotary>,
    pub query_scale: Option<QueryScale>,
    /// Whether each head's query and key are RMS-normalized before rope.
    pub qk_norm: bool,
    /// The matrices that have a bias.
    pub biases: Vec<Role>,
}

/// Llama 4's attention temperature, which keeps attention sharp in long contexts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QueryScale {
    pub beta: f32,
    /// The scale rises after each run of this many positions.
    pub period: u32,
}

/// A part of a layer's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A matrix, with the norm before it and the bias, activation or residual add after it.
    Linear(Role),
    /// The norms of queries and keys, rope, the query scale, and attention itself.
    Attention,
}

impl Architecture {
    /// Says why the kernels cannot run it, in the words of `config.json`.
    pub fn new(shape: Shape, layers: Vec<Layer>) -> Result<Self, String> {
        shape.validate()?;
        if layers.len() != shape.layers {
            return Err(format!("num_hidden_layers is {}, but {} are described", shape.layers, layers.len()));
        }
        layers.iter().try_for_each(|layer| layer.validate(&shape))?;
        Ok(Self { shape, layers })
    }

    /// A model whose layers are all alike.
    pub fn uniform(shape: Shape, layer: Layer) -> Self {
        Self { layers: vec![layer; shape.layers], shape }
    }

    /// Mistral-Small-24B, the model that the kernels are tuned for.
    pub fn mistral_small() -> Self {
        let shape = Shape {
            layers: 40,
            hidden: 5120,
            intermediate: 32_768,
            heads: 32,
            kv_heads: 8,
            head_dim: 128,
            vocabulary: 131_072,
            max_positions: 32_768,
            norm_epsilon: 1e-5,
            activation: Activation::Swiglu,
            tied_head: false,
        };
        Self::uniform(shape, Layer { rope: Some(Rotary::Default { theta: 1e8 }), ..Layer::default() })
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The same kind of model with other sizes. Further layers repeat the first ones.
    pub fn resized(&self, resize: impl FnOnce(Shape) -> Shape) -> Self {
        let shape = resize(self.shape.clone());
        Self { layers: self.layers.iter().cycle().take(shape.layers).cloned().collect(), shape }
    }

    /// The first layer alone, for a device on which the layers take turns.
    pub fn with_one_layer(&self) -> Self {
        self.resized(|shape| Shape { layers: 1, ..shape })
    }

    /// Weights in the original checkpoint, with norms and biases.
    pub fn parameters(&self) -> usize {
        let beyond_shape = |layer: &Layer| {
            let biases: usize = layer.biases.iter().map(|&role| self.shape.rows(role)).sum();
            biases + if layer.qk_norm { 2 * self.shape.head_dim } else { 0 }
        };
        self.shape.parameters() + self.layers.iter().map(beyond_shape).sum::<usize>()
    }
}

impl Layer {
    /// In the order in which they run.
    pub const OPERATIONS: &[Operation] = &[
        Operation::Linear(Role::Qkv),
        Operation::Attention,
        Operation::Linear(Role::AttentionOut),
        Operation::Linear(Role::GateUp),
        Operation::Linear(Role::Down),
    ];

    pub fn has_bias(&self, role: Role) -> bool {
        self.biases.contains(&role)
    }

    /// Says why the kernels cannot run it in a model of this shape, in the words of `config.json`.
    pub fn validate(&self, shape: &Shape) -> Result<(), String> {
        if let Some(window) = self.window
            && !(1..=i32::MAX as usize).contains(&window)
        {
            return Err(format!("sliding_window is {window}, and must be from 1 to {}", i32::MAX));
        }
        if let Some(rope) = self.rope {
            rope.validate(shape.head_dim)?;
        }
        if let Some(QueryScale { beta, period }) = self.query_scale
            && (!beta.is_finite() || period == 0)
        {
            return Err("llama_4_scaling_beta must be finite, and original_max_position_embeddings positive".into());
        }
        if self.has_bias(Role::Head) {
            return Err("a layer has no head to give a bias to".into());
        }
        Ok(())
    }
}

impl QueryScale {
    pub fn new(beta: f32, period: u32) -> Self {
        Self { beta, period }
    }

    /// What the query at a position is multiplied by.
    pub fn at(&self, position: u32) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}
