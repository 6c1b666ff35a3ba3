//! Child processes of this program: a quantization, an evaluation or a server.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::record::{LoraCapacity, Shared};
use crate::sources::{check_finished_weights, check_reward_model, is_from_a_folder};
use crate::{Record, Registry, Result, Stage, cannot, fail};

const LAST_LINES: usize = 10;
/// For the rest of its log, once a child has ended.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) type Variables = BTreeMap<String, String>;
type LastLines = Arc<Mutex<VecDeque<String>>>;

/// What becomes of a child's log, besides the last lines that an error quotes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Log {
    Shown,
    /// A line for each of the checks' requests would bury their results.
    Hidden,
    /// It logs nothing less, unless the user has set a level.
    Warnings,
}

/// The variable, and its value, for a process whose log is shown but for its progress.
pub(crate) const ONLY_WARNINGS: (&str, &str) = ("MKML_LOG", "error,mkml=warn");

/// Dropping it kills the child.
struct Process {
    child: Child,
    /// Apart from the child, since waiting for that would close it.
    stdin: Option<ChildStdin>,
    stdout: BufReader<ChildStdout>,
    follower: JoinSet<()>,
    last_lines: LastLines,
}

impl Process {
    fn start(arguments: &[String], variables: &Variables, log: Log) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe().map_err(cannot("find this program"))?);
        if log == Log::Warnings && std::env::var_os(ONLY_WARNINGS.0).is_none() {
            command.envs([ONLY_WARNINGS]);
        }
        command.args(arguments).envs(variables).env_remove(LoraCapacity::VARIABLE);
        if arguments[0] != "serve" {
            // So that no child writes to the store once this process has gone. A server drains instead.
            command.env("MKML_END_WITH_STDIN", "1");
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().map_err(cannot(format_args!("start mkml {}", arguments[0])))?;
        let stdin = child.stdin.take();
        let stdout = BufReader::new(child.stdout.take().expect("it is piped"));
        let stderr = child.stderr.take().expect("it is piped");
        let last_lines = LastLines::default();
        let follower = JoinSet::from_iter([follow(stderr, log, last_lines.clone())]);
        Ok(Self { child, stdin, stdout, follower, last_lines })
    }

    /// Waits for it to end, and says how it did.
    async fn exit_report(&mut self) -> String {
        let status = self.child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        let _ = timeout(LOG_TIMEOUT, self.follower.join_next()).await;
        let mut lines = self.last_lines.lock();
        format!("the process ended with {status}. Its last lines:\n{}", lines.make_contiguous().join("\n"))
    }
}

async fn follow(stderr: ChildStderr, log: Log, last_lines: LastLines) {
    let mut lines = BufReader::new(stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line).into_owned();
        {
            let mut kept = last_lines.lock();
            if kept.len() == LAST_LINES {
                kept.pop_front();
            }
            kept.push_back(line.clone());
        }
        match log {
            // If nobody reads ours, the child's pipe fills, and the child drops lines.
            Log::Shown | Log::Warnings => {
                drop(spawn_blocking(move || std::io::stderr().write_all((line + "\n").as_bytes())).await)
            }
            Log::Hidden => tracing::debug!("{line}"),
        }
    }
}

/// Returns the folder that it wrote. Without `out`, that is in the cache.
pub(crate) async fn quantize(record: &Record, out: Option<&PathBuf>, variables: &Variables) -> Result<PathBuf> {
    let mut arguments = record.quantize_arguments();
    arguments.extend(out.map(|out| format!("--out={}", out.display())));
    // The cache knows a folder by its files' sizes and times, which a copy of other weights may keep.
    if out.is_none() && is_from_a_folder(record) && !record.has_finished(Stage::Quantize) {
        arguments.push("--force".into());
    }
    arguments.push("--json".into());
    let mut process = Process::start(&arguments, variables, Log::Warnings)?;
    let mut output = Vec::new();
    process.stdout.read_to_end(&mut output).await.map_err(cannot("read what mkml quantize printed"))?;
    let exit_report = process.exit_report().await;
    let summary: Value = serde_json::from_slice(&output).unwrap_or_default();
    summary["folder"].as_str().map_or_else(|| fail(exit_report), |folder| Ok(folder.into()))
}

