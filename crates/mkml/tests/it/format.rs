//! What users have stored. `tests/stored` is never made again: every release must read it as it is.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::checkpoints::read_json;
use crate::process::{Invocation, Served, mkml};

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v1").join(name)
}

/// Version 2 has a Qwen3 with every option in q4, and a Ministral 3 in s0.
async fn give_their_log_probabilities(serve: impl Fn() -> Invocation, tolerance: f64) {
    for (version, profiles) in [("v1", &["q4", "s0"][..]), ("v2", &["q4", "s0"]), ("v2-second-pass", &["s0"])] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(version);
        let expected = read_json(&folder.join("logprobs.json"));
        for &profile in profiles {
            let server = serve().arg(folder.join(profile)).listening();
            let request = json!({ "prompt": expected["prompt"], "max_tokens": 0, "echo": true, "logprobs": 0 });
            let answer = server.complete(request).await;
            let numbers = |list: &Value| list.as_array().unwrap().iter().filter_map(Value::as_f64).collect::<Vec<_>>();
            let ours = numbers(&answer["choices"][0]["logprobs"]["token_logprobs"]);
            let expected = numbers(&expected[profile]);
            assert!(
                ours.len() == expected.len() && ours.iter().zip(&expected).all(|(a, b)| (a - b).abs() < tolerance),
                "{version} {profile}: {ours:?}"
            );
        }
    }
}

#[tokio::test]
async fn models_of_every_version_give_their_log_probabilities() {
    give_their_log_probabilities(|| mkml("serve").args(["--cpu-kernels", "scalar"]), 0.001).await;
    // Other kernels differ in the last bits of a norm, which can move an activation to the next of its 255 steps.
    give_their_log_probabilities(|| mkml("serve"), 0.05).await;
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn they_do_on_the_gpu_too() {
    give_their_log_probabilities(|| crate::cuda::on_gpu("serve"), 0.05).await;
}

#[test]
fn a_record_of_version_1_opens_whole() {
    let mut shown = mkml("status").args(["tiny", "--store"]).arg(stored("store")).json();
    assert_eq!(shown.as_object_mut().unwrap().remove("status").unwrap(), "protected");
    assert_eq!(shown, read_json(&stored("store/tiny/record.json")));
}

#[test]
fn a_damaged_or_foreign_folder_is_refused_by_name_before_the_server_is_ready() {
    const SHARD: &str = "flywheel_model.1.safetensors";
    fn edit(path: PathBuf, change: impl Fn(&mut Vec<u8>)) {
        let mut bytes = fs::read(&path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
    type Damage = fn(&Path);
    let cases: [(Damage, &str); 8] = [
        (
            |folder| {
                fs::write(folder.join("flywheel.json"), manifest().to_string().replace("10000.0", "30000.0")).unwrap()
            },
            "flywheel.json is damaged: its shape",
        ),
        (
            |folder| edit(folder.join(SHARD), |bytes| bytes[9000] ^= 4),
            "flywheel_model.1.safetensors is damaged: the checksum of",
        ),
        (
            |folder| edit(folder.join(SHARD), |bytes| bytes.truncate(9000)),
            "flywheel_model.1.safetensors is damaged: it is cut short",
        ),
        (|folder| fs::remove_file(folder.join(SHARD)).unwrap(), "flywheel_model.1.safetensors: No such file"),
        (
            |folder| _ = fs::copy(stored("s0").join(SHARD), folder.join(SHARD)).unwrap(),
            "flywheel_model.1.safetensors is damaged: it is from another run",
        ),
        (|folder| edit(folder.join("tokenizer.json"), |bytes| bytes[99] ^= 1), "tokenizer.json is damaged"),
        (
            |folder| fs::write(folder.join("flywheel.json"), r#"{"format_version": 3}"#).unwrap(),
            "uses format version 3",
        ),
        (|folder| fs::remove_file(folder.join("flywheel.json")).unwrap(), "was written by MK1's MKML"),
    ];
    for (damage, expected) in cases {
        let folder = tempfile::tempdir().unwrap();
        for file in fs::read_dir(stored("q4")).unwrap().map(Result::unwrap) {
            fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        drop(Served::start(folder.path(), &[]));
        damage(folder.path());
        let log = mkml("serve").arg(folder.path()).args(["--port", "0"]).fails();
        assert!(log.contains(expected) && !log.contains("INFO ready"), "{log}");
    }
}

pub fn manifest() -> Value {
    read_json(&stored("q4/flywheel.json"))
}

pub fn record() -> Value {
    read_json(&stored("store/tiny/record.json"))
}

#[tokio::test]
async fn stored_names_and_a_vote_with_its_text_are_read_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/names-v1");
    let names = mkml_store::Promotions::read(&mkml_store::Store::Folder(folder.clone())).await.unwrap();
    assert_eq!(serde_json::json!(names.shares("prod")), serde_json::json!({ "base": 0.9, "pirate": 0.1 }));
    assert_eq!(Vec::from_iter(names.names["prod"].iter().map(|it| it.undone.is_some())), [false, false, true]);

    let votes = folder.join("votes.jsonl");
    let rows = mkml("leaderboard").arg(&votes).json();
    assert!(rows[0]["num_battles"] == 1 && rows[0]["reward_agreement"].is_f64(), "{rows}");
    assert!(mkml("export").arg(&votes).succeeds().0.starts_with(r#"{"prompt":"Anne's Persona"#));
}
