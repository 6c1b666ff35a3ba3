//! An [`Architecture`] as manifests and shards spell it.
//!
//! Version 1 had no `layers`, so `shape` has a window and a rope for all of them.

use serde::{Deserialize, Serialize};

use crate::{Activation, Architecture, Layer, QueryScale, Role, Rotary, Shape};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredArchitecture {
    pub(crate) shape: StoredShape,
    #[serde(default)]
    pub(crate) layers: Vec<StoredLayer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoredShape {
    layers: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    vocabulary: usize,
    max_positions: usize,
    sliding_window: Option<usize>,
    norm_epsilon: f32,
    rope: StoredRope,
    tied_head: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredRope {
    theta: f32,
    scaling: Option<Scaling>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
enum Scaling {
    Linear { factor: f32 },
    Llama3 { factor: f32, low_turns: f32, high_turns: f32, original_positions: f32 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoredLayer {
    window: Option<usize>,
    rope: Option<Rotary>,
    query_scale: Option<QueryScale>,
    qk_norm: bool,
    biases: Vec<Role>,
    activation: StoredActivation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredActivation {
    Swiglu,
}

impl StoredArchitecture {
    pub fn of(architecture: &Architecture) -> Self {
        let shape = architecture.shape();
        let layers = architecture.layers();
        assert!(shape.activation == Activation::Swiglu, "the format has no other activation");
        let shape = StoredShape {
            layers: shape.layers,
            hidden: shape.hidden,
            intermediate: shape.intermediate,
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            head_dim: shape.head_dim,
            vocabulary: shape.vocabulary,
            max_positions: shape.max_positions,
            sliding_window: layers[0].window.filter(|_| layers.iter().all(|layer| layer.window == layers[0].window)),
            norm_epsilon: shape.norm_epsilon,
            rope: StoredRope::nearest(layers.iter().find_map(|layer| layer.rope)),
            tied_head: shape.tied_head,
        };
        let stored = |Layer { window, rope, query_scale, qk_norm, biases }| StoredLayer {
            window,
            rope,
            query_scale,
            qk_norm,
            biases,
            activation: StoredActivation::Swiglu,
        };
        Self { shape, layers: layers.iter().cloned().map(stored).collect() }
    }

    pub(crate) fn read(&self, format_version: u32) -> Result<Architecture, String> {
        let stored = &self.shape;
        let shape = Shape {
            layers: stored.layers,
            hidden: stored.hidden,
            intermediate: stored.intermediate,
            heads: stored.heads,
            kv_heads: stored.kv_heads,
            head_dim: stored.head_dim,
            vocabulary: stored.vocabulary,
            max_positions: stored.max_positions,
            norm_epsilon: stored.norm_epsilon,
            activation: Activation::Swiglu,
            tied_head: stored.tied_head,
        };
        shape.validate()?;
        let layers = if format_version < 2 && self.layers.is_empty() {
            vec![
                Layer { window: stored.sliding_window, rope: Some(stored.rope.rotary()), ..Layer::default() };
                shape.layers
            ]
        } else {
            let layer = |StoredLayer { window, rope, query_scale, qk_norm, biases, .. }| Layer {
                window,
                rope,
                query_scale,
                qk_norm,
                biases,
            };
            self.layers.iter().cloned().map(layer).collect()
        };
        Architecture::new(shape, layers)
    }
}

impl StoredRope {
    /// Version 1 had no YaRN, and no layer without rope.
    fn nearest(rope: Option<Rotary>) -> Self {
        match rope.unwrap_or(Rotary::Default { theta: 1e4 }) {
            Rotary::Default { theta } | Rotary::Yarn { theta, .. } => Self { theta, scaling: None },
            Rotary::Linear { theta, factor } => Self { theta, scaling: Some(Scaling::Linear { factor }) },
            Rotary::Llama3 { theta, factor, low_turns, high_turns, original_positions } => {
                Self { theta, scaling: Some(Scaling::Llama3 { factor, low_turns, high_turns, original_positions }) }
            }
        }
    }

    fn rotary(&self) -> Rotary {
        let theta = self.theta;
        match self.scaling {
            None => Rotary::Default { theta },
            Some(Scaling::Linear { factor }) => Rotary::Linear { theta, factor },
            Some(Scaling::Llama3 { factor, low_turns, high_turns, original_positions }) => {
                Rotary::Llama3 { theta, factor, low_turns, high_turns, original_positions }
            }
        }
    }
}
