//! The pipeline on the local target, with a folder for its store. The cluster targets and S3 are in `tests/*.py`.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::{fs, thread};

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

    fn stages(record: &Value) -> Vec<&String> {
        record["seconds"].as_object().unwrap().keys().collect()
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
    assert_eq!(Desk::stages(&record), ["deploy", "quantize", "ready", "stress"]);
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
    desk.mkml("teardown").arg("up").succeeds();
    assert!(deployment.wait().unwrap().success() && fs::read_dir(store.join("up")).unwrap().count() == 1);
    let (listed, log) = desk.mkml("status").succeeds();
    assert!(listed.contains("torndown") && log.contains("store/torn"), "{log}");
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
    let dry_run = || {
        let flags = ["--dry-run", "--target", "kserve", "--image", "mkml", "--store", "s3://models"];
        let submit = knowing("submit").env("AWS_ACCESS_KEY_ID", "test");
        submit.arg(&file).args(flags).env("AWS_ENDPOINT_URL", format!("http://me:{SECRET}@{address}"))
    };
    let stress = |url: String| knowing("stress").args(["--url", &url, "--stress-rounds", "1"]).fails_printing();
    let outputs = [
        knowing("submit").arg(&file).arg("--no-profile").succeeds(),
        knowing("serve").arg("--help").succeeds(),
        dry_run().succeeds(),
        dry_run().args(["--env", &format!("HF_TOKEN={SECRET}")]).fails_printing(),
        stress(format!("http://{address}")),
        stress(format!("http://me:{SECRET}@{address}")),
        knowing("status").args(["--store", &format!("s3://me:{SECRET}@models")]).fails_printing(),
        knowing("status").arg(&file).arg("--json").succeeds(),
    ];
    assert!(outputs[4].0.contains("Bearer <hidden>"), "{:?}", outputs[4]);
    for (stdout, stderr) in outputs {
        assert!(!stdout.contains(SECRET) && !stderr.contains(SECRET), "{stdout}\n{stderr}");
    }
    let keyed = Served::start(&desk.fixture.quantized("s0"), &["--api-key", SECRET]);
    assert!(!keyed.log.contains(SECRET));
}
