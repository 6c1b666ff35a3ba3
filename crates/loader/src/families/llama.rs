//! Llama, which the other families vary: rope and SwiGLU in every layer.

use mkml_flywheel::{Layer, Role};
use serde_json::{Value, json};

use super::config::{Config, Result};
use super::family::Family;
use super::rope::RopeConfig;

pub(super) const LLAMA: Family = Family { model_type: "llama", class: "LlamaForCausalLM", defaults, layer };

fn defaults() -> Value {
    json!({})
}

pub(super) fn layer(config: &Config, _index: usize) -> Result<Layer> {
    let mut layer = Layer { rope: Some(RopeConfig::of(config)?.rotary()?), ..Layer::default() };
    if config.is_on("attention_bias")? {
        layer.biases.extend([Role::Qkv, Role::AttentionOut]);
    }
    if config.is_on("mlp_bias")? {
        layer.biases.extend([Role::GateUp, Role::Down]);
    }
    Ok(layer)
}
