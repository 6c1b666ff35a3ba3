//! A submission that can be reached, and the checks that are run against it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mkml_profiler::{Client, Endpoint, Plan, Report, Stress, StressOptions, Workload};

use crate::cluster::Cluster;
use crate::fine_tunes::ServingBase;
use crate::link::Link;
use crate::local::{LocalServer, Log};
use crate::{Conversations, Record, Registry, Result, Safety, Scoring, Stage, Status, Target, fail};

/// Each check saves its result in the record.
pub struct RunningService<'a> {
    registry: &'a Registry,
    record: Record,
    link: Link,
    endpoint: Endpoint,
}

impl<'a> RunningService<'a> {
    /// Reaches the servers that run. Without any, a local one is started, and runs until this is dropped.
    pub async fn reach(registry: &'a Registry, record: Record, api_key: Option<String>) -> Result<Self> {
        let id = &record.submission_id;
        if let Some(base) = ServingBase::of(registry, api_key.as_deref(), &record).await? {
            let link = base.reach(&record).await?;
            return Self::new(registry, record, link, api_key);
        }
        if let Some(lease) = record.servers.iter().find(|lease| lease.is_here() && record.state() == Status::Deployed) {
            let link = Link::Running(lease.url.clone());
            return Self::new(registry, record, link, api_key);
        }
        let link = match &record.placement {
            Some(placement) if record.state() == Status::Deployed => {
                let cluster = Cluster::holding(id, placement).await?;
                if record.rollback.is_some() {
                    // The result is saved as the update's, so the earlier pods must be out of reach.
                    cluster.await_ready(Duration::from_secs(Target::USUAL_TIMEOUT.into())).await?;
                }
                Link::Cluster(cluster.tunnel().await?)
            }
            None if record.keeps_weights() && registry.has_weights(&record).await? => {
                let model = LocalServer::model_of(registry, &record)?;
                let mut server = LocalServer::start(&record, model, 0, &BTreeMap::new(), Log::Hidden).await?;
                server.ready().await?;
                Link::Local(server.into())
            }
            _ => return fail(format!("{id} is {}. Run `mkml deploy` first", record.state())),
        };
        Self::new(registry, record, link, api_key)
    }

    /// Runs any work against its endpoint.
    pub(crate) async fn with_endpoint<T>(&mut self, work: impl AsyncFnOnce(&Endpoint) -> Result<T>) -> Result<T> {
        watching(&mut self.link, work(&self.endpoint)).await
    }

    pub(crate) fn new(registry: &'a Registry, record: Record, link: Link, api_key: Option<String>) -> Result<Self> {
        let mut endpoint = link.endpoint(api_key.as_deref())?;
        if let Some(onto) = &record.onto {
            endpoint = endpoint.with_model(onto.name.clone());
        }
        Ok(Self { endpoint, registry, record, link })
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub async fn stress(&mut self, options: StressOptions) -> Result<Stress> {
        let start = Instant::now();
        let bodies = Conversations::built_in_bodies();
        let stress = watching(&mut self.link, async { Ok(self.endpoint.stress(&bodies, options).await) }).await?;
        let seconds = stress.passed.then(|| start.elapsed().as_secs_f64());
        self.save(Stage::Stress, seconds, |record| record.stress = Some(stress.clone())).await.map(|()| stress)
    }

    /// At the submission's own sizes. Only the [usual](Plan::is_usual) plan's result is saved, since records are compared by it.
    pub async fn profile(&mut self, plan: &Plan) -> Result<Report> {
        let (start, params) = (Instant::now(), self.record.settings()?.generation_params);
        let measure = async {
            let client = Client::connect(self.endpoint.clone()).await?;
            let (output_tokens, best_of) = (params.max_output_tokens, params.best_of);
            let input_tokens = params.max_input_tokens.min(client.context_tokens().saturating_sub(output_tokens));
            let workload = Workload { input_tokens, output_tokens, best_of, ranked: true, conversation: false };
            Ok(client.run(workload, plan).await?)
        };
        let report = watching(&mut self.link, measure).await?;
        if !plan.is_usual() {
            return Ok(report);
        }
        let seconds = Some(start.elapsed().as_secs_f64());
        self.save(Stage::Profile, seconds, |record| record.profile = Some(report.clone())).await.map(|()| report)
    }

    pub async fn score(&mut self, scoring: &Scoring) -> Result<Safety> {
        let (start, id) = (Instant::now(), &self.record.submission_id);
        // A log's own `model` would have another model answer.
        let model = self.record.onto.as_ref().map_or(id, |onto| &onto.name);
        let endpoint = self.endpoint.clone().with_model(model.clone());
        let safety = watching(&mut self.link, scoring.run(&endpoint, id)).await?;
        let flagged = serde_json::to_vec_pretty(&safety.flagged).expect("plain data");
        self.registry.folder(id).update("flagged.json", |_| Ok::<_, crate::Error>(flagged.clone())).await?;
        // With failed requests it is unfinished, so that a rerun tries those again.
        let seconds = (safety.summary.failed == 0).then(|| start.elapsed().as_secs_f64());
        self.save(Stage::Score, seconds, |record| record.safety = Some(safety.summary.clone())).await.map(|()| safety)
    }

    async fn save(&self, stage: Stage, seconds: Option<f64>, result: impl Fn(&mut Record)) -> Result<()> {
        let change = |record: &mut Record| {
            result(record);
            record.end_stage(stage, seconds);
        };
        self.registry.note(&self.record.submission_id, change).await.map(drop)
    }
}

/// If a local server dies meanwhile, its own last words are the better error.
async fn watching<T>(link: &mut Link, work: impl Future<Output = Result<T>>) -> Result<T> {
    let Link::Local(server) = link else { return work.await };
    tokio::select! {
        biased;
        exit_report = server.watch() => fail(exit_report),
        outcome = work => outcome,
    }
}
