//! Protecting, deactivating and tearing down.
//!
//! The record changes before the cluster does, in the same update that checks for protection. So once `protect`
//! has returned, no later command stops that submission.

use mkml_store::redact;

use crate::cluster::Cluster;
use crate::fine_tunes::Base;
use crate::{EvalRequest, Record, Registry, Result, Status, fail};

impl Registry {
    pub async fn protect(&self, id: &str, protected: bool) -> Result<Record> {
        self.update(id, |record| {
            if protected && matches!(record.state, Status::Torndown | Status::Failed) {
                return fail(format!("{id} is {}, so there is nothing to protect", record.state));
            }
            record.protected = protected;
            Ok(())
        })
        .await
    }

    /// Scales it to zero, or unloads it if it is a fine-tune, and keeps its weights.
    pub async fn deactivate(&self, record: &Record) -> Result<Record> {
        let id = &record.submission_id;
        if !matches!(record.state, Status::Deployed | Status::Inactive) {
            return fail(format!("{id} is {}, and only what is deployed can be deactivated", record.state));
        }
        self.stop(record, Status::Inactive, false, async |cluster| cluster.scale_to_zero().await).await
    }

    /// Leaves only its record and its votes. `cluster_is_gone` leaves out the cluster's part.
    pub async fn tear_down(&self, record: &Record, keep_weights: bool, cluster_is_gone: bool) -> Result<Record> {
        let id = &record.submission_id;
        if cluster_is_gone {
            let stays = |record: &Record| record.protected || !record.fine_tunes.is_empty();
            self.note(id, |record| record.placement = record.placement.take().filter(|_| stays(record))).await?;
        }
        let stopped =
            self.stop(record, Status::Torndown, cluster_is_gone, async |cluster| cluster.remove().await).await?;
        if record.capacity.is_some() {
            self.remove_entries(id).await?;
        }
        EvalRequest::remove(&self.eval_folder(id)).await?;
        if !keep_weights {
            self.release_weights(&stopped).await?;
        }
        self.note(id, |record| record.placement = None).await
    }

    async fn stop(
        &self,
        record: &Record,
        state: Status,
        cluster_is_gone: bool,
        act: impl AsyncFn(Cluster) -> Result<()>,
    ) -> Result<Record> {
        let id = &record.submission_id;
        let stopped = self.update(id, |record| {
            if record.protected {
                return fail(format!("{id} is protected. `mkml protect --off {id}` lifts that"));
            }
            if record.state != state {
                record.check_has_no_fine_tunes()?;
            }
            record.stop(state);
            Ok(())
        });
        let stopped = stopped.await?;
        let stopping = async {
            if let Some(base) = Base::of(self, &stopped).await? {
                return base.withdraw(&stopped, cluster_is_gone).await;
            }
            self.await_servers(&stopped).await?;
            let Some(placement) = &stopped.placement else { return Ok(()) };
            act(Cluster::holding(id, placement).await?).await
        };
        if let Err(error) = stopping.await {
            // It may still be running, and billed.
            let failure = Some(redact(&format!("it could not be made {state}: {error}")));
            self.note(id, |newest| (newest.state, newest.failure) = (record.state, failure.clone())).await?;
            return Err(error);
        }
        self.find(id).await
    }
}
