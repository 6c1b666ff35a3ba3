//! Dense Qwen3: a norm on each head's queries and keys, and Qwen2's windows.

use mkml_flywheel::{Layer, Role};
use serde_json::Value;

use super::config::{Config, Result};
use super::family::Family;
use super::qwen2;
use super::rope::RopeConfig;

pub(super) const QWEN_3: Family = Family { model_type: "qwen3", class: "Qwen3ForCausalLM", defaults, layer };

fn defaults() -> Value {
    let mut defaults = qwen2::defaults();
    defaults["head_dim"] = 128.into();
    defaults
}

fn layer(config: &Config, index: usize) -> Result<Layer> {
    let rope = Some(RopeConfig::of(config)?.rotary()?);
    let biases = if config.is_on("attention_bias")? { vec![Role::Qkv, Role::AttentionOut] } else { Vec::new() };
    Ok(Layer { window: qwen2::window(config, index)?, rope, qk_norm: true, biases, ..Layer::default() })
}
