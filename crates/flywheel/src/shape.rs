//! The sizes of a decoder.

use crate::Role;
use crate::layout::{HADAMARD, MAX_COLUMNS, ROW_MULTIPLE};

/// What all of a decoder's layers share, and what sizes its matrices and buffers.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub activation: Activation,
    /// Whether the output head doubles as the embedding table.
    pub tied_head: bool,
}

/// The MLP's activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// SiLU(gate) × up. The gate doubles the rows of the MLP's first matrix.
    Swiglu,
    /// The tanh form, with no gate. Only reward models have it, and they are never stored.
    Gelu,
}

impl Shape {
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    pub fn heads_per_kv(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Stored rows of a matrix, padding included.
    pub fn rows(&self, role: Role) -> usize {
        match role {
            Role::Qkv => self.query_width() + 2 * self.kv_width(),
            Role::GateUp if self.activation == Activation::Gelu => self.intermediate,
            Role::GateUp => 2 * self.intermediate,
            Role::AttentionOut | Role::Down => self.hidden,
            Role::Head => self.vocabulary.next_multiple_of(ROW_MULTIPLE),
        }
    }

    pub fn columns(&self, role: Role) -> usize {
        match role {
            Role::Qkv | Role::GateUp | Role::Head => self.hidden,
            Role::AttentionOut => self.query_width(),
            Role::Down => self.intermediate,
        }
    }

    /// Weights in the original checkpoint, norms included.
    pub fn parameters(&self) -> usize {
        let layer: usize = Role::LAYER.iter().map(|&role| self.rows(role) * self.columns(role)).sum();
        let tables = if self.tied_head { 1 } else { 2 };
        self.layers * (layer + 2 * self.hidden) + (tables * self.vocabulary + 1) * self.hidden
    }

    /// Says why the kernels cannot run this shape, in the words of `config.json`.
    pub fn validate(&self) -> Result<(), String> {
        let counts = [
            ("num_hidden_layers", self.layers, 1 << 12),
            ("num_attention_heads", self.heads, 1 << 10),
            ("num_key_value_heads", self.kv_heads, 1 << 10),
            ("vocab_size", self.vocabulary, 1 << 22),
            ("max_position_embeddings", self.max_positions, i32::MAX as usize),
        ];
        if let Some((name, value, most)) = counts.into_iter().find(|(_, value, most)| !(1..=*most).contains(value)) {
            return Err(format!("{name} is {value}, and must be from 1 to {most}"));
        }
        if ![64, 128].contains(&self.head_dim) {
            return Err(format!("head_dim is {}, and must be 64 or 128", self.head_dim));
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err("num_attention_heads must be a multiple of num_key_value_heads".into());
        }
        let widths = [
            ("hidden_size", self.hidden),
            ("intermediate_size", self.intermediate),
            ("num_attention_heads × head_dim", self.query_width()),
        ];
        for (name, width) in widths {
            if !width.is_multiple_of(HADAMARD) || !(1..=MAX_COLUMNS).contains(&width) {
                return Err(format!("{name} is {width}, and must be a multiple of {HADAMARD} up to {MAX_COLUMNS}"));
            }
        }
        if !self.norm_epsilon.is_normal() || self.norm_epsilon < 0.0 {
            return Err(format!("rms_norm_eps is {}, and must be positive", self.norm_epsilon));
        }
        Ok(())
    }
}
