//! Runs a submission's stages in order, and leaves out those that are finished.

use std::time::Instant;

use mkml_flywheel::Flywheel;
use mkml_profiler::StressOptions;
use mkml_store::Store;

use crate::cluster::{Cluster, JobDisk};
use crate::fine_tunes::{Base, Capacity, Servers};
use crate::local::{self, Log, Server};
use crate::rollback::Rollback;
use crate::service::Link;
use crate::weights::Shared;
use crate::{Gate, Kind, Manifests, Record, Registry, Result, Scoring, Service, Stage, Status, Target, fail};

/// What to do with a service once it is ready.
pub struct Checks {
    pub stress: StressOptions,
    pub profile: bool,
    pub scoring: Option<Scoring>,
    pub api_key: Option<String>,
}

pub struct Pipeline<'a> {
    pub(crate) registry: &'a Registry,
    pub(crate) target: &'a Target,
    /// As it was when this run began.
    pub(crate) record: Record,
    /// Absent for the local target, and for a fine-tune.
    pub(crate) cluster: Option<(Cluster, Manifests)>,
    /// Only for a fine-tune.
    pub(crate) base: Option<Base<'a>>,
}

impl<'a> Pipeline<'a> {
    /// Checks all that it can before it writes the record.
    ///
    /// A record from a file becomes the version that its sources are now. One from the store stays what it is.
    pub async fn begin(registry: &'a Registry, target: &'a Target, fresh: &Record) -> Result<Self> {
        target.variables()?;
        let is_from_file = fresh.is_from_file;
        if !is_from_file {
            fresh.check_variables(target)?;
        }
        let mut fresh = if is_from_file { registry.version_for(fresh, target).await? } else { fresh.clone() };
        registry.find_weights(&mut fresh, target).await?;
        let fresh = &fresh;
        let id = &fresh.submission_id;
        if let Some(base) = Base::of(registry, fresh).await? {
            return Self::begin_fine_tune(registry, target, fresh, base, is_from_file).await;
        }
        let capacity = Capacity::of(fresh, target)?;
        if let Some(capacity) = capacity {
            registry.check_takes_adapters(fresh).await?;
            tracing::info!("{id} takes {capacity}");
        }
        let mut cluster = None;
        if target.kind != Kind::Local {
            let mut manifests = Manifests::new(registry, target, fresh)?;
            manifests.check(fresh, !registry.has_weights(fresh).await?).await?;
            manifests.job_disk = JobDisk::of(registry, fresh).await;
            cluster = Some((Cluster::chosen(id, target, &manifests).await?, manifests));
        }
        let record = Self::enter(registry, fresh, is_from_file).await?;
        let placement = cluster.as_ref().map(|(cluster, _)| cluster.placement.clone());
        let is_applied = match cluster.as_ref().filter(|_| record.state == Status::Deployed) {
            // An error comes again in the template stage, which records it.
            Some((cluster, manifests)) => cluster.has_applied(manifests).await.unwrap_or(false),
            None => cluster.is_none(),
        };
        let is_update = record.state == Status::Deployed && !is_applied;
        let rollback = match &cluster {
            Some((cluster, _)) if is_update => Rollback::prepare(&record, cluster).await?,
            _ => None,
        };
        let restart = |record: &mut Record| {
            record.set_capacity(capacity)?;
            let places =
                [&record.placement, &placement].map(|at| at.as_ref().map(|at| (at.target, &at.server, &at.namespace)));
            if let Some(old) = record.placement.as_ref().filter(|_| places[0] != places[1]) {
                return fail(format!("{id} is already at {}. Tear it down first, or choose another --id", old.url));
            }
            if let Some(lease) = record.servers.first() {
                if placement.is_some() {
                    return fail(format!("{id} is already at {lease}. Deactivate it first, or choose another --id"));
                }
                if record.state != Status::Deployed {
                    return fail(format!("the server of {id} at {lease} is stopping. Try again once it has"));
                }
            }
            if record.state == Status::Torndown {
                record.seconds.retain(|&stage, _| stage <= Stage::Upload);
            }
            // What was served locally is not live on a cluster.
            if record.state != Status::Deployed || places[0] != places[1] {
                record.state = Status::Pending;
            }
            if is_update {
                record.rollback = rollback.clone();
            }
            if !is_applied {
                record.seconds.retain(|stage, _| !(Stage::Template..=Stage::Stress).contains(stage));
            }
            // Other pods may have other hardware.
            if record.placement.as_ref().map(|at| &at.revision) != placement.as_ref().map(|at| &at.revision) {
                (_, record.profile) = (record.seconds.remove(&Stage::Profile), None);
            }
            (record.placement, record.failure) = (placement.clone(), None);
            Ok(())
        };
        tracing::info!("submission {id}, in {}", registry.folder(id));
        Ok(Self { record: registry.update(id, restart).await?, registry, target, cluster, base: None })
    }

