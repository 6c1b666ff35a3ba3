//! Keeps a local server up, and listed in its submission's record.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::local::LocalServer;
use crate::record::Lease;
use crate::{Record, Registry, Result, Stage, Status, cannot, fail};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// As long as a pod has to drain.
const STOP_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct LeasedServer {
    server: LocalServer,
    lease: Lease,
    _lock: File,
}

impl LeasedServer {
    /// Lists a ready server in the record.
    pub async fn enrol(registry: &Registry, id: &str, server: LocalServer) -> Result<Self> {
        // The file outlasts a sudden end, since the file is what tells of one.
        let temporary = tempfile::Builder::new().prefix("mkml-").suffix(".lock").disable_cleanup(true).tempfile();
        let (lock, path) = temporary.map_err(cannot("write a temporary file"))?.into_parts();
        lock.lock().map_err(cannot("lock a temporary file"))?;
        let lease = Lease::new(server.url.clone(), path.to_path_buf());
        registry.note(id, |record| record.enrol(lease.clone())).await?;
        tracing::info!("serving on {}, until interrupted", server.url);
        Ok(Self { server, lease, _lock: lock })
    }

    /// Until `stop`, another command or the server's own death.
    pub async fn keep_up(mut self, registry: &Registry, id: &str, stop: impl Future<Output = ()>) -> Result<Record> {
        let Self { server, lease, .. } = &mut self;
        let lease = &*lease;
        let serving = async {
            tokio::select! {
                biased;
                () = stop => {}
                () = dismissal(registry, id, lease) => {}
                exit_report = server.watch() => return Some(exit_report),
            }
            server.stop().await;
            None
        };
        let death = tokio::select! {
            death = serving => death,
            never = renew(registry, id, lease) => match never {},
        };
        let failure =
            death.map(|exit_report| mkml_store::redact(&format!("the {} stage failed: {exit_report}", Stage::Deploy)));
        let leave = |record: &mut Record| {
            let state = if failure.is_some() { Status::Failed } else { Status::Inactive };
            record.drop_leases(|other| other.lock == lease.lock, state);
            record.failure = failure.clone().or(record.failure.take());
        };
        let record = registry.note(id, leave).await?;
        let _ = fs::remove_file(&lease.lock);
        failure.map_or(Ok(record), fail)
    }
}

/// Until the servers that have been dismissed have drained.
pub(crate) async fn await_servers(registry: &Registry, record: &Record) -> Result<()> {
    let start = Instant::now();
    let mut servers = record.servers.clone();
    for lease in &servers {
        tracing::info!("stopping the server that is running at {lease}");
    }
    while let Some(lease) = servers.first() {
        if start.elapsed() > STOP_TIMEOUT {
            return fail(format!("the server at {lease} is still running. End that process, and try again"));
        }
        sleep(POLL_INTERVAL / 5).await;
        servers = registry.get(&record.submission_id).await?.servers;
    }
    Ok(())
}

/// A store that is out of reach dismisses nobody.
async fn dismissal(registry: &Registry, id: &str, lease: &Lease) {
    loop {
        sleep(POLL_INTERVAL).await;
        let Ok(record) = registry.get(id).await else { continue };
        if matches!(record.state(), Status::Inactive | Status::Torndown) {
            return tracing::info!("{id} is {} now, so this server stops", record.state());
        }
        if !record.servers.iter().any(|other| other.lock == lease.lock) {
            return tracing::warn!("its lease has run out, so this server stops");
        }
    }
}

async fn renew(registry: &Registry, id: &str, lease: &Lease) -> std::convert::Infallible {
    let extend =
        |record: &mut Record| record.servers.iter_mut().filter(|own| own.lock == lease.lock).for_each(Lease::renew);
    loop {
        sleep(RENEWAL_INTERVAL).await;
        if let Err(error) = registry.note(id, extend).await {
            tracing::warn!("cannot tell the store that this server still runs: {error}");
        }
    }
}
