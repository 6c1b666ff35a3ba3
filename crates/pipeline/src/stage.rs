//! Runs one stage, and clears up if it fails.

use std::pin::Pin;
use std::time::Instant;

use mkml_store::redact;

use crate::cluster::Cluster;
use crate::fine_tunes::ServingBase;
use crate::rollback::roll_back;
use crate::weights::discard_own_weights;
use crate::{Registry, Result, Stage, Status, fail};

/// A stage's future. It is boxed, since each future holds all that it awaits, and nested ones would outgrow the stack.
pub(crate) type Work<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

/// Runs the stages of one submission.
pub(crate) struct Stages<'a> {
    pub registry: &'a Registry,
    pub api_key: Option<&'a str>,
    pub id: String,
    /// Where the submission has objects of its own, which a failure removes or rolls back.
    pub cluster: Option<Cluster>,
}

impl Stages<'_> {
    /// Records the stage as finished, with its time.
    pub fn run<'a, T: 'a>(&'a self, stage: Stage, work: impl Future<Output = Result<T>> + 'a) -> Work<'a, T> {
        let start = Instant::now();
        let attempt = self.attempt(stage, work);
        Box::pin(async move {
            let value = attempt.await?;
            let seconds = start.elapsed().as_secs_f64();
            self.registry.note(&self.id, |record| record.end_stage(stage, Some(seconds))).await.map(|_| value)
        })
    }

    /// For work that records its own result.
    pub fn attempt<'a, T: 'a>(&'a self, stage: Stage, work: impl Future<Output = Result<T>> + 'a) -> Work<'a, T> {
        Box::pin(self.supervise(stage, Box::pin(work)))
    }

    async fn supervise<T>(&self, stage: Stage, work: Work<'_, T>) -> Result<T> {
        let start = Instant::now();
        tracing::info!("{stage}: started");
        let failure = match work.await {
            Ok(value) => {
                tracing::info!("{stage}: finished in {:.1} s", start.elapsed().as_secs_f64());
                return Ok(value);
            }
            Err(error) => redact(&format!("the {stage} stage failed: {error}")),
        };
        match self.give_up(&failure).await {
            Ok(None) => fail(failure),
            Ok(Some(outcome)) => fail(format!("{failure}\n{outcome}")),
            Err(error) => {
                fail(format!("{failure}\nClearing up failed too, so run `mkml teardown {}`: {error}", self.id))
            }
        }
    }

    /// Returns what became of the service, if this was an update.
    async fn give_up(&self, failure: &str) -> Result<Option<String>> {
        let registry = self.registry;
        let record = registry.note(&self.id, |record| record.fail(failure)).await?;
        if record.state() != Status::Failed {
            let Some(cluster) = &self.cluster else { return Ok(None) };
            return Ok(match roll_back(registry, &record, cluster, failure).await {
                Ok(true) => Some("The update was rolled back, and the earlier pods serve".into()),
                Ok(false) => None,
                Err(error) => Some(format!("Rolling back failed too, so deploy it again as it was: {error}")),
            });
        }
        if let Some(base) = ServingBase::of(registry, self.api_key, &record).await? {
            base.withdraw(&record, false).await?;
        }
        if let Some(cluster) = &self.cluster {
            cluster.remove().await?;
        }
        if !registry.has_weights(&record).await? {
            discard_own_weights(registry, &record).await?;
        }
        registry.note(&self.id, |record| record.placement = None).await.map(|_| None)
    }
}