    async fn begin_fine_tune(
        registry: &'a Registry,
        target: &'a Target,
        fresh: &Record,
        base: Base<'a>,
        is_from_file: bool,
    ) -> Result<Self> {
        let id = &fresh.submission_id;
        base.check(fresh, target).await?;
        base.check_replicas().await?;
        Self::enter(registry, fresh, is_from_file).await?;
        let restart = |record: &mut Record| {
            if record.state == Status::Torndown {
                record.seconds.retain(|&stage, _| stage <= Stage::Upload);
                record.profile = None;
            }
            if record.state != Status::Deployed {
                record.state = Status::Pending;
                record.seconds.retain(|stage, _| !(Stage::Deploy..=Stage::Stress).contains(stage));
            }
            record.failure = None;
        };
        let record = registry.note(id, restart).await?;
        tracing::info!("submission {id}, in {}", registry.folder(id));
        Ok(Self { record, registry, target, cluster: None, base: Some(base) })
    }

    async fn enter(registry: &Registry, fresh: &Record, is_from_file: bool) -> Result<Record> {
        let record = registry.claim_weights(registry.enter(fresh).await?, fresh).await?;
        if is_from_file {
            registry.make_current(&record).await?;
        }
        Ok(record)
    }

    /// Every stage, though `eval` only with a gate. A local server is stopped at the end.
    pub async fn submit(&self, gate: Option<&Gate>, checks: &Checks) -> Result<Record> {
        let wanted =
            [(Stage::Stress, true), (Stage::Profile, checks.profile), (Stage::Score, checks.scoring.is_some())];
        let due: Vec<_> = wanted.into_iter().filter(|&(stage, wanted)| wanted && self.is_due(stage)).collect();
        let late_eval = match gate {
            Some(gate) => self.prepare_through(gate).await?,
            None => self.prepare_without_gate().await.map(|()| None)?,
        };
        if self.outlives_command() || !due.is_empty() || late_eval.is_some() {
            let mut service = Service::new(
                self.registry,
                self.record.clone(),
                self.start(0, Log::Hidden).await?,
                checks.api_key.clone(),
            )?;
            if let Some((gate, request)) = gate.zip(late_eval) {
                self.evaluate_late(gate, &request, service.endpoint()).await?;
            }
            for (stage, _) in due {
                let check = async {
                    match (stage, &checks.scoring) {
                        (Stage::Stress, _) => Ok(service.stress(checks.stress).await?.check()?),
                        (Stage::Score, Some(scoring)) => service.score(scoring).await.map(drop),
                        _ => service.profile().await.map(drop),
                    }
                };
                self.attempt(stage, check).await?;
            }
        }
        self.finish().await
    }

