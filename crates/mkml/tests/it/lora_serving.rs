//! Fine-tunes on one server. The cases that depend on the device take it as an argument.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use candle_core::{DType, Tensor};
use reqwest::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::chat::body;
use crate::checkpoint::{Fixture, random_tokens};
use crate::cuda::on_gpu;
use crate::http::merged;
use crate::operations::send;
use crate::process::{Invocation, ROOT, Served, mkml};
use crate::reward::classifier;

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";
pub const EVERY_MATRIX: &[&str] = &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

/// Makes a subcommand that runs on it.
type Device = fn(&str) -> Invocation;

macro_rules! on_each_device {
    ($($case:ident),+ $(,)?) => {
        mod cpu {$(
            #[tokio::test]
            async fn $case() {
                super::$case(super::mkml).await;
            }
        )+}
        mod gpu {$(
            #[tokio::test]
            #[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
            async fn $case() {
                super::$case(super::on_gpu).await;
            }
        )+}
    };
}

on_each_device!(
    each_fine_tune_answers_as_its_merged_checkpoint_does,
    a_seed_gives_the_same_bits_alone_in_a_mixed_batch_and_beyond_max_loras,
    the_prompt_cache_crosses_neither_fine_tunes_nor_a_reused_name,
    requests_in_flight_outlive_the_unloading_or_replacing_of_their_fine_tune,
);

/// A base in s0, and two of its fine-tunes as PEFT saves them.
struct Family {
    fixture: Fixture,
    base: PathBuf,
    first: PathBuf,
    second: PathBuf,
}

impl Family {
    fn new() -> Self {
        let fixture = Fixture::edited(json!({ "max_position_embeddings": 65_536 }), |_, _| {});
        let first = fine_tune(&fixture, "first", 16, EVERY_MATRIX);
        let second = fine_tune(&fixture, "second", 5, &["q_proj", "v_proj"]);
        Self { base: fixture.quantized("s0"), fixture, first, second }
    }

    fn serve(&self, device: Device) -> Invocation {
        device("serve").arg(&self.base).args(["--served-model-name=base", "--kv-cache-size=200MB", "--threads=1"])
    }

    fn serve_both(&self, device: Device) -> Invocation {
        self.serve(device).args(["--lora-modules", &module("first", &self.first), &module("second", &self.second)])
    }
}

