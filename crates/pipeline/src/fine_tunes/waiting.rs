//! Waits until a base's servers have followed its LoRA store.

use std::time::{Duration, Instant};

use mkml_store::redact;
use tokio::time::sleep;

use super::base::ServingBase;
use super::replicas::{Servers, Standing, replicas};
use crate::{Record, Registry, Result, fail};

/// A server looks at the store at least once a second.
const UNLOAD_TIMEOUT: Duration = Duration::from_secs(60);
/// A shorter wait needs no explaining.
const QUIET: Duration = Duration::from_secs(3);

impl ServingBase<'_> {
    /// Finds a wrong key, a missing permission or a server without room before the adapter is made.
    pub async fn check_replicas(&self) -> Result<()> {
        for lease in self.record.servers.iter().filter(|lease| !lease.is_here()) {
            tracing::warn!("the server at {lease} will load it too, but cannot be asked from here whether it has");
        }
        let cluster = self.cluster().await?;
        let replicas = replicas(self.registry, self.api_key, self.id(), Servers::of(cluster.as_ref())).await?;
        if self.api_key.is_some() && !replicas.is_empty() {
            // A fine-tune is as open as its base.
            self.link().await?.check_key(self.api_key).await?;
        }
        Ok(())
    }

    /// Until every ready server answers with the fine-tune, and there is one.
    pub async fn await_loaded(&self, timeout: Duration) -> Result<()> {
        for version in self.versions() {
            version.await_loaded_by(Servers::of(version.cluster().await?.as_ref()), timeout).await?;
        }
        Ok(())
    }

    pub(super) async fn await_loaded_by(&self, servers: Servers<'_>, timeout: Duration) -> Result<()> {
        let path = self.adapter.to_string();
        let has_passed = !self.registry.get(&self.fine_tune_id).await?.awaits_gate;
        let mut waiting = Waiting::new();
        loop {
            let replicas = replicas(self.registry, self.api_key, self.id(), servers).await?;
            let mut obstacle = replicas.is_empty().then(|| format!("no pod of {} is ready", self.id()));
            for replica in replicas {
                match replica.standing(&self.name, &path) {
                    Standing::Loaded if has_passed && replica.holds_back(&self.name) => {
                        obstacle = Some(format!("{} still keeps it out of battles", replica.label));
                    }
                    Standing::Loaded => {}
                    Standing::Failed(failure) => return fail(failure),
                    Standing::Absent => obstacle = Some(format!("{} has not loaded it yet", replica.label)),
                    Standing::Unknown(trouble) => obstacle = Some(trouble),
                }
            }
            let Some(obstacle) = obstacle else { return Ok(()) };
            if waiting.start.elapsed() > timeout {
                return fail(format!("--timeout's {} s have passed, and {obstacle}", timeout.as_secs()));
            }
            waiting.pause(obstacle).await;
        }
    }

    /// A server that cannot be asked is no reason to fail, since it follows the store all the same.
    pub(super) async fn await_unloaded(&self) -> Result<()> {
        let path = self.adapter.to_string();
        let mut waiting = Waiting::new();
        let ask = async || {
            replicas(self.registry, self.api_key, self.id(), Servers::of(self.cluster().await?.as_ref())).await
        };
        let doubts = loop {
            let replicas = match ask().await {
                Ok(replicas) => replicas,
                Err(error) => break vec![error.to_string()],
            };
            let mut doubts = Vec::new();
            let mut holder = None;
            for replica in replicas {
                match replica.standing(&self.name, &path) {
                    // A failure that is still listed would be taken for the next attempt's.
                    Standing::Loaded | Standing::Failed(_) => holder = Some(replica.label),
                    Standing::Absent => {}
                    Standing::Unknown(trouble) => doubts.push(trouble),
                }
            }
            let Some(holder) = holder else { break doubts };
            if waiting.start.elapsed() > UNLOAD_TIMEOUT {
                return fail(format!("{holder} still has it. Check that it can read the store, and try again"));
            }
            waiting.pause(format!("{holder} has not unloaded it yet")).await;
        };
        for doubt in doubts {
            tracing::warn!("it should be unloaded within seconds, but that is not confirmed: {}", redact(&doubt));
        }
        Ok(())
    }
}

/// For servers of `base` that have just become ready, and so have tried each of its fine-tunes.
///
/// One that they cannot load fails an update, which is then rolled back. Otherwise the rest are better off served.
pub(crate) async fn check_fine_tunes(
    registry: &Registry,
    api_key: Option<&str>,
    base: &Record,
    servers: Servers<'_>,
) -> Result<()> {
    if base.fine_tunes.is_empty() {
        return Ok(());
    }
    let replicas = replicas(registry, api_key, &base.submission_id, servers).await.unwrap_or_else(|error| {
        tracing::warn!("cannot tell whether its fine-tunes are loaded: {}", redact(&error.to_string()));
        Vec::new()
    });
    for (name, id) in &base.fine_tunes {
        let Some(fine_tune) = registry.read(id).await? else { continue };
        let path = registry.weights(&fine_tune)?.to_string();
        let failure = replicas.iter().find_map(|replica| match replica.standing(name, &path) {
            Standing::Failed(failure) => Some(redact(&failure)),
            _ => None,
        });
        let Some(failure) = failure else { continue };
        if base.rollback.is_some() {
            return fail(format!("it would lose the fine-tune {id}, unless that is deactivated first: {failure}"));
        }
        tracing::warn!("the fine-tune {id} is not served: {failure}");
        let failure = format!("a server of its base started without it: {failure}");
        registry.note(id, |record| record.failure = Some(failure.clone())).await?;
    }
    Ok(())
}

/// Asks often at first, since most fine-tunes load within a second or two.
pub(crate) struct Waiting {
    pub start: Instant,
    announced: String,
}

impl Waiting {
    pub fn new() -> Self {
        Self { start: Instant::now(), announced: String::new() }
    }

    pub async fn pause(&mut self, obstacle: String) {
        let waited = self.start.elapsed();
        if waited > QUIET && obstacle != self.announced {
            tracing::info!("waiting: {}", redact(&obstacle));
            self.announced = obstacle;
        }
        sleep((waited / 10).clamp(Duration::from_millis(50), Duration::from_secs(2))).await;
    }
}
