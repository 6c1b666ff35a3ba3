//! Ministral 3 and Devstral Small 2: YaRN, and queries that grow with their position.

use mkml_flywheel::Layer;
use serde_json::{Value, json};

use super::config::{Config, Result};
use super::family::Family;
use super::rope::RopeConfig;

pub(super) const MINISTRAL_3: Family =
    Family { model_type: "ministral3", class: "Ministral3ForCausalLM", defaults, layer };

fn defaults() -> Value {
    json!({
        "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 34, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 131_072, "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        },
    })
}

fn layer(config: &Config, _index: usize) -> Result<Layer> {
    let rope = RopeConfig::of(config)?;
    let window = config.get("sliding_window")?;
    Ok(Layer { window, rope: Some(rope.rotary()?), query_scale: rope.query_scale()?, ..Layer::default() })
}
