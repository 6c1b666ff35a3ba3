//! One run of a submission's stages, and what each kind of site must do in it.

use crate::link::Link;
use crate::local::Log;
use crate::sources::check_model;
use crate::stage::Stages;
use crate::weights::discard_own_weights;
use crate::{Record, Registry, Result, Stage, Target};

pub(crate) struct Run<'a> {
    pub registry: &'a Registry,
    pub target: &'a Target,
    /// As it was when this run began.
    pub record: Record,
    pub stages: Stages<'a>,
}

/// Where a submission runs: in a local server, in pods, or on the servers of a base.
pub(crate) trait Site {
    /// Whether the servers go on when the command ends.
    const OUTLIVES_COMMAND: bool = true;

    /// The `template` stage.
    async fn validate(&self, _: &Run<'_>) -> Result<()> {
        Ok(())
    }

    /// The `quantize` and `upload` stages, for a submission that has no weights.
    async fn make_weights(&self, run: &Run<'_>) -> Result<()>;

    /// Whether an evaluation before deploying costs no delay and no spare GPU.
    fn can_evaluate_first(&self) -> bool;

    /// Runs `mkml eval` with these arguments, where the weights and the checkpoint can be read.
    async fn evaluate(&self, run: &Run<'_>, arguments: &[String]) -> Result<()>;

    /// Is told whether the submission has passed the gate.
    async fn take_verdict(&self, _: &Run<'_>, _has_passed: bool) -> Result<()> {
        Ok(())
    }

    /// The `deploy` stage, if that needs no process to stay.
    async fn apply(&self, _: &Run<'_>) -> Result<()> {
        Ok(())
    }

    /// Up to the end of the `ready` stage. The port and the log are for a local server.
    async fn start(&self, run: &Run<'_>, port: u16, log: Log) -> Result<Link>;
}

impl Run<'_> {
    pub fn id(&self) -> &str {
        &self.record.submission_id
    }

    pub fn api_key(&self) -> Option<&str> {
        self.stages.api_key
    }

    pub fn is_due(&self, stage: Stage) -> bool {
        let is_finished = self.record.has_finished(stage);
        if is_finished {
            tracing::info!("{stage}: finished already");
        }
        !is_finished
    }

    /// The `quantize` stage. The sources are checked afterwards, since a trainer may write to them meanwhile.
    pub async fn quantize<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let checked = async {
            let value = work.await?;
            if let Err(change) = check_model(&self.record, self.target).await {
                discard_own_weights(self.registry, &self.registry.get(self.id()).await?).await?;
                return Err(change);
            }
            Ok(value)
        };
        self.stages.run(Stage::Quantize, checked).await
    }
}