    /// Up to a ready service on a cluster or a loaded fine-tune, or without `wait` up to applying it.
    pub async fn deploy(&self, wait: bool) -> Result<Record> {
        self.prepare().await?;
        if !wait {
            self.apply().await?;
            return self.registry.find(self.id()).await;
        }
        self.start(0, Log::Hidden).await?;
        if let Some(base) = &self.base {
            self.registry.admit_if_sound(self.id(), base, self.target.timeout()).await?;
        }
        self.finish().await
    }

    /// Serves here until `stop`, or until another command deactivates it or tears it down.
    pub async fn serve(&self, port: u16, stop: impl Future<Output = ()>) -> Result<Record> {
        for lease in &self.record.servers {
            if lease.occupies(port) {
                return fail(format!("{} is already served at {lease}. For a second server, give --port", self.id()));
            }
            tracing::info!("{} is already served at {lease}, so this is one more server", self.id());
        }
        let started = async {
            self.prepare().await?;
            self.start(port, Log::Shown).await
        };
        tokio::pin!(stop);
        let link = tokio::select! {
            link = started => link?,
            () = &mut stop => return fail("interrupted. Run it again to go on"),
        };
        match link {
            Link::Local(mut server) => self.registry.keep_serving(self.id(), &mut server, stop).await,
            Link::Running(_) | Link::Cluster(_) => self.finish().await,
        }
    }

    /// The objects are validated first, so that a mistake in them costs no Job.
    pub(crate) async fn prepare(&self) -> Result<()> {
        if let Some((cluster, manifests)) = self.cluster.as_ref().filter(|_| self.is_due(Stage::Template)) {
            self.stage(Stage::Template, cluster.validate(manifests)).await?;
        }
        let weights = self.registry.weights(&self.record)?;
        let variables = self.target.variables()?;
        if let Some(shared) = &self.record.weights {
            return self.share(shared).await;
        }
        if self.registry.has_weights(&self.record).await? {
            if !self.record.sources.is_empty() && !self.record.seconds.contains_key(&Stage::Quantize) {
                // A Job outlives an interrupted command, and nobody has checked what it read.
                return self.quantize(async { Ok(()) }).await;
            }
            tracing::info!("{}: finished already", Stage::Quantize);
            return self.hold_weights().await;
        }
        if let Some(base) = &self.base {
            return self.quantize(base.make_adapter(&self.record, self.target)).await;
        }
        match (&self.cluster, &weights) {
            (Some((cluster, manifests)), Store::Bucket(_)) => {
                self.quantize(cluster.quantize(manifests, self.target.timeout())).await
            }
            (Some(_), Store::Folder(_)) => {
                tracing::warn!("pods cannot read {weights}, so each will quantize as it starts. Use --store s3://…");
                self.record.check_model(self.target).await
            }
            (None, Store::Folder(out)) => {
                self.quantize(local::quantize(&self.record, Some(out), &variables)).await.map(drop)
            }
            (None, Store::Bucket(bucket)) => {
                let folder = self.quantize(local::quantize(&self.record, None, &variables)).await?;
                self.stage(Stage::Upload, async { Ok(bucket.upload(&Flywheel::open(&folder)?, false).await?) }).await
            }
        }
    }

    async fn share(&self, shared: &Shared) -> Result<()> {
        match shared {
            Shared::Of(owner) => tracing::info!("{}: finished already, for {owner}", Stage::Quantize),
            Shared::At(location) => {
                self.record.check_finished_weights(location).await?;
                tracing::info!("{}: finished already, in {location}", Stage::Quantize);
            }
        }
        self.hold_weights().await
    }

    /// For weights that this run did not make. The stage's time is what marks them as in use.
    async fn hold_weights(&self) -> Result<()> {
        self.registry.note(self.id(), |record| _ = record.seconds.entry(Stage::Quantize).or_insert(0.0)).await.map(drop)
    }

