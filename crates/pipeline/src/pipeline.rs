//! Runs a submission's stages in order, and leaves out those that are finished.

use mkml_flywheel::Manifest;
use mkml_profiler::{Plan, StressOptions};
use mkml_store::Store;

use crate::fine_tunes::ServingBase;
use crate::gate::{EvalStage, Gate, admit_if_sound};
use crate::link::Link;
use crate::local::Log;
use crate::record::{LoraCapacity, Rollback, Shared};
use crate::run::{Run, Site};
use crate::serving::LeasedServer;
use crate::sites::{InPods, Local};
use crate::sources::{check_finished_weights, check_variables};
use crate::stage::Stages;
use crate::turns::{Manner, in_turn};
use crate::versions::{inherit, version_for};
use crate::weights::{claim_weights, find_weights};
use crate::{Error, Kind, Record, Registry, Result, RunningService, Scoring, Stage, Status, Target, fail};

/// What `submit` asks of a submission, beyond running.
pub struct Checks {
    pub gate: Option<Gate>,
    pub stress: StressOptions,
    pub profile: bool,
    pub scoring: Option<Scoring>,
}

/// How far a command takes a submission.
#[derive(Clone, Copy)]
enum Goal<'a> {
    Applied,
    Ready,
    /// A local server that stays, on this port.
    Served(u16),
    Checked(&'a Checks),
}

/// Every stage. A local server is stopped at the end.
pub async fn submit(registry: &Registry, target: &Target, record: &Record, checks: &Checks) -> Result<Record> {
    Ok(pursue(registry, target, record, Goal::Checked(checks)).await?.0)
}

/// Up to a ready service on a cluster or a loaded fine-tune, or without `wait` up to applying it.
pub async fn deploy(registry: &Registry, target: &Target, record: &Record, wait: bool) -> Result<Record> {
    Ok(pursue(registry, target, record, if wait { Goal::Ready } else { Goal::Applied }).await?.0)
}

/// Serves here until `stop`, or until another command deactivates the submission or tears it down.
pub async fn serve(
    registry: &Registry,
    target: &Target,
    record: &Record,
    port: u16,
    stop: impl Future<Output = ()>,
) -> Result<Record> {
    tokio::pin!(stop);
    let (record, served) = tokio::select! {
        started = pursue(registry, target, record, Goal::Served(port)) => started?,
        () = &mut stop => return fail("interrupted. Run it again to go on"),
    };
    match served {
        Some(served) => served.keep_up(registry, &record.submission_id, stop).await,
        None => Ok(record),
    }
}

/// A record from a file becomes the version that its sources are now. One from the store stays what it is.
async fn pursue(
    registry: &Registry,
    target: &Target,
    given: &Record,
    goal: Goal<'_>,
) -> Result<(Record, Option<LeasedServer>)> {
    target.variables()?;
    let version = match given.is_from_file {
        true => version_for(registry, given, target).await?,
        false => check_variables(given, target).map(|()| given.clone())?,
    };
    let id = &version.submission_id;
    let attempt = async || {
        // Another command may have had its turn since the record was read.
        let stored = registry.read(id).await?;
        stored.iter().try_for_each(Record::check_is_not_helms)?;
        let stored = stored.filter(|stored| stored.has_settings_of(&version));
        stored.iter().try_for_each(|stored| stored.check(&version.sources))?;
        let is_new = stored.is_none();
        let mut fresh = stored.unwrap_or_else(|| version.clone());
        fresh.is_from_file = given.is_from_file;
        find_weights(registry, &mut fresh, target).await?;
        if is_new {
            inherit(registry, &mut fresh).await?;
        }
        let served = Box::pin(begin(registry, target, &fresh, goal)).await?;
        Ok((registry.get(id).await?, served))
    };
    let work = async {
        match attempt().await {
            // The lender was torn down after its weights were found, so other weights are found or made.
            Err(Error::WeightsGone(_)) => attempt().await,
            outcome => outcome,
        }
    };
    in_turn(registry, id, Manner::Yielding, Box::pin(work)).await
}

/// Chooses the site, and checks all that can be checked before the record is written.
async fn begin(registry: &Registry, target: &Target, fresh: &Record, goal: Goal<'_>) -> Result<Option<LeasedServer>> {
    let id = &fresh.submission_id;
    let api_key = target.api_key.as_deref();
    let run = |record, cluster| {
        tracing::info!("submission {id}, in {}", registry.folder(id));
        Run { registry, target, record, stages: Stages { registry, api_key, id: id.clone(), cluster } }
    };
    if let Some(base) = ServingBase::of(registry, api_key, fresh).await? {
        base.check(fresh, target).await?;
        base.check_replicas().await?;
        enter(registry, fresh).await?;
        run_stages(&run(registry.note(id, Record::restart_on_base).await?, None), &base, goal).await?;
        if let Goal::Ready = goal {
            admit_if_sound(registry, api_key, id, &base, target.timeout()).await?;
        }
        return Ok(None);
    }

    let capacity = LoraCapacity::of(fresh, target)?;
    if fresh.home.is_some() {
        // Its stored record does not list its fine-tunes.
        fresh.clone().set_capacity(capacity)?;
    }
    if let Some(capacity) = capacity {
        // A server would refuse too, but only once it had replaced one that works.
        registry.manifest(fresh).await?.iter().try_for_each(Manifest::check_takes_adapters)?;
        tracing::info!("{id} takes {capacity}");
    }
    if target.kind == Kind::Local {
        enter(registry, fresh).await?;
        let restart =
            |record: &mut Record| record.set_capacity(capacity).and_then(|()| record.restart(None, true, None));
        return run_stages(&run(registry.update(id, restart).await?, None), &Local, goal).await;
    }

    let pods = InPods::plan(registry, target, fresh).await?;
    let record = enter(registry, fresh).await?;
    let is_live = record.state() == Status::Deployed;
    // An error comes again in the template stage, which records it.
    let is_applied = is_live && pods.cluster.has_applied(&pods.manifests).await.unwrap_or(false);
    let rollback = if is_live && !is_applied { Rollback::prepare(&record, &pods.cluster).await? } else { None };
    let restart = |record: &mut Record| {
        record.set_capacity(capacity)?;
        record.restart(Some(&pods.cluster.placement), is_applied, rollback.as_ref())
    };
    run_stages(&run(registry.update(id, restart).await?, Some(pods.cluster.clone())), &pods, goal).await
}

