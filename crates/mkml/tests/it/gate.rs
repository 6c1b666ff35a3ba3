//! `mkml eval`, and the `eval` stage on the local target.

use std::fs;
use std::path::Path;

use candle_core::{Device, Tensor, safetensors};
use mkml_eval::{Figures, Quality, Sample};
use serde_json::{Value, json};

use crate::checkpoint::{Fixture, HIDDEN};
use crate::cuda::on_gpu;
use crate::http::merged;
use crate::lora_serving::{EVERY_MATRIX, fine_tune};
use crate::pipeline::{Desk, id_of, retrain};
use crate::process::{Invocation, Served, mkml};

fn figure(quality: &Value, key: &str) -> f64 {
    quality[key].as_f64().unwrap_or_else(|| panic!("no {key} in {quality}"))
}

fn is_near(one: f64, other: f64, share: f64) -> bool {
    (one / other - 1.0).abs() <= share
}

#[test]
fn a_submission_above_max_kld_is_never_deployed_and_its_findings_are_kept() {
    let desk = Desk::new();
    let file = desk.submission("lossy", json!({ "model_repo": desk.fixture.source(), "profile": "q4" }));
    let submit = |most: &str| desk.mkml("submit").arg(&file).args(["--no-profile", "--max-kld", most]);
    let error = submit("0.0001").fails();
    assert!(error.contains("the eval stage failed") && error.contains("above --max-kld 0.0001"), "{error}");
    let record = desk.mkml("status").arg(&file).json();
    let quality = &record["quality"];
    assert!(record["status"] == "failed" && record["seconds"]["deploy"].is_null() && !error.contains("deploy: "));
    assert!(quality["reference_precision"] == "f32" && quality["samples"].as_array().unwrap().len() == 4, "{quality}");

    // Another threshold is held against the same findings.
    let (shown, log) = submit("10").succeeds();
    assert!(log.contains("eval: finished already") && log.contains("stress: finished in"), "{log}");
    assert!(shown.contains("KL divergence") && shown.contains("\nsample "), "{shown}");
    assert!(submit("0.0001").fails().contains("above --max-kld"));

    let mut printed = quality.clone();
    printed.as_object_mut().unwrap().remove("prompts").unwrap();
    assert_eq!(desk.mkml("eval").arg(id_of(&record)).json(), printed);
    assert_eq!(desk.mkml("eval").arg(&file).json(), printed);
    // A file that was never submitted is quantized into the cache.
    assert_eq!(mkml("eval").arg(&file).env("MKML_STORE", desk.fixture.path("empty")).json(), printed);

    fs::write(desk.fixture.path("other.jsonl"), r#"{"bot_name": "A", "user_name": "B"}"#).unwrap();
    assert_ne!(
        desk.mkml("eval").arg(&file).arg("--conversations").arg(desk.fixture.path("other.jsonl")).json(),
        printed
    );
    assert_eq!(desk.mkml("status").arg(&file).json()["quality"], *quality);

    fs::write(desk.fixture.path("battles.csv"), format!("winner,loser\n{},other\n", id_of(&record))).unwrap();
    let rows = desk.mkml("leaderboard").arg(desk.fixture.path("battles.csv")).json();
    let row = rows.as_array().unwrap().iter().find(|row| id_of(row) == id_of(&record)).unwrap();
    assert!(row["kld"] == quality["kld"] && row["perplexity"] == quality["perplexity"], "{row}");

    retrain(&desk.fixture.source());
    assert!(desk.mkml("eval").arg(id_of(&record)).fails().contains("has changed since"));
}

#[tokio::test]
async fn conversations_are_scored_as_the_server_formats_and_scores_them() {
    let desk = Desk::new();
    let formatter = json!({ "user_template": "<<{user_name}>> {message}\n" });
    let params = json!({ "best_of": 1, "max_output_tokens": 6, "max_input_tokens": 1500 });
    let keys =
        json!({ "model_repo": desk.fixture.quantized("s0"), "formatter": formatter, "generation_params": params });
    let file = desk.submission("long", keys);
    // It takes several steps, and loses its start.
    let history: Vec<_> = (0..150).map(|turn| json!({ "sender": "B", "message": format!("Turn {turn}.") })).collect();
    let conversation = json!({ "bot_name": "A", "user_name": "B", "chat_history": history, "seed": 0 });
    fs::write(desk.fixture.path("chats.jsonl"), conversation.to_string()).unwrap();
    let quality = desk.mkml("eval").arg(&file).arg("--conversations").arg(desk.fixture.path("chats.jsonl")).json();

    let server = mkml("serve").arg("--submission").arg(&file).listening();
    let answer = server.ask("/chat", conversation).await;
    assert_eq!(quality["samples"], json!([{ "message": "Turn 149.", "reply": answer["model_output"] }]));
    let logprobs = prompt_logprobs(&server, &answer["model_input"]).await;
    let loss = -logprobs[logprobs.len() - 255..].iter().sum::<f64>() / 255.0;
    assert!(is_near(figure(&quality, "perplexity"), loss.exp(), 1e-4) && answer["truncated"] == true, "{quality}");
    assert!(quality["scored_tokens"] == 255 && quality["kld"].is_null(), "{quality}");

    let error = desk.mkml("submit").arg(&file).arg("--max-kld=1").fails();
    assert!(error.contains("--max-kld needs a checkpoint"), "{error}");
}

async fn prompt_logprobs(server: &Served, prompt: &Value) -> Vec<f64> {
    let answer = server.complete(json!({ "prompt": prompt, "max_tokens": 0, "echo": true, "logprobs": 0 })).await;
    answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

#[test]
fn an_adapter_that_diverged_fails_the_gate_and_is_in_no_battle_or_blend() {
    // The last MLP's activations have a positive sum, and the head reads a large first channel as `a`.
    let fixture = Fixture::edited(json!({}), |name, values| match name {
        "lm_head" => values[usize::from(b'a') * HIDDEN] = 2.0,
        "model.layers.1.mlp.gate_proj" | "model.layers.1.mlp.up_proj" => {
            values.iter_mut().enumerate().for_each(|(at, value)| *value = 0.1 * ((at * at) as f32).sin());
        }
        _ => {}
    });
    let desk = Desk { fixture };
    let server = desk.deploy_base("base", &["--enable-lora", "--env=MKML_BLEND=crew=base,arr"]);
    let peft = desk.peft("arr", 1);
    diverge(&peft);
    let params = json!({ "best_of": 1, "max_output_tokens": 24, "max_input_tokens": 512, "temperature": 0 });
    let file = desk.submission("arr", json!({ "model_repo": peft, "profile": "s0", "generation_params": params }));

    let whole = || desk.mkml("submit").arg(&file).args(["--id", "whole", "--no-profile"]);
    let error = whole().fails();
    assert!(error.contains("the eval stage failed: its perplexity") && !error.contains("deploy: "), "{error}");
    assert!(whole().arg("--max-perplexity-ratio=inf").fails().contains("every sample reply is degenerate"));
    whole().arg("--no-eval").succeeds();
    assert!(desk.mkml("status").succeeds().0.contains("with warnings from eval"));

    // As a fine-tune it is loaded first, unless the stage must measure a divergence.
    let onto = || desk.submit_onto(&file, "base").args(["--id", "onto"]);
    let error = onto().fails();
    assert!(error.find("ready: finished").unwrap() < error.find("times the base's").unwrap(), "{error}");
    assert!(server.lacks("arr") && onto().arg("--max-kld=0").fails().contains("above --max-kld"));
    let [quality, whole] = ["onto", "whole"].map(|id| desk.mkml("status").arg(id).json()["quality"].take());
    assert_eq!(quality["warnings"].as_array().unwrap().len(), 2, "{quality}");
    for key in ["reference_perplexity", "base_perplexity"] {
        assert!(is_near(figure(&quality, key), figure(&whole, key), 0.02), "{quality} {whole}");
    }

    // Deployed without the stage, it answers to its name alone.
    let deploy =
        |file: &Path, id: &str| desk.keyed("deploy").arg(file).args(["--onto", "base", "--id", id]).succeeds().1;
    assert!(deploy(&file, "held").contains("held is in no battle or blend") && !server.lacks("arr"));
    let chat = |keys: Value| merged(&json!({ "bot_name": "A", "user_name": "B" }), &keys);
    let battle = |models: Value| server.post("battle", chat(json!({ "models": models })));
    let blended = || (0..16).map(|seed| server.post("chat", chat(json!({ "model": "crew", "seed": seed }))).1);
    assert_eq!([battle(json!(["arr", "base"])).0, battle(Value::Null).0], [409, 404]);
    assert!(blended().all(|answer| answer["submission_id"] == "base"));

    deploy(&desk.submission("sane", json!({ "model_repo": desk.peft("sane", 2) })), "sane");
    assert_eq!([battle(json!(["sane", "base"])).0, battle(Value::Null).0], [200, 200]);
    // The default thresholds would pass it, and do not overturn the stage's verdict.
    assert!(desk.keyed("submit").args(["sane", "--no-profile", "--max-kld=0"]).fails().contains("above --max-kld"));
    assert!(desk.keyed("deploy").arg("sane").succeeds().1.contains("it has failed the eval stage"));
    let is_soon_held = |name: &str| {
        (0..600).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            battle(json!([name, "base"])).0 == 409
        })
    };
    assert!(is_soon_held("sane"));
    desk.keyed("submit").args(["held", "--no-eval", "--no-profile"]).succeeds();
    assert!(battle(json!(["arr", "base"])).0 == 200 && blended().any(|answer| answer["submission_id"] == "held"));

    // A live fine-tune that fails is held back again.
    assert!(desk.keyed("submit").args(["held", "--no-profile"]).fails().contains("perplexity"));
    assert!(is_soon_held("arr"));
}

