//! `submit --onto` on the local target. The cluster targets are in `tests/test_cluster.py`.

use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};
use std::{fs, thread};

use candle_core::{Device, Tensor, safetensors};
use reqwest::{Client, StatusCode};
use serde_json::{Value, json};

use crate::checkpoint::{Fixture, HIDDEN};
use crate::pipeline::{Desk, id_of, reward_model};
use crate::process::{Invocation, mkml};

const KEY: &str = "open-sesame";
const INTERMEDIATE: usize = 192;
const RANK: usize = 4;

/// An `mkml deploy`, which is killed when this is dropped.
pub struct Deployment {
    child: Child,
    url: String,
}

impl Drop for Deployment {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Deployment {
    /// The same conversation and seed every time.
    pub fn chat(&self, model: &str) -> (StatusCode, Value) {
        self.post("chat", json!({ "model": model, "bot_name": "A", "user_name": "B", "memory": "M", "seed": 1 }))
    }

    pub fn post(&self, route: &str, body: Value) -> (StatusCode, Value) {
        let client = Client::builder().no_proxy().build().unwrap();
        let exchange = async {
            let response =
                client.post(format!("{}/{route}", self.url)).bearer_auth(KEY).json(&body).send().await.unwrap();
            (response.status(), response.json().await.unwrap())
        };
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(exchange)
    }

    /// Their scores tell one model from another.
    fn candidates(&self, model: &str) -> Value {
        let (status, answer) = self.chat(model);
        assert!(status == StatusCode::OK && answer["model_name"] == model, "{answer}");
        answer["candidates"].clone()
    }

    pub fn lacks(&self, model: &str) -> bool {
        self.chat(model).0 == StatusCode::NOT_FOUND
    }
}

impl Desk {
    pub fn submission(&self, file: &str, mut keys: Value) -> PathBuf {
        let short = json!({ "best_of": 2, "max_output_tokens": 4, "max_input_tokens": 512 });
        keys.as_object_mut().unwrap().entry("generation_params").or_insert(short);
        let path = self.fixture.path(&format!("{file}.json"));
        fs::write(&path, keys.to_string()).unwrap();
        path
    }

