//! Downloads into the standard Hugging Face cache. `hf_hub` reads `HF_TOKEN`, `HF_ENDPOINT` and `HF_HOME`.

use std::env;
use std::error::Error as _;
use std::path::PathBuf;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Error, Result};

pub(crate) struct Repo {
    name: String,
    api: HFRepositorySync<RepoTypeModel>,
    /// A commit, once `open` has returned.
    revision: String,
    offline: bool,
}

impl Repo {
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let (owner, model) = hf_hub::split_id(name);
        let api = HFClientSync::new().map_err(|e| explain(name, "config.json", &e))?.model(owner, model);
        let offline =
            env::var("HF_HUB_OFFLINE").is_ok_and(|flag| ["1", "true", "yes", "on"].contains(&&*flag.to_lowercase()));
        let mut repo = Self { name: name.into(), api, revision: revision.unwrap_or("main").into(), offline };
        // The cache names a snapshot's folder after its commit, which is thus known offline too.
        let config = repo.download("config.json").map_err(|e| explain(name, "config.json", &e))?;
        if let Some(commit) = config.parent().and_then(|snapshot| snapshot.file_name()) {
            repo.revision = commit.to_string_lossy().into();
        }
        Ok(repo)
    }

    pub fn commit(&self) -> &str {
        &self.revision
    }

    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.download(file) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(explain(&self.name, file, &error)),
        }
    }

    fn download(&self, file: &str) -> std::result::Result<PathBuf, HFError> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
        let bar = ProgressBar::no_length().with_style(style.expect("a valid template")).with_message(file.to_owned());
        let request = self.api.download_file().filename(file).revision(&self.revision).local_files_only(self.offline);
        let path = request.progress(Bar(bar.clone())).send();
        bar.finish_and_clear();
        path
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                if *total_bytes > 50_000_000 {
                    tracing::info!("downloading {}, {} MB", self.0.message(), total_bytes / 1_000_000);
                }
                self.0.set_length(*total_bytes);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.0.set_position(*bytes_completed);
            }
            _ => {}
        }
    }
}

fn explain(repo: &str, file: &str, error: &HFError) -> Error {
    let problem = match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            "there is no such folder, and the hub has no such repo or withholds it. \
             For a private or gated repo, accept its terms and set HF_TOKEN"
                .into()
        }
        HFError::RevisionNotFound { revision, .. } => format!("the repo has no revision {revision}"),
        HFError::EntryNotFound { .. } => format!("the hub has no {file} for this repo and revision. Check both names"),
        HFError::LocalEntryNotFound { .. } => {
            format!("{file} is not in the cache, and the hub is out of reach or HF_HUB_OFFLINE is set")
        }
        _ => {
            let causes = std::iter::successors(error.source(), |&cause| cause.source());
            let root = causes.last().map_or(String::new(), |cause| format!(" ({cause})"));
            format!("cannot download {file}: {error}{root}. Check the network and HF_ENDPOINT, then run again")
        }
    };
    Error::Source { name: repo.into(), problem }
}
