//! Models whose layers a shape cannot describe. `tests/test_families.py` holds each family against transformers.

use std::fs;

use mkml_flywheel::{Flywheel, Role};
use serde_json::{Value, json};

use crate::accuracy::{Q4_TOLERANCE, S0_TOLERANCE, TOKENS, assert_near, ours, reference, relative_error};
use crate::checkpoint::{Fixture, random_tokens};
use crate::cuda::{launches, on_gpu};
use crate::determinism::{probe, under_load};
use crate::process::{Served, mkml};

fn generated(changes: Value) -> Fixture {
    Fixture::edited(changes, |_, _| {})
}

/// Norms on queries and keys, biases, YaRN, and a window in its second layer.
fn qwen_3() -> Fixture {
    generated(json!({
        "architectures": ["Qwen3ForCausalLM"], "attention_bias": true,
        "rope_scaling": { "type": "yarn", "factor": 2, "original_max_position_embeddings": 64 },
        "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1,
    }))
}

#[test]
fn each_family_follows_its_f32_reference_in_both_profiles_and_not_mistrals() {
    let rope = json!({
        "type": "yarn", "rope_theta": 1e5, "factor": 4, "original_max_position_embeddings": 16,
        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
    });
    let kinds = ["sliding_attention", "full_attention"];
    let fixtures = [
        generated(json!({ "architectures": ["Ministral3ForCausalLM"], "rope_parameters": rope })),
        generated(json!({ "architectures": ["MinistralForCausalLM"], "sliding_window": 20, "layer_types": kinds })),
        generated(json!({ "architectures": ["Qwen2ForCausalLM"] })),
        qwen_3(),
        generated(json!({ "architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": [0, 1] })),
    ];
    let tokens = random_tokens(TOKENS, 4);
    let as_mistral = reference(&Fixture::new(), &tokens);
    for fixture in fixtures {
        let expected = reference(&fixture, &tokens);
        assert_near(&ours(&fixture, "s0", &tokens), &expected, S0_TOLERANCE);
        assert_near(&ours(&fixture, "q4", &tokens), &expected, Q4_TOLERANCE);
        assert!(relative_error(&as_mistral, &expected) > 3.0 * S0_TOLERANCE);
    }
}

#[test]
fn a_folder_keeps_each_norms_weights_as_the_checkpoint_has_them() {
    use mkml_flywheel::MatrixId::{Embedding, Head, Layer};

    let fixture = qwen_3();
    let flywheel = Flywheel::open(&fixture.quantized("q4")).unwrap();
    let tensors =
        candle_core::safetensors::load(fixture.source().join("model.safetensors"), &candle_core::Device::Cpu).unwrap();
    let stored = |name: &str| tensors[name].to_dtype(candle_core::DType::F32).unwrap().to_vec1::<f32>().unwrap();
    let norm_of = |id| flywheel.matrix(id).unwrap().input_norm.to_vec();
    assert_eq!(norm_of(Layer(1, Role::Qkv)), stored("model.layers.1.input_layernorm.weight"));
    assert_eq!(norm_of(Layer(0, Role::GateUp)), stored("model.layers.0.post_attention_layernorm.weight"));
    assert_eq!(norm_of(Head), stored("model.norm.weight"));
    assert!(norm_of(Embedding).is_empty() && norm_of(Layer(0, Role::Down)).is_empty());
}

#[test]
fn a_checkpoint_that_lacks_its_familys_tensors_or_has_anothers_is_refused_by_name() {
    for (fixture, claimed, expected) in [
        (Fixture::new(), "Qwen2ForCausalLM", "self_attn.q_proj.bias is missing"),
        (Fixture::new(), "Qwen3ForCausalLM", "self_attn.q_norm.weight is missing"),
        (qwen_3(), "LlamaForCausalLM", "k_norm.weight has no place"),
    ] {
        let path = fixture.source().join("config.json");
        let mut config = crate::checkpoints::read_json(&path);
        config["architectures"][0] = claimed.into();
        fs::write(path, config.to_string()).unwrap();
        let message = mkml("quantize").arg(fixture.source()).arg("--out").arg(fixture.path("out")).fails();
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn layers_with_different_windows_give_the_same_bits_alone_and_under_load() {
    let fixture = qwen_3();
    let model = fixture.quantized("q4");
    let alone = Served::start(&model, &["--threads", "1"]).complete(probe()).await["choices"].clone();
    let server = Served::start(&model, &["--max-num-batched-tokens", "33", "--threads", "3"]);
    assert_eq!(under_load(&server).await, alone);
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn on_the_gpu_they_do_too_with_nine_launches_a_layer() {
    let fixture = qwen_3();
    let counters = fixture.path("counters");
    let serve = on_gpu("serve").arg(fixture.quantized("q4")).args(["--max-num-batched-tokens", "70"]);
    let server = serve.env("GPUSIM_DEVICE", "h100").env("GPUSIM_COUNTERS", &counters).listening();
    let alone = server.complete(probe()).await["choices"].clone();
    let launches = launches(&counters);
    let last_replay = launches.iter().rev().find_map(|launch| launch["replay"].as_u64()).unwrap();
    // Beside the two layers are the embedding, the head's two, and sampling.
    assert_eq!(launches.iter().filter(|launch| launch["replay"] == last_replay).count(), 2 * 9 + 4);
    assert_eq!(under_load(&server).await, alone);
}