    /// The sources are checked afterwards, since a trainer may write to them meanwhile.
    async fn quantize<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let checked = async {
            let value = work.await?;
            if let Err(change) = self.record.check_model(self.target).await {
                self.registry.discard_own_weights(&self.registry.find(self.id()).await?).await?;
                return Err(change);
            }
            Ok(value)
        };
        self.stage(Stage::Quantize, checked).await
    }

    async fn apply(&self) -> Result<()> {
        if let Some(base) = &self.base {
            // On a rerun too, since it costs nothing and mends an entry that was lost.
            return self.stage(Stage::Deploy, base.publish()).await;
        }
        let Some((cluster, manifests)) = self.cluster.as_ref().filter(|_| self.is_due(Stage::Deploy)) else {
            return Ok(());
        };
        let deploy = async {
            self.record.check_reward_model().await?;
            cluster.deploy(manifests).await
        };
        self.stage(Stage::Deploy, deploy).await
    }

    async fn start(&self, port: u16, log: Log) -> Result<Link> {
        if let Some(base) = &self.base {
            self.apply().await?;
            self.stage(Stage::Ready, base.await_loaded(self.target.timeout())).await?;
            return base.link().await;
        }
        let Some((cluster, manifests)) = &self.cluster else {
            let mut variables = self.target.variables()?;
            variables.extend(self.registry.api_key().map(|key| ("MKML_API_KEY".into(), key.into())));
            let (name, votes) = self.registry.battle_log_variable(self.id());
            let has_battles = self.record.capacity.is_some() || self.target.has_own_fine_tunes()?;
            if has_battles && std::env::var_os(name).is_none() {
                variables.entry(name.into()).or_insert(votes);
            }
            let model = self.registry.model_arguments(&self.record)?;
            let starting = Server::start(&self.record, model, port, &variables, log);
            let mut server = self.stage(Stage::Deploy, starting).await?;
            self.stage(Stage::Ready, server.ready()).await?;
            self.registry.check_fine_tunes(&self.record, Servers::Child(&server.url)).await?;
            return Ok(Link::Local(server.into()));
        };
        self.apply().await?;
        let link = Link::Cluster(cluster.tunnel().await?);
        if self.is_due(Stage::Ready) {
            let ready = async {
                self.registry.await_pods(&self.record, cluster, self.target.timeout()).await?;
                if manifests.needs_key { link.check_key(self.registry.api_key()).await } else { Ok(()) }
            };
            self.stage(Stage::Ready, ready).await?;
        } else if manifests.needs_key {
            link.check_key(self.registry.api_key()).await?;
        }
        Ok(link)
    }

    async fn finish(&self) -> Result<Record> {
        let finish = |record: &mut Record| {
            // Otherwise another command serves it, or has deactivated it or torn it down meanwhile.
            if record.state == Status::Pending {
                record.state = if self.outlives_command() { Status::Deployed } else { Status::Inactive };
            }
            if record.placement == self.record.placement {
                record.rollback = None;
            }
        };
        self.registry.note(self.id(), finish).await
    }

    fn outlives_command(&self) -> bool {
        self.cluster.is_some() || self.base.is_some()
    }

    pub(crate) fn id(&self) -> &str {
        &self.record.submission_id
    }

    fn is_due(&self, stage: Stage) -> bool {
        let is_finished = self.record.seconds.contains_key(&stage);
        if is_finished {
            tracing::info!("{stage}: finished already");
        }
        !is_finished
    }

    async fn stage<T>(&self, stage: Stage, work: impl Future<Output = Result<T>>) -> Result<T> {
        let start = Instant::now();
        let value = self.attempt(stage, work).await?;
        let seconds = start.elapsed().as_secs_f64();
        self.registry.note(self.id(), |record| _ = record.seconds.insert(stage, seconds)).await.map(|_| value)
    }

    pub(crate) async fn attempt<T>(&self, stage: Stage, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.registry.attempt(self.id(), self.cluster.as_ref().map(|(cluster, _)| cluster), stage, work).await
    }
}
