//! `--lora-store`: a folder or prefix that says which fine-tunes every replica is to have.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use futures_util::future::join_all;
use mkml_store::{ListedFile, Store};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use utoipa::ToSchema;

use super::catalog::Owner;
use crate::json::Body;
use crate::memory::budget::MIB;
use crate::{ApiError, Catalog, FineTuneSpec};

const FOLDER_PERIOD: Duration = Duration::from_millis(250);
/// S3 charges for each listing.
const BUCKET_PERIOD: Duration = Duration::from_secs(1);
/// The S3 client would try again for minutes.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
const MAX_FILE_BYTES: u64 = MIB as u64;

pub(crate) struct LoraStore {
    store: Store,
    catalog: Arc<Catalog>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    entries: BTreeMap<String, Entry>,
    /// Why the last listing failed.
    outage: Option<String>,
}

#[derive(Default)]
struct Entry {
    /// The file as it was at the last attempt.
    file: Option<ListedFile>,
    /// A task is loading or unloading it.
    is_busy: bool,
    /// After a failure, an earlier version.
    loaded: Option<LoadedEntry>,
    failure: Option<Failure>,
    retry: Option<Retry>,
}

struct LoadedEntry {
    lora_path: String,
    /// The file's JSON, but for `awaits_gate`.
    settings: Value,
    awaits_gate: bool,
}

#[derive(Clone, Serialize, ToSchema)]
struct Failure {
    /// Empty if the file gives none.
    lora_path: String,
    error: String,
}

struct Retry {
    pause: Duration,
    at: Instant,
}

impl LoraStore {
    /// Returns once it has been listed and each entry has been tried, and follows it from then on.
    pub async fn follow(store: Store, catalog: Arc<Catalog>) -> Arc<Self> {
        let period = period_of(&store);
        let this = Arc::new(Self { store, catalog, progress: Mutex::default() });
        // A replica that was ready without its fine-tunes would refuse their requests.
        let first_loads = loop {
            match this.poll().await {
                Some(tasks) => break tasks,
                None => sleep(period).await,
            }
        };
        join_all(first_loads).await;

        let followed = Arc::downgrade(&this);
        tokio::spawn(async move {
            loop {
                sleep(period).await;
                let Some(this) = followed.upgrade() else { return };
                this.poll().await;
            }
        });
        this
    }

    /// Starts a task for each entry that needs one, so that a slow load holds up no other. `None` in an outage.
    async fn poll(self: &Arc<Self>) -> Option<Vec<JoinHandle<()>>> {
        let listing = self.in_time(self.store.files()).await;
        let mut progress = self.progress.lock();
        let files = match listing {
            Ok(files) => files,
            Err(error) => {
                if progress.outage.is_none() {
                    tracing::warn!("cannot list --lora-store, and will keep trying: {error}");
                }
                progress.outage = Some(mkml_store::redact(&error.to_string()));
                return None;
            }
        };
        if progress.outage.take().is_some() {
            tracing::info!("--lora-store can be listed again");
        }
        // A folder that is not there may be a volume that has dropped out, so that unloads nothing.
        let Some(files) = files else { return Some(Vec::new()) };
        let files: BTreeMap<_, _> = files.iter().filter_map(|file| Some((entry_name(file)?, file))).collect();
        for &name in files.keys() {
            progress.entries.entry(name.into()).or_default();
        }

        let mut tasks = Vec::new();
        for (name, entry) in progress.entries.iter_mut().filter(|(_, entry)| !entry.is_busy) {
            let Some(&file) = files.get(name.as_str()) else {
                entry.is_busy = true;
                tasks.push(tokio::spawn(self.clone().unload(name.clone())));
                continue;
            };
            if entry.file.as_ref() != Some(file) {
                *entry = Entry { file: Some(file.clone()), loaded: entry.loaded.take(), ..Entry::default() };
            } else if entry.retry.as_ref().is_none_or(|retry| Instant::now() < retry.at) {
                continue;
            }
            entry.is_busy = true;
            tasks.push(tokio::spawn(self.clone().load(name.clone(), file.clone())));
        }
        Some(tasks)
    }

