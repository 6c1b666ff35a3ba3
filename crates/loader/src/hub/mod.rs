//! Downloads over plain HTTP into the standard Hugging Face cache.
//!
//! The `hf-hub` crate cannot resume, time out a HEAD, read `RateLimit` or do without Xet.

mod cache;
mod failure;
mod remote;
mod settings;
mod transfer;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{panic, thread};

use reqwest::blocking::Client;

use self::cache::Cache;
use self::failure::Failure;
use self::remote::{Lookup, Remote};
use self::settings::Settings;
use crate::names::{ADAPTER_CONFIG, CONFIG};
use crate::{Error, Result};

const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes. Unless it says how long to wait, the attempts span one.
const RATE_WINDOW: Duration = Duration::from_secs(300);
/// Every checkpoint has one of these.
const MARKERS: [&str; 2] = [CONFIG, ADAPTER_CONFIG];

pub(crate) struct Repo {
    hub: Hub,
    commit: String,
    /// A mirror's 404 may name no commit, and then the cache does not record it.
    absent: Mutex<HashSet<String>>,
}

impl Repo {
    /// Pins the commit that the revision names now.
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let revision = revision.unwrap_or("main");
        let hub = Hub::new(name)?;
        let commit = hub.resolve(revision)?;
        let repo = Self { hub, commit, absent: Mutex::default() };
        if repo.fetch(CONFIG)?.is_none() && repo.fetch(ADAPTER_CONFIG)?.is_none() {
            return Err(repo.hub.no_checkpoint());
        }
        // A cache that is read-only still serves what it holds.
        if revision != repo.commit
            && let Err(cause) = repo.hub.cache.set_commit(revision, &repo.commit)
        {
            tracing::warn!("cannot record the commit of {name} in the cache: {cause}");
        }
        Ok(repo)
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn is_offline(&self) -> bool {
        self.hub.settings.offline
    }

    /// `None` if the commit has no such file or, offline, if the cache has none.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        // A commit never changes, so what the cache says of it holds, even that a file is absent.
        let cached = self.hub.cache.file(&self.commit, file);
        if cached.is_some() || self.is_offline() || self.hub.cache.is_absent(&self.commit, file) {
            return Ok(cached);
        }
        if self.absent().contains(file) {
            return Ok(None);
        }
        let outcome = on_own_thread(|| self.hub.download(&self.commit, file));
        let found = outcome.map_err(|failure| self.hub.explain(&failure, file, &self.commit))?;
        if found.is_none() {
            self.absent().insert(file.into());
        }
        Ok(found)
    }

    fn absent(&self) -> MutexGuard<'_, HashSet<String>> {
        self.absent.lock().expect("nothing panics while it holds the lock")
    }
}

/// A repo on the hub and in the cache, at any revision.
struct Hub {
    repo: String,
    settings: Settings,
    http: Client,
    cache: Cache,
}

impl Hub {
    fn new(repo: &str) -> Result<Self> {
        let refuse = |problem| Error::Source { name: repo.into(), problem };
        let settings = Settings::from_env().map_err(refuse)?;
        let http = on_own_thread(|| remote::http_client(&settings));
        let http = http.map_err(|failure| refuse(format!("cannot set up HTTPS: {failure}")))?;
        Ok(Self { repo: repo.into(), cache: Cache::new(&settings.cache, repo), settings, http })
    }

    /// Asks every time, since a push may change the weights alone.
    fn resolve(&self, revision: &str) -> Result<String> {
        if transfer::is_hex(revision, 40) {
            return Ok(revision.into());
        }
        let cached = self.cache.commit_of(revision);
        if self.settings.offline {
            return cached.ok_or_else(|| self.no_checkpoint());
        }
        let cached = cached.filter(|commit| MARKERS.iter().any(|file| self.cache.file(commit, file).is_some()));
        for file in MARKERS {
            let remote = self.remote(revision, file);
            match (on_own_thread(|| retrying(file, || remote.head())), &cached) {
                (Ok(Lookup::Found(metadata)), _) => return Ok(metadata.commit),
                (Ok(Lookup::Absent { .. }), _) => {}
                (Err(failure), Some(commit)) if failure.is_outage() => {
                    tracing::warn!("using the cached commit of {}, which may be old: {failure}", self.repo);
                    return Ok(commit.clone());
                }
                (Err(failure), _) => return Err(self.explain(&failure, file, revision)),
            }
        }
        Err(self.no_checkpoint())
    }

    fn download(&self, commit: &str, file: &str) -> std::result::Result<Option<PathBuf>, Failure> {
        let remote = self.remote(commit, file);
        match retrying(file, || remote.head())? {
            Lookup::Found(metadata) => {
                let download = |path: &_| retrying(file, || transfer::download(&remote, &metadata, file, path));
                self.cache.insert(commit, file, &metadata.etag, download).map(Some)
            }
            Lookup::Absent { is_certain } => {
                // This only saves a later request, so it may fail.
                if is_certain && let Err(cause) = self.cache.set_absent(commit, file) {
                    tracing::debug!("cannot record that {file} is absent: {cause}");
                }
                Ok(None)
            }
        }
    }

    fn remote(&self, revision: &str, file: &str) -> Remote<'_> {
        Remote::new(&self.http, &self.settings, &self.repo, revision, file)
    }

    fn no_checkpoint(&self) -> Error {
        let problem = if self.settings.offline {
            format!("{CONFIG} is not in the cache, and HF_HUB_OFFLINE is set")
        } else {
            format!("the hub has no {CONFIG} for this repo and revision. Check both names")
        };
        Error::Source { name: self.repo.clone(), problem }
    }

    fn explain(&self, failure: &Failure, file: &str, revision: &str) -> Error {
        Error::Source { name: self.repo.clone(), problem: failure.explain(file, revision, &self.settings.cache) }
    }
}

fn retrying<T>(file: &str, request: impl Fn() -> std::result::Result<T, Failure>) -> std::result::Result<T, Failure> {
    for attempt in 1..ATTEMPTS {
        let pause = match request() {
            Err(Failure::RateLimited { reset }) => {
                // The hub's figure is in whole seconds, and may be rounded down.
                let pause = reset.unwrap_or(RATE_WINDOW / (ATTEMPTS - 1)).min(RATE_WINDOW) + Duration::from_secs(1);
                tracing::warn!("the hub is limiting requests. Asking for {file} again in {pause:.0?}");
                pause
            }
            Err(failure) if failure.is_outage() || matches!(failure, Failure::Corrupt(_)) => {
                tracing::warn!("downloading {file} again: {failure}");
                FIRST_PAUSE * attempt
            }
            outcome => return outcome,
        };
        thread::sleep(pause);
    }
    request()
}

/// reqwest's blocking client may panic on a thread of an async runtime, which the caller's may be.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}
