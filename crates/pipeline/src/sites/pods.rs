//! Pods of the submission's own, under a Deployment or an InferenceService.

use std::time::Duration;

use mkml_store::Store;

use crate::cluster::{Cluster, JobDisk, Manifests};
use crate::fine_tunes::{Servers, check_fine_tunes, relocate_entries};
use crate::link::Link;
use crate::local::Log;
use crate::run::{Run, Site};
use crate::sources::{check_model, check_reward_model};
use crate::stage::Stages;
use crate::{Record, Registry, Result, Stage, Target};

pub(crate) struct InPods {
    pub cluster: Cluster,
    pub manifests: Manifests,
}

impl InPods {
    /// Refuses what the pods would fail on, and changes nothing.
    pub async fn plan(registry: &Registry, target: &Target, record: &Record) -> Result<Self> {
        let mut manifests = Manifests::new(registry, target, record)?;
        manifests.check(record, !registry.has_weights(record).await?).await?;
        manifests.job_disk = JobDisk::of(registry, record).await;
        Ok(Self { cluster: Cluster::chosen(&record.submission_id, target, &manifests).await?, manifests })
    }
}

/// The `ready` stage on a cluster.
pub(crate) async fn await_pods(
    stages: &Stages<'_>,
    record: &Record,
    cluster: &Cluster,
    timeout: Duration,
) -> Result<()> {
    cluster.await_ready(timeout).await?;
    check_key(stages, cluster).await?;
    check_fine_tunes(stages.registry, stages.api_key, record, Servers::Pods(cluster)).await
}

async fn check_key(stages: &Stages<'_>, cluster: &Cluster) -> Result<()> {
    if !cluster.requires_key().await? {
        return Ok(());
    }
    Link::Cluster(cluster.tunnel().await?).check_key(stages.api_key).await
}

impl Site for InPods {
    async fn validate(&self, run: &Run<'_>) -> Result<()> {
        if run.is_due(Stage::Template) {
            run.stages.run(Stage::Template, self.cluster.validate(&self.manifests)).await?;
        }
        Ok(())
    }

    async fn make_weights(&self, run: &Run<'_>) -> Result<()> {
        if let weights @ Store::Folder(_) = run.registry.weights(&run.record)? {
            tracing::warn!("pods cannot read {weights}, so each will quantize as it starts. Use --store s3://…");
            return check_model(&run.record, run.target).await;
        }
        run.quantize(self.cluster.quantize(&self.manifests, run.target.timeout())).await
    }

    fn can_evaluate_first(&self) -> bool {
        self.manifests.can_evaluate()
    }

    /// The Job finds its request by a variable.
    async fn evaluate(&self, run: &Run<'_>, _: &[String]) -> Result<()> {
        self.cluster.evaluate(&self.manifests, run.target.timeout()).await
    }

    async fn apply(&self, run: &Run<'_>) -> Result<()> {
        if !run.is_due(Stage::Deploy) {
            return Ok(());
        }
        let deploy = async {
            check_reward_model(&run.record).await?;
            relocate_entries(run.registry, &run.record).await?;
            self.cluster.deploy(&self.manifests).await
        };
        run.stages.run(Stage::Deploy, deploy).await
    }

    async fn start(&self, run: &Run<'_>, _: u16, _: Log) -> Result<Link> {
        self.apply(run).await?;
        if run.is_due(Stage::Ready) {
            let ready = await_pods(&run.stages, &run.record, &self.cluster, run.target.timeout());
            run.stages.run(Stage::Ready, ready).await?;
        } else {
            check_key(&run.stages, &self.cluster).await?;
        }
        Ok(Link::Cluster(self.cluster.tunnel().await?))
    }
}