    async fn load(self: Arc<Self>, name: String, file: ListedFile) {
        let mut lora_path = String::new();
        let attempt = async {
            let mut body = self.read(&file).await?;
            lora_path = mkml_store::redact(body.0["lora_path"].as_str().unwrap_or_default());
            let fine_tune = FineTuneSpec::read(&body)?;
            if fine_tune.name != name {
                let problem = format!("is {}, but the file is {}", fine_tune.name, file.name);
                return Err(ApiError::invalid("lora_name", problem));
            }
            body.take("awaits_gate");
            let served =
                LoadedEntry { lora_path: lora_path.clone(), settings: body.0, awaits_gate: fine_tune.awaits_gate };
            if self.changes_only_the_gate(&name, &served) {
                // A second load would cost the fine-tune its cached prompts.
                self.catalog.set_awaits_gate(&name, served.awaits_gate);
            } else {
                let is_of_a_record = fine_tune.submission_id.is_some();
                self.catalog.load(FineTuneSpec { replaces: true, is_of_a_record, ..fine_tune }, Owner::Store).await?;
            }
            Ok(served)
        };
        let outcome = attempt.await;

        let mut progress = self.progress.lock();
        let entry = progress.entries.entry(name).or_default();
        let error = match outcome {
            Ok(served) => {
                *entry = Entry { file: Some(file), loaded: Some(served), ..Entry::default() };
                return;
            }
            Err(error) => error,
        };
        let pause = entry.retry.as_ref().map_or(FIRST_RETRY, |retry| LONGEST_RETRY.min(2 * retry.pause));
        tracing::warn!("{}/{}: {error}. Trying again in {pause:?}", self.store, file.name);
        entry.failure = Some(Failure { lora_path, error: mkml_store::redact(&error.to_string()) });
        entry.retry = Some(Retry { pause, at: Instant::now() + pause });
        entry.is_busy = false;
    }

    pub fn status(&self) -> StoreStatus {
        let progress = self.progress.lock();
        let mut status = StoreStatus { error: progress.outage.clone(), ..StoreStatus::default() };
        for (name, entry) in &progress.entries {
            if let Some(served) = &entry.loaded {
                status.loaded.insert(name.clone(), served.lora_path.clone());
                status.awaiting_gate.extend(served.awaits_gate.then(|| name.clone()));
            }
            status.failed.extend(entry.failure.clone().map(|failure| (name.clone(), failure)));
        }
        status
    }

    fn changes_only_the_gate(&self, name: &str, new: &LoadedEntry) -> bool {
        let progress = self.progress.lock();
        let old = progress.entries.get(name).and_then(|entry| entry.loaded.as_ref());
        old.is_some_and(|old| old.settings == new.settings && old.awaits_gate != new.awaits_gate)
    }

    async fn unload(self: Arc<Self>, name: String) {
        // It fails if the entry never loaded, and then there is nothing to do.
        let _ = self.catalog.unload(&name, Owner::Store).await;
        self.progress.lock().entries.remove(&name);
    }

    async fn read(&self, file: &ListedFile) -> Result<Body, ApiError> {
        if file.bytes > MAX_FILE_BYTES {
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the file is over the limit of 1 MiB"));
        }
        let content = self.in_time(self.store.read(&file.name)).await?;
        let content = content.ok_or_else(|| ApiError::not_found("the file has gone"))?;
        Body::parse(mkml_loader::decode_text(&content, file.name.as_ref())?.as_bytes())
    }

    async fn in_time<T>(&self, answer: impl Future<Output = Result<T, mkml_store::Error>>) -> Result<T, ApiError> {
        match timeout(ANSWER_TIMEOUT, answer).await {
            Ok(answer) => answer.map_err(ApiError::internal),
            Err(_) => Err(ApiError::internal(format!("{} did not answer in {ANSWER_TIMEOUT:?}", self.store))),
        }
    }
}

/// How often a store is asked for changes.
pub(super) fn period_of(store: &Store) -> Duration {
    if matches!(store, Store::Folder(_)) { FOLDER_PERIOD } else { BUCKET_PERIOD }
}

/// `None` for other files, such as those that editors and writers leave for a moment.
fn entry_name(file: &ListedFile) -> Option<&str> {
    file.name.strip_suffix(".json").filter(|_| !file.name.starts_with('.'))
}

#[derive(Default, Serialize, ToSchema)]
pub(crate) struct StoreStatus {
    /// Each name's `lora_path`.
    loaded: BTreeMap<String, String>,
    /// They are tried again. A name that is in both still serves its earlier version.
    failed: BTreeMap<String, Failure>,
    /// Those that are loaded, and kept out of battles and blends.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    awaiting_gate: Vec<String>,
    /// Why the store cannot be listed, while that is so.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}