/// Runs `mkml` to its end.
pub(crate) async fn run(arguments: &[String], variables: &Variables) -> Result<()> {
    let mut process = Process::start(arguments, variables, Log::Warnings)?;
    process.stdout.read_to_end(&mut Vec::new()).await.map_err(cannot("read what mkml printed"))?;
    if process.child.wait().await.is_ok_and(|status| status.success()) {
        return Ok(());
    }
    fail(process.exit_report().await)
}

/// Refuses what `mkml` with these `arguments` of `serve`, and no other settings than `variables`, would refuse of `record`.
pub(crate) async fn check_settings(record: &Record, arguments: &[String], variables: &Variables) -> Result<()> {
    let file = temporary_file(&record.whole_submission())?;
    let mut command = Command::new(std::env::current_exe().map_err(cannot("find this program"))?);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"MKML_")) {
        command.env_remove(name);
    }
    command.args(arguments).arg("--check-settings").arg("--submission").arg(file.path()).envs(variables);
    let output = command.output().await.map_err(cannot("start mkml serve"))?;
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let error = log.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or(&log);
    fail(format!("a server would refuse these settings: {error}"))
}

fn temporary_file(submission: &Value) -> Result<NamedTempFile> {
    let written = NamedTempFile::new().and_then(|mut file| write!(file, "{submission}").map(|()| file));
    written.map_err(cannot("write a temporary file"))
}

pub(crate) struct LocalServer {
    process: Process,
    pub url: String,
    _submission: NamedTempFile,
    folders: Vec<TempDir>,
}

impl LocalServer {
    /// The `model` for [`Self::start`], of a submission that runs whole.
    pub fn model_of(registry: &Registry, record: &Record) -> Result<Vec<String>> {
        let mut arguments = vec![registry.weights(record)?.to_string()];
        let lora_store = registry.lora_store(record.home());
        arguments.extend(record.capacity.iter().flat_map(|capacity| capacity.flags(&lora_store)));
        Ok(arguments)
    }

    /// Returns once it listens, which is before it is ready. `model` is its weights, and any flags for fine-tunes.
    pub async fn start(
        record: &Record,
        model: Vec<String>,
        port: u16,
        variables: &Variables,
        log: Log,
    ) -> Result<Self> {
        check_reward_model(record).await?;
        if let Some(Shared::At(location)) = &record.weights {
            check_finished_weights(record, location).await?;
        }
        let mut variables = variables.clone();
        variables.extend(record.reward_variables());
        variables.insert("MKML_SUBMISSION_ID".into(), record.submission_id.clone());
        let file = temporary_file(&record.submission)?;
        let flags = [
            format!("--submission={}", file.path().display()),
            format!("--port={port}"),
            // It prints its address, and ends even if this process is killed outright.
            "--until-stdin-closes".into(),
        ];
        let arguments: Vec<_> = ["serve".into()].into_iter().chain(model).chain(flags).collect();
        let mut process = Process::start(&arguments, &variables, log)?;
        let mut url = String::new();
        if process.stdout.read_line(&mut url).await.map_err(cannot("read the server's address"))? == 0 {
            return fail(process.exit_report().await);
        }
        Ok(Self { process, url: url.trim_end().into(), _submission: file, folders: Vec::new() })
    }

    /// For a temporary folder that it goes on reading.
    pub fn keep(&mut self, folder: TempDir) {
        self.folders.push(folder);
    }

    pub async fn ready(&mut self) -> Result<()> {
        let client = reqwest::Client::builder().no_proxy().build().map_err(cannot("make an HTTP client"))?;
        let health = format!("{}/health", self.url);
        let healthy = async {
            while !client.get(&health).send().await.is_ok_and(|answer| answer.status().is_success()) {
                sleep(PROBE_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            exit_report = self.process.exit_report() => fail(exit_report),
            () = healthy => Ok(()),
        }
    }

    /// Returns only if it dies.
    pub async fn watch(&mut self) -> String {
        self.process.exit_report().await
    }

    /// Lets it finish the requests that it has accepted.
    pub async fn stop(&mut self) {
        drop(self.process.stdin.take());
        self.process.exit_report().await;
    }
}
