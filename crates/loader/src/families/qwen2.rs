//! Qwen2 and Qwen2.5: biases on queries, keys and values, and optionally a window in the later layers.

use mkml_flywheel::{Layer, Role};
use serde_json::{Value, json};

use super::config::{Config, Result};
use super::family::Family;
use super::rope::RopeConfig;

pub(super) const QWEN_2: Family = Family { model_type: "qwen2", class: "Qwen2ForCausalLM", defaults, layer };

pub(super) fn defaults() -> Value {
    json!({
        "hidden_size": 4096, "intermediate_size": 22_016, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 32, "vocab_size": 151_936, "max_position_embeddings": 32_768, "sliding_window": 4096,
        "max_window_layers": 28,
    })
}

fn layer(config: &Config, index: usize) -> Result<Layer> {
    let rope = Some(RopeConfig::of(config)?.rotary()?);
    Ok(Layer { window: window(config, index)?, rope, biases: vec![Role::Qkv], ..Layer::default() })
}

pub(super) fn window(config: &Config, index: usize) -> Result<Option<usize>> {
    if !config.is_on("use_sliding_window")? {
        return Ok(None);
    }
    let is_sliding = match config.is_sliding(index)? {
        Some(is_sliding) => is_sliding,
        None => index >= config.require("max_window_layers")?,
    };
    if is_sliding { config.get("sliding_window") } else { Ok(None) }
}
