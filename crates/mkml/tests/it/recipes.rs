//! A recipe is how a rerun knows that an output is finished, so the recipes that releases have stored never change.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::pipeline::Desk;
use crate::process::{Invocation, ROOT};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

fn stored(name: &str) -> PathBuf {
    Path::new(ROOT).join("crates/mkml/tests/stored").join(name)
}

/// Repos at a commit, since a folder's recipe has its path and its times.
fn desk_with_repos() -> Desk {
    let desk = Desk::new();
    desk.push("model", "main", COMMIT, &desk.fixture.source());
    desk.push("lora", "main", COMMIT, &stored("adapter-v1/peft"));
    desk
}

fn recipe(quantize: Invocation, out: &Path, manifest: &str) -> Value {
    quantize.arg("--force").arg("--out").arg(out).succeeds();
    serde_json::from_slice::<Value>(&fs::read(out.join(manifest)).unwrap()).unwrap()["source"]["recipe"].take()
}

#[test]
fn a_models_recipe_is_that_of_the_last_release() {
    let desk = desk_with_repos();
    let out = desk.fixture.path("out");
    let of = |flags: &[&str]| recipe(desk.offline("quantize").arg("acme/model").args(flags), &out, "flywheel.json");
    let file = desk.file_with(json!({ "model_repo": "acme/model" }));
    let record = desk.offline("submit").arg(file).args(["--no-eval", "--no-profile", "--stress-requests=1"]).json();
    let recipes = [of(&[]), of(&["--profile=s0", "--tokenizer-pattern=tokenizer.json"]), record["recipe"].clone()];
    assert_eq!(recipes, ["0c700dea50df14b2", "cf75cb7506f3dd44", "45b3be7eabe8b96e"]);
}

#[test]
fn an_adapters_recipe_is_that_of_the_last_release() {
    let desk = desk_with_repos();
    let out = desk.fixture.path("out");
    let of = |source: &Path| {
        recipe(desk.offline("quantize").arg(source).arg("--onto").arg(stored("v2/s0")), &out, "adapter.json")
    };
    assert_eq!(
        [of(Path::new("acme/lora")), of(&stored("adapter-v1/adapter"))],
        ["52fae9b06444aad1", "53ce59391193814e"]
    );
}

#[test]
fn a_rerun_over_the_first_releases_output_is_done() {
    let desk = desk_with_repos();
    let out = desk.fixture.path("out");
    fs::create_dir(&out).unwrap();
    let manifest: Value = serde_json::from_slice(&fs::read(stored("v1/q4/flywheel.json")).unwrap()).unwrap();
    let old = manifest["source"]["recipe"].as_str().unwrap().as_bytes();
    // The stored folder, as if that release had made it from the repo.
    for entry in fs::read_dir(stored("v1/q4")).unwrap().map(Result::unwrap) {
        let mut content = fs::read(entry.path()).unwrap();
        if let Some(at) = content.windows(old.len()).position(|window| window == old) {
            content[at..at + old.len()].copy_from_slice(b"dbe4eb1fa4100f58");
        }
        fs::write(out.join(entry.file_name()), content).unwrap();
    }
    let log = desk.offline("quantize").args(["acme/model", "--out"]).arg(&out).succeeds().1;
    assert!(log.contains("already quantized"), "{log}");
}
