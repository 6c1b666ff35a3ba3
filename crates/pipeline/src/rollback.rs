//! An update of a live service can be taken back until it has passed its checks.

use std::time::Duration;

use crate::cluster::{Cluster, Objects};
use crate::record::Rollback;
use crate::{Record, Registry, Result, Status, Target};

impl Rollback {
    /// For an update of `record` that is about to begin on `cluster`.
    pub async fn prepare(record: &Record, cluster: &Cluster) -> Result<Option<Self>> {
        let Some(placement) = record.placement.clone() else { return Ok(None) };
        let mut live = cluster.clone();
        live.placement.revision = placement.revision.clone();
        // An earlier update that never got going is nothing to go back to.
        if record.rollback.is_some() && !live.is_rolled_out().await? {
            return Ok(record.rollback.clone());
        }
        let Some(objects) = live.snapshot().await? else { return Ok(None) };
        let Record { seconds, stress, profile, capacity, .. } = record.clone();
        Ok(Some(Self { placement, objects: objects.0, seconds, stress, profile, capacity }))
    }
}

/// Returns whether there was an update to take back.
pub(crate) async fn roll_back(registry: &Registry, record: &Record, cluster: &Cluster, failure: &str) -> Result<bool> {
    let Some(rollback) = record.rollback.as_ref().filter(|_| record.state() == Status::Deployed) else {
        return Ok(false);
    };
    tracing::warn!("rolling back, as {}", failure.lines().next().unwrap_or_default());
    let mut earlier = cluster.clone();
    earlier.placement = rollback.placement.clone();
    earlier.restore(Objects(rollback.objects.clone())).await?;
    registry.note(&record.submission_id, |record| record.revert(failure)).await?;
    earlier.await_ready(Duration::from_secs(Target::USUAL_TIMEOUT.into())).await?;
    Ok(true)
}
