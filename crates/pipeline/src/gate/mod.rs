//! The `eval` stage.
//!
//! It comes before the deployment, on the device that quantizes. Where that would need a spare GPU or hold up a fine-tune
//! that could be live in a second, and no divergence is asked for, it comes once the model is ready.

mod admission;
mod request;
mod served;
mod thresholds;

use std::time::Instant;

use mkml_eval::Quality;
use mkml_profiler::Endpoint;
use serde::{Deserialize, Serialize};

pub use self::request::EvalRequest;
pub use self::thresholds::Thresholds;
use crate::cluster::Gpu;
use crate::{Conversations, Pipeline, Record, Registry, Result, Stage, Status, fail, local};
use mkml_store::redact;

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
        record.seconds.contains_key(&Stage::Eval)
            && ((self.conversations.is_none() && !self.needs_divergence()) || *prompts == request.prompts())
            && (!self.needs_divergence() || quality.figures.kld.is_some())
    }
}

/// A record's `quality`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Findings {
    #[serde(flatten)]
    pub quality: Quality,
    /// A hash of the conversations and how they were formatted. Only figures with the same one compare.
    pub prompts: String,
}

impl Registry {
    /// Keeps what was found for an [`eval_request`](Self::eval_request), unless the record has findings on other prompts.
    pub async fn offer_quality(
        &self,
        record: &Record,
        request: &EvalRequest,
        quality: &Quality,
        seconds: f64,
    ) -> Result<()> {
        if record.quality.as_ref().is_some_and(|findings| findings.prompts != request.prompts()) {
            tracing::info!("the record keeps its findings, which are on other conversations");
            return Ok(());
        }
        self.save_quality(&record.submission_id, request, quality, seconds).await
    }

    async fn save_quality(&self, id: &str, request: &EvalRequest, quality: &Quality, seconds: f64) -> Result<()> {
        let save = |record: &mut Record| {
            record.quality = Some(Findings { quality: quality.clone(), prompts: request.prompts() });
            record.seconds.insert(Stage::Eval, seconds);
        };
        self.note(id, save).await.map(drop)
    }
}

impl Pipeline<'_> {
    /// [`prepare`](Self::prepare), and the gate. Returns the request if that has to wait until the model is ready.
    pub(crate) async fn prepare_through(&self, gate: &Gate) -> Result<Option<EvalRequest>> {
        let mut request =
            self.registry.request_for(&self.record, gate.conversations.as_ref(), Some(self.target)).await?;
        if let Some(quality) = self.record.quality().filter(|_| gate.is_answered(&self.record, &request)) {
            self.prepare().await?;
            tracing::info!("{}: finished already", Stage::Eval);
            if let Err(fault) = self.judge(gate, quality).await {
                return self.attempt(Stage::Eval, async { Err(fault) }).await;
            }
            return Ok(None);
        }
        self.registry.add_known_figures(&self.record, &mut request).await?;
        let has_no_job = self.cluster.as_ref().is_some_and(|(_, manifests)| !manifests.can_evaluate());
        if !gate.needs_divergence() && (self.base.is_some() || self.record.state == Status::Deployed || has_no_job) {
            return self.prepare().await.map(|()| Some(request));
        }

        // A Job that quantizes takes it up too, while it has the checkpoint on its disk.
        let folder = self.registry.eval_folder(self.id());
        request.put(&folder).await?;
        let outcome = async {
            self.prepare().await?;
            self.run_gate(gate, self.evaluate(&request)).await
        };
        let outcome = outcome.await;
        outcome.and(EvalRequest::remove(&folder).await).map(|()| None)
    }

    /// `--no-eval` waives the gate.
    pub(crate) async fn prepare_without_gate(&self) -> Result<()> {
        self.prepare().await?;
        match &self.base {
            Some(base) => base.admit(self.target.timeout()).await,
            None => Ok(()),
        }
    }

    /// Through the model's servers on a cluster, or where this machine has no room for the model a second time.
    pub(crate) async fn evaluate_late(&self, gate: &Gate, request: &EvalRequest, endpoint: &Endpoint) -> Result<()> {
        let evaluation = async {
            if self.record.host().placement.is_none() {
                let folder = self.registry.eval_folder(self.id());
                request.put(&folder).await?;
                let outcome = self.evaluate(request).await;
                EvalRequest::remove(&folder).await?;
                match outcome {
                    Ok(quality) => return Ok(quality),
                    Err(error) => tracing::warn!("it gets no divergence, as {}", redact(&error.to_string())),
                }
            }
            let start = Instant::now();
            let quality = served::evaluate(endpoint, &self.record, request).await?;
            self.keep(request, quality, start.elapsed().as_secs_f64()).await
        };
        self.run_gate(gate, evaluation).await
    }

    async fn run_gate(&self, gate: &Gate, evaluation: impl Future<Output = Result<Quality>>) -> Result<()> {
        let judged = async {
            match evaluation.await {
                Ok(quality) => self.judge(gate, &quality).await,
                Err(error) => fail(format!("{error}\nTo go on without an evaluation, give --no-eval")),
            }
        };
        self.attempt(Stage::Eval, judged).await
    }

    async fn judge(&self, gate: &Gate, quality: &Quality) -> Result<()> {
        let verdict = gate.thresholds.check(quality);
        match &self.base {
            Some(base) if verdict.is_ok() => base.admit(self.target.timeout()).await,
            Some(base) => base.set_awaits_gate(true).await.and(verdict),
            None => verdict,
        }
    }

    /// The request must be in the store.
    async fn evaluate(&self, request: &EvalRequest) -> Result<Quality> {
        let folder = self.registry.eval_folder(self.id());
        if EvalRequest::outcome(&folder).await?.is_none() {
            if request.known.is_none() {
                // Or else the reference would be another model.
                self.record.check_model(self.target).await?;
            }
            let arguments = ["eval".into(), format!("--request={folder}")];
            let base_cluster = match &self.base {
                Some(base) => base.cluster().await?.map(|cluster| (base, cluster)),
                None => None,
            };
            match (&self.cluster, base_cluster) {
                (Some((cluster, manifests)), _) => cluster.evaluate(manifests, self.target.timeout()).await?,
                (None, Some((base, cluster))) => {
                    let disk = base.job_disk(self.target).await?;
                    cluster.run_job_for(self.id(), &arguments, self.target, Gpu::AsServers, disk).await?
                }
                (None, None) => local::run(&arguments, &self.target.variables()?).await?,
            }
        }
        let Some(outcome) = EvalRequest::outcome(&folder).await? else { return fail("mkml eval left no result") };
        self.keep(request, outcome.quality.or_else(fail)?, outcome.seconds).await
    }

    async fn keep(&self, request: &EvalRequest, quality: Quality, seconds: f64) -> Result<Quality> {
        self.registry.save_quality(self.id(), request, &quality, seconds).await?;
        tracing::info!("{}: {}", Stage::Eval, quality.figures.verdict());
        quality.samples.iter().for_each(|sample| tracing::info!("{}: {sample}", Stage::Eval));
        quality.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(quality)
    }
}
