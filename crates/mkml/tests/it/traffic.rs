//! Chat traffic: replaying it, keeping its prompts cached, and what the server says about it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::checkpoint::Fixture;
use crate::cuda::on_gpu;
use crate::pipeline::Desk;
use crate::process::{Invocation, ROOT, Served, mkml};
use crate::reward::classifier;

/// Of `models/tiny`, to which a letter is a token.
const BLOCK_BYTES: usize = 8192;

fn serve_tiny(serve: Invocation) -> Invocation {
    serve.arg(format!("{ROOT}/models/tiny")).arg("--random-weights")
}

fn conversation(seed: u64, turns: usize) -> Value {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut text = |letters| String::from_iter((0..letters).map(|_| rng.lowercase()));
    let history =
        Vec::from_iter(["U", "B"].repeat(turns).iter().map(|sender| json!({ "sender": sender, "message": text(5) })));
    json!({ "bot_name": "B", "user_name": "U", "memory": text(90), "chat_history": history })
}

fn conversations(folder: &Path, count: u64, turns: usize) -> PathBuf {
    let path = folder.join("chats.jsonl");
    fs::write(&path, String::from_iter((0..count).map(|seed| format!("{}\n", conversation(seed, turns))))).unwrap();
    path
}

async fn metric(server: &Served, series: &str) -> f64 {
    let metrics = server.get("/metrics").await.text().await.unwrap();
    let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {metrics}")).parse().unwrap()
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn the_host_cache_keeps_four_times_the_gpus_conversations_with_the_same_bits() {
    // The GPU has room for two conversations of 384 tokens.
    let serve = || {
        serve_tiny(on_gpu("serve")).args(["--stable-truncation", "--kv-cache-size", &(24 * BLOCK_BYTES).to_string()])
    };
    let [with, without] = [serve().arg("--host-cache-size=1MB").listening(), serve().listening()];
    let folder = tempfile::tempdir().unwrap();
    let replay = mkml("bench").args(["--url", &with.url, "--conversations"]).arg(conversations(folder.path(), 8, 60));
    let sizes =
        ["--live=8", "--batch-sizes=2", "--requests=64", "--input-tokens=384", "--output-tokens=2", "--best-of=1"];
    let share = replay.args(sizes).json()["latencies"][0]["cached_share"].as_f64().unwrap();
    println!("{share} of the prompt tokens were cached");
    assert!(share >= 0.7, "{share}");

    let host_hits = async || metric(&with, r#"mkml_cache_hit_tokens_total{tier="host"}"#).await;
    let before = host_hits().await;
    for (turns, seed) in [10, 11].into_iter().flat_map(|turns| (20..24).map(move |seed| (turns, seed))) {
        let mut body = conversation(seed, 11);
        body["chat_history"].as_array_mut().unwrap().truncate(2 * turns - 1);
        body["generation_params"] = json!({ "best_of": 2, "max_output_tokens": 3 });
        body["seed"] = seed.into();
        let (ours, theirs) = tokio::join!(with.ask("/chat", body.clone()), without.ask("/chat", body));
        assert_eq!(ours["candidates"], theirs["candidates"]);
        assert_eq!(theirs["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    }
    assert!(host_hits().await >= before + 4.0 * 256.0);
    with.reports(&[r#"num_gpu_blocks="24",num_cpu_blocks="122""#]).await;
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn a_large_best_of_does_not_lower_max_num_seqs() {
    let bench = serve_tiny(on_gpu("bench")).args(["--best-of=130", "--kv-cache-size=4MB", "--conversations"]);
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("submission.json");
    fs::write(&file, json!({ "model_repo": "a/b", "generation_params": { "best_of": 257 } }).to_string()).unwrap();
    let error = bench.arg(conversations(folder.path(), 1, 1)).arg("--submission").arg(file).fails();
    assert!(error.contains("256"), "{error}");
}

#[test]
fn a_pod_gets_the_host_cache_beside_its_memory_and_the_cpu_says_that_it_needs_none() {
    let desk = Desk::new();
    let submit = desk.mkml("submit").arg(desk.file_with(json!({ "model_repo": "a/b" })));
    let flags = [
        "--dry-run",
        "--device=cuda",
        "--target=kubernetes",
        "--image=mkml",
        "--store=s3://models",
        "--host-cache-size=32GiB",
    ];
    let (objects, _) = submit.args(flags).succeeds();
    let (jobs, server) = objects.split_once("kind: Deployment").unwrap();
    assert!(jobs.contains("memory: 16Gi") && !jobs.contains("49152Mi"), "{objects}");
    assert!(server.contains("memory: 49152Mi") && server.contains("34359738368"), "{objects}");

    let server = serve_tiny(mkml("serve")).arg("--host-cache-size=1GB").listening();
    assert!(server.log.contains("--host-cache-size changes nothing on the CPU"), "{}", server.log);
}

#[tokio::test]
async fn a_replay_sends_each_recorded_turn_once_and_is_set_beside_a_baseline() {
    let server = serve_tiny(mkml("serve")).listening();
    let folder = tempfile::tempdir().unwrap();
    let file = conversations(folder.path(), 1, 3);
    let bench = || mkml("bench").args(["--url", &server.url, "--live=1", "--requests=6", "--conversations"]).arg(&file);
    let report = bench().args(["--batch-sizes=1", "--think-time=0.05", "--price-per-hour=3.6"]).json();
    let level = &report["latencies"][0];
    let figure = |key: &str| level[key].as_f64().unwrap();
    assert_eq!([&report["best_of"], &report["replay"]["live"]], [8, 1]);
    // The three turns differ by two messages of nine letters, and six requests have each twice.
    let longest = report["input_tokens"].as_f64().unwrap();
    assert!((figure("window_fill") - (longest - 18.0) / longest).abs() < 1e-9, "{report}");
    // A third of the requests start a pass over the file, and find nothing of the pass before.
    assert!((0.4..0.67).contains(&figure("cached_share")), "{report}");
    assert!(
        figure("throughput") < 6.0 / (5.0 * 0.05)
            && (figure("cost_per_thousand") * figure("throughput") - 1.0).abs() < 1e-9
    );
    assert!(figure("first_token_mean") < figure("latency_mean") && figure("latency_p90") <= figure("latency_p99"));
    server.reports(&[r#"route="/chat",status="200"} 7"#]).await;

    let baseline = folder.path().join("baseline.json");
    fs::write(&baseline, report.to_string()).unwrap();
    let again = bench().args(["--batch-sizes=1", "--think-time=0.05", "--baseline"]).arg(&baseline).json();
    let level = &again["latencies"][0];
    let ratio = level["throughput"].as_f64().unwrap() / figure("throughput");
    assert!((level["throughput_ratio"].as_f64().unwrap() - ratio).abs() < 1e-9);
    assert!(bench().arg("--baseline").arg(&baseline).fails().contains("another workload"));
    let changed = || bench().args(["--batch-sizes=1", "--think-time=0.05", "--best-of=1", "--baseline"]).arg(&baseline);
    let (table, log) = changed().succeeds();
    assert!(table.contains("\nthe baseline was") && log.contains("differs in its candidates"), "{table}{log}");
    fs::write(&file, conversation(9, 3).to_string()).unwrap();
    assert!(changed().fails().contains("another workload"));
    assert!(bench().arg("--baseline").arg(&file).fails().contains("not the --json of a run"));
}

#[test]
fn requests_at_a_rate_do_not_wait_for_each_other_and_those_refused_are_counted() {
    let bench = serve_tiny(mkml("bench")).args(["--max-queued-requests=2", "--max-num-seqs=8", "--output-tokens=200"]);
    let report = bench.args(["--rate=100000", "--requests=30"]).json();
    let level = &report["latencies"][0];
    assert!(level["rate"] == 1e5 && (1..30).contains(&level["refused"].as_u64().unwrap()), "{report}");
}

#[test]
fn a_replay_at_a_rate_starts_conversations_when_all_are_busy_and_says_if_passes_would_share_prompts() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("chats.jsonl");
    let mut body = conversation(0, 3);
    body["formatter"] = json!({ "memory_template": "" });
    fs::write(&file, body.to_string()).unwrap();
    let bench = serve_tiny(mkml("bench")).arg("--conversations").arg(file);
    let (report, log) = bench.args(["--live=1", "--rate=100000", "--requests=5", "--json"]).succeeds();
    assert!(serde_json::from_str::<Value>(&report).unwrap()["latencies"][0]["live"].as_u64() > Some(1), "{report}");
    assert!(log.contains("does not show `memory`"), "{log}");
}

#[tokio::test]
async fn the_heading_and_the_metrics_say_what_the_reward_model_did() {
    let (_fixture, reward_model) = classifier();
    let model = Fixture::new();
    let serve = mkml("serve").arg(model.quantized("s0")).args(["--served-model-name=m", "--reward-model"]);
    let server = serve.arg(reward_model).listening();
    let answer = server.ask("/chat", conversation(0, 1)).await;
    let usage = |key: &str| answer["usage"][key].as_f64().unwrap();
    server.reports(&[r#"vllm:e2e_request_latency_seconds_count{model_name="m"} 1"#, "mkml_ranking_backlog 0"]).await;
    for (series, expected) in [
        ("mkml_winner_reward_sum", answer["candidates"][0]["score"].as_f64().unwrap()),
        ("mkml_ranking_seconds_sum", answer["seconds"]["ranking"].as_f64().unwrap()),
        (r#"vllm:prompt_tokens_total{model_name="m"}"#, usage("prompt_tokens")),
        (r#"vllm:generation_tokens_total{model_name="m"}"#, usage("completion_tokens")),
        (r#"vllm:request_decode_time_seconds_sum{model_name="m"}"#, answer["seconds"]["decode"].as_f64().unwrap()),
        (r#"vllm:request_generation_tokens_count{model_name="m"}"#, 8.0),
    ] {
        assert!((metric(&server, series).await - expected).abs() < 1e-5, "{series}");
    }

    let bench =
        || mkml("bench").args(["--url", &server.url, "--batch-sizes=1", "--input-tokens=9", "--output-tokens=2"]);
    assert!(bench().succeeds().0.contains("2 out, not ranked\n"));
    assert!(bench().arg("--ranked").succeeds().0.contains("2 out, ranked by the reward model\n"));
}

#[test]
fn truncation_that_keeps_defeating_the_cache_is_logged_once_with_the_remedy() {
    let folder = tempfile::tempdir().unwrap();
    let file = conversations(folder.path(), 1, 400);
    let warnings = |flags: &[&str]| {
        let bench = serve_tiny(mkml("bench")).arg("--conversations").arg(&file).args(flags);
        let sizes = ["--live=1", "--batch-sizes=1", "--requests=90", "--input-tokens=384", "--output-tokens=1"];
        bench.args(sizes).env("MKML_LOG", "warn").succeeds().1.matches("--stable-truncation would keep").count()
    };
    assert_eq!([warnings(&[]), warnings(&["--stable-truncation"]), warnings(&["--no-prefix-cache"])], [1, 0, 0]);
}

#[test]
fn profile_takes_the_same_options_and_saves_only_the_usual_measurement() {
    let desk = Desk::new();
    let file = desk.file("m", json!({ "best_of": 2, "max_output_tokens": 2, "max_input_tokens": 512 }));
    desk.mkml("submit").arg(&file).args(["--id=m", "--no-profile", "--no-eval"]).succeeds();
    let profile = desk.mkml("profile").args(["m", "--rate=50", "--requests=4", "--live=2", "--conversations"]);
    let report = profile.arg(conversations(&desk.fixture.path(""), 2, 2)).json();
    assert!(report["best_of"] == 2 && report["latencies"][0]["rate"] == 50.0, "{report}");
    let record: Value = serde_json::from_slice(&fs::read(desk.fixture.path("store/m/record.json")).unwrap()).unwrap();
    assert!(record["profile"].is_null() && record["stress"].is_object(), "{record}");
}
