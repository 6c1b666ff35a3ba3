//! The pipeline on the local target, with a folder for its store. The cluster targets and S3 are in `tests/*.py`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use candle_core::{DType, Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::checkpoint::Fixture;
use crate::process::{Invocation, Served, mkml};

pub struct Desk {
    pub fixture: Fixture,
}

impl Desk {
    pub fn new() -> Self {
        Self { fixture: Fixture::new() }
    }

    pub fn mkml(&self, subcommand: &str) -> Invocation {
        mkml(subcommand).env("MKML_STORE", self.fixture.path("store"))
    }

    pub fn file(&self, name: &str, generation_params: Value) -> PathBuf {
        let submission = json!({ "model_repo": self.fixture.source(), "model_name": name, "profile": "s0", "generation_params": generation_params });
        let path = self.fixture.path(&format!("{name}.json"));
        fs::write(&path, submission.to_string()).unwrap();
        path
    }

    /// A file with these keys, and short replies.
    pub fn file_with(&self, mut keys: Value) -> PathBuf {
        keys["profile"] = "s0".into();
        keys["generation_params"] = json!({ "best_of": 2, "max_output_tokens": 2, "max_input_tokens": 512 });
        let path = self.fixture.path("keys.json");
        fs::write(&path, keys.to_string()).unwrap();
        path
    }

    /// With a hub that is only its cache.
    pub fn offline(&self, subcommand: &str) -> Invocation {
        self.mkml(subcommand).env("HF_HUB_CACHE", self.fixture.path("hub")).env("HF_HUB_OFFLINE", "1")
    }

    /// Makes `folder` a commit of the repo `acme/NAME`, at `branch`.
    pub fn push(&self, name: &str, branch: &str, commit: &str, folder: &Path) {
        let repo = self.fixture.path(&format!("hub/models--acme--{name}"));
        let snapshot = repo.join("snapshots").join(commit);
        fs::create_dir_all(&snapshot).unwrap();
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), snapshot.join(entry.file_name())).unwrap();
        }
        fs::create_dir_all(repo.join("refs")).unwrap();
        fs::write(repo.join("refs").join(branch), commit).unwrap();
    }

    /// Returns the record and the log.
    pub fn submit(&self, file: &Path, flags: &[&str]) -> (Value, String) {
        let submit = self.offline("submit").arg(file).args(["--no-profile", "--stress-requests", "1", "--json"]);
        let (record, log) = submit.args(flags).succeeds();
        (serde_json::from_str(&record).unwrap(), log)
    }

    pub fn stored(&self, record: &Value, file: &str) -> PathBuf {
        self.fixture.path("store").join(id_of(record)).join(file)
    }

    /// Their addresses, once the store's only record lists this many.
    fn await_servers(&self, count: usize) -> Vec<String> {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let records = self.mkml("status").json();
            let servers = records[0]["servers"].as_array().cloned().unwrap_or_default();
            if servers.len() == count {
                return servers.iter().map(|server| server["url"].as_str().unwrap().into()).collect();
            }
            assert!(Instant::now() < deadline, "{records}");
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn stages(record: &Value) -> Vec<&String> {
        record["seconds"].as_object().unwrap().keys().collect()
    }
}

pub fn id_of(record: &Value) -> &str {
    record["submission_id"].as_str().unwrap()
}

fn address_of(url: &str) -> &str {
    url.strip_prefix("http://").unwrap()
}

pub fn reward_model() -> Fixture {
    let reward = Fixture::edited(
        json!({ "architectures": ["MistralForSequenceClassification"], "model_type": "mistral" }),
        |_, _| {},
    );
    let weights = reward.source().join("model.safetensors");
    let mut tensors = safetensors::load(&weights, &Device::Cpu).unwrap();
    let head = tensors.remove("lm_head.weight").unwrap().narrow(0, 0, 2).unwrap();
    tensors.insert("score.weight".into(), head);
    safetensors::save(&tensors, &weights).unwrap();
    reward
}

