//! Has a submission evaluated, keeps the findings, and holds them against the thresholds.

use std::time::Instant;

use mkml_eval::Quality;
use mkml_profiler::Endpoint;
use mkml_store::redact;

use super::request::EvalRequest;
use super::request::{add_known_figures, request_for};
use super::served;
use super::thresholds::Thresholds;
use crate::record::Findings;
use crate::run::{Run, Site};
use crate::sources::check_model;
use crate::{Conversations, Record, Registry, Result, Stage, Status, fail};

/// What a submission is evaluated on, and what the findings must show.
pub struct Gate {
    /// By default, the built-in ones.
    pub conversations: Option<Conversations>,
    pub thresholds: Thresholds,
}

impl Gate {
    fn needs_divergence(&self) -> bool {
        self.thresholds.max_kld.is_some()
    }

    /// Whether a record's findings answer the request. Unless it has conversations or `--max-kld`, any will do.
    fn is_answered(&self, record: &Record, request: &EvalRequest) -> bool {
        let Some(Findings { quality, prompts }) = &record.quality else { return false };
        record.has_finished(Stage::Eval)
            && ((self.conversations.is_none() && !self.needs_divergence()) || *prompts == request.prompts())
            && (!self.needs_divergence() || quality.figures.kld.is_some())
    }
}

/// Keeps what was found for an `eval_request`, unless the record has findings on other prompts.
pub async fn offer_quality(
    registry: &Registry,
    record: &Record,
    request: &EvalRequest,
    quality: &Quality,
    seconds: f64,
) -> Result<()> {
    if record.quality.as_ref().is_some_and(|findings| findings.prompts != request.prompts()) {
        tracing::info!("the record keeps its findings, which are on other conversations");
        return Ok(());
    }
    save_quality(registry, &record.submission_id, request, quality, seconds).await
}

async fn save_quality(
    registry: &Registry,
    id: &str,
    request: &EvalRequest,
    quality: &Quality,
    seconds: f64,
) -> Result<()> {
    let save = |record: &mut Record| {
        record.quality = Some(Findings { quality: quality.clone(), prompts: request.prompts() });
        record.end_stage(Stage::Eval, Some(seconds));
    };
    registry.note(id, save).await.map(drop)
}

/// One run's `eval` stage.
pub(crate) struct EvalStage<'a, S> {
    run: &'a Run<'a>,
    site: &'a S,
    gate: &'a Gate,
    request: EvalRequest,
}

impl<'a, S: Site> EvalStage<'a, S> {
    pub async fn plan(run: &'a Run<'a>, site: &'a S, gate: &'a Gate) -> Result<Self> {
        let mut request = request_for(run.registry, &run.record, gate.conversations.as_ref(), Some(run.target)).await?;
        add_known_figures(run.registry, &run.record, &mut request).await?;
        Ok(Self { run, site, gate, request })
    }

    /// Awaits the `weights`, and evaluates them. Returns itself if that has to wait until the model is ready.
    pub async fn before_deploying(self, weights: impl Future<Output = Result<()>>) -> Result<Option<Self>> {
        let Run { registry, record, stages, .. } = self.run;
        if let Some(quality) = record.quality().filter(|_| self.gate.is_answered(record, &self.request)) {
            weights.await?;
            tracing::info!("{}: finished already", Stage::Eval);
            let Err(fault) = self.judge(quality).await else { return Ok(None) };
            return stages.attempt(Stage::Eval, async { Err(fault) }).await;
        }
        if !self.gate.needs_divergence() && (!self.site.can_evaluate_first() || record.state() == Status::Deployed) {
            return weights.await.map(|()| Some(self));
        }
        // A Job that quantizes takes the request up too, while it has the checkpoint on its disk.
        let folder = registry.eval_folder(self.run.id());
        self.request.put(&folder).await?;
        let outcome = async {
            weights.await?;
            self.run_stage(self.evaluate()).await
        };
        let outcome = outcome.await;
        outcome.and(EvalRequest::remove(&folder).await).map(|()| None)
    }

    /// Through the model's servers on a cluster, or where this machine has no room for the model a second time.
    pub async fn once_ready(&self, endpoint: &Endpoint) -> Result<()> {
        let Run { registry, record, .. } = self.run;
        let evaluation = async {
            if record.host().placement.is_none() {
                let folder = registry.eval_folder(self.run.id());
                self.request.put(&folder).await?;
                let outcome = self.evaluate().await;
                EvalRequest::remove(&folder).await?;
                match outcome {
                    Ok(quality) => return Ok(quality),
                    Err(error) => tracing::warn!("it gets no divergence, as {}", redact(&error.to_string())),
                }
            }
            let start = Instant::now();
            let quality = served::evaluate(endpoint, record, &self.request).await?;
            self.keep(quality, start.elapsed().as_secs_f64()).await
        };
        self.run_stage(evaluation).await
    }

    async fn run_stage(&self, evaluation: impl Future<Output = Result<Quality>>) -> Result<()> {
        let judged = async {
            match evaluation.await {
                Ok(quality) => self.judge(&quality).await,
                Err(error) => fail(format!("{error}\nTo go on without an evaluation, give --no-eval")),
            }
        };
        self.run.stages.attempt(Stage::Eval, judged).await
    }

    async fn judge(&self, quality: &Quality) -> Result<()> {
        let verdict = self.gate.thresholds.check(quality);
        self.site.take_verdict(self.run, verdict.is_ok()).await.and(verdict)
    }

    /// The request must be in the store.
    async fn evaluate(&self) -> Result<Quality> {
        let run = self.run;
        let folder = run.registry.eval_folder(run.id());
        if EvalRequest::outcome(&folder).await?.is_none() {
            if self.request.known.is_none() {
                // A source that has changed would make another model the reference.
                check_model(&run.record, run.target).await?;
            }
            self.site.evaluate(run, &["eval".into(), format!("--request={folder}")]).await?;
        }
        let Some(outcome) = EvalRequest::outcome(&folder).await? else { return fail("mkml eval left no result") };
        self.keep(outcome.quality.or_else(fail)?, outcome.seconds).await
    }

    async fn keep(&self, quality: Quality, seconds: f64) -> Result<Quality> {
        save_quality(self.run.registry, self.run.id(), &self.request, &quality, seconds).await?;
        tracing::info!("{}: {}", Stage::Eval, quality.figures.verdict());
        quality.samples.iter().for_each(|sample| tracing::info!("{}: {sample}", Stage::Eval));
        quality.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(quality)
    }
}