#[test]
fn an_evaluation_that_fails_fails_the_stage() {
    let desk = Desk::new();
    let formatter = json!({ "memory_template": "", "prompt_template": "", "bot_template": "", "user_template": "", "response_template": "" });
    let file = desk.submission("mute", json!({ "model_repo": desk.fixture.source(), "formatter": formatter }));
    let error = desk.mkml("submit").arg(&file).fails();
    assert!(error.contains("the eval stage failed") && error.contains("give --no-eval"), "{error}");
    assert!(desk.mkml("status").arg(&file).json()["seconds"]["deploy"].is_null());
}

/// Has a PEFT adapter drown the residual stream's first channel.
fn diverge(peft: &Path) {
    let path = peft.join("adapter_model.safetensors");
    let mut tensors = safetensors::load(&path, &Device::Cpu).unwrap();
    for (name, tensor) in &mut tensors {
        let rank = tensor.dim(1).unwrap();
        let value = |at: usize| if name.contains("lora_A") { 1.0f32 } else { 100.0 * f32::from(at < rank) };
        *tensor = Tensor::from_vec((0..tensor.elem_count()).map(value).collect(), tensor.dims(), &Device::Cpu).unwrap();
    }
    safetensors::save(&tensors, path).unwrap();
}

#[test]
fn blank_and_repeated_replies_get_a_warning_and_ordinary_ones_none() {
    let warnings = |reply: &str| Quality::new(Figures::default(), vec![Sample::new("".into(), reply.into())]).warnings;
    assert_eq!(warnings(" \n"), ["1 of 1 sample replies are degenerate: blank"]);
    for reply in ["arr arr arr", "Well, arr arr arr arr arr arr arr arr ar", "的的的的的的的的的", "!!!!!!!!!!!!"]
    {
        assert_eq!(warnings(reply), ["1 of 1 sample replies are degenerate: one token repeated"], "{reply}");
    }
    for reply in ["...", "No.", "Ha ha ha!", "No, no, no. Not the stairs, they are rotten."] {
        assert!(warnings(reply).is_empty(), "{reply}");
    }
}

