//! Makes a fine-tune's adapter, with `mkml quantize --onto`.

use std::path::Path;

use mkml_loader::{FineTuneSource, SourceOptions};
use mkml_store::Store;

use super::ServingBase;
use crate::cluster::{GpuRequest, JobDisk};
use crate::record::SourceRole;
use crate::sources::{is_url, off_the_runtime};
use crate::{Record, Result, Target, local};

/// How an adapter is to be made.
pub(super) struct Recipe {
    /// Of `mkml`.
    pub arguments: Vec<String>,
    /// Or else it is made on this machine.
    pub in_job: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Adapter,
    Merged,
    /// It cannot be read from here. A pod may have the token or the volume.
    Unknown,
}

impl ServingBase<'_> {
    pub async fn make_adapter(&self, fine_tune: &Record, target: &Target) -> Result<()> {
        let Recipe { arguments, in_job } = self.recipe(fine_tune, target).await?;
        if in_job && let Some(cluster) = self.cluster().await? {
            return cluster
                .run_job_for(&self.fine_tune_id, &arguments, target, GpuRequest::None, self.job_disk(target).await?)
                .await;
        }
        local::run(&arguments, &target.variables()?).await
    }

    pub async fn job_disk(&self, target: &Target) -> Result<JobDisk> {
        match &target.cluster.disk {
            Some(size) => JobDisk::parse(size),
            None => Ok(JobDisk::of(self.registry, &self.record).await.for_two_checkpoints()),
        }
    }

    pub(super) async fn remove_job(&self) -> Result<()> {
        match self.cluster().await? {
            Some(cluster) => cluster.remove_job_of(&self.fine_tune_id).await,
            None => Ok(()),
        }
    }

    /// A PEFT adapter takes less time here than a pod takes to start. A merged checkpoint is read whole, and the base's
    /// original too, so that is work for the cluster, unless it is only on this machine.
    pub(super) async fn recipe(&self, fine_tune: &Record, target: &Target) -> Result<Recipe> {
        let repo = fine_tune.repo();
        let form = form_of(fine_tune).await;
        let mut arguments = vec![
            "quantize".into(),
            repo.into(),
            format!("--onto={}", self.registry.weights(&self.record)?),
            format!("--out={}", self.adapter),
            format!("--max-lora-rank={}", self.max_rank(target)?),
        ];
        arguments.extend(fine_tune.source_flags());
        // The base's weights know their repo and commit, but of a folder or a prefix only the last name.
        let original = self.record.repo();
        let is_on_hub = !is_url(original) && !is_path(original) && !Path::new(original).is_absolute();
        let is_checkpoint = !self.record.names_finished_weights();
        if form == Form::Merged && is_checkpoint && !is_on_hub && fine_tune.submission["base"].is_null() {
            arguments.push(format!("--base={original}"));
        }
        let in_job = self.record.placement.is_some() && form != Form::Adapter && !is_path(repo);
        Ok(Recipe { arguments, in_job })
    }
}

/// Whether it means a place on this machine.
fn is_path(name: &str) -> bool {
    Path::new(name).exists() || name.starts_with(['.', '~'])
}

async fn form_of(fine_tune: &Record) -> Form {
    let repo = fine_tune.repo().to_owned();
    let is_adapter = async {
        if is_url(&repo) {
            let store = Store::open(Path::new(&repo))?;
            let Store::Bucket(bucket) = &store else { return Ok(false) };
            return Ok(bucket.holds_peft_adapter().await? || store.holds_adapter().await?);
        }
        let revision =
            fine_tune.commit(SourceRole::Model).or(fine_tune.submission["revision"].as_str()).map(Into::into);
        let options = SourceOptions { revision, ..SourceOptions::default() };
        off_the_runtime(move || Ok(FineTuneSource::open(&repo, &options)?.named_base().is_some())).await
    };
    match is_adapter.await {
        Ok(true) => Form::Adapter,
        Ok(false) => Form::Merged,
        Err(_) => Form::Unknown,
    }
}
