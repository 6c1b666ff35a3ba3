//! How configs are read. `tests/test_families.py` holds each family's results against transformers.

use std::path::Path;

use mkml_flywheel::{Architecture, QueryScale, Role, Rotary};
use serde_json::{Value, json};

use crate::Result;

fn read(config: Value) -> Result<Architecture> {
    super::read(config.as_object().unwrap().clone(), Path::new("config.json"))
}

fn small_24b(changes: Value) -> Result<Architecture> {
    let mut config = json!({
        "architectures": ["MistralForCausalLM"], "hidden_size": 5120, "intermediate_size": 32768, "head_dim": 128,
        "num_hidden_layers": 40, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 131072,
        "sliding_window": null, "rope_scaling": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    read(config)
}

fn windows(mut config: Value) -> Vec<usize> {
    config["num_hidden_layers"] = 4.into();
    config["sliding_window"] = 9.into();
    read(config).unwrap().layers().iter().map(|layer| layer.window.unwrap_or(0)).collect()
}

#[test]
fn of_two_families_that_a_config_names_its_model_type_counts() {
    let changes = json!({ "model_type": "smollm3", "num_hidden_layers": 2, "no_rope_layers": [1, 0] });
    let model = small_24b(changes).unwrap();
    assert!(model.layers()[0].rope.is_some() && model.layers()[1].rope.is_none());
}

#[test]
fn the_rope_base_is_found_wherever_transformers_put_it() {
    let old = small_24b(json!({ "rope_theta": 1e8 })).unwrap();
    let new = json!({ "rope_theta": null, "rope_parameters": { "rope_type": "default", "rope_theta": 1e8 } });
    assert_eq!(old, small_24b(new).unwrap());
    let layer = &old.layers()[0];
    assert_eq!((layer.rope, old.shape().head_dim, layer.window), (Some(Rotary::Default { theta: 1e8 }), 128, None));
}

#[test]
fn mistral_and_llama_are_plain_with_a_window_and_with_scaled_rope() {
    let llama3 = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4 });
    for changes in [
        json!({ "sliding_window": 4096 }),
        json!({ "sliding_window": 4096, "layer_types": ["full_attention"] }),
        json!({ "architectures": ["LlamaForCausalLM"], "rope_scaling": llama3 }),
    ] {
        let layers = small_24b(changes).unwrap().layers().to_vec();
        let bare = mkml_flywheel::Layer { window: layers[0].window, rope: layers[0].rope, ..Default::default() };
        assert!(layers.iter().all(|layer| *layer == bare));
    }
}

#[test]
fn each_family_places_its_windows_as_transformers_does() {
    let kinds = json!(["full_attention", "sliding_attention", "sliding_attention", "full_attention"]);
    assert_eq!(windows(json!({ "model_type": "ministral" })), [9, 9, 9, 9]);
    assert_eq!(windows(json!({ "model_type": "mistral", "layer_types": kinds })), [0, 9, 9, 0]);
    assert_eq!(windows(json!({ "model_type": "ministral3" })), [9, 9, 9, 9]);
    for model_type in ["qwen2", "qwen3"] {
        let mut config = json!({ "model_type": model_type, "max_window_layers": 3 });
        assert_eq!(windows(config.clone()), [0, 0, 0, 0]);
        config["use_sliding_window"] = true.into();
        assert_eq!(windows(config.clone()), [0, 0, 0, 9]);
        config["layer_types"] = kinds.clone();
        assert_eq!(windows(config), [0, 9, 9, 0]);
    }
    let mut config = json!({ "model_type": "smollm3", "no_rope_layer_interval": 2 });
    assert_eq!(windows(config.clone()), [0, 0, 0, 0]);
    config["use_sliding_window"] = true.into();
    assert_eq!(windows(config), [0, 9, 0, 9]);
}

#[test]
fn a_wrapped_ministral_3_takes_its_familys_defaults() {
    let model = read(json!({ "model_type": "mistral3", "text_config": { "model_type": "ministral3" } })).unwrap();
    let layer = &model.layers()[33];
    assert!(matches!(layer.rope, Some(Rotary::Yarn { theta: 1e6, factor: 16.0, attention_factor: 1.0, .. })));
    assert_eq!(layer.query_scale, Some(QueryScale::new(0.1, 16_384)));
    assert!(model.shape().tied_head && model.shape().max_positions == 262_144 && layer.window.is_none());
}

#[test]
fn yarn_lengthens_qwens_context_and_sharpens_its_attention() {
    let yarn = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768 });
    let model = read(json!({ "model_type": "qwen2", "rope_scaling": yarn })).unwrap();
    let layer = &model.layers()[0];
    assert_eq!(model.shape().max_positions, 131_072);
    assert!((layer.rope.unwrap().attention_factor() - 1.138_629_4).abs() < 1e-6);
    assert_eq!(layer.biases, [Role::Qkv]);
}

#[test]
fn what_would_change_the_maths_is_refused_by_name() {
    let mixed = json!(["full_attention", "sliding_attention"]);
    let wrapped = json!({ "model_type": "mistral4", "n_routed_experts": 128 });
    for (changes, expected) in [
        (json!({ "architectures": ["Gemma2ForCausalLM"] }), "architecture Gemma2ForCausalLM is not supported"),
        (json!({ "architectures": ["MixtralForCausalLM"], "num_local_experts": 8 }), "is a mixture of experts"),
        (json!({ "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 128 }), "is a mixture of experts"),
        (
            json!({ "architectures": ["Mistral3ForConditionalGeneration"], "text_config": wrapped }),
            "its language model, mistral4, is a mixture of experts",
        ),
        (json!({ "rope_scaling": { "type": "longrope", "factor": 4 } }), "longrope"),
        (json!({ "rope_scaling": { "rope_type": "llama3", "factor": 8 } }), "low_freq_factor"),
        (json!({ "rope_scaling": { "rope_type": "yarn", "factor": -4 } }), "must be positive"),
        (json!({ "rope_parameters": { "full_attention": { "rope_theta": 1e6 } } }), "rope_parameters for full"),
        (json!({ "rope_parameters": { "llama_4_scaling_beta": 0.1 } }), "llama_4_scaling_beta"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "attention_bias": true }), "attention_bias"),
        (json!({ "mlp_bias": true }), "mlp_bias"),
        (json!({ "is_causal": false }), "is_causal"),
        (json!({ "hidden_act": "gelu" }), "hidden_act"),
        (json!({ "layer_types": ["linear_attention"] }), "layer_types has linear_attention"),
        (json!({ "layer_types": mixed, "sliding_window": 9 }), "fewer than num_hidden_layers"),
        (json!({ "layer_types": mixed, "num_hidden_layers": 2 }), "a mix of layer_types"),
        (json!({ "layer_types": mixed, "num_hidden_layers": 2, "sliding_window": 0 }), "sliding_window is 0"),
        (json!({ "architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": [1, 0] }), "no_rope_layers"),
        (json!({ "architectures": ["SmolLM3ForCausalLM"], "no_rope_layer_interval": 0 }), "no_rope_layer_interval"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "quantization_config"),
        (json!({ "head_dim": null }), "head_dim is 160"),
        (json!({ "num_key_value_heads": 0 }), "num_key_value_heads"),
        (json!({ "hidden_size": "wide" }), "hidden_size"),
    ] {
        let error = small_24b(changes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
