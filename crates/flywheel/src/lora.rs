//! A fine-tune as low-rank changes to its base's weights.

use std::collections::BTreeMap;
use std::fmt;

use half::bf16;

use crate::{Role, Shape};

/// One of the checkpoint's matrices, of which a [`Role`] fuses up to three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Projection {
    Query,
    Key,
    Value,
    AttentionOut,
    Gate,
    Up,
    Down,
}

impl Projection {
    /// In the order in which the role fuses them.
    pub fn of(role: Role) -> &'static [Self] {
        match role {
            Role::Qkv => &[Self::Query, Self::Key, Self::Value],
            Role::AttentionOut => &[Self::AttentionOut],
            Role::GateUp => &[Self::Gate, Self::Up],
            Role::Down => &[Self::Down],
            Role::Head => &[],
        }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Role::LAYER.into_iter().flat_map(Self::of).copied()
    }

    /// The layer and projection of a module such as `layers.3.mlp.up_proj`.
    pub fn locate(module: &str) -> Option<(usize, Self)> {
        let (layer, name) = module.strip_prefix("layers.")?.split_once('.')?;
        Some((layer.parse().ok()?, Self::all().find(|projection| projection.to_string() == name)?))
    }

    pub fn role(self) -> Role {
        match self {
            Self::Query | Self::Key | Self::Value => Role::Qkv,
            Self::AttentionOut => Role::AttentionOut,
            Self::Gate | Self::Up => Role::GateUp,
            Self::Down => Role::Down,
        }
    }

    pub fn rows(self, shape: &Shape) -> usize {
        match self {
            Self::Query => shape.query_width(),
            Self::Key | Self::Value => shape.kv_width(),
            Self::Gate | Self::Up => shape.intermediate,
            Self::AttentionOut | Self::Down => shape.hidden,
        }
    }

    pub fn columns(self, shape: &Shape) -> usize {
        shape.columns(self.role())
    }
}

/// Its module's name within a layer of a checkpoint.
impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Query => "self_attn.q_proj",
            Self::Key => "self_attn.k_proj",
            Self::Value => "self_attn.v_proj",
            Self::AttentionOut => "self_attn.o_proj",
            Self::Gate => "mlp.gate_proj",
            Self::Up => "mlp.up_proj",
            Self::Down => "mlp.down_proj",
        })
    }
}

/// B·A, to add to a projection's weights as the checkpoint has them. PEFT's scaling is folded into B.
#[derive(Clone, Debug, PartialEq)]
pub struct LowRank {
    rank: usize,
    a: Vec<bf16>,
    b: Vec<bf16>,
}

impl LowRank {
    /// A is rank × columns and B is rows × rank, both by rows.
    pub fn new(rank: usize, a: Vec<bf16>, b: Vec<bf16>) -> Self {
        Self { rank, a, b }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn a(&self) -> &[bf16] {
        &self.a
    }

    pub fn b(&self) -> &[bf16] {
        &self.b
    }
}

/// The projections that it leaves out stay as the base has them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lora {
    updates: BTreeMap<(usize, Projection), LowRank>,
}

impl Lora {
    pub fn insert(&mut self, layer: usize, projection: Projection, update: LowRank) {
        self.updates.insert((layer, projection), update);
    }

    pub fn get(&self, layer: usize, projection: Projection) -> Option<&LowRank> {
        self.updates.get(&(layer, projection))
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, Projection, &LowRank)> {
        self.updates.iter().map(|(&(layer, projection), update)| (layer, projection, update))
    }

    pub fn max_rank(&self) -> usize {
        self.updates.values().map(LowRank::rank).max().unwrap_or(0)
    }

    /// Says why it cannot be added to a model of this shape. Kernels rely on this.
    pub fn validate(&self, shape: &Shape) -> Result<(), String> {
        for (layer, projection, LowRank { rank, a, b }) in self.iter() {
            let name = format!("model.layers.{layer}.{projection}");
            let rows = projection.rows(shape);
            let columns = projection.columns(shape);
            if layer >= shape.layers {
                return Err(format!("it changes {name}, and the base has {} layers", shape.layers));
            }
            if *rank == 0 || a.len() != rank * columns || b.len() != rank * rows {
                return Err(format!("its factors of {name} do not make the base's {rows} × {columns} matrix"));
            }
            if !a.iter().chain(b).all(|value| value.is_finite()) {
                return Err(format!("its factors of {name} hold NaN or infinity"));
            }
        }
        Ok(())
    }
}
