//! Speculative decoding changes no reply.

use std::fs;

use serde_json::{Value, json};

use crate::checkpoint::{EOS, Fixture, VOCABULARY, random_tokens};
use crate::cuda::{launches, on_gpu};
use crate::determinism::{probe, under_load};
use crate::lora_serving::{EVERY_MATRIX, fine_tune};
use crate::pipeline::Desk;
use crate::process::{Invocation, ROOT, Served, mkml};

/// The fixture's weights, each moved a little, so that it guesses many of the fixture's tokens and not all.
pub fn similar(changes: Value) -> Fixture {
    Fixture::edited(changes, |_, values| values.iter_mut().step_by(7).for_each(|value| *value *= 0.5))
}

/// The drafts, their tokens, and those that were accepted.
async fn totals(server: &Served) -> [u64; 3] {
    let metrics = server.get("/metrics").await.text().await.unwrap();
    ["drafts", "draft_tokens", "accepted_tokens"].map(|name| {
        let series = format!("vllm:spec_decode_num_{name}_total ");
        metrics.lines().find_map(|line| line.strip_prefix(&series)).unwrap().parse().unwrap()
    })
}

fn requests() -> [Value; 4] {
    let stops = Vec::from_iter(('a'..='p').map(String::from));
    let penalties = json!({ "presence_penalty": 0.5, "frequency_penalty": 0.4, "repetition_penalty": 1.2 });
    let endings = json!({ "logit_bias": { EOS.to_string(): 4, "269": 2 }, "min_tokens": 5 });
    [penalties, json!({ "stop": stops, "min_tokens": 2 }), endings, json!({ "model": "tuned", "temperature": 0.7 })]
        .map(|mut body| {
            let shared = json!({ "prompt": random_tokens(40, 5), "n": 2, "max_tokens": 14, "seed": 3, "logprobs": 1 });
            body.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
            body
        })
}

/// The choices of each request, and a stream's events for one candidate.
async fn replies(server: &Served) -> Vec<Value> {
    let mut replies = Vec::new();
    for request in requests() {
        replies.push(server.complete(request).await["choices"].clone());
    }
    let [_, mut streamed, ..] = requests();
    streamed["stream"] = true.into();
    streamed["n"] = 1.into();
    let events = server.post("/v1/completions", streamed).await.text().await.unwrap();
    let chunks = events.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    replies.extend(chunks.map(|chunk| chunk["choices"].clone()));
    replies
}

async fn assert_same_replies(device: impl Fn(&str) -> Invocation, depths: &[&[&str]]) {
    let fixture = Fixture::edited(json!({ "sliding_window": 100 }), |_, _| {});
    let model = fixture.quantized("s0");
    let tuned = format!("tuned={}", fine_tune(&fixture, "tuned", 4, EVERY_MATRIX).display());
    let serve = || device("serve").arg(&model).args(["--lora-modules", &tuned]);
    let plain = serve().listening();
    let expected = (replies(&plain).await, plain.complete(probe()).await["choices"].clone());
    assert_eq!(totals(&plain).await, [0; 3]);

    let drafter = similar(json!({}));
    let draft_model = drafter.quantized("q4");
    for flags in depths {
        let server = serve().arg("--draft-model").arg(&draft_model).args(*flags).listening();
        assert_eq!((replies(&server).await, under_load(&server).await), expected, "{flags:?}");
        let [drafts, tokens, accepted] = totals(&server).await;
        let has_both_outcomes = accepted > drafts / 4 && accepted < tokens;
        assert!(has_both_outcomes || flags.is_empty(), "{flags:?}: {drafts} {tokens} {accepted}");
    }
}