#[test]
fn calibration_has_none_of_the_built_in_conversations() {
    for body in mkml_pipeline::Conversations::built_in_bodies() {
        let messages = body["chat_history"].as_array().into_iter().flatten().map(|turn| &turn["message"]);
        for text in messages.chain([&body["memory"]]).filter_map(Value::as_str).filter(|text| text.len() > 15) {
            assert!(!mkml_quantizer::TEXT.contains(text), "{text}");
        }
    }
}

/// For a q4 base with a fine-tune. `flags` and the device must choose s0.
fn against_s0(device: fn(&str) -> Invocation, flags: &[&str]) {
    let fixture = Fixture::edited(json!({ "architectures": ["Qwen3ForCausalLM"], "attention_bias": true }), |_, _| {});
    let peft = fine_tune(&fixture, "tuned", 4, EVERY_MATRIX);
    let base = fixture.quantized("q4");
    let chats = fixture.path("chats.jsonl");
    let chat = |memory: &str| json!({ "bot_name": "A", "user_name": "B", "memory": memory.repeat(3) });
    fs::write(&chats, format!("{}\n{}", chat("She keeps the light. "), chat("He rows out at dawn, alone. "))).unwrap();
    let file = fixture.path("short.json");
    fs::write(&file, json!({ "model_repo": base, "generation_params": { "max_output_tokens": 2 } }).to_string())
        .unwrap();
    let eval = |device: fn(&str) -> Invocation| {
        let eval = device("eval").arg(&file).arg("--lora").arg(&peft).arg("--conversations").arg(&chats);
        eval.env("MKML_STORE", fixture.path("store"))
    };
    let exact = eval(mkml).json();
    let quick = eval(device).args(flags).json();
    assert!(exact["reference_precision"] == "f32" && quick["reference_precision"] == "s0", "{exact} {quick}");
    assert!(is_near(figure(&quick, "kld"), figure(&exact, "kld"), 0.15), "{exact} {quick}");
    assert!(is_near(figure(&quick, "reference_perplexity"), figure(&exact, "reference_perplexity"), 0.02));
}

#[test]
fn an_s0_reference_gives_nearly_the_divergence_that_f32_does() {
    against_s0(mkml, &["--reference-precision=s0"]);
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn a_gpu_runs_the_reference_itself_in_s0() {
    against_s0(on_gpu, &[]);
}