/// Gives the PEFT folder. Its merged checkpoint is beside it, as `NAME-merged`.
pub fn fine_tune(fixture: &Fixture, name: &str, rank: usize, targets: &[&str]) -> PathBuf {
    let cpu = &candle_core::Device::Cpu;
    let mut rng = fastrand::Rng::with_seed(name.bytes().map(u64::from).sum());
    let mut random = |rows: usize, columns: usize, size: f32| {
        let values = (0..rows * columns).map(|_| (rng.f32() - rng.f32()) * size / (columns as f32).sqrt());
        Tensor::from_vec(values.collect(), (rows, columns), cpu).unwrap()
    };
    let mut weights = candle_core::safetensors::load(fixture.source().join("model.safetensors"), cpu).unwrap();
    let mut modules: Vec<String> = weights.keys().map(|key| key.trim_end_matches(".weight").into()).collect();
    modules.sort();
    let mut halves = HashMap::new();
    for module in modules.iter().filter(|module| targets.iter().any(|target| module.ends_with(target))) {
        let weight = weights.get_mut(&format!("{module}.weight")).unwrap();
        let (rows, columns) = weight.dims2().unwrap();
        let a = random(rank, columns, 1.0);
        let b = random(rows, rank, 1.0);
        let change = (b.matmul(&a).unwrap() * 2.0).unwrap();
        *weight = (weight.to_dtype(DType::F32).unwrap() + change).unwrap().to_dtype(DType::BF16).unwrap();
        halves.insert(format!("base_model.model.{module}.lora_A.weight"), a);
        halves.insert(format!("base_model.model.{module}.lora_B.weight"), b);
    }

    let whole = fixture.path(&format!("{name}-merged"));
    copy(&fixture.source(), &whole);
    candle_core::safetensors::save(&weights, whole.join("model.safetensors")).unwrap();
    let peft = fixture.path(name);
    fs::create_dir(&peft).unwrap();
    candle_core::safetensors::save(&halves, peft.join("adapter_model.safetensors")).unwrap();
    let config = json!({
        "peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets,
        "base_model_name_or_path": fixture.source(),
    });
    fs::write(peft.join("adapter_config.json"), config.to_string()).unwrap();
    peft
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

fn module(name: &str, source: &Path) -> String {
    format!("{name}={}", source.display())
}

fn loading(name: &str, source: &Path) -> Value {
    json!({ "lora_name": name, "lora_path": source })
}

fn replacing(name: &str, source: &Path) -> Value {
    merged(&loading(name, source), &json!({ "load_inplace": true }))
}

fn sampling(model: &str) -> Value {
    json!({
        "model": model, "prompt": random_tokens(70, 1), "n": 3, "max_tokens": 12, "seed": 1, "logprobs": 0,
        "ignore_eos": true, "return_token_ids": true,
    })
}

async fn sample(server: &Served, model: &str) -> Value {
    let answer = server.complete(sampling(model)).await;
    assert_eq!(answer["model"], model);
    answer["choices"].clone()
}

/// Runs for longer than any test.
fn endless(model: &str) -> Value {
    json!({ "model": model, "prompt": "a", "max_tokens": 60_000, "seed": 1, "ignore_eos": true })
}

async fn get(server: &Served, route: &str) -> Value {
    server.get(route).await.json().await.unwrap()
}

async fn metrics(server: &Served) -> String {
    server.get("/metrics").await.text().await.unwrap()
}

async fn assert_refused(response: Response, status: u16, words: &str) {
    let actual = response.status();
    let answer: Value = response.json().await.unwrap();
    let message = answer["error"]["message"].as_str().unwrap_or_default();
    assert!(actual == status && message.contains(words), "{actual} {answer}, and not {status} {words}");
}

fn logprobs(choice: &Value) -> Vec<f64> {
    choice["logprobs"]["token_logprobs"].as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

async fn score(server: &Served, model: &str, tokens: &[u32]) -> Vec<f64> {
    let request = json!({ "model": model, "prompt": tokens, "max_tokens": 0, "echo": true, "logprobs": 0 });
    logprobs(&server.complete(request).await["choices"][0])
}

fn mean_distance(ours: &[f64], theirs: &[f64]) -> f64 {
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs()).sum::<f64>() / ours.len() as f64
}

async fn each_fine_tune_answers_as_its_merged_checkpoint_does(device: Device) {
    let family = Family::new();
    let fixture = &family.fixture;
    fine_tune(fixture, "third", 8, EVERY_MATRIX);
    let extracted = fixture.path("extracted");
    let extract = mkml("quantize").arg(fixture.path("third-merged")).arg("--onto").arg(&family.base);
    extract.arg("--base").arg(fixture.source()).arg("--out").arg(&extracted).succeeds();
    let modules = ["--enable-lora", "--lora-modules", &module("first", &family.first), &module("third", &extracted)];
    let server = family.serve(device).args(modules).listening();
    server.ask(LOAD, loading("second", &family.second)).await;

    let prompt = random_tokens(70, 1);
    for name in ["first", "second", "third"] {
        let checkpoint = fixture.path(&format!("{name}-merged"));
        let reference = Served::start(&checkpoint, &["--profile=s0", "--served-model-name", name, "--threads=1"]);
        let reply = sample(&server, name).await[2].clone();
        let reply_ids: Vec<u32> = serde_json::from_value(reply["token_ids"].clone()).unwrap();
        let expected = score(&reference, name, &[&prompt[..], &reply_ids].concat()).await;
        let (of_prompt, of_reply) = expected.split_at(prompt.len() - 1);

        let prefill = mean_distance(&score(&server, name, &prompt).await, of_prompt);
        let decode = mean_distance(&logprobs(&reply), of_reply);
        let base = mean_distance(&score(&server, "base", &prompt).await, of_prompt);
        eprintln!("{name}: {prefill:.3} in prefill and {decode:.3} in decode, and the base {base:.3}");
        assert!(prefill < 0.1 && decode < 0.1 && base > 0.3);
    }
}

async fn a_seed_gives_the_same_bits_alone_in_a_mixed_batch_and_beyond_max_loras(device: Device) {
    let family = Family::new();
    let third = fine_tune(&family.fixture, "third", 1, &["down_proj"]);
    let without_fine_tunes = sample(&family.serve(device).listening(), "base").await;
    let names = ["base", "first", "second", "third"];
    let mut alone = Vec::new();
    for max_loras in ["8", "2"] {
        let serve = family.serve_both(device).arg(module("third", &third));
        let server = serve.args(["--max-loras", max_loras, "--no-prefix-cache"]).listening();
        for name in &names[alone.len()..] {
            alone.push(sample(&server, name).await);
        }
        let all = async || {
            tokio::join!(
                sample(&server, names[0]),
                sample(&server, names[1]),
                sample(&server, names[2]),
                sample(&server, names[3])
            )
        };
        let (some, others) = tokio::join!(all(), all());
        for mixed in [some, others] {
            assert_eq!(<[Value; 4]>::from(mixed)[..], alone, "with --max-loras {max_loras}");
        }
    }
    assert_eq!(alone[0], without_fine_tunes);
    assert!(alone[1..].iter().all(|choices| *choices != alone[0]));
}

async fn the_prompt_cache_crosses_neither_fine_tunes_nor_a_reused_name(device: Device) {
    let family = Family::new();
    let server = family.serve_both(device).arg("--enable-lora").listening();
    let ask = async |model: &str, cached: usize| {
        let answer = server.complete(sampling(model)).await;
        assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], cached, "{model}");
        answer["choices"].clone()
    };
    ask("base", 0).await;
    let first = ask("first", 0).await;
    let second = ask("second", 0).await;
    assert_eq!(ask("second", 64).await, second);

    server.ask(UNLOAD, json!({ "lora_name": "second" })).await;
    server.ask(LOAD, loading("second", &family.first)).await;
    assert_eq!(ask("second", 0).await, first);
    server.ask(LOAD, replacing("first", &family.second)).await;
    assert_eq!(ask("first", 0).await, second);
    ask("base", 64).await;
}