    /// Starts one more server of the base `id`.
    pub fn deploy_base(&self, id: &str, flags: &[&str]) -> Deployment {
        let file =
            self.submission(id, json!({ "model_repo": self.fixture.source(), "model_name": id, "profile": "s0" }));
        let deploy = self.keyed("deploy").arg(file).args(["--id", id, "--port", "0", "--threads", "1"]).args(flags);
        let mut deployment = Deployment { child: deploy.env("TMPDIR", self.fixture.path("")).spawn(), url: "".into() };
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let records = self.mkml("status").json();
            let mut servers = records.as_array().unwrap().iter().filter_map(|record| record["servers"].as_array());
            let is_ours = |server: &&Value| server["pid"] == deployment.child.id();
            if let Some(server) = servers.find_map(|servers| servers.iter().find(is_ours)) {
                deployment.url = server["url"].as_str().unwrap().into();
                return deployment;
            }
            assert!(Instant::now() < deadline && deployment.child.try_wait().unwrap().is_none(), "{records}");
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// Writes a PEFT adapter of the fixture, or trains it again.
    pub fn peft(&self, name: &str, seed: u64) -> PathBuf {
        let folder = self.fixture.path(name);
        fs::create_dir_all(&folder).unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut half = |half: &str, shape: [usize; 2]| {
            let values: Vec<_> = (0..shape[0] * shape[1]).map(|_| 0.4 * (rng.f32() - 0.5)).collect();
            let name = format!("base_model.model.model.layers.1.mlp.down_proj.lora_{half}.weight");
            (name, Tensor::from_vec(values, &shape, &Device::Cpu).unwrap())
        };
        let tensors = [half("A", [RANK, INTERMEDIATE]), half("B", [HIDDEN, RANK])];
        safetensors::save(&tensors.into(), folder.join("adapter_model.safetensors")).unwrap();
        let config = json!({
            "peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["down_proj"],
            "base_model_name_or_path": self.fixture.source(),
        });
        fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
        folder
    }

    pub fn keyed(&self, subcommand: &str) -> Invocation {
        self.mkml(subcommand).env("MKML_API_KEY", KEY)
    }

    pub fn submit_onto(&self, file: &Path, base: &str) -> Invocation {
        self.keyed("submit").arg(file).args(["--onto", base, "--no-profile", "--stress-requests", "1"])
    }

    fn status_of(&self, id: &str) -> Value {
        self.mkml("status").arg(id).json()["status"].clone()
    }

    pub fn in_store(&self, path: &str) -> PathBuf {
        self.fixture.path("store").join(path)
    }
}

#[test]
fn a_fine_tune_reaches_every_server_of_its_base_and_holds_the_base_up() {
    let desk = Desk::new();
    let first = desk.deploy_base("base", &["--max-loras", "2"]);
    let formatter = json!({ "memory_template": "Arr, {memory}\n" });
    let file = desk.submission("pirate", json!({ "model_repo": desk.peft("pirate", 1), "formatter": formatter }));

    let plan = desk.submit_onto(&file, "base").arg("--dry-run").json();
    assert!(plan["name"] == "pirate" && plan["job"] == false && plan["addresses"] == json!([first.url]), "{plan}");
    let keyless = desk.mkml("submit").arg(&file).args(["--onto", "base"]).fails();
    assert!(keyless.contains("wants its API key") && !desk.in_store(id_of(&plan)).exists(), "{keyless}");

    let record = desk.submit_onto(&file, "base").json();
    let id = id_of(&record);
    assert!(id == id_of(&plan) && record["status"] == "deployed" && record["stress"]["passed"] == true, "{record}");
    assert!(first.chat("pirate").1["model_input"].as_str().unwrap().starts_with("Arr, M"));
    let replies = first.candidates("pirate");
    assert!(desk.submit_onto(&file, "base").succeeds().1.contains("quantize: finished already"));

    // The record remembers the flag.
    let second = desk.deploy_base("base", &[]);
    assert_eq!(second.candidates("pirate"), replies);
    for refused in [
        desk.keyed("deactivate").arg("base"),
        desk.keyed("teardown").arg("base"),
        desk.keyed("deploy").args(["base", "--port", "0", "--max-loras", "0"]),
        desk.keyed("deploy").args(["base", "--port", "0", "--max-lora-rank", "2"]),
    ] {
        let error = refused.fails();
        assert!(error.contains("is the base of fine-tunes") && error.contains(id), "{error}");
    }

    assert_eq!(desk.keyed("deactivate").arg(&file).json()[0]["status"], "inactive");
    assert!(first.lacks("pirate") && second.lacks("pirate"));
    assert_eq!(desk.keyed("deploy").arg(id).json()["status"], "deployed");
    assert!(first.candidates("pirate") == replies && second.candidates("pirate") == replies);

    drop((first, second));
    assert!(desk.mkml("status").arg(id).succeeds().0.contains("inactive, until its base runs again"));
    assert!(desk.submit_onto(&file, "base").fails().contains("the base base is inactive"));
    // As for any local submission, a check starts a server of its own.
    desk.keyed("stress").args([id, "--stress-requests", "1"]).succeeds();
    let restarted = desk.deploy_base("base", &[]);
    assert!(restarted.candidates("pirate") == replies && desk.status_of(id) == "deployed");

    desk.keyed("teardown").args(["base", id]).succeeds();
    for id in ["base", id] {
        assert!(desk.status_of(id) == "torndown" && fs::read_dir(desk.in_store(id)).unwrap().count() == 1);
    }
}

#[test]
fn a_fine_tune_inherits_what_its_file_leaves_out_and_a_stored_one_stays_as_it_was() {
    let desk = Desk::new();
    let server = desk.deploy_base("base", &["--enable-lora"]);
    let keys = json!({ "model_repo": desk.peft("heir", 1), "generation_params": { "max_output_tokens": 3 } });
    let file = desk.submission("heir", keys);
    let record = desk.submit_onto(&file, "base").arg("--no-eval").json();
    assert_eq!(server.candidates("heir").as_array().unwrap().len(), 2);

    // As a release that knew neither inheriting nor the check of templates left it.
    desk.keyed("deactivate").arg(&file).succeeds();
    let path = desk.in_store(id_of(&record)).join("record.json");
    let mut stored: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    stored.as_object_mut().unwrap().remove("inherited").unwrap();
    stored["submission"]["formatter"] = json!({ "bot_template": "{message" });
    fs::write(&path, stored.to_string()).unwrap();
    fs::write(&file, stored["submission"].to_string()).unwrap();
    desk.submit_onto(&file, "base").args(["--no-eval", "--id", id_of(&record)]).succeeds();
    assert_eq!(server.candidates("heir").as_array().unwrap().len(), 8);
    desk.keyed("deactivate").arg(id_of(&record)).succeeds();
    assert!(desk.submit_onto(&file, "base").args(["--id", "new"]).fails().contains("formatter.bot_template has"));
}

#[test]
fn no_two_fine_tunes_share_a_name_or_an_id() {
    let desk = Desk::new();
    let server = desk.deploy_base("one", &["--enable-lora"]);
    let file = desk.submission("poet", json!({ "model_repo": desk.peft("poet", 1), "profile": "s0" }));
    let first = desk.submit_onto(&file, "one").json();
    let replies = server.candidates("poet");
    assert_ne!(replies, server.candidates("one"));

    desk.peft("poet", 2);
    let second = desk.submit_onto(&file, "one").json();
    assert_eq!(id_of(&second), format!("{}-v2", id_of(&first)));
    assert!(server.candidates("poet") == replies && server.candidates("poet-v2") != replies);
    assert_eq!(id_of(&desk.mkml("status").arg(&file).json()), id_of(&second));

    let rival = desk.submission("rival", json!({ "model_repo": desk.peft("rival", 3), "model_name": "poet" }));
    let error = desk.submit_onto(&rival, "one").fails();
    assert!(error.contains(&format!("{} answers to the name poet", id_of(&first))), "{error}");
    desk.keyed("deactivate").arg(id_of(&first)).succeeds();
    desk.submit_onto(&rival, "one").succeeds();
    assert!(desk.keyed("deploy").arg(id_of(&first)).fails().contains("answers to the name poet"));
    // Its old name is not its to take away.
    desk.keyed("teardown").arg(id_of(&first)).succeeds();
    assert!(server.candidates("poet") != replies && desk.in_store("one/fine-tunes/poet.json").exists());

    let _other_server = desk.deploy_base("two", &["--enable-lora"]);
    let elsewhere = desk.submit_onto(&file, "two").json();
    let whole = desk.mkml("submit").arg(&file).args(["--no-profile", "--stress-requests", "1"]).json();
    let error = desk.keyed("teardown").arg(&file).fails();
    assert!([&second, &elsewhere, &whole].iter().all(|record| error.contains(id_of(record))), "{error}");
    assert_eq!(desk.mkml("status").arg(&file).args(["--onto", "two"]).json(), elsewhere);
    assert_eq!(desk.mkml("status").args(["--onto", "two"]).json(), json!([elsewhere]));
    let bard = desk.submission("bard", json!({ "model_repo": desk.peft("bard", 4) }));
    assert!(desk.submit_onto(&bard, "two").args(["--id", id_of(&whole)]).fails().contains("was submitted whole"));
    assert!(desk.mkml("submit").arg(&file).args(["--id", id_of(&elsewhere)]).fails().contains("submitted onto two"));
    assert!(desk.submit_onto(&rival, id_of(&elsewhere)).fails().contains("--onto two"));
}

#[test]
fn what_cannot_take_effect_on_a_shared_server_is_refused_by_name() {
    let desk = Desk::new();
    let peft = desk.peft("tuned", 1);
    let file = |mut keys: Value| {
        keys["model_repo"] = json!(peft);
        desk.submission("tuned", keys)
    };
    let _plain = desk.deploy_base("base", &[]);
    assert!(desk.submit_onto(&file(json!({})), "base").fails().contains("with --enable-lora"));
    let _roomy = desk.deploy_base("base", &["--enable-lora", "--max-lora-rank", "8"]);
    assert!(desk.submit_onto(&file(json!({})), "base").fails().contains("was not started to take fine-tunes. Restart"));

    for (keys, flags, expected) in [
        (json!({ "reward_repo": "acme/reward" }), &[][..], "reward_repo acme/reward cannot take effect"),
        (json!({}), &["--env", "MKML_REWARD_MODEL=acme/reward"], "MKML_REWARD_MODEL acme/reward cannot"),
        (json!({ "profile": "q4" }), &[], "profile q4 cannot take effect"),
        (json!({ "tokenizer_pattern": "tekken.json" }), &[], "tokenizer_pattern tekken.json cannot"),
        (json!({ "model_name": "base" }), &[], "another model_name"),
        (json!({ "model_name": "../record" }), &[], "cannot name a fine-tune"),
        (json!({}), &["--target", "kserve"], "base is on the local target"),
        (json!({}), &["--max-lora-rank", "16"], "takes ranks up to 8"),
    ] {
        let error = desk.submit_onto(&file(keys), "base").args(flags).fails();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(desk.mkml("status").json().as_array().unwrap().len(), 1);
}

#[test]
fn a_fine_tune_that_a_server_refuses_fails_with_its_reason_and_is_taken_back() {
    let desk = Desk::new();
    let reward = reward_model();
    let reward_variable = format!("MKML_REWARD_MODEL={}", reward.source().display());
    let roomy = desk.deploy_base("base", &["--enable-lora", "--env", &reward_variable]);
    let narrow = desk.deploy_base("base", &["--env", &reward_variable, "--env", "MKML_MAX_NUM_SEQS=2"]);
    let params = json!({ "best_of": 4, "max_output_tokens": 2 });
    let peft = desk.peft("wide", 1);
    let keys = json!({ "model_repo": peft, "reward_repo": reward.source(), "generation_params": params });
    let file = desk.submission("wide", keys);

    let error = desk.submit_onto(&file, "base").args(["--id", "wide", "--max-lora-rank", "2"]).fails();
    assert!(error.contains("the quantize stage failed") && error.contains("rank"), "{error}");
    let error = desk.submit_onto(&file, "base").args(["--id", "wide"]).fails();
    assert!(error.contains(&narrow.url) && error.contains("best_of must be from 1 to 2"), "{error}");
    assert!(desk.status_of("wide") == "failed" && roomy.lacks("wide"));
    assert_eq!(desk.mkml("status").arg("base").json()["fine_tunes"], Value::Null);

    drop(narrow);
    desk.keyed("deploy").args(["wide", "--no-wait"]).succeeds();
    assert_eq!(desk.keyed("wait").arg("wide").json()["status"], "deployed");
    assert_eq!(roomy.candidates("wide").as_array().unwrap().len(), 4);

    let _narrow = desk.deploy_base("base", &["--env", &reward_variable, "--env", "MKML_MAX_NUM_SEQS=2"]);
    assert!(desk.mkml("status").arg("wide").succeeds().0.contains("a server of its base started without it"));

    // Both have never won, but the base stays for as long as a fine-tune does.
    let battles = desk.fixture.path("battles.csv");
    fs::write(&battles, "winner,loser\nchampion,base\nchampion,wide\n").unwrap();
    let cull =
        || desk.keyed("deactivate").arg("--underperforming").arg(&battles).args(["--below", "0", "--min-battles", "1"]);
    desk.mkml("protect").arg("wide").succeeds();
    assert_eq!(cull().json(), json!([]));
    desk.mkml("protect").args(["--off", "wide"]).succeeds();
    cull().arg("--yes").succeeds();
    assert!(desk.status_of("wide") == "inactive" && desk.status_of("base") == "inactive");
}

#[test]
fn a_doubt_about_an_adapters_base_reaches_whoever_submits_it() {
    let desk = Desk::new();
    let server = desk.deploy_base("base", &["--env", "MKML_ENABLE_LORA=1"]);
    let peft = desk.peft("distant", 1);
    let load = json!({ "lora_name": "direct", "lora_path": peft });
    assert_eq!(server.post("v1/load_lora_adapter", load).0, StatusCode::NOT_FOUND);
    let config = json!({ "r": RANK, "base_model_name_or_path": "/another/machine/tiny" });
    fs::write(peft.join("adapter_config.json"), config.to_string()).unwrap();
    let (_, log) = desk.submit_onto(&desk.submission("distant", json!({ "model_repo": peft })), "base").succeeds();
    assert!(log.contains("by the last part of its name alone"), "{log}");
}

#[test]
fn a_merged_checkpoint_goes_onto_its_base_and_a_full_fine_tune_goes_whole() {
    let desk = Desk::new();
    let server = desk.deploy_base("base", &["--enable-lora", "--max-lora-rank", "8"]);
    let changed = |change: fn(f32, f32) -> f32| {
        Fixture::edited(json!({}), |name, values| {
            if name.ends_with("down_proj") {
                for (at, value) in values.iter_mut().enumerate() {
                    *value += 0.05 * change((at / INTERMEDIATE) as f32, (at % INTERMEDIATE) as f32);
                }
            }
        })
    };
    let merged = changed(|row, column| row.sin() * column.cos());
    let file = desk.submission("merged", json!({ "model_repo": merged.source(), "model_name": "merged" }));
    desk.submit_onto(&file, "base").succeeds();
    assert_ne!(server.candidates("merged"), server.candidates("base"));

    let full = changed(|row, column| (row * column).sin());
    let file = desk.submission("full", json!({ "model_repo": full.source(), "model_name": "full", "profile": "s0" }));
    assert!(desk.submit_onto(&file, "base").fails().contains("rank") && server.lacks("full"));
    // The failed attempt does not make the file ambiguous.
    let whole = desk.mkml("submit").arg(&file).args(["--no-profile", "--stress-requests", "1"]).json();
    assert_eq!(desk.mkml("status").arg(&file).json(), whole);
}

#[test]
fn the_stored_records_of_a_base_and_its_fine_tune_open_whole() {
    let store = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v2/store");
    for id in ["base", "pirate"] {
        let mut shown = mkml("status").args([id, "--store"]).arg(&store).json();
        assert_eq!(shown.as_object_mut().unwrap().remove("status").unwrap(), "inactive");
        let stored: Value = serde_json::from_slice(&fs::read(store.join(id).join("record.json")).unwrap()).unwrap();
        assert_eq!(shown, stored);
    }
}
