//! Runs the binary.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde_json::Value;

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Invocation(Command);

pub fn mkml(subcommand: &str) -> Invocation {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mkml"));
    command.arg(subcommand).env("MKML_CACHE", env!("CARGO_TARGET_TMPDIR")).env("MKML_DEVICE", "cpu");
    command.env("MKML_STORE", concat!(env!("CARGO_TARGET_TMPDIR"), "/store"));
    Invocation(command)
}

impl Invocation {
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Hands the whole command to another program.
    pub fn through<const N: usize>(self, wrapper: [&str; N]) -> Self {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(self.0.get_program()).args(self.0.get_args());
        command.envs(self.0.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Self(command)
    }

    pub fn stdin(mut self, file: &Path) -> Self {
        self.0.stdin(std::fs::File::open(file).unwrap());
        self
    }

    pub fn spawn(mut self) -> Child {
        self.0.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// With stdout piped.
    pub fn spawn_with_output(mut self) -> Child {
        self.0.stdout(Stdio::piped()).spawn().unwrap()
    }

    /// With stderr piped.
    pub fn spawn_with_log(mut self) -> Child {
        self.0.stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Returns stdout and stderr.
    pub fn succeeds(self) -> (String, String) {
        self.run(true)
    }

    /// Returns stderr.
    pub fn fails(self) -> String {
        self.run(false).1
    }

    /// Returns stdout and stderr.
    pub fn fails_printing(self) -> (String, String) {
        self.run(false)
    }

    pub fn json(self) -> Value {
        serde_json::from_str(&self.arg("--json").succeeds().0).unwrap()
    }

    fn run(mut self, success: bool) -> (String, String) {
        let output = self.0.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success() == success && !stderr.contains("panicked"), "{:?}\n{stdout}\n{stderr}", self.0);
        (stdout, stderr)
    }

    /// Starts a `serve` command on a free port, and waits until it is ready.
    pub fn listening(mut self) -> Served {
        let mut child = self.0.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let log: Vec<_> =
            lines.by_ref().take_while(|line| !line.ends_with(" ready") && !line.contains(r#""ready""#)).collect();
        let log = log.join("\n");
        assert!(!log.contains("error:"), "{log}");
        let url = log
            .lines()
            .find_map(|line| Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned()))
            .unwrap();
        let (sender, later_lines) = mpsc::channel();
        thread::spawn(move || {
            for line in lines {
                eprintln!("{line}");
                drop(sender.send(line));
            }
        });
        Served { child, url, log, later_lines, api_key: None, client: Client::builder().no_proxy().build().unwrap() }
    }
}

pub struct Served {
    pub child: Child,
    pub url: String,
    /// What it logged before it was ready.
    pub log: String,
    pub later_lines: mpsc::Receiver<String>,
    pub api_key: Option<&'static str>,
    client: Client,
}

impl Served {
    pub fn start(model: &Path, flags: &[&str]) -> Self {
        mkml("serve").arg(model).args(flags).listening()
    }

    pub async fn get(&self, route: &str) -> Response {
        self.client.get(format!("{}{route}", self.url)).send().await.unwrap()
    }

    pub async fn post(&self, route: &str, body: impl ToString) -> Response {
        let request = self.client.post(format!("{}{route}", self.url)).body(body.to_string());
        self.api_key.into_iter().fold(request, RequestBuilder::bearer_auth).send().await.unwrap()
    }

    pub async fn ask(&self, route: &str, body: Value) -> Value {
        let response = self.post(route, body).await;
        let (status, answer) = (response.status(), response.json().await.unwrap());
        assert_eq!(status, StatusCode::OK, "{answer}");
        answer
    }

    pub async fn complete(&self, body: Value) -> Value {
        self.ask("/v1/completions", body).await
    }

    /// The message of the error.
    pub async fn refusal(&self, route: &str, body: Value) -> String {
        let response = self.post(route, body).await;
        assert_eq!(response.status(), StatusCode::BAD_REQUEST);
        response.json::<Value>().await.unwrap()["error"]["message"].as_str().unwrap().into()
    }

    /// Waits until the metrics have all of these.
    pub async fn reports(&self, expected: &[&str]) {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let metrics = self.get("/metrics").await.text().await.unwrap();
            if expected.iter().all(|line| metrics.contains(line)) {
                return;
            }
            assert!(Instant::now() < deadline, "{expected:?} never showed in {metrics}");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
