//! `config.json`, as any version of transformers writes it. What changes the maths is implemented or refused by name.

use std::path::Path;

use mkml_flywheel::{Family, Rope, RopeScaling, Shape};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Error, Result};

const ARCHITECTURES: [(&str, &str); 3] = [
    ("MistralForCausalLM", "mistral"),
    ("LlamaForCausalLM", "llama"),
    ("Mistral3ForConditionalGeneration", "mistral3"),
];

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    sliding_window: Option<usize>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
    partial_rotary_factor: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    layer_types: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

#[derive(Default, Deserialize)]
struct RopeConfig {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

pub(crate) fn read(keys: Map<String, Value>, path: &Path) -> Result<Shape> {
    let read = |mut keys: Map<String, Value>| {
        let mut family = family(&keys)?;
        if family == "mistral3" {
            keys = text_config(keys);
            family = self::family(&keys)?;
        }
        // Null and absent differ: only an absent key takes the family's default.
        let mut complete = if family == "mistral" { mistral_defaults() } else { Map::new() };
        complete.extend(keys);
        shape(serde_path_to_error::deserialize(Value::Object(complete)).map_err(|e| e.to_string())?, family)
    };
    read(keys).map_err(|problem| Error::invalid(path, problem))
}

fn family(keys: &Map<String, Value>) -> std::result::Result<&'static str, String> {
    let architecture = keys.get("architectures").and_then(|names| names[0].as_str());
    let name = architecture.or(keys.get("model_type").and_then(Value::as_str));
    let name = name.ok_or("it names neither architectures nor model_type")?;
    let known = ARCHITECTURES.into_iter().find(|&(architecture, family)| [architecture, family].contains(&name));
    known.map(|(_, family)| family).ok_or_else(|| {
        format!("architecture {name} is not supported. Choose a {}", ARCHITECTURES.map(|(name, _)| name).join(" or "))
    })
}

/// The language model within the Mistral 3 wrapper, whose head is tied unless it says otherwise.
fn text_config(mut wrapper: Map<String, Value>) -> Map<String, Value> {
    let mut text = wrapper.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default();
    text.entry("model_type").or_insert("mistral".into());
    if wrapper.get("tie_word_embeddings").is_none_or(|tied| *tied == true) && !text.contains_key("tie_word_embeddings")
    {
        text.insert("tie_word_embeddings".into(), true.into());
    }
    text.extend(wrapper.remove_entry("quantization_config"));
    text
}

/// transformers leaves these out of a nested config.
fn mistral_defaults() -> Map<String, Value> {
    let defaults = [
        ("hidden_size", 4096),
        ("intermediate_size", 14_336),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 8),
        ("vocab_size", 32_000),
        ("max_position_embeddings", 131_072),
        ("sliding_window", 4096),
    ];
    defaults.into_iter().map(|(key, value)| (key.into(), json!(value))).collect()
}

fn check_quantization(settings: &Value) -> std::result::Result<(), String> {
    let method = settings["quant_method"].as_str().unwrap_or("of an unnamed method");
    let mut groups = settings["config_groups"].as_object().into_iter().flatten().map(|(_, group)| &group["weights"]);
    let has_fp8_groups = groups.all(|weights| weights["type"] == "float" && weights["num_bits"] == 8);
    let is_fp8 = ["fp8", "fbgemm_fp8"].contains(&method) || method == "compressed-tensors" && has_fp8_groups;
    is_fp8.then_some(()).ok_or(format!(
        "quantization_config {method} is not supported. Start from the unquantized checkpoint, or one in fp8"
    ))
}

