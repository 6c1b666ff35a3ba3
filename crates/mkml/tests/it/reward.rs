//! Reward models. The Python tests hold their scores against transformers.

use std::fs;
use std::path::PathBuf;

use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::chat::body;
use crate::checkpoint::Fixture;
use crate::cuda::{launches, on_gpu};
use crate::process::{Invocation, ROOT, Served, mkml};

fn scores(answer: &Value) -> Vec<f64> {
    answer["candidates"].as_array().unwrap().iter().map(|candidate| candidate["score"].as_f64().unwrap()).collect()
}

/// The fixture's decoder, under a head of two labels.
pub fn classifier() -> (Fixture, PathBuf) {
    let fixture = Fixture::edited(
        json!({ "architectures": ["MistralForSequenceClassification"], "model_type": "mistral" }),
        |_, _| {},
    );
    let (source, cpu) = (fixture.source(), &candle_core::Device::Cpu);
    let mut tensors = candle_core::safetensors::load(source.join("model.safetensors"), cpu).unwrap();
    let head = tensors.remove("lm_head.weight").unwrap().narrow(0, 0, 2).unwrap();
    tensors.insert("score.weight".into(), head);
    candle_core::safetensors::save(&tensors, source.join("model.safetensors")).unwrap();
    (fixture, source)
}

#[tokio::test]
async fn a_reply_has_one_score_however_many_share_its_context_and_every_route_ranks_by_it() {
    let (fixture, (_kept, reward)) = (Fixture::new(), classifier());
    let model = fixture.quantized("q4");
    let server = Served::start(&model, &["--reward-model", reward.to_str().unwrap()]);
    let ask = |best_of: usize| {
        server.ask("/chat", body(json!({ "prompt": "p".repeat(400), "generation_params": { "best_of": best_of } })))
    };
    let (one, many) = (ask(1).await, ask(100).await);
    assert!(many["candidates"].as_array().unwrap().contains(&one["candidates"][0]));
    assert_eq!((one["reward_input"].as_str().unwrap().len(), one["model_input"].as_str().unwrap().len()), (255, 473));

    let flags = ["--prompt", "Hello", "--best-of", "8", "--seed", "1", "--max-tokens", "16"];
    let [plain, ranked] = [None, Some(&reward)].map(|reward| {
        mkml("generate")
            .arg(&model)
            .args(flags)
            .args(reward.iter().flat_map(|path| ["--reward-model", path.to_str().unwrap()]))
            .json()
    });
    let best = server.complete(json!({ "prompt": "Hello", "best_of": 8, "seed": 1, "top_k": 40 })).await["choices"][0]
        ["text"]
        .clone();
    assert!(best == ranked["candidates"][0]["text"] && scores(&plain) != scores(&ranked));
}

#[tokio::test]
async fn a_reward_model_that_falls_behind_gets_requests_refused_until_it_catches_up() {
    let fixture = Fixture::new();
    let (_kept, reward) = classifier();
    let flags = ["--reward-model", reward.to_str().unwrap(), "--max-queued-requests", "1"];
    let server = Served::start(&fixture.quantized("q4"), &flags);
    // Generating takes one step, and scoring dozens.
    let params = json!({ "best_of": 128, "max_output_tokens": 1 });
    let request = body(json!({ "prompt": "p".repeat(400), "generation_params": params }));
    let client = async || loop {
        let response = server.post("/chat", &request).await;
        let status = response.status();
        if response.text().await.unwrap().contains("the reward model's backlog is at its limit") {
            return status;
        }
    };
    let status = tokio::select! { a = client() => a, b = client() => b, c = client() => c };
    assert_eq!(status, StatusCode::TOO_MANY_REQUESTS);
    while server.post("/chat", &request).await.status() != StatusCode::OK {}
}

#[test]
fn what_is_not_a_reward_model_is_refused() {
    let fixture = Fixture::edited(json!({ "model_type": "mistral" }), |_, _| {});
    let generate = || {
        mkml("generate").arg(fixture.quantized("q4")).args(["--prompt", "a", "--reward-model"]).arg(fixture.source())
    };
    let message = generate().fails();
    assert!(message.contains("cannot load the reward model") && message.contains("has no score.weight"), "{message}");
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_gpt2_classifier_scores_on_the_gpu_as_on_the_cpu_and_fails_the_probes_if_it_dies() {
    let folder = tempfile::tempdir().unwrap();
    let counters = folder.path().join("counters");
    // The replies are fixed, so that the two devices score the same text.
    let score = |generate: Invocation| {
        let generate = generate.arg(format!("{ROOT}/models/tiny")).args([
            "--random-weights",
            "--max-tokens=0",
            "--prompt",
            &" 300 301".repeat(30),
        ]);
        scores(&generate.arg("--reward-model").arg(format!("{ROOT}/models/tiny-gpt2")).json())[0]
    };
    let expected = score(mkml("generate"));
    let actual = score(on_gpu("generate"));
    // The checks have passed by now, so every later start makes the same launches.
    assert_eq!(score(on_gpu("generate").env("GPUSIM_COUNTERS", &counters)), actual);
    assert!((expected - actual).abs() < 0.05 * expected.abs() && expected != actual, "{expected} and {actual}");
    assert!(fs::exists(&counters).unwrap() && launches(&counters).iter().any(|launch| launch["kernel"] == "hessian"));

    // The same work again, whose last launches are the reward model's.
    let failing = on_gpu("serve").env("GPUSIM_FAIL", format!("launch:{}", launches(&counters).len() - 2));
    let failing = failing.arg(format!("{ROOT}/models/tiny")).args(["--random-weights", "--reward-model"]);
    let server = failing.arg(format!("{ROOT}/models/tiny-gpt2")).listening();
    assert_eq!(server.get("/health").await.status(), StatusCode::OK);
    let request = json!({ "prompt": " 300 301".repeat(30), "max_tokens": 0, "best_of": 2 });
    assert_eq!(server.post("/v1/completions", request).await.status(), StatusCode::INTERNAL_SERVER_ERROR);
    while server.get("/health").await.status() == StatusCode::OK {}
    let live = server.get("/health/live").await;
    assert_eq!(live.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert!(live.text().await.unwrap().contains("the reward model has stopped"));
}