#[tokio::test]
async fn a_seed_gives_the_same_tokens_and_log_probabilities_at_any_depth_and_under_load() {
    let tight = ["--draft-tokens=7", "--max-num-batched-tokens=23", "--max-num-seqs=9"];
    assert_same_replies(mkml, &[&[], &["--draft-tokens=1"], &["--draft-tokens=3"], &tight]).await;
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn so_it_does_on_the_gpu() {
    assert_same_replies(
        |name| on_gpu(name).env("GPUSIM_DEVICE", "h100").env("GPUSIM_SEED", "4"),
        &[&["--draft-tokens=2"]],
    )
    .await;
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_window_that_leaves_a_piece_of_a_long_prompt_within_a_draft_changes_no_bit() {
    let model = Fixture::edited(json!({ "sliding_window": 1200, "max_position_embeddings": 2048 }), |_, _| {});
    let folder = model.quantized("q4");
    let serve = || on_gpu("serve").arg(&folder);
    let servers = [serve().listening(), serve().arg("--draft-tokens=3").arg("--draft-model").arg(&folder).listening()];
    for seed in 0..4 {
        let mut body = json!({ "prompt": random_tokens(1322, 1), "n": 8, "max_tokens": 12, "ignore_eos": true });
        (body["seed"], body["logprobs"]) = (seed.into(), 1.into());
        let (plain, drafted) = tokio::join!(servers[0].complete(body.clone()), servers[1].complete(body));
        assert_eq!(plain["choices"], drafted["choices"]);
    }
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn the_drafters_passes_and_the_models_checks_run_as_graphs() {
    let counters = tempfile::NamedTempFile::new().unwrap();
    let tiny = format!("{ROOT}/models/tiny");
    let serve = on_gpu("serve").args([&tiny, "--random-weights", "--draft-model", &tiny, "--draft-tokens=3"]);
    let server = serve.env("GPUSIM_COUNTERS", counters.path()).listening();
    let at_start = launches(counters.path()).len();
    server.complete(json!({ "prompt": [1, 2], "n": 2, "max_tokens": 13, "ignore_eos": true })).await;
    // Random weights come from the same seeds, so this drafter is the model.
    assert_eq!(totals(&server).await, [6, 18, 18]);
    let steps = launches(counters.path()).split_off(at_start).into_iter().filter(|launch| launch["kernel"] == "embed");
    let in_graphs = Vec::from_iter(steps.map(|launch| launch["replay"].is_u64()));
    assert_eq!(in_graphs, [&[false; 2][..], &[true; 12]].concat(), "only the two prompts are outside");
}

fn edit_tokenizer(fixture: &Fixture, edit: impl Fn(&mut Value)) {
    let path = fixture.source().join("tokenizer.json");
    let mut tokenizer = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut tokenizer);
    fs::write(path, tokenizer.to_string()).unwrap();
}

#[test]
fn a_drafter_with_other_tokens_is_refused_by_name_and_one_that_lacks_added_tokens_is_not() {
    let tuned = Fixture::edited(json!({ "vocab_size": VOCABULARY + 64 }), |_, _| {});
    edit_tokenizer(&tuned, |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        let last = added.last().unwrap().clone();
        for id in last["id"].as_u64().unwrap() + 1..VOCABULARY as u64 + 64 {
            let mut token = last.clone();
            token["id"] = id.into();
            token["content"] = format!("<added {id}>").into();
            added.push(token);
        }
    });
    let model = tuned.quantized("s0");
    let flags = ["--prompt=a<added 300>b", "--seed=1", "--best-of=3", "--repetition-penalty=1.1", "--ignore-eos"];
    let generate = || mkml("generate").arg(&model).args(flags);
    let base = Fixture::new();
    let drafted = generate().arg("--draft-tokens=2").arg("--draft-model").arg(base.quantized("q4")).json();
    assert_eq!(drafted["candidates"], generate().json()["candidates"]);
    let tokens = drafted["candidates"][0]["token_ids"].as_array().unwrap();
    assert!(tokens.iter().any(|token| token.as_u64().unwrap() >= VOCABULARY as u64));

    let other = Fixture::new();
    edit_tokenizer(&other, |tokenizer| {
        let ids = &mut tokenizer["model"]["vocab"];
        let a = ids["a"].take();
        ids["a"] = std::mem::replace(&mut ids["b"], a);
    });
    let stranger = other.quantized("q4");
    let error = generate().arg("--draft-model").arg(&stranger).fails();
    assert!(error.contains(stranger.to_str().unwrap()) && error.contains(r#""a" in the model, and "b""#), "{error}");

    assert!(generate().arg("--draft-tokens=2").fails().contains("--draft-tokens needs --draft-model"));
    let forced = generate().arg("--draft-acceptance=0.5").arg("--draft-model").arg(&model).fails();
    assert!(forced.contains("--random-weights"), "{forced}");
}

#[test]
fn a_submission_runs_with_its_drafter() {
    let desk = Desk::new();
    let keys = |drafter: &str| json!({ "model_repo": desk.fixture.source(), "draft_repo": drafter });
    let drafter = similar(json!({ "num_hidden_layers": 1 }));
    let (record, _) = desk.submit(&desk.file_with(keys(drafter.source().to_str().unwrap())), &["--no-eval"]);
    assert!(record["stress"].is_object(), "{record}");
    let error = desk.offline("submit").arg(desk.file_with(keys("acme/absent"))).arg("--no-eval").fails();
    assert!(error.contains("cannot use the draft model acme/absent"), "{error}");
}
