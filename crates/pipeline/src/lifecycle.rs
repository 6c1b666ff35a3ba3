//! Waiting for, protecting, deactivating and tearing down a submission.
//!
//! The record changes before the cluster does, in the same update that checks for protection. So once `protect`
//! has returned, no later command stops that submission.

use std::time::{Duration, Instant};

use mkml_store::{Promotions, redact};

use crate::cluster::Cluster;
use crate::fine_tunes::{ServingBase, remove_entries};
use crate::gate::admit_if_sound;
use crate::promotion::turn_of;
use crate::serving::await_servers;
use crate::sites::await_pods;
use crate::stage::Stages;
use crate::turns::{Manner, in_turn};
use crate::weights::{discard_own_weights, release_weights};
use crate::{Error, EvalRequest, Record, Registry, Result, Stage, Status, fail};

/// The stage that `deploy --no-wait` leaves out.
pub async fn wait(registry: &Registry, api_key: Option<&str>, id: &str, timeout: Duration) -> Result<Record> {
    let work = async {
        let start = Instant::now();
        let record = registry.get(id).await?;
        record.check_is_not_helms()?;
        let is_running = matches!(record.state(), Status::Pending | Status::Deployed);
        let mut stages = Stages { registry, api_key, id: id.into(), cluster: None };
        if let Some(base) = ServingBase::of(registry, api_key, &record).await? {
            if !is_running || !record.has_finished(Stage::Deploy) {
                return fail(format!("{id} is not being loaded. Run `mkml deploy` first"));
            }
            base.check_replicas().await?;
            stages.attempt(Stage::Ready, base.await_loaded(timeout)).await?;
            admit_if_sound(registry, api_key, id, &base, timeout).await?;
        } else {
            let Some(placement) = record.placement.as_ref().filter(|_| is_running) else {
                return fail(format!("{id} is not starting on a cluster. Run `mkml deploy` first"));
            };
            let cluster = Cluster::holding(id, placement).await?;
            stages.cluster = Some(cluster.clone());
            stages.attempt(Stage::Ready, await_pods(&stages, &record, &cluster, timeout)).await?;
        }
        let ready = |record: &mut Record| {
            record.finish();
            if !record.has_finished(Stage::Ready) {
                record.end_stage(Stage::Ready, Some(start.elapsed().as_secs_f64()));
            }
        };
        registry.note(id, ready).await
    };
    in_turn(registry, id, Manner::Yielding, Box::pin(work)).await
}

pub async fn protect(registry: &Registry, id: &str, protected: bool) -> Result<Record> {
    registry.update(id, |record| record.protect(protected)).await
}

/// Scales the submission to zero, or unloads a fine-tune, and keeps the weights.
pub async fn deactivate(registry: &Registry, api_key: Option<&str>, id: &str) -> Result<Record> {
    let stopping = stop(registry, api_key, id, Status::Inactive, false);
    in_turn(registry, id, Manner::Steadfast, Box::pin(stopping)).await
}

/// Leaves only the record and the votes. `cluster_is_gone` leaves out the cluster's part.
pub async fn tear_down(
    registry: &Registry,
    api_key: Option<&str>,
    id: &str,
    keep_weights: bool,
    cluster_is_gone: bool,
) -> Result<Record> {
    // A teardown that would be refused ends no other command.
    let mut record = registry.get(id).await?;
    check_is_spare(registry, &record, Status::Torndown).await?;
    record.stop(Status::Torndown)?;
    let work = async {
        let stop = || stop(registry, api_key, id, Status::Torndown, cluster_is_gone);
        let stopped = match stop().await {
            // The record cannot be written until the weights have made room.
            Err(Error::Store(error)) if error.is_disk_full() && !keep_weights => {
                discard_own_weights(registry, &registry.get(id).await?).await?;
                stop().await?
            }
            stopped => stopped?,
        };
        let home = stopped.home();
        if !stopped.is_fine_tune() && registry.hosts(home).await?.iter().all(Record::is_gone) {
            if stopped.capacity.is_some() {
                remove_entries(registry, home).await?;
            }
            registry.folder(home).remove(Promotions::FILE).await?;
        }
        EvalRequest::remove(&registry.eval_folder(id)).await?;
        if !keep_weights {
            release_weights(registry, &stopped).await?;
        }
        registry.note(id, |record| record.placement = None).await
    };
    in_turn(registry, id, Manner::Urgent, Box::pin(work)).await
}

/// Refuses to stop what a name points at, or the last version of a base that has fine-tunes.
async fn check_is_spare(registry: &Registry, record: &Record, state: Status) -> Result<()> {
    let id = &record.submission_id;
    if record.state() == state {
        return Ok(());
    }
    if !record.is_fine_tune() {
        let can_take_over = |host: &Record| match record.state() {
            Status::Deployed => host.state() == Status::Deployed,
            _ => !host.is_gone(),
        };
        if registry.hosts(record.home()).await?.iter().any(|host| host.submission_id != *id && can_take_over(host)) {
            return Ok(());
        }
        record.check_has_no_fine_tunes()?;
    }
    let promotions = Promotions::read(&registry.folder(record.names_home())).await?;
    match promotions.current().find(|(_, shares)| shares.contains_key(record.home())) {
        Some((name, _)) => fail(format!(
            "the name {name} points at {id}. Promote another --as {name}, or run `mkml rollback {name} --remove`"
        )),
        None => Ok(()),
    }
}

async fn stop(
    registry: &Registry,
    api_key: Option<&str>,
    id: &str,
    state: Status,
    cluster_is_gone: bool,
) -> Result<Record> {
    let record = registry.get(id).await?;
    let earlier = record.state();
    let mark = async {
        check_is_spare(registry, &record, state).await?;
        registry.update(id, |record| record.stop(state)).await
    };
    let stopped = in_turn(registry, &turn_of(record.names_home()), Manner::Steadfast, Box::pin(mark)).await?;
    let stopping = async {
        if let Some(base) = ServingBase::of(registry, api_key, &stopped).await? {
            return base.withdraw(&stopped, cluster_is_gone).await;
        }
        await_servers(registry, &stopped).await?;
        let Some(placement) = stopped.placement.as_ref().filter(|_| !cluster_is_gone) else { return Ok(()) };
        let cluster = Cluster::holding(id, placement).await?;
        match state {
            _ if stopped.registered => cluster.check_is_uninstalled().await,
            Status::Torndown => cluster.remove().await,
            _ => cluster.scale_to_zero().await,
        }
    };
    if let Err(error) = stopping.await {
        let failure = redact(&format!("it could not be made {state}: {error}"));
        registry.note(id, |record| record.undo_stop(earlier, &failure)).await?;
        return Err(error);
    }
    registry.get(id).await
}
