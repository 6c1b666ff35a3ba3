//! Who may call a server, and what other programs may do to its files.

use std::collections::HashMap;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Tensor;
use reqwest::StatusCode;
use serde_json::json;

use crate::checkpoint::Fixture;
use crate::lora_serving::{EVERY_MATRIX, fine_tune};
use crate::pipeline::reward_model;
use crate::process::{Invocation, ROOT, mkml};

fn serve_tiny() -> Invocation {
    mkml("serve").arg(format!("{ROOT}/models/tiny")).arg("--random-weights")
}

#[tokio::test]
async fn vllms_variable_is_a_key_unless_it_is_empty_or_overruled() {
    let serve = |key: &str| serve_tiny().env("VLLM_API_KEY", key);
    let status = async |serve: Invocation, api_key| {
        let mut server = serve.listening();
        server.api_key = api_key;
        server.post("/tokenize", json!({ "prompt": "a" })).await.status()
    };
    assert_eq!(status(serve("theirs"), None).await, StatusCode::UNAUTHORIZED);
    assert_eq!(status(serve("theirs"), Some("theirs")).await, StatusCode::OK);
    assert_eq!(status(serve("theirs").arg("--api-key=ours"), Some("theirs")).await, StatusCode::UNAUTHORIZED);
    assert_eq!(status(serve(""), None).await, StatusCode::OK);
    assert!(serve("").arg("--require-auth").fails().contains("must have an API key"));
}

#[test]
fn the_routes_that_load_fine_tunes_leave_loopback_only_with_a_key_or_by_consent() {
    // A model that is not there ends the start just after the check, so nothing is ever served.
    let error = |flags: &[&str]| mkml("serve").args(["./absent", "--enable-lora", "--port=0"]).args(flags).fails();
    assert!(error(&["--host=0.0.0.0"]).contains("Give --api-key, or --allow-unauthenticated"));
    for flags in [&[][..], &["--host=0.0.0.0", "--api-key=k"], &["--host=0.0.0.0", "--allow-unauthenticated"]] {
        assert!(error(flags).contains("no such folder"), "{flags:?}");
    }
}

#[tokio::test]
async fn a_server_maps_none_of_its_files_and_outlives_an_adapter_that_is_rewritten_as_it_loads() {
    let fixture = Fixture::edited(json!({}), |_, _| {});
    let reward = reward_model();
    let peft = fine_tune(&fixture, "tuned", 16, EVERY_MATRIX);
    let serve = mkml("serve").arg(fixture.quantized("s0")).arg("--reward-model").arg(reward.source());
    let server = serve.arg("--enable-lora").listening();
    let load = json!({ "lora_name": "tuned", "lora_path": peft, "load_inplace": true });

    let file = peft.join("adapter_model.safetensors");
    let content = fs::read(&file).unwrap();
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    let copier = std::thread::spawn(move || {
        while !IS_DONE.load(Ordering::Relaxed) {
            // As `cp` does, this truncates first.
            fs::write(&file, &content).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    for _ in 0..50 {
        let status = server.post("/v1/load_lora_adapter", &load).await.status();
        assert!(matches!(status, StatusCode::OK | StatusCode::BAD_REQUEST), "{status}");
    }
    IS_DONE.store(true, Ordering::Relaxed);
    copier.join().unwrap();

    server.ask("/v1/load_lora_adapter", load).await;
    server.ask("/chat", json!({ "model": "tuned", "bot_name": "A", "user_name": "B" })).await;
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.child.id())).unwrap();
    for folder in [fixture.path(""), reward.path("")] {
        assert!(!maps.contains(folder.to_str().unwrap()), "{maps}");
    }
}

#[test]
fn an_adapter_with_no_factors_is_refused_whole_and_onto_a_base() {
    let fixture = Fixture::edited(json!({}), |_, _| {});
    let peft = fine_tune(&fixture, "hollow", 4, EVERY_MATRIX);
    candle_core::safetensors::save(&HashMap::<String, Tensor>::new(), peft.join("adapter_model.safetensors")).unwrap();
    let quantize = || mkml("quantize").arg(&peft).arg("--out").arg(fixture.path("out"));
    assert!(quantize().fails().contains("no factors"));
    assert!(quantize().arg("--onto").arg(fixture.quantized("s0")).fails().contains("no factors"));
}