async fn enter(registry: &Registry, fresh: &Record) -> Result<Record> {
    let record = claim_weights(registry, registry.enter(fresh).await?, fresh).await?;
    if let Some(home) = &record.home {
        let id = &record.submission_id;
        registry.note(home, |home| home.heirs.extend((!home.heirs.contains(id)).then(|| id.clone()))).await?;
    }
    if fresh.is_from_file {
        registry.make_current(&record).await?;
    }
    Ok(record)
}

/// The stages, in their order.
async fn run_stages<S: Site>(run: &Run<'_>, site: &S, goal: Goal<'_>) -> Result<Option<LeasedServer>> {
    let checks = if let Goal::Checked(checks) = goal { Some(checks) } else { None };
    if let Goal::Served(port) = goal {
        check_port(run, port)?;
    }
    // First, so that a mistake in the objects costs no Job.
    site.validate(run).await?;

    let evaluation = match checks.and_then(|checks| checks.gate.as_ref()) {
        Some(gate) => Some(EvalStage::plan(run, site, gate).await?),
        None => None,
    };
    let weights = Box::pin(provide_weights(run, site));
    let late_evaluation = match evaluation {
        Some(evaluation) => evaluation.before_deploying(weights).await?,
        None => weights.await.map(|()| None)?,
    };
    if checks.is_some_and(|checks| checks.gate.is_none()) {
        // `--no-eval` waives the gate.
        site.take_verdict(run, true).await?;
    }

    match goal {
        Goal::Applied => return site.apply(run).await.map(|()| None),
        Goal::Ready => drop(site.start(run, 0, Log::Hidden).await?),
        Goal::Served(port) => {
            if let Link::Local(server) = site.start(run, port, Log::Shown).await? {
                return LeasedServer::enrol(run.registry, run.id(), *server).await.map(Some);
            }
        }
        Goal::Checked(checks) => {
            let stress = run.is_due(Stage::Stress);
            let profile = checks.profile && run.is_due(Stage::Profile);
            let scoring = checks.scoring.as_ref().filter(|_| run.is_due(Stage::Score));
            if S::OUTLIVES_COMMAND || late_evaluation.is_some() || stress || profile || scoring.is_some() {
                let link = site.start(run, 0, Log::Hidden).await?;
                let mut service =
                    RunningService::new(run.registry, run.record.clone(), link, run.target.api_key.clone())?;
                if let Some(evaluation) = late_evaluation {
                    evaluation.once_ready(service.endpoint()).await?;
                }
                if stress {
                    run.stages
                        .attempt(Stage::Stress, async { Ok(service.stress(checks.stress).await?.check()?) })
                        .await?;
                }
                if profile {
                    run.stages.attempt(Stage::Profile, service.profile(&Plan::default())).await?;
                }
                if let Some(scoring) = scoring {
                    run.stages.attempt(Stage::Score, service.score(scoring)).await?;
                }
            }
        }
    }
    run.registry.note(run.id(), Record::finish).await.map(|_| None)
}

fn check_port(run: &Run, port: u16) -> Result<()> {
    for lease in &run.record.servers {
        if lease.occupies(port) {
            return fail(format!("{} is already served at {lease}. For a second server, give --port", run.id()));
        }
        tracing::info!("{} is already served at {lease}, so this is one more server", run.id());
    }
    Ok(())
}

async fn provide_weights(run: &Run<'_>, site: &impl Site) -> Result<()> {
    let Run { registry, record, .. } = run;
    match &record.weights {
        Some(Shared::Of(owner)) => tracing::info!("{}: finished already, for {owner}", Stage::Quantize),
        Some(Shared::At(location)) => {
            check_finished_weights(record, location).await?;
            tracing::info!("{}: finished already, in {location}", Stage::Quantize);
        }
        None if !registry.has_weights(record).await? => {
            // A deletion may have been cut short. In S3, files without a manifest may be a Job's, which is still at work.
            let own = registry.own_weights(run.id());
            if matches!(own, Store::Folder(_)) || own.read(Manifest::FILE).await?.is_some() {
                own.remove_weights(mkml_loader::TokenizerFiles::NAMES).await?;
            }
            return site.make_weights(run).await;
        }
        // A Job outlives an interrupted command, and nobody has checked what that Job read.
        None if !record.sources.is_empty() && !record.has_finished(Stage::Quantize) => {
            return run.quantize(async { Ok(()) }).await;
        }
        None => tracing::info!("{}: finished already", Stage::Quantize),
    }
    registry.note(run.id(), Record::hold_weights).await.map(drop)
}
