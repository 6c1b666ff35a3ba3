//! Mistral and Ministral 8B: a sliding window, in every layer unless `layer_types` picks some.

use mkml_flywheel::Layer;
use serde_json::{Value, json};

use super::config::{Config, Result};
use super::family::Family;
use super::rope::RopeConfig;

pub(super) const MISTRAL: Family = Family { model_type: "mistral", class: "MistralForCausalLM", defaults, layer };
/// transformers loads a Mistral that has `layer_types` as this, so the two are one.
pub(super) const MINISTRAL: Family = Family { model_type: "ministral", class: "MinistralForCausalLM", ..MISTRAL };

fn defaults() -> Value {
    json!({
        "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 32_000, "max_position_embeddings": 131_072, "sliding_window": 4096,
    })
}

fn layer(config: &Config, index: usize) -> Result<Layer> {
    let rope = Some(RopeConfig::of(config)?.rotary()?);
    let window = if config.is_sliding(index)?.unwrap_or(true) { config.get("sliding_window")? } else { None };
    Ok(Layer { window, rope, ..Layer::default() })
}