fn shape(config: Config, family: &str) -> std::result::Result<Shape, String> {
    config.quantization_config.as_ref().map_or(Ok(()), check_quantization)?;
    let layers_are = |kind: &str| config.layer_types.as_ref().map(|kinds| kinds.iter().all(|each| each == kind));
    let rope = config.rope_scaling.or(config.rope_parameters).unwrap_or_default();
    let refusals = [
        ("hidden_act other than silu", config.hidden_act.is_some_and(|name| name != "silu" && name != "swish")),
        ("attention_bias", config.attention_bias == Some(true)),
        ("mlp_bias", config.mlp_bias == Some(true)),
        (
            "partial_rotary_factor",
            rope.partial_rotary_factor.or(config.partial_rotary_factor).is_some_and(|f| f != 1.0),
        ),
        ("a mix of layer_types", [layers_are("full_attention"), layers_are("sliding_attention")] == [Some(false); 2]),
    ];
    if let Some((setting, _)) = refusals.into_iter().find(|(_, present)| *present) {
        return Err(format!("{setting} is not supported. Choose a model without it"));
    }
    let has_window = family == "mistral" && layers_are("full_attention") != Some(true);
    let shape = Shape {
        family: Family::Llama,
        layers: config.num_hidden_layers,
        hidden: config.hidden_size,
        intermediate: config.intermediate_size,
        heads: config.num_attention_heads,
        kv_heads: config.num_key_value_heads.unwrap_or(config.num_attention_heads),
        head_dim: config.head_dim.unwrap_or(config.hidden_size / config.num_attention_heads.max(1)),
        vocabulary: config.vocab_size,
        max_positions: config.max_position_embeddings.unwrap_or(2048),
        sliding_window: config.sliding_window.filter(|_| has_window),
        norm_epsilon: config.rms_norm_eps.unwrap_or(1e-6),
        rope: Rope { theta: rope.rope_theta.or(config.rope_theta).unwrap_or(1e4), scaling: scaling(&rope)? },
        tied_head: config.tie_word_embeddings == Some(true),
    };
    shape.validate().map(|()| shape)
}

fn scaling(rope: &RopeConfig) -> std::result::Result<Option<RopeScaling>, String> {
    let kind = rope.rope_type.as_ref().or(rope.r#type.as_ref()).map_or("default", String::as_str);
    let need = |value: Option<f32>, key: &str| value.ok_or_else(|| format!("rope type {kind} needs {key}"));
    Ok(match kind {
        "default" => None,
        "linear" => Some(RopeScaling::Linear { factor: need(rope.factor, "factor")? }),
        "llama3" => Some(RopeScaling::Llama3 {
            factor: need(rope.factor, "factor")?,
            low_turns: need(rope.low_freq_factor, "low_freq_factor")?,
            high_turns: need(rope.high_freq_factor, "high_freq_factor")?,
            original_positions: need(rope.original_max_position_embeddings, "original_max_position_embeddings")?,
        }),
        _ => return Err(format!("rope type {kind} is not supported. mkml has default, linear and llama3")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn small_24b(changes: Value) -> Result<Shape> {
        let mut config = json!({
            "architectures": ["MistralForCausalLM"], "hidden_size": 5120, "intermediate_size": 32768, "head_dim": 128,
            "num_hidden_layers": 40, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 131072,
            "sliding_window": null, "rope_scaling": null,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        read(config.as_object().unwrap().clone(), Path::new("config.json"))
    }

    #[test]
    fn the_rope_base_is_found_wherever_transformers_put_it() {
        let old = small_24b(json!({ "rope_theta": 1e8 })).unwrap();
        let new =
            small_24b(json!({ "rope_theta": null, "rope_parameters": { "rope_type": "default", "rope_theta": 1e8 } }));
        assert_eq!(old, new.unwrap());
        assert_eq!((old.rope.theta, old.head_dim, old.sliding_window), (1e8, 128, None));
    }

    #[test]
    fn what_would_change_the_maths_is_refused_by_name() {
        for (changes, expected) in [
            (json!({ "architectures": ["Qwen2ForCausalLM"] }), "Qwen2ForCausalLM"),
            (json!({ "rope_scaling": { "type": "yarn", "factor": 4 } }), "yarn"),
            (json!({ "rope_scaling": { "rope_type": "llama3", "factor": 8 } }), "low_freq_factor"),
            (json!({ "attention_bias": true }), "attention_bias"),
            (json!({ "hidden_act": "gelu" }), "hidden_act"),
            (json!({ "quantization_config": { "quant_method": "awq" } }), "quantization_config"),
            (json!({ "head_dim": null }), "head_dim is 160"),
            (json!({ "num_key_value_heads": 0 }), "num_key_value_heads"),
            (json!({ "hidden_size": "wide" }), "hidden_size"),
        ] {
            let error = small_24b(changes).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
