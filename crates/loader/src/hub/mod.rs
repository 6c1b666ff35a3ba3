//! Downloads into the standard Hugging Face cache.
//!
//! `hf-hub` resolves revisions and reads the cache. The bytes come by mkml's own requests, since `hf-hub` cannot resume
//! or verify a transfer, fetch ranges at once, or do without Xet.

mod cache;
mod failure;
mod lookup;
mod ranges;
mod remote;
mod settings;
mod transfer;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{panic, thread};

use parking_lot::Mutex;
use reqwest::blocking::Client;

use self::cache::Cache;
use self::failure::Failure;
use self::lookup::{Cached, Lookups, Resolved};
use self::remote::{Lookup, Metadata, Remote};
use self::settings::Settings;
use crate::names::{ADAPTER_CONFIG, ADAPTER_FILES, CONFIG, MODEL_FILES};
use crate::{Error, Result};

const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes. Unless it says how long to wait, the attempts span one.
const RATE_WINDOW: Duration = Duration::from_secs(300);
/// With the checkpoint in the cache, a rate limit that lasts longer is not waited out.
const SHORT_WAIT: Duration = Duration::from_secs(5);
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

    /// `None` if the commit has no such file. Offline, or with the checkpoint cached while the hub fails, `None` if the
    /// cache has none.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        self.find(file, true)
    }

    /// As [`Self::fetch`], for a file that the checkpoint is known to need, which is worth waiting for.
    pub fn fetch_needed(&self, file: &str) -> Result<Option<PathBuf>> {
        self.find(file, false)
    }

    fn find(&self, file: &str, may_be_absent: bool) -> Result<Option<PathBuf>> {
        let Self { hub, commit, .. } = self;
        // A commit never changes, so what the cache says of it holds, even that a file is absent.
        match hub.lookups.cached(commit, file) {
            Cached::At(path) => return Ok(Some(path)),
            Cached::Absent => return Ok(None),
            Cached::Unknown if self.is_offline() || self.absent.lock().contains(file) => return Ok(None),
            Cached::Unknown => {}
        }
        // `hf download` fetches every file of a commit, and leaves no note of those that it lacks.
        let can_go_on = may_be_absent && hub.has_weights(commit);
        if can_go_on && hub.is_failing.load(Relaxed) {
            return Ok(None);
        }
        let explain = |failure| hub.explain(&failure, file, commit);
        let remote = hub.remote(commit, file);
        match on_own_thread(|| retrying(file, can_go_on, || remote.head())) {
            Ok(Lookup::Found(metadata)) => {
                on_own_thread(|| hub.download(&remote, &metadata, commit, file)).map(Some).map_err(explain)
            }
            Ok(Lookup::Absent { is_certain }) => {
                // This only saves a later request, so it may fail.
                if is_certain && let Err(cause) = hub.cache.set_absent(commit, file) {
                    tracing::debug!("cannot record that {file} is absent: {cause}");
                }
                self.absent.lock().insert(file.into());
                Ok(None)
            }
            Err(failure) if can_go_on && failure.is_passing() => {
                if !hub.is_failing.swap(true, Relaxed) {
                    tracing::warn!("using only the cached files of {}: {failure}", hub.repo);
                }
                Ok(None)
            }
            Err(failure) => Err(explain(failure)),
        }
    }
}

/// A repo on the hub and in the cache, at any revision.
struct Hub {
    repo: String,
    settings: Settings,
    http: Client,
    lookups: Lookups,
    cache: Cache,
    /// Whether the cache has had to stand in for the hub.
    is_failing: AtomicBool,
}

impl Hub {
    fn new(repo: &str) -> Result<Self> {
        let refuse = |problem| Error::Source { name: repo.into(), problem };
        let settings = Settings::from_env().map_err(refuse)?;
        let clients = on_own_thread(|| Ok((remote::http_client(&settings)?, Lookups::new(&settings, repo)?)));
        let (http, lookups) = clients.map_err(|failure: Failure| refuse(format!("cannot set up HTTPS: {failure}")))?;
        let cache = Cache::new(&settings.cache, repo);
        Ok(Self { repo: repo.into(), settings, http, lookups, cache, is_failing: false.into() })
    }

    /// Asks every time, since a push may change the weights alone.
    fn resolve(&self, revision: &str) -> Result<String> {
        if transfer::is_hex(revision, 40) {
            return Ok(revision.into());
        }
        let cached = self.lookups.cached_commit(revision, &MARKERS);
        if self.settings.offline {
            return cached.ok_or_else(|| self.no_checkpoint());
        }
        let can_go_on = self.has_weights(revision);
        for file in MARKERS {
            match (on_own_thread(|| retrying(file, can_go_on, || self.commit_with(revision, file))), &cached) {
                (Ok(Some(commit)), _) => return Ok(commit),
                (Ok(None), _) => {}
                (Err(failure), Some(commit)) if failure.is_passing() => {
                    tracing::warn!("using the cached commit of {}, which may be old: {failure}", self.repo);
                    self.is_failing.store(true, Relaxed);
                    return Ok(commit.clone());
                }
                (Err(failure), _) => return Err(self.explain(&failure, file, revision)),
            }
        }
        Err(self.no_checkpoint())
    }

    /// The revision's commit, if that has this file.
    fn commit_with(&self, revision: &str, file: &str) -> std::result::Result<Option<String>, Failure> {
        Ok(match self.lookups.resolve(revision, file)? {
            Resolved::Commit(commit) => Some(commit),
            Resolved::NoSuchFile => None,
            Resolved::InHeaders => match self.remote(revision, file).head()? {
                Lookup::Found(metadata) => Some(metadata.commit),
                Lookup::Absent { .. } => None,
            },
        })
    }

    /// Whether the cache has a revision's weights, or their index.
    fn has_weights(&self, revision: &str) -> bool {
        self.lookups.cached_commit(revision, &[&MODEL_FILES[..], &ADAPTER_FILES].concat()).is_some()
    }

    fn download(
        &self,
        remote: &Remote,
        metadata: &Metadata,
        commit: &str,
        file: &str,
    ) -> std::result::Result<PathBuf, Failure> {
        let download = |path: &_| retrying(file, false, || transfer::download(remote, metadata, file, path));
        self.cache.insert(commit, file, &metadata.etag, download)
    }

    fn remote(&self, revision: &str, file: &str) -> Remote<'_> {
        Remote::new(&self.http, &self.settings, &self.repo, revision, file)
    }

    fn no_checkpoint(&self) -> Error {
        let problem = if self.settings.offline {
            format!("{CONFIG} is not in the cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set")
        } else {
            format!("the hub has no {CONFIG} for this repo and revision. Check both names")
        };
        Error::Source { name: self.repo.clone(), problem }
    }

    fn explain(&self, failure: &Failure, file: &str, revision: &str) -> Error {
        Error::Source { name: self.repo.clone(), problem: failure.explain(file, revision, &self.settings.cache) }
    }
}

/// `can_go_on` says that the caller can do without the hub.
fn retrying<T>(
    file: &str,
    can_go_on: bool,
    request: impl Fn() -> std::result::Result<T, Failure>,
) -> std::result::Result<T, Failure> {
    for attempt in 1..ATTEMPTS {
        let pause = match request() {
            Err(Failure::RateLimited { reset }) => {
                // The hub's figure is in whole seconds, and may be rounded down.
                let pause = reset.unwrap_or(RATE_WINDOW / (ATTEMPTS - 1)).min(RATE_WINDOW) + Duration::from_secs(1);
                if can_go_on && pause > SHORT_WAIT {
                    return Err(Failure::RateLimited { reset });
                }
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
