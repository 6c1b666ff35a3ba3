//! The second pass of an s0 matrix. The stored model has one in every matrix that may store one.

use std::path::{Path, PathBuf};

use mkml_flywheel::{Flywheel, MatrixId, Profile, Role};
use serde_json::{Value, json};

use crate::accuracy::{S0_TOLERANCE, TOKENS, assert_near, ours, reference};
use crate::checkpoint::{Fixture, random_tokens};
use crate::cuda::on_gpu;
use crate::determinism::{probe, under_load};
use crate::process::Served;

fn stored() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v2-second-pass/s0")
}

fn with_second_pass(folder: &Path) -> Vec<MatrixId> {
    let flywheel = Flywheel::open(folder).unwrap();
    MatrixId::all(flywheel.architecture().shape())
        .filter(|&id| flywheel.matrix(id).unwrap().second_pass.is_some())
        .collect()
}

#[test]
fn only_a_wide_model_in_s0_gets_one() {
    let wide = Fixture::edited(json!({ "hidden_size": 1024, "tie_word_embeddings": true }), |_, _| {});
    let tokens = random_tokens(TOKENS, 1);
    assert_near(&ours(&wide, "s0", &tokens), &reference(&wide, &tokens), S0_TOLERANCE);
    assert_eq!(with_second_pass(&wide.path("s0")), [MatrixId::Head]);
    assert_eq!(with_second_pass(&wide.quantized("q4")), []);
    assert_eq!(with_second_pass(&Fixture::new().quantized("s0")), []);
}

#[test]
fn a_layer_gets_one_where_its_noise_is_much_of_the_residual_stream() {
    let sizes = json!({
        "hidden_size": 1024, "intermediate_size": 64, "num_hidden_layers": 48, "num_attention_heads": 1,
        "num_key_value_heads": 1,
    });
    // Here the stream grows with each layer, so the first one's noise counts most.
    let fixture = Fixture::edited(sizes, |_, _| {});
    let folder = fixture.quantized("s0");
    let chosen = with_second_pass(&folder);
    assert!(chosen.contains(&MatrixId::Layer(0, Role::AttentionOut)) && chosen.len() < 8, "{chosen:?}");

    let flywheel = Flywheel::open(&folder).unwrap();
    assert!(flywheel.size_bytes() as u64 <= mkml_quantizer::most_bytes(flywheel.architecture().shape(), Profile::S0));
}

#[tokio::test]
async fn its_bits_do_not_depend_on_the_load() {
    assert_eq!(with_second_pass(&stored()).len(), 5);
    let alone = Served::start(&stored(), &["--threads", "1"]).complete(probe()).await["choices"].clone();
    assert_eq!(under_load(&Served::start(&stored(), &["--max-num-batched-tokens", "33"])).await, alone);
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_gpu_decodes_with_it_as_the_cpu_does() {
    let server = on_gpu("serve").arg(stored()).env("GPUSIM_DEVICE", "h100").listening();
    assert!(!server.log.contains("doing without"), "{}", server.log);
    let request = json!({ "prompt": "Once", "max_tokens": 12, "temperature": 0, "ignore_eos": true, "logprobs": 0 });
    let logprobs = |answer: Value| {
        let numbers = answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().iter();
        Vec::from_iter(numbers.map(|number| number.as_f64().unwrap()))
    };
    let gpu = logprobs(server.complete(request.clone()).await);
    let cpu = logprobs(Served::start(&stored(), &[]).complete(request).await);
    assert!(gpu.len() == 12 && gpu.iter().zip(&cpu).all(|(a, b)| (a - b).abs() < 0.05), "{gpu:?} against {cpu:?}");
}
