//! An adapter on the servers of another submission.

use crate::cluster::GpuRequest;
use crate::fine_tunes::ServingBase;
use crate::link::Link;
use crate::local::{self, Log};
use crate::run::{Run, Site};
use crate::{Result, Stage};

impl Site for ServingBase<'_> {
    async fn make_weights(&self, run: &Run<'_>) -> Result<()> {
        run.quantize(self.make_adapter(&run.record, run.target)).await
    }

    /// A fine-tune can be live in a second.
    fn can_evaluate_first(&self) -> bool {
        false
    }

    async fn evaluate(&self, run: &Run<'_>, arguments: &[String]) -> Result<()> {
        let Some(cluster) = self.cluster().await? else { return local::run(arguments, &run.target.variables()?).await };
        cluster
            .run_job_for(run.id(), arguments, run.target, GpuRequest::AsServers, self.job_disk(run.target).await?)
            .await
    }

    async fn take_verdict(&self, run: &Run<'_>, has_passed: bool) -> Result<()> {
        run.registry.note(run.id(), |record| record.failed_gate = !has_passed).await?;
        if has_passed { self.admit(run.target.timeout()).await } else { self.set_awaits_gate(true).await.map(drop) }
    }

    /// On a rerun too, since that costs nothing and mends an entry that was lost.
    async fn apply(&self, run: &Run<'_>) -> Result<()> {
        run.stages.run(Stage::Deploy, self.publish()).await
    }

    async fn start(&self, run: &Run<'_>, _: u16, _: Log) -> Result<Link> {
        self.apply(run).await?;
        run.stages.run(Stage::Ready, self.await_loaded(run.target.timeout())).await?;
        self.link().await
    }
}
