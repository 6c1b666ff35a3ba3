//! What `hf-hub` is asked: which commit a revision names, and what the cache holds.

use std::path::{Path, PathBuf};

use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use reqwest::redirect::Policy;

use super::failure::{Failure, network_failure};
use super::remote::{MAX_REDIRECTS, USER_AGENT, is_cache_name};
use super::settings::{Settings, Timeout};

pub(super) struct Lookups {
    repo: HFRepositorySync<RepoTypeModel>,
    timeout: Timeout,
}

/// What the cache knows of a file at a revision.
pub(super) enum Cached {
    At(PathBuf),
    /// The hub has said that the commit lacks the file.
    Absent,
    Unknown,
}

/// The hub's answer about a revision, asked through one of its files.
pub(super) enum Resolved {
    Commit(String),
    NoSuchFile,
    /// The answer is in headers that `hf-hub` does not pass on: those of a redirect to a CDN, or of a rate limit.
    InHeaders,
}

impl Lookups {
    pub fn new(settings: &Settings, repo: &str) -> Result<Self, Failure> {
        let timeout = settings.etag_timeout;
        let hub = settings.endpoint.origin();
        // The token goes along with a redirect, so none leaves the hub.
        let within_the_hub = Policy::custom(move |redirect| {
            let is_followed = redirect.url().origin() == hub && redirect.previous().len() < MAX_REDIRECTS;
            if is_followed { redirect.follow() } else { redirect.stop() }
        });
        let http = reqwest::Client::builder().user_agent(USER_AGENT).redirect(within_the_hub).timeout(timeout.duration);
        let http = http.http1_only().build().map_err(|error| network_failure(error, timeout))?;
        let client = HFClient::builder().client(http).endpoint(settings.endpoint.as_str()).cache_dir(&settings.cache);
        let client = settings.token.iter().fold(client.retry_max_attempts(0), |client, token| client.token(token));
        let client = client.build_sync().map_err(|error| Failure::Network(error.to_string()))?;
        let (owner, name) = hf_hub::split_id(repo);
        Ok(Self { repo: client.model(owner, name), timeout })
    }

    pub fn cached(&self, revision: &str, file: &str) -> Cached {
        match self.repo.download_file().filename(file).revision(revision).local_files_only(true).send() {
            Ok(path) => Cached::At(path),
            Err(HFError::EntryNotFound { .. }) => Cached::Absent,
            Err(_) => Cached::Unknown,
        }
    }

    /// The commit that a revision had when it was last looked up, if the cache has one of these files of it.
    pub fn cached_commit(&self, revision: &str, files: &[&str]) -> Option<String> {
        files.iter().find_map(|file| match self.cached(revision, file) {
            // A snapshot's folder is named after its commit.
            Cached::At(path) => Some(path.parent().and_then(Path::file_name)?.to_string_lossy().into()),
            _ => None,
        })
    }

    pub fn resolve(&self, revision: &str, file: &str) -> Result<Resolved, Failure> {
        let context = match self.repo.get_file_metadata().filepath(file).revision(revision).send() {
            Ok(metadata) if is_cache_name(&metadata.commit_hash) => return Ok(Resolved::Commit(metadata.commit_hash)),
            Err(HFError::Request { source, .. }) => return Err(network_failure(source, self.timeout)),
            Err(
                HFError::AuthRequired { context }
                | HFError::Forbidden { context }
                | HFError::EntryNotFound { context: Some(context), .. },
            ) => context,
            Err(HFError::Http { context }) if !context.status.is_redirection() => context,
            _ => return Ok(Resolved::InHeaders),
        };
        let code = context.error_code.as_deref();
        if Failure::means_absent(context.status, code) {
            return Ok(Resolved::NoSuchFile);
        }
        Err(Failure::of_refusal(context.status, code, context.server_message.as_deref(), true))
    }
}