/// The tokens of an endless stream.
struct Stream {
    response: Response,
    text: String,
    events: usize,
}

impl Stream {
    async fn start(server: &Served, model: &str) -> Self {
        let request = merged(&endless(model), &json!({ "stream": true, "logprobs": 0 }));
        Self { response: server.post("/v1/completions", request).await, text: String::new(), events: 0 }
    }

    async fn take_chunk(&mut self) {
        let chunk = self.response.chunk().await.unwrap().expect("the stream has ended");
        let start = self.text.rfind("\n\n").map_or(0, |end| end + 2);
        self.text += &String::from_utf8_lossy(&chunk);
        self.events += self.text[start..].matches("}\n\n").count();
    }

    /// The log-probabilities of the whole events that have come, once those are at least `count`.
    async fn read(&mut self, count: usize) -> Vec<Value> {
        while self.events < count {
            self.take_chunk().await;
        }
        let events = self.text.split_inclusive("\n\n").filter(|event| event.ends_with("}\n\n"));
        let events = events.map(|event| serde_json::from_str::<Value>(event.trim_start_matches("data: ")).unwrap());
        events.map(|event| event["choices"][0]["logprobs"]["token_logprobs"].clone()).collect()
    }
}

async fn requests_in_flight_outlive_the_unloading_or_replacing_of_their_fine_tune(device: Device) {
    let family = Family::new();
    let server = family.serve_both(device).args(["--enable-lora", "--max-loras=1"]).listening();
    let second = sample(&server, "second").await;

    // The stream has the only slot, so the other request waits through all of it.
    let mut stream = Stream::start(&server, "first").await;
    stream.read(1).await;
    let start = Instant::now();
    let meddle = async {
        server.reports(&[r#"max_lora="1",running_lora_adapters="first",waiting_lora_adapters="second""#]).await;
        server.ask(UNLOAD, json!({ "lora_name": "second" })).await;
        server.ask(LOAD, replacing("first", &family.second)).await;
        assert_refused(server.post("/v1/completions", sampling("second")).await, 404, "second").await;
        // The stream has run ahead of its reader, who reads for twice as long to be past that point.
        let deadline = Instant::now() + 2 * start.elapsed();
        while Instant::now() < deadline {
            stream.take_chunk().await;
        }
        let events = stream.read(10).await;
        drop(stream);
        events
    };
    let (waited, streamed) = tokio::join!(sample(&server, "second"), meddle);
    assert_eq!(waited, second);
    assert_eq!(sample(&server, "first").await, second);

    server.ask(LOAD, loading("again", &family.first)).await;
    let undisturbed = Stream::start(&server, "again").await.read(streamed.len()).await;
    assert!(streamed.iter().all(Value::is_array) && streamed == undisturbed[..streamed.len()]);
}

#[tokio::test]
async fn every_route_picks_the_fine_tune_that_is_named_and_never_another() {
    let family = Family::new();
    let server = family.serve_both(mkml).arg(module("acme/first", &family.first)).listening();
    let listing = get(&server, "/v1/models").await;
    assert_eq!(listing["models"], json!(["base", "acme/first", "first", "second"]));
    assert_eq!([&listing["data"][0]["parent"], &listing["data"][1]["parent"]], [&Value::Null, &json!("base")]);
    assert_eq!(get(&server, "/v1/models/acme/first").await, listing["data"][1]);

    let naming = |model: &str, request: &Value| merged(request, &json!({ "model": model }));
    let chat = body(json!({ "generation_params": { "best_of": 2, "max_output_tokens": 8 } }));
    let first = server.ask("/chat", naming("first", &chat)).await;
    let base = server.ask("/chat", chat.clone()).await;
    assert!(first["model_name"] == "first" && base["model_name"] == "base");
    assert_ne!(first["candidates"], base["candidates"]);
    assert_eq!(server.ask("/models/acme/first/chat", chat.clone()).await["candidates"], first["candidates"]);

    let text = json!({ "text": "Once", "max_tokens": 20, "seed": 1 });
    let generated = |answer: &Value| answer["responses"][0]["text"].clone();
    let first_text = generated(&server.ask("/generate", naming("first", &text)).await);
    assert_ne!(first_text, generated(&server.ask("/generate", text.clone()).await));
    let instances = json!({ "instances": [chat, naming("first", &text)] });
    let predictions = server.ask("/v1/models/first:predict", instances.clone()).await["predictions"].clone();
    assert!(predictions[0]["candidates"] == first["candidates"] && generated(&predictions[1]) == first_text);

    assert_refused(server.post("/v1/models/second:predict", &instances).await, 400, "instances[1].model").await;
    assert_refused(server.post("/models/second/chat", naming("first", &chat)).await, 400, "model differs").await;
    assert_refused(server.post("/chat", merged(&chat, &json!({ "model": 1 }))).await, 400, "model").await;
    let requests = [
        ("/chat", chat.clone()),
        ("/generate", text),
        ("/tokenize", json!({ "prompt": "a" })),
        ("/detokenize", json!({ "tokens": [97] })),
        ("/v1/completions", json!({ "prompt": "a" })),
        ("/v1/chat/completions", json!({ "messages": [] })),
    ];
    for (route, request) in &requests {
        assert_refused(server.post(route, naming("other", request)).await, 404, "model other is not served").await;
    }
    assert_refused(server.post("/models/other/chat", &chat).await, 404, "other").await;
    assert_refused(server.post("/v1/models/other:predict", &instances).await, 404, "other").await;
    assert_refused(server.get("/v1/models/other").await, 404, "other").await;

    // A server that takes no fine-tunes has no other name either.
    let plain = family.serve(mkml).listening();
    for (route, request) in &requests {
        let status = plain.post(route, naming("other", request)).await.status();
        assert_eq!(status, 404, "{route}");
    }
    let metrics = metrics(&plain).await;
    assert!(
        metrics.contains("vllm:cache_config_info{") && !metrics.contains("lora") && !metrics.contains("mkml_model")
    );
}

#[tokio::test]
async fn a_fine_tune_has_its_own_submission_and_chat_template_and_shares_the_reward_model() {
    let family = Family::new();
    let (_kept, reward) = classifier();
    let submission = |opening: &str, best_of: usize| {
        json!({
            "model_repo": "any", "reward_repo": reward, "formatter": { "memory_template": opening },
            "generation_params": { "best_of": best_of, "max_output_tokens": 4 },
        })
    };
    let write = |name: &str, content: Value| {
        fs::write(family.fixture.path(name), content.to_string()).unwrap();
        family.fixture.path(name)
    };
    fs::copy(family.fixture.source().join("tokenizer.json"), family.first.join("tokenizer.json")).unwrap();
    let template = "{% for message in messages %}[{{ message.content }}]{% endfor %}";
    write(
        "first/tokenizer_config.json",
        json!({ "add_bos_token": true, "bos_token": "<s>", "chat_template": template }),
    );
    let own = json!({ "name": "first", "path": family.first, "submission": write("own.json", submission("Own. ", 3)) });
    let serve = family.serve(mkml).arg("--submission").arg(write("base.json", submission("Base. ", 2)));
    let server = serve.args(["--enable-lora", "--lora-modules", &own.to_string(), &module("second", &family.second)]);
    let server = server.listening();
    let with = |submission: Value| merged(&loading("third", &family.first), &json!({ "submission": submission }));
    server.ask(LOAD, with(submission("Sent. ", 4))).await;

    let expected = [("base", "Base. ", 2), ("first", "Own. ", 3), ("second", "Base. ", 2), ("third", "Sent. ", 4)];
    for (model, opening, best_of) in expected {
        let answer = server.ask("/chat", body(json!({ "model": model }))).await;
        assert!(answer["model_input"].as_str().unwrap().starts_with(opening), "{answer}");
        assert!(answer["candidates"].as_array().unwrap().len() == best_of && answer["reward_input"].is_string());
    }
    let dialogue =
        |model: &str| json!({ "model": model, "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 1 });
    assert_eq!(server.ask("/v1/chat/completions", dialogue("first")).await["usage"]["prompt_tokens"], "[Hi]".len());
    assert_refused(server.post("/v1/chat/completions", dialogue("base")).await, 400, "template").await;

    server.ask(UNLOAD, json!({ "lora_name": "third" })).await;
    let faults = [
        (json!({ "reward_repo": "acme/judge" }), "reward_repo is acme/judge"),
        (json!({ "generation_params": { "best_of": 999 } }), "generation_params.best_of"),
        (json!({ "formatter": { "memory_template": "{mood}" } }), "submission.formatter.memory_template"),
        (json!({ "formater": {} }), "Did you mean formatter?"),
        (json!({ "model_repo": family.first, "revision": "old" }), "submission.revision"),
    ];
    for (change, words) in faults {
        assert_refused(server.post(LOAD, with(merged(&submission("", 1), &change))).await, 400, words).await;
    }
}

#[tokio::test]
async fn what_cannot_be_loaded_is_refused_and_the_server_serves_on() {
    let family = Family::new();
    let fixture = &family.fixture;
    let server = family.serve_both(mkml).args(["--enable-lora", "--max-lora-rank=16"]).listening();
    let before = sample(&server, "first").await;

    let damaged = fixture.path("damaged");
    copy(&family.first, &damaged);
    let tensors = fs::read(damaged.join("adapter_model.safetensors")).unwrap();
    fs::write(damaged.join("adapter_model.safetensors"), &tensors[..tensors.len() / 2]).unwrap();
    let wider = Fixture::edited(json!({ "intermediate_size": 256 }), |_, _| {});
    let rewarded = json!({ "submission": { "model_repo": "any", "reward_repo": "acme/judge" } });
    let refusals = [
        (json!({ "lora_name": "new" }), 400, "lora_path is required"),
        (loading("", &family.first), 400, "lora_name"),
        (loading("a,b", &family.first), 400, "comma"),
        (loading("new", Path::new("")), 400, "lora_path"),
        (loading("first", &family.second), 400, "load_inplace"),
        (replacing("base", &family.first), 400, "the base model's name"),
        (loading("new", &fixture.path("absent")), 404, "there is no folder"),
        (loading("new", &family.base), 400, "cannot load the fine-tune new"),
        (loading("new", &fine_tune(fixture, "high", 17, &["q_proj"])), 400, "rank"),
        (loading("new", &fine_tune(&wider, "foreign", 4, EVERY_MATRIX)), 400, "cannot load the fine-tune new"),
        (replacing("first", &damaged), 400, "adapter_model.safetensors"),
        (merged(&loading("new", &family.first), &rewarded), 400, "acme/judge"),
    ];
    for (request, status, words) in refusals {
        assert_refused(server.post(LOAD, request).await, status, words).await;
    }
    for (name, status) in [("new", 404), ("base", 404), ("", 400)] {
        assert_refused(server.post(UNLOAD, json!({ "lora_name": name })).await, status, name).await;
    }
    assert_eq!(get(&server, "/v1/models").await["models"], json!(["base", "first", "second"]));
    assert_eq!(sample(&server, "first").await, before);

    // Of two at once for a name, one wins.
    let load = async || server.post(LOAD, loading("new", &family.first)).await.status().as_u16();
    assert!(matches!(tokio::join!(load(), load()), (200, 400) | (400, 200)));
}

#[test]
fn a_fine_tune_in_the_flags_that_cannot_be_loaded_stops_the_start() {
    let family = Family::new();
    let fails = |modules: &[&str]| family.serve(mkml).args(["--port=0", "--lora-modules"]).args(modules).fails();
    let first = module("first", &family.first);
    assert!(fails(&["first"]).contains("expected NAME=SOURCE"));
    assert!(fails(&[&format!("{first},{first}")]).contains("names first twice"));
    assert!(fails(&[&first, &module("gone", &family.fixture.path("gone"))]).contains("cannot load the fine-tune gone"));
    assert!(fails(&[&first, "--max-loras=0"]).contains("--max-loras is 0"));
    let old = mkml("serve").arg(format!("{ROOT}/crates/mkml/tests/stored/v1/q4")).args(["--port=0", "--enable-lora"]);
    let message = old.fails();
    assert!(message.contains("format 1"), "{message}");
}

#[tokio::test]
async fn the_runtime_routes_are_off_by_default_and_behind_the_key() {
    let family = Family::new();
    let server = family.serve_both(mkml).listening();
    for route in [LOAD, UNLOAD] {
        assert_refused(server.post(route, replacing("first", &family.second)).await, 404, "--enable-lora").await;
    }
    assert_refused(server.get("/v1/lora_store").await, 404, "--lora-store").await;

    let mut server = family.serve(mkml).args(["--enable-lora", "--api-key=open-sesame"]).listening();
    let request = loading("first", &family.first);
    for route in [LOAD, UNLOAD] {
        assert_eq!(server.post(route, &request).await.status(), StatusCode::UNAUTHORIZED);
    }
    assert_eq!(server.get("/v1/lora_store").await.status(), StatusCode::UNAUTHORIZED);
    server.api_key = Some("open-sesame");
    assert_eq!(server.ask(LOAD, request.clone()).await, json!({ "lora_name": "first", "status": "loaded" }));
    assert_eq!(server.ask(UNLOAD, request).await["status"], "unloaded");
}

#[tokio::test]
async fn a_fine_tune_has_series_of_its_own_until_it_is_unloaded() {
    let family = Family::new();
    let server = family.serve_both(mkml).arg("--enable-lora").listening();
    sample(&server, "base").await;
    sample(&server, "first").await;
    let running = [send(&server, endless("first")).await, send(&server, endless("second")).await];
    let expected = [
        "mkml_generated_tokens_total 72\n",
        "mkml_requests_running 2.0\n",
        r#"mkml_requests_total{route="/v1/completions",status="200"} 2"#,
        r#"mkml_model_requests_total{model_name="first",route="/v1/completions",status="200"} 1"#,
        r#"mkml_model_generated_tokens_total{model_name="first"} 36"#,
        r#"mkml_model_request_seconds_count{model_name="base"} 1"#,
        r#"mkml_model_requests_waiting{model_name="second"} 0"#,
        r#"mkml_model_requests_running{model_name="second"} 1"#,
        r#"vllm:lora_requests_info{max_lora="8",running_lora_adapters="first,second",waiting_lora_adapters=""} 1"#,
        r#"vllm:cache_config_info{block_size="32",enable_prefix_caching="True",num_gpu_blocks="6103"} 1"#,
    ];
    server.reports(&expected).await;
    assert!(server.later_lines.iter().any(|line| line.contains(r#"model="first""#)));

    server.ask(UNLOAD, json!({ "lora_name": "first" })).await;
    drop(running);
    server.reports(&[r#"mkml_requests_total{route="/v1/completions",status="499"} 2"#]).await;
    let metrics = metrics(&server).await;
    assert!(!metrics.contains("\"first") && metrics.contains("mkml_generated_tokens_total 72\n"), "{metrics}");
}

/// Waits until the server's account of its store is as wanted.
async fn store_status(server: &Served, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        let status = get(server, "/v1/lora_store").await;
        if is_wanted(&status) {
            return status;
        }
        assert!(Instant::now() < deadline, "{status}");
        sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::test]
async fn a_server_follows_its_store_and_no_fault_there_stops_it() {
    let family = Family::new();
    let store = family.fixture.path("store");
    let late = family.fixture.path("late");
    let put = |name: &str, content: Value| {
        fs::write(store.join("next.partial"), content.to_string()).unwrap();
        fs::rename(store.join("next.partial"), store.join(format!("{name}.json"))).unwrap();
    };
    let serve = || family.serve(mkml).arg("--lora-store").arg(&store);
    let early = serve().listening();
    assert_eq!(get(&early, "/v1/lora_store").await, json!({ "loaded": {}, "failed": {} }));
    fs::create_dir(&store).unwrap();
    put("one", loading("one", &family.first));
    put("late", loading("late", &late));
    put("misnamed", loading("one", &family.second));
    put("garbled", json!("{"));
    fs::write(store.join("notes.txt"), "not an entry").unwrap();

    // A new replica has it all by the time that it is ready, and one that was running catches up.
    let server = serve().arg("--enable-lora").listening();
    let status = get(&server, "/v1/lora_store").await;
    assert_eq!(status["loaded"], json!({ "one": family.first }));
    assert_eq!(Vec::from_iter(status["failed"].as_object().unwrap().keys()), ["garbled", "late", "misnamed"]);
    assert_eq!(status["failed"]["late"]["lora_path"], json!(late));
    assert!(status["failed"]["late"]["error"].as_str().unwrap().contains("there is no folder"));
    store_status(&early, |theirs| *theirs == status).await;
    let first = sample(&server, "one").await;
    assert_eq!(sample(&early, "one").await, first);
    assert_refused(server.post("/v1/completions", sampling("late")).await, 404, "late").await;
    for route in [LOAD, UNLOAD] {
        assert_refused(server.post(route, replacing("one", &family.second)).await, 409, "--lora-store").await;
    }

    // An entry that failed is tried again, and a change that fails leaves what was there.
    copy(&family.second, &late);
    put("one", loading("one", &family.fixture.path("absent")));
    store_status(&server, |status| status["loaded"]["late"].is_string() && status["failed"]["one"].is_object()).await;
    assert_eq!(sample(&server, "one").await, first);
    put("one", loading("one", &family.second));
    store_status(&server, |status| status["loaded"]["one"] == json!(family.second)).await;
    assert_eq!(sample(&server, "one").await, sample(&server, "late").await);

    // A store that cannot be listed, or has vanished, unloads nothing.
    let aside = family.fixture.path("aside");
    fs::rename(&store, &aside).unwrap();
    fs::write(&store, "not a folder").unwrap();
    store_status(&server, |status| status["error"].is_string()).await;
    fs::remove_file(&store).unwrap();
    store_status(&server, |status| status["error"].is_null()).await;
    assert_eq!(get(&server, "/v1/models").await["models"], json!(["base", "late", "one"]));

    fs::rename(&aside, &store).unwrap();
    for name in ["one", "garbled", "misnamed"] {
        fs::remove_file(store.join(format!("{name}.json"))).unwrap();
    }
    store_status(&server, |status| *status == json!({ "loaded": { "late": late }, "failed": {} })).await;
    assert_refused(server.post("/v1/completions", sampling("one")).await, 404, "one").await;
}

#[tokio::test]
async fn bench_gives_each_client_a_fine_tune_of_its_own_and_says_so() {
    let bench = || mkml("bench").args(["--input-tokens=40", "--output-tokens=3", "--best-of=2", "--threads=1"]);
    let random = bench().arg(format!("{ROOT}/models/tiny")).args(["--random-weights", "--lora-modules=r=random:16"]);
    let report = random.args(["--fine-tunes=4", "--batch-sizes=3,5"]).json();
    assert_eq!(report["fine_tunes"], json!({ "loaded": 4, "sources": ["random:16"] }));
    assert_eq!([&report["latencies"][0]["fine_tunes"], &report["latencies"][1]["fine_tunes"]], [3, 4]);

    let family = Family::new();
    let server = family.serve_both(mkml).listening();
    let remote = || bench().args(["--url", &server.url, "--batch-sizes=2", "--requests=2"]);
    assert!(remote().json().get("fine_tunes").is_none());
    assert!(!metrics(&server).await.contains(r#"model_name="first",route"#));
    let (table, _) = remote().arg("--fine-tunes=2").succeeds();
    assert!(table.contains("on fine-tunes (2 loaded)"), "{table}");
    // One token to warm up, and one request.
    server.reports(&[r#"mkml_model_prompt_tokens_total{model_name="second"} 41"#]).await;
    let chat = mkml("bench").args(["--url", &server.url, "--conversation", "--fine-tunes=2", "--batch-sizes=2"]);
    chat.args(["--input-tokens=300", "--output-tokens=1", "--best-of=1"]).succeeds();
    server.reports(&[r#"model_name="second",route="/chat""#]).await;
    assert!(remote().arg("--fine-tunes=3").fails().contains("the server lists 2"));
}

#[tokio::test]
async fn generate_answers_from_a_fine_tune() {
    let family = Family::new();
    let flags = ["--prompt=Once", "--max-tokens=12", "--seed=1", "--ignore-eos", "--lora"];
    let generated = mkml("generate").arg(&family.base).args(flags).arg(&family.first).json();
    let request = merged(&sampling("first"), &json!({ "prompt": "Once", "n": 1, "top_k": 40 }));
    let served = family.serve_both(mkml).listening().complete(request).await;
    assert_eq!(generated["candidates"][0]["token_ids"], served["choices"][0]["token_ids"]);
}
