//! `mkml cache list` and `prune`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::lora_serving::{EVERY_MATRIX, fine_tune};
use crate::pipeline::Desk;
use crate::process::Invocation;

fn mkml(desk: &Desk, subcommand: &str) -> Invocation {
    desk.mkml(subcommand).env("MKML_CACHE", desk.fixture.path("cache"))
}

fn cache(desk: &Desk, arguments: &[&str]) -> Vec<Value> {
    fs::create_dir_all(desk.fixture.path("store")).unwrap();
    serde_json::from_value(mkml(desk, "cache").args(arguments).json()).unwrap()
}

fn paths(rows: &[Value]) -> Vec<PathBuf> {
    rows.iter().map(|row| row["path"].as_str().unwrap().into()).collect()
}

/// Returns its folder in the cache.
fn quantize(desk: &Desk, profile: &str) -> PathBuf {
    let summary = mkml(desk, "quantize").arg(desk.fixture.source()).args(["--profile", profile]).json();
    summary["folder"].as_str().unwrap().into()
}

fn write(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "content").unwrap();
}

#[test]
fn what_a_server_or_a_record_needs_stays_until_the_need_ends() {
    let desk = Desk::new();
    assert!(mkml(&desk, "cache").arg("prune").fails().contains("there is no store at"));
    assert!(cache(&desk, &["prune"]).is_empty() && !desk.fixture.path("cache").exists());
    let served = quantize(&desk, "q4");
    let recorded = quantize(&desk, "s0");
    let submit = mkml(&desk, "submit").arg(desk.file_with(json!({ "model_repo": recorded })));
    submit.args(["--id=kept", "--no-eval", "--no-profile", "--stress-requests=1"]).succeeds();
    let kernels = desk.fixture.path("cache/kernels");

    for model in [desk.fixture.source(), served.clone()] {
        let _server = mkml(&desk, "serve").arg(model).listening();
        assert!(cache(&desk, &["prune"]).is_empty());
        let rows = cache(&desk, &["list"]);
        assert_eq!(paths(&rows), [served.as_path(), &recorded, &kernels]);
        let users = Vec::from_iter(rows.iter().map(|row| json!([row["in_use"], row["needed_by"]])));
        assert_eq!(users, [json!([true, []]), json!([false, ["kept"]]), json!([true, []])]);
    }
    assert_eq!(paths(&cache(&desk, &["prune"])), [served.as_path(), &kernels]);
    assert!(!served.exists());
    mkml(&desk, "inspect").arg(&recorded).succeeds();

    let damaged = desk.fixture.path("store/other/record.json");
    write(&damaged);
    assert!(mkml(&desk, "cache").arg("prune").fails().contains("cannot tell what the records need"));
    fs::remove_file(damaged).unwrap();
    mkml(&desk, "teardown").arg("kept").succeeds();
    assert_eq!(paths(&cache(&desk, &["prune"])), [recorded]);
}

#[test]
fn a_prune_takes_what_mkml_wrote_and_no_file_of_a_users() {
    let desk = Desk::new();
    let at = |name: &str| desk.fixture.path("cache").join(name.replace("HASH", &"a".repeat(32)));
    let model = quantize(&desk, "q4");
    let adapter = fine_tune(&desk.fixture, "peft", 2, EVERY_MATRIX);
    mkml(&desk, "quantize").arg(adapter).arg("--onto").arg(&model).succeeds();
    mkml(&desk, "quantize").arg(desk.fixture.source()).arg("--out").arg(at("models/mine")).succeeds();
    std::os::unix::fs::symlink(at("models/mine"), at("models/s3-HASH")).unwrap();
    let ours = [
        "models/.s3-HASH.partial/new/flywheel.json",
        &format!("models/.{}.partial/lock", model.file_name().unwrap().display()),
        "scores/HASH.jsonl",
        "kernels/HASH.cubin",
    ];
    let theirs = ["battles/battle.key", "kernels/notes.txt", "scores/mine.jsonl", "checkpoints/run7/config.json"];
    let theirs = Vec::from_iter(theirs.map(at).into_iter().chain([model.join("notes.txt")]));
    ours.map(at).iter().chain(&theirs).for_each(|path| write(path));

    let planned = cache(&desk, &["prune", "--dry-run"]);
    let kinds = Vec::from_iter(planned.iter().map(|row| row["kind"].as_str().unwrap()));
    assert_eq!(kinds, ["partial", "partial", "model", "adapter", "journal", "kernels"]);
    assert_eq!(cache(&desk, &["prune"]), planned);
    assert!(!ours.map(at).iter().any(|path| path.exists()));
    assert!(theirs.iter().all(|path| path.exists()) && fs::read_dir(&model).unwrap().count() == 1);
    mkml(&desk, "inspect").arg(at("models/mine")).succeeds();
}

#[test]
fn an_age_counts_from_the_last_use() {
    let desk = Desk::new();
    let models = ["q4", "s0"].map(|profile| quantize(&desk, profile));
    for model in &models {
        File::open(model).unwrap().set_modified(SystemTime::now() - Duration::from_hours(49)).unwrap();
    }
    mkml(&desk, "generate").arg(desk.fixture.source()).args(["--prompt=a", "--max-tokens=1"]).succeeds();
    assert_eq!(paths(&cache(&desk, &["prune", "--older-than=2d"])), [models[1].clone()]);
}
