//! Runs one stage, and clears up if it fails.

use std::time::{Duration, Instant};

use mkml_store::redact;

use crate::cluster::Cluster;
use crate::fine_tunes::{Base, Servers};
use crate::{Record, Registry, Result, Stage, Status, fail};

impl Registry {
    /// The stage that `deploy --no-wait` leaves out.
    pub async fn wait(&self, record: &Record, timeout: Duration) -> Result<Record> {
        let (id, start) = (&record.submission_id, Instant::now());
        let is_running = matches!(record.state, Status::Pending | Status::Deployed);
        if let Some(base) = Base::of(self, record).await? {
            if !is_running || !record.seconds.contains_key(&Stage::Deploy) {
                return fail(format!("{id} is not being loaded. Run `mkml deploy` first"));
            }
            base.check_replicas().await?;
            self.attempt(id, None, Stage::Ready, base.await_loaded(timeout)).await?;
            self.admit_if_sound(id, &base, timeout).await?;
        } else {
            let Some(placement) = record.placement.as_ref().filter(|_| is_running) else {
                return fail(format!("{id} is not starting on a cluster. Run `mkml deploy` first"));
            };
            let cluster = Cluster::holding(id, placement).await?;
            self.attempt(id, Some(&cluster), Stage::Ready, self.await_pods(record, &cluster, timeout)).await?;
        }
        let ready = |record: &mut Record| {
            if record.state == Status::Pending {
                record.state = Status::Deployed;
            }
            record.rollback = None;
            record.seconds.entry(Stage::Ready).or_insert(start.elapsed().as_secs_f64());
        };
        self.note(id, ready).await
    }

    /// The `ready` stage on a cluster.
    pub(crate) async fn await_pods(&self, record: &Record, cluster: &Cluster, timeout: Duration) -> Result<()> {
        cluster.await_ready(timeout).await?;
        self.check_fine_tunes(record, Servers::Pods(cluster)).await
    }

    pub(crate) async fn attempt<T>(
        &self,
        id: &str,
        cluster: Option<&Cluster>,
        stage: Stage,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        tracing::info!("{stage}: started");
        let checked = async {
            let value = work.await?;
            // That teardown may have missed what this stage made.
            if self.find(id).await?.state == Status::Torndown { fail("it was torn down meanwhile") } else { Ok(value) }
        };
        let failure = match checked.await {
            Ok(value) => {
                tracing::info!("{stage}: finished in {:.1} s", start.elapsed().as_secs_f64());
                return Ok(value);
            }
            Err(error) => redact(&format!("the {stage} stage failed: {error}")),
        };
        match self.give_up(id, cluster, &failure).await {
            Ok(None) => fail(failure),
            Ok(Some(outcome)) => fail(format!("{failure}\n{outcome}")),
            Err(error) => fail(format!("{failure}\nClearing up failed too, so run `mkml teardown {id}`: {error}")),
        }
    }

    /// The newest record decides, so that a service which is live or protected by now stays.
    ///
    /// Returns what became of it, if this was an update.
    async fn give_up(&self, id: &str, cluster: Option<&Cluster>, failure: &str) -> Result<Option<String>> {
        let mark = |record: &mut Record| {
            record.failure = Some(failure.into());
            match (record.state, cluster) {
                (Status::Pending, Some(_)) if record.protected => {}
                (state, None) if record.is_fine_tune() && (state == Status::Deployed || record.protected) => {}
                // Another command serves it.
                (_, None) if !record.servers.is_empty() || record.placement.is_some() => {}
                (Status::Pending, _) | (Status::Deployed, None) => record.stop(Status::Failed),
                _ => {}
            }
        };
        let is_over = |record: &Record| matches!(record.state, Status::Failed | Status::Torndown);
        let record = self.note(id, mark).await?;
        if !matches!(record.state, Status::Pending | Status::Deployed)
            && let Some(base) = Base::of(self, &record).await?
        {
            base.withdraw(&record, false).await?;
        }
        if !is_over(&record) {
            let Some(cluster) = cluster else { return Ok(None) };
            return Ok(match self.roll_back(&record, cluster, failure).await {
                Ok(true) => Some("The update was rolled back, and the earlier pods serve".into()),
                Ok(false) => None,
                Err(error) => Some(format!("Rolling back failed too, so deploy it again as it was: {error}")),
            });
        }
        if let Some(cluster) = cluster {
            cluster.remove().await?;
        }
        if !self.has_weights(&record).await? {
            self.discard_own_weights(&record).await?;
        }
        self.note(id, |record| record.placement = record.placement.take().filter(|_| !is_over(record))).await?;
        Ok(None)
    }
}
