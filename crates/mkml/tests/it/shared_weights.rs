//! Weights are stored once, and go with their last user.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::pipeline::{Desk, retrain};

impl Desk {
    /// The ids under which weights or an adapter are stored.
    fn owners(&self) -> Vec<String> {
        let entries = fs::read_dir(self.fixture.path("store")).unwrap().map(Result::unwrap);
        let owners = entries.filter(|entry| entry.path().join("weights").exists());
        let mut ids: Vec<_> = owners.map(|entry| entry.file_name().into_string().unwrap()).collect();
        ids.sort();
        ids
    }

    /// Submits these keys under `id`, and returns the record.
    fn submit_as(&self, id: &str, keys: Value) -> Value {
        self.submit(&self.submission(id, keys), &["--id", id]).0
    }

    fn at_temperature(&self, temperature: f32) -> Value {
        let params = json!({ "temperature": temperature, "best_of": 1, "max_output_tokens": 2 });
        json!({ "model_repo": self.fixture.source(), "profile": "s0", "generation_params": params })
    }
}

#[test]
fn other_settings_share_the_weights_until_the_last_user_is_torn_down() {
    let desk = Desk::new();
    let first = desk.submit_as("first", desk.at_temperature(1.0));
    let cooler = desk.submit_as("cooler", desk.at_temperature(0.5));
    let mut keys = desk.at_temperature(1.0);
    keys["formatter"] = json!({ "response_template": "{bot_name} says" });
    let reworded = desk.submit_as("reworded", keys);
    assert!(desk.owners() == ["first"] && cooler["weights"] == json!({ "of": "first" }), "{cooler}");
    // The same prompts need no second run of the reference, and others do.
    assert!(
        cooler["quality"]["kld"] == first["quality"]["kld"] && reworded["quality"]["kld"] != first["quality"]["kld"]
    );

    let (_, log) = desk.mkml("teardown").args(["first", "cooler"]).succeeds();
    assert!(log.contains("stay until their last user") && desk.owners() == ["first"], "{log}");
    desk.mkml("stress").args(["reworded", "--stress-requests=1"]).succeeds();
    assert!(desk.mkml("stress").arg("first").fails().contains("is torndown"));
    // An owner that is gone still lends, and may come back.
    desk.submit_as("cooler", desk.at_temperature(0.5));
    desk.submit_as("first", desk.at_temperature(1.0));
    desk.mkml("teardown").args(["reworded", "cooler"]).succeeds();
    desk.mkml("stress").args(["first", "--stress-requests=1"]).succeeds();

    desk.submit_as("cooler", desk.at_temperature(0.5));
    desk.mkml("teardown").args(["cooler", "--keep-weights"]).succeeds();
    desk.mkml("teardown").arg("first").succeeds();
    assert_eq!(desk.owners(), ["first"]);
    desk.mkml("teardown").arg("cooler").succeeds();
    assert!(desk.owners().is_empty());
    assert!(desk.submit_as("cooler", desk.at_temperature(0.5))["weights"].is_null() && desk.owners() == ["cooler"]);
}

#[test]
fn another_profile_or_a_retrained_checkpoint_shares_nothing_and_harms_nothing() {
    let desk = Desk::new();
    desk.submit_as("first", desk.at_temperature(1.0));
    desk.submit_as("user", desk.at_temperature(0.5));
    desk.submit_as("smaller", json!({ "model_repo": desk.fixture.source(), "profile": "q4" }));
    retrain(&desk.fixture.source());
    desk.submit_as("retrained", desk.at_temperature(0.7));
    assert_eq!(desk.owners(), ["first", "retrained", "smaller"]);

    desk.mkml("teardown").arg("first").succeeds();
    assert!(desk.mkml("submit").arg("first").fails().contains("has changed since"));
    desk.mkml("stress").args(["user", "--stress-requests=1"]).succeeds();
    desk.mkml("teardown").arg("user").succeeds();
    assert_eq!(desk.owners(), ["retrained", "smaller"]);
}