/// Changes one weight, and not the size. A second call undoes it.
pub fn retrain(folder: &Path) {
    let path = folder.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let last_word = bytes.len() - 4;
    bytes[last_word] ^= 0x20;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_retrained_checkpoint_becomes_a_new_version_and_the_old_one_stays() {
    let desk = Desk::new();
    let source = desk.fixture.source();
    // The longest id that there is.
    let file = desk.file_with(json!({ "model_repo": source, "model_name": "n".repeat(50) }));
    let (first, _) = desk.submit(&file, &[]);
    retrain(&source);
    let (second, log) = desk.submit(&file, &[]);
    assert!(id_of(&second).ends_with("-v2") && second["version_of"] == id_of(&first), "{second}");
    assert!(log.contains("the model has changed") && !log.contains("finished already"), "{log}");
    assert_eq!(desk.mkml("status").arg(id_of(&first)).json(), first);
    assert_eq!(desk.mkml("status").arg(&file).json(), second);

    // An id runs that version, whatever the source is by now.
    assert_eq!(desk.submit(id_of(&first).as_ref(), &[]).0, first);
    desk.mkml("teardown").arg(id_of(&first)).succeeds();
    let error = desk.mkml("submit").arg(id_of(&first)).fails();
    assert!(error.contains("has changed since") && !desk.stored(&first, "weights").exists(), "{error}");

    // New times and a trainer's own files make no other model.
    retrain(&source);
    retrain(&source);
    fs::write(source.join("trainer_state.json"), "{}").unwrap();
    assert_eq!(desk.submit(&file, &[]).0, second);
    retrain(&source);
    assert_eq!(id_of(&desk.submit(&file, &[]).0), id_of(&first));
    assert_eq!(id_of(&desk.mkml("status").arg(&file).json()), id_of(&first));
}

#[test]
fn a_record_without_pins_stays_as_it_is_until_its_source_is_newer_than_its_weights() {
    let desk = Desk::new();
    let file = desk.file_with(json!({ "model_repo": desk.fixture.source() }));
    let submit = || desk.submit(&file, &["--id", "old"]);
    let (mut old, _) = submit();
    old.as_object_mut().unwrap().remove("sources").unwrap();
    fs::write(desk.stored(&old, "record.json"), old.to_string()).unwrap();
    let (again, log) = submit();
    assert!(again == old && log.contains("old does not pin its model"), "{again}\n{log}");
    retrain(&desk.fixture.source());
    assert_eq!(id_of(&submit().0), "old-v2");
}

#[test]
fn a_version_keeps_the_commits_of_its_model_and_its_reward_model() {
    let desk = Desk::new();
    let reward = reward_model();
    let commit = |digit: &str| digit.repeat(40);
    desk.push("tiny", "tuned", &commit("1"), &desk.fixture.source());
    desk.push("reward", "main", &commit("2"), &reward.source());
    let file = desk.file_with(json!({ "model_repo": "acme/tiny", "revision": "tuned", "reward_repo": "acme/reward" }));
    let (first, _) = desk.submit(&file, &["--id", "m"]);
    assert_eq!(first["sources"]["model"], json!({ "name": "acme/tiny", "commit": commit("1") }));

    desk.push("tiny", "tuned", &commit("3"), &desk.fixture.source());
    assert_eq!(id_of(&desk.submit(&file, &["--id", "m"]).0), "m-v2");
    // The newest commit is no reward model, so only the pinned one can serve.
    desk.push("reward", "main", &commit("4"), &desk.fixture.source());
    desk.offline("stress").args(["m", "--stress-requests", "1"]).succeeds();
    let error = desk.offline("submit").arg(&file).args(["--id", "m"]).fails();
    assert!(error.contains("the reward model has changed since m-v2") && error.contains("m-v3"), "{error}");

    // Without a bucket, it is the server that quantizes.
    let pods = desk.mkml("deploy").args(["m", "--dry-run", "--target", "kubernetes", "--image", "mkml"]).succeeds().0;
    assert!(pods.contains(&commit("1")) && pods.contains(&commit("2")), "{pods}");
}

#[test]
fn a_reward_model_that_a_variable_adds_or_drops_makes_another_version() {
    let desk = Desk::new();
    let reward = reward_model();
    let file = desk.file_with(json!({ "model_repo": desk.fixture.source() }));
    let variable = format!("MKML_REWARD_MODEL={}", reward.source().display());
    desk.submit(&file, &["--id", "m"]);
    assert_eq!(id_of(&desk.submit(&file, &["--id", "m", "--env", &variable]).0), "m-v2");
    assert_eq!(id_of(&desk.submit(&file, &["--id", "m"]).0), "m");
    let error = desk.offline("submit").args(["m-v2", "--env", "MKML_REWARD_MODEL=acme/other"]).fails();
    assert!(error.contains("m-v2 pins MKML_REWARD_MODEL"), "{error}");
}

#[test]
fn weights_that_an_interrupted_run_left_are_checked_against_the_pin() {
    let desk = Desk::new();
    let (mut record, _) = desk.submit(&desk.file_with(json!({ "model_repo": desk.fixture.source() })), &["--id", "m"]);
    record["seconds"] = json!({});
    record["state"] = "pending".into();
    fs::write(desk.stored(&record, "record.json"), record.to_string()).unwrap();
    retrain(&desk.fixture.source());
    let error = desk.offline("submit").arg("m").fails();
    assert!(error.contains("has changed since") && !desk.stored(&record, "weights").exists(), "{error}");
}

#[test]
fn a_file_names_an_adapters_base_and_a_changed_base_is_a_new_version() {
    let desk = Desk::new();
    let adapter = desk.fixture.path("adapter");
    fs::create_dir(&adapter).unwrap();
    let half = |name: &str, shape: [usize; 2]| {
        let name = format!("base_model.model.model.layers.1.mlp.down_proj.lora_{name}.weight");
        (name, Tensor::zeros(&shape, DType::F32, &Device::Cpu).unwrap())
    };
    let tensors = [half("A", [1, 192]), half("B", [128, 1])];
    safetensors::save(&tensors.into(), adapter.join("adapter_model.safetensors")).unwrap();
    let configure = |config: Value| fs::write(adapter.join("adapter_config.json"), config.to_string()).unwrap();
    configure(json!({ "base_model_name_or_path": "unsloth/tiny-bnb-4bit", "revision": "unsloth" }));
    let file = desk.file_with(json!({ "model_repo": adapter, "base": desk.fixture.source() }));
    let (first, _) = desk.submit(&file, &[]);
    drop(desk.offline("serve").arg("--submission").arg(&file).listening());

    // The base that an adapter names itself is pinned alike.
    configure(json!({ "base_model_name_or_path": desk.fixture.source() }));
    let file = desk.file_with(json!({ "model_repo": adapter }));
    assert_eq!(desk.submit(&file, &[]).0["sources"]["base"]["content"], first["sources"]["base"]["content"]);
    retrain(&desk.fixture.source());
    let (second, log) = desk.submit(&file, &[]);
    assert!(id_of(&second).ends_with("-v2") && log.contains("the base has changed"), "{log}");
}

#[test]
fn a_dry_run_passes_the_files_source_keys_on_and_refuses_a_path_that_pods_cannot_see() {
    let desk = Desk::new();
    let dry_run = |keys: Value| {
        let flags = ["--dry-run", "--target", "kubernetes", "--image", "mkml", "--store", "s3://models"];
        let submit = desk.mkml("submit").arg(desk.file_with(keys)).args(flags);
        let submit = submit.env("AWS_ACCESS_KEY_ID", "test").env("AWS_SECRET_ACCESS_KEY", "test");
        submit.env("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    };
    let keys = json!({ "model_repo": "a/b", "revision": "v1", "base": "s3://c/d", "tokenizer_pattern": "tekken.json" });
    let words = dry_run(keys).succeeds().0.replace('"', "");
    let words = words.split_whitespace().filter(|&word| word != "-").collect::<Vec<_>>().join(" ");
    assert!(words.contains("--revision v1 --base s3://c/d --tokenizer-pattern tekken.json"), "{words}");

    // Tests run in their package's folder, where `tests/it` is a path though it reads as a repo.
    for (keys, expected) in [
        (json!({ "model_repo": "a/b", "tokenizer_pattern": "bpe" }), "tokenizer_pattern is not valid: expected"),
        (json!({ "model_repo": "a/b", "revison": "v1" }), "Did you mean revision?"),
        (json!({ "model_repo": "tests/it" }), "tests/it is a local path"),
        (json!({ "model_repo": "a/b", "base": "../base" }), "../base is a local path"),
        (json!({ "model_repo": "a/b", "reward_repo": "~/reward" }), "~/reward is a local path"),
        (json!({ "model_repo": "a/b", "draft_repo": "./small" }), "./small is a local path"),
        (json!({ "model_repo": desk.fixture.source() }), "is a local path"),
    ] {
        let error = dry_run(keys).fails();
        assert!(error.contains(expected), "{error}");
    }
    assert!(dry_run(json!({ "model_repo": "/in/the/image" })).succeeds().1.contains("so the image must"));

    // The Job reads the model, and the server the reward model.
    let source = desk.fixture.source();
    let mounts = json!([{ "name": "models", "mountPath": source.parent() }]);
    let volumes = json!([{ "name": "models", "persistentVolumeClaim": { "claimName": "models" } }]);
    let pod = json!({ "spec": { "containers": [{ "name": "mkml", "volumeMounts": mounts }], "volumes": volumes } });
    let patched = |keys: Value, patch: &Value| {
        fs::write(desk.fixture.path("patch.json"), patch.to_string()).unwrap();
        dry_run(keys).arg("--patch").arg(desk.fixture.path("patch.json"))
    };
    let job = json!({ "kind": "Job", "spec": { "template": pod } });
    patched(json!({ "model_repo": source, "reward_repo": source }), &pod).succeeds();
    patched(json!({ "model_repo": source }), &job).succeeds();
    assert!(patched(json!({ "model_repo": source, "reward_repo": source }), &job).fails().contains("local path"));
    assert!(patched(json!({ "model_repo": source.join("../..") }), &pod).fails().contains("local path"));
}

#[test]
fn a_cluster_flag_or_patch_that_cannot_take_effect_is_refused_by_name() {
    let desk = Desk::new();
    let file = desk.file_with(json!({ "model_repo": "a/b" }));
    let dry_run = || desk.mkml("deploy").arg(&file).args(["--dry-run", "--target", "kubernetes", "--image", "mkml"]);
    assert!(dry_run().arg("--expose").fails().contains("--expose needs --target kserve"));
    assert!(dry_run().args(["--toleration", "sku=gpu:Never"]).fails().contains("NoSchedule"));
    for (patch, expected) in [
        ("spec: [", "cannot read"),
        ("- op: add", "must be a mapping"),
        ("kind: InferenceService\nspec: {}", "patches a InferenceService"),
        ("spec: {template: {}}", "kind: Deployment"),
        ("kind: Service\nmetadata: {name: other}", "--id"),
        ("kind: Service\nmetadata: {labels: null}", "the labels by which mkml finds its Service"),
        ("metadata: {labels: {app.kubernetes.io/component: other}}", "the labels by which"),
        ("spec: 1", "containers"),
        ("containers: [{name: mkml, env: [{name: HF_TOKEN, value: x}]}]", "HF_TOKEN holds a secret"),
    ] {
        fs::write(desk.fixture.path("patch.yaml"), patch).unwrap();
        let error = dry_run().arg("--patch").arg(desk.fixture.path("patch.yaml")).fails();
        assert!(error.contains(expected), "{patch}\n{error}");
    }
}

#[test]
fn a_submission_is_checked_once_and_then_protected_and_torn_down() {
    let desk = Desk::new();
    let file = desk.file("Ünï_code.7B", json!({ "best_of": 2, "max_output_tokens": 8 }));
    let submit = || desk.mkml("submit").arg(&file).arg("--no-profile");
    let record = submit().json();
    let id = record["submission_id"].as_str().unwrap();
    assert!(id.starts_with("n-code-7b-") && record["status"] == "inactive", "{record}");
    assert_eq!(Desk::stages(&record), ["quantize", "eval", "deploy", "ready", "stress"]);
    assert!(record["stress"]["passed"] == true && record["stress"]["requests"].as_array().unwrap().len() == 5);
    let (_, log) = submit().succeeds();
    assert!(
        log.contains("quantize: finished already")
            && log.contains("stress: finished already")
            && !log.contains("started"),
        "{log}"
    );
    assert_eq!(desk.mkml("status").json(), json!([record]));
    assert!(desk.mkml("stress").arg(id).succeeds().0.contains("5 of 5 healthy in round 1"));

    let weights = desk.fixture.path("store").join(id).join("weights");
    assert_eq!(desk.mkml("protect").arg(id).json()[0]["status"], "protected");
    assert!(desk.mkml("teardown").arg(&file).fails().contains("is protected") && weights.exists());
    desk.mkml("protect").args(["--off", id]).succeeds();
    for _ in 0..2 {
        assert_eq!(desk.mkml("teardown").arg(&file).json()[0]["status"], "torndown");
    }
    assert!(!weights.exists() && desk.mkml("stress").arg(id).fails().contains("is torndown"));
    assert!(
        desk.mkml("submit").arg(desk.file("other", json!({}))).args(["--id", id]).fails().contains("other settings")
    );
}

#[test]
fn a_failed_stage_says_why_and_a_rerun_goes_on_from_it() {
    let desk = Desk::new();
    let file = desk.file("wide", json!({ "best_of": 4, "max_output_tokens": 4 }));
    let submit = || desk.mkml("submit").arg(&file).arg("--no-profile");
    let error = submit().args(["--env", "MKML_MAX_NUM_SEQS=2"]).fails();
    assert!(error.contains("the ready stage failed") && error.contains("best_of must be from 1 to 2"), "{error}");
    let record = desk.mkml("status").arg(&file).json();
    assert!(record["status"] == "failed" && record["failure"].as_str().unwrap().contains("best_of"), "{record}");
    assert!(submit().succeeds().1.contains("quantize: finished already"));
    assert_eq!(desk.mkml("status").arg(&file).json()["failure"], Value::Null);

    fs::remove_file(desk.fixture.source().join("model.safetensors")).unwrap();
    let error = desk.mkml("submit").arg(desk.file("empty", json!({}))).fails();
    assert!(error.contains("the quantize stage failed") && error.contains("safetensors"), "{error}");
}

#[test]
fn a_local_deployment_serves_until_it_is_torn_down_and_a_damaged_record_hides_no_other() {
    let desk = Desk::new();
    let file = desk.file("up", json!({}));
    let mut deployment = desk.mkml("deploy").arg(&file).args(["--id", "up", "--port", "0"]).spawn();
    while desk.mkml("status").json()[0]["status"] != "deployed" {
        assert!(deployment.try_wait().unwrap().is_none());
    }
    let store = desk.fixture.path("store");
    for folder in ["up/.weights.partial", "torn"] {
        fs::create_dir(store.join(folder)).unwrap();
    }
    fs::write(store.join("torn/record.json"), "{").unwrap();
    let url = desk.await_servers(1).remove(0);
    let (_, log) = desk.mkml("teardown").arg("up").succeeds();
    assert!(log.contains(&format!("running at {url}")) && TcpStream::connect(address_of(&url)).is_err(), "{log}");
    assert!(deployment.wait().unwrap().success() && fs::read_dir(store.join("up")).unwrap().count() == 1);
    let (listed, log) = desk.mkml("status").succeeds();
    assert!(listed.contains("torndown") && log.contains("store/torn"), "{log}");
}

#[test]
fn a_record_is_deployed_for_just_as_long_as_one_of_its_local_servers_runs() {
    let desk = Desk::new();
    let file = desk.file("up", json!({ "best_of": 2 }));
    let status = || desk.mkml("status").arg(&file).json()["status"].clone();
    let deploy =
        |port: &str| desk.mkml("deploy").arg(&file).args(["--port", port]).env("TMPDIR", desk.fixture.path(""));
    // Readiness does not depend on what is logged.
    let mut first = deploy("0").env("MKML_LOG", "off").spawn();
    let url = desk.await_servers(1).remove(0);
    let error = deploy(url.rsplit_once(':').unwrap().1).fails();
    assert!(error.contains(&format!("already served at {url}")), "{error}");
    assert!(deploy("0").args(["--env", "MKML_MAX_NUM_SEQS=1"]).fails().contains("best_of"));
    assert_eq!(status(), "deployed");

    let log = desk.fixture.path("log");
    let mut second = deploy("0").env("LOG", &log).through(["sh", "-c", r#"exec "$@" 2>"$LOG""#, "sh"]).spawn();
    let mut client = TcpStream::connect(address_of(&desk.await_servers(2)[1])).unwrap();
    client.write_all(b"GET /v1/models HTTP/1.1\r\nhost: up\r\nconnection: close\r\n\r\n").unwrap();
    client.read_to_end(&mut Vec::new()).unwrap();
    // SAFETY: it takes no pointers, and the child has not been waited for.
    unsafe { libc::kill(second.id() as i32, libc::SIGINT) };
    assert!(second.wait().unwrap().success());
    assert!(fs::read_to_string(log).unwrap().contains(r#"request route="/v1/models" status=200"#));
    assert!(desk.await_servers(1) == [url] && status() == "deployed");

    let record = desk.mkml("status").arg(&file).json();
    first.kill().unwrap();
    first.wait().unwrap();
    assert_eq!(status(), "inactive");

    // To another machine there is no lock, and the lease decides.
    fs::remove_file(record["servers"][0]["lock"].as_str().unwrap()).unwrap();
    assert_eq!(status(), "deployed");
    let path = desk.stored(&record, "record.json");
    let mut stored: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    stored["servers"][0]["expires"] = 1.into();
    fs::write(path, stored.to_string()).unwrap();
    assert_eq!(status(), "inactive");
}

#[test]
fn submission_files_as_people_save_them_are_the_same_submission() {
    let desk = Desk::new();
    let clean = "{\n\"model_repo\": \"acme/é\",\n\"generation_params\": {\"best_of\": 4, \"top_p\": 0.9}\n}\n";
    let manifests = |content: &[u8]| {
        fs::write(desk.fixture.path("saved.json"), content).unwrap();
        desk.mkml("deploy").arg(desk.fixture.path("saved.json")).args([
            "--dry-run",
            "--target",
            "kubernetes",
            "--image",
            "mkml",
        ])
    };
    let expected = manifests(clean.as_bytes()).succeeds().0;
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n").replace(": 4", ": 4.0"));
    for content in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        assert_eq!(manifests(&content).succeeds().0, expected);
    }
    for (content, expected) in
        [(clean.replace("0.9}", "0.9,}"), "line 3"), (clean.replace("top_p", "top-p"), "Did you mean top_p?")]
    {
        let error = manifests(content.as_bytes()).fails();
        assert!(error.contains("saved.json") && error.contains(expected), "{error}");
    }
}

#[test]
fn the_stress_check_gives_up_after_its_rounds() {
    // It accepts connections, and never answers.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let stress = mkml("stress").args(["--url", &format!("http://{}", listener.local_addr().unwrap())]);
    let error = stress.args(["--stress-timeout", "0.05", "--stress-rounds", "2"]).fails();
    assert!(
        error.contains("error: ") && error.contains("0 of 5 healthy in round 2") && error.contains("timed out"),
        "{error}"
    );
}

#[test]
fn secrets_show_in_no_log_record_manifest_or_error() {
    const SECRET: &str = "hunter2-hunter2";
    let desk = Desk::new();
    let file = desk.file("quiet", json!({ "best_of": 1, "max_output_tokens": 2 }));
    let knowing = |subcommand: &str| {
        let names = ["MKML_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
        names
            .into_iter()
            .fold(desk.mkml(subcommand).env("MKML_LOG", "trace"), |invocation, name| invocation.env(name, SECRET))
    };
    // A server that quotes the request in its error.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let mut request = [0; 8192];
            let length = stream.read(&mut request).unwrap();
            let head = format!("HTTP/1.1 400 -\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n");
            stream.write_all(&[head.as_bytes(), &request[..length]].concat()).unwrap();
        }
    });
    let remote = desk.file_with(json!({ "model_repo": "a/b" }));
    let dry_run = || {
        let flags = ["--dry-run", "--target", "kserve", "--image", "mkml", "--store", "s3://models"];
        let submit = knowing("submit").arg("--secret=mkml").env("AWS_ACCESS_KEY_ID", "test");
        submit.arg(&remote).args(flags).env("AWS_ENDPOINT_URL", format!("http://me:{SECRET}@{address}"))
    };
    let stress = |url: String| knowing("stress").args(["--url", &url, "--stress-rounds", "1"]).fails_printing();
    let outputs = [
        knowing("submit").arg(&file).arg("--no-profile").succeeds(),
        knowing("serve").arg("--help").succeeds(),
        dry_run().succeeds(),
        dry_run().args(["--env", &format!("HF_TOKEN={SECRET}")]).fails_printing(),
        dry_run().args(["--env", &format!("AWS_SSE_CUSTOMER_KEY_BASE64={SECRET}")]).fails_printing(),
        stress(format!("http://{address}")),
        stress(format!("http://me:{SECRET}@{address}")),
        knowing("status").args(["--store", &format!("s3://me:{SECRET}@models")]).fails_printing(),
        knowing("status").arg(&file).arg("--json").succeeds(),
    ];
    assert!(outputs[5].0.contains("Bearer <hidden>"), "{:?}", outputs[5]);
    for (stdout, stderr) in outputs {
        assert!(!stdout.contains(SECRET) && !stderr.contains(SECRET), "{stdout}\n{stderr}");
    }
    let keyed = Served::start(&desk.fixture.quantized("s0"), &["--api-key", SECRET]);
    assert!(!keyed.log.contains(SECRET));
}