#[test]
fn model_repo_may_name_finished_weights_of_this_release_or_the_first() {
    let desk = Desk::new();
    let outside = desk.fixture.quantized("s0");
    let record = desk.submit_as("outside", json!({ "model_repo": outside }));
    assert!(record["stress"]["passed"] == true && desk.owners().is_empty(), "{record}");
    for (key, value) in [("profile", "q4"), ("revision", "main")] {
        let error =
            desk.mkml("submit").arg(desk.submission("odd", json!({ "model_repo": outside, key: value }))).fails();
        assert!(error.contains(&format!("{key} ")) && error.contains("cannot take effect"), "{error}");
    }
    fs::rename(&outside, desk.fixture.path("earlier")).unwrap();
    fs::rename(desk.fixture.quantized("q4"), &outside).unwrap();
    assert!(desk.mkml("stress").arg("outside").fails().contains("has changed since"));
    desk.mkml("teardown").arg("outside").succeeds();
    assert!(outside.join("flywheel.json").exists());

    let weights = desk.in_store("tiny/weights");
    fs::create_dir_all(&weights).unwrap();
    for entry in fs::read_dir(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v1/s0")).unwrap() {
        fs::copy(entry.as_ref().unwrap().path(), weights.join(entry.unwrap().file_name())).unwrap();
    }
    let mut released = crate::format::record();
    released["placement"] = Value::Null;
    released["protected"] = false.into();
    released["submission"] = json!({ "model_repo": "acme/tiny", "generation_params": { "max_output_tokens": 2 } });
    fs::write(desk.in_store("tiny/record.json"), released.to_string()).unwrap();
    desk.submit_as("heir", json!({ "model_repo": desk.in_store("tiny/../tiny/weights/") }));
    desk.mkml("teardown").arg("tiny").succeeds();
    desk.mkml("stress").args(["heir", "--stress-requests=1"]).succeeds();
    // One that comes back holds its weights again.
    desk.offline("submit").args(["tiny", "--no-profile", "--no-eval"]).succeeds();
    desk.mkml("teardown").args(["tiny", "--keep-weights"]).succeeds();
    desk.mkml("teardown").arg("heir").succeeds();
    assert_eq!(desk.owners(), ["tiny"]);
    desk.mkml("teardown").arg("tiny").succeeds();
    assert!(desk.owners().is_empty());
}

#[test]
fn fine_tunes_that_differ_in_their_settings_share_an_adapter() {
    let desk = Desk::new();
    let server = desk.deploy_base("base", &["--enable-lora"]);
    let peft = desk.peft("poet", 1);
    for name in ["one", "two"] {
        let file = desk.submission(name, json!({ "model_repo": peft, "model_name": name }));
        desk.submit_onto(&file, "base").args(["--id", name, "--no-eval"]).succeeds();
    }
    let replies = server.chat("one").1["candidates"].clone();
    desk.keyed("teardown").arg("one").succeeds();
    let restarted = desk.deploy_base("base", &[]);
    assert!(restarted.lacks("one") && restarted.chat("two").1["candidates"] == replies);
    assert_eq!(desk.owners(), ["base", "one"]);
    desk.keyed("teardown").arg("two").succeeds();
    assert_eq!(desk.owners(), ["base"]);
}

#[test]
fn a_folder_without_a_record_is_never_adopted_and_only_what_mkml_wrote_is_deleted() {
    let desk = Desk::new();
    let file = desk.submission("run", json!({ "model_repo": desk.fixture.source(), "profile": "s0" }));
    let submit = || desk.mkml("submit").arg(&file).args(["--id", "run7", "--no-profile", "--enable-lora"]);
    let put = |name: &&str| {
        let path = desk.in_store("run7").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "{}").unwrap();
    };
    let is_kept = |name: &&str| fs::read_to_string(desk.in_store("run7").join(name)).is_ok_and(|text| text == "{}");
    let checkpoint = ["weights/config.json", "weights/model.safetensors"];
    checkpoint.iter().for_each(put);
    let error = submit().fails();
    assert!(error.contains("holds weights, and no submission's record") && checkpoint.iter().all(is_kept), "{error}");
    assert_eq!(fs::read_dir(desk.in_store("run7")).unwrap().count(), 1);

    fs::remove_dir_all(desk.in_store("run7")).unwrap();
    submit().arg("--no-eval").succeeds();
    let beside = ["eval/scores.json", "weights/notes.txt", "weights/more/config.json", "fine-tunes/mine.txt"];
    beside.iter().for_each(put);
    assert!(submit().succeeds().1.contains("eval: finished in"));
    desk.mkml("teardown").arg("run7").succeeds();
    assert!(beside.iter().all(is_kept) && fs::read_dir(desk.in_store("run7/weights")).unwrap().count() == 2);

    // The stage fails, as the weights' place is taken, and its clearing up takes nothing.
    checkpoint.iter().for_each(put);
    assert!(submit().fails().contains("the quantize stage failed") && checkpoint.iter().all(is_kept));
}
