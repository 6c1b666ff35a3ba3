//! Waits for pods, and gives up at once on those that will never start.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, LogParams};
use kube::{Api, ResourceExt};

use super::Cluster;
use super::access::REQUIRE_KEY;
use super::disk::eviction_for_disk;
use super::images::Pulls;
use super::manifests::COMPONENT;
use super::names::{DEPLOYMENT, JOB, POD, Type};
use super::pod::{GRACE_SECONDS, REVISION};
use super::status::{
    LAST_LINES, OwnerStatus, failure, has_ended, is_evicted, is_kept, is_ready, is_scheduled, obstacle,
};
use crate::{Result, cannot, fail};

const INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(60);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(GRACE_SECONDS + 60);

enum Progress {
    Done,
    /// With the reason, unless the pods give it.
    Waiting(Option<String>),
}

/// Whether it comes true in time.
pub(super) async fn within(timeout: Duration, condition: impl AsyncFn() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !condition().await? {
        if start.elapsed() > timeout {
            return Ok(false);
        }
        tokio::time::sleep(INTERVAL).await;
    }
    Ok(true)
}

impl Cluster {
    pub(super) async fn await_job(&self, uid: &str, timeout: Duration) -> Result<()> {
        let progress = async |job: &OwnerStatus, _: &[Pod]| match job.failure() {
            Some(reason) => fail(format!("the Job failed: {reason}")),
            None if job.succeeded > 0 => Ok(Progress::Done),
            None => Ok(Progress::Waiting(None)),
        };
        self.await_pods(JOB, &format!(",batch.kubernetes.io/controller-uid={uid}"), timeout, progress).await
    }

    /// Until the Service leads to a pod of this revision, and to no other, since its proxy picks any that is ready.
    pub async fn await_ready(&self, timeout: Duration) -> Result<()> {
        let progress = async |_: &OwnerStatus, pods: &[Pod]| {
            let earlier = self.earlier_pods().await?;
            if earlier.is_empty() && pods.iter().any(is_ready) {
                return Ok(self.probe().await?.map_or(Progress::Done, |obstacle| Progress::Waiting(Some(obstacle))));
            }
            let Some(old) = earlier.first() else { return Ok(Progress::Waiting(None)) };
            let obstacle = match pods.iter().find(|pod| !is_ready(pod)) {
                Some(pod) if !is_scheduled(pod) && earlier.iter().all(is_kept) => {
                    obstacle(pod).map(|cause| format!("{cause}. With --no-surge, an update needs no spare GPU"))
                }
                None if !pods.is_empty() => Some(format!("the earlier pod {} still serves", old.name_any())),
                _ => None,
            };
            Ok(Progress::Waiting(obstacle))
        };
        self.await_pods(self.workload_type(), &self.servers("="), timeout, progress).await
    }

    /// Whether this revision serves, and no other.
    pub async fn is_rolled_out(&self) -> Result<bool> {
        let pods = self.pods(&self.servers("=")).await?;
        Ok(pods.iter().any(is_ready) && self.earlier_pods().await?.is_empty())
    }

    /// Whether this revision's servers were told that they must have an API key.
    pub async fn requires_key(&self) -> Result<bool> {
        let pods = self.pods(&self.servers("=")).await?;
        let containers = pods.iter().flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers);
        Ok(containers.flat_map(|container| &container.env).flatten().any(|variable| variable.name == REQUIRE_KEY))
    }

    /// Those that requests may yet reach. One that is stopping turns unready some seconds after the Service drops it.
    async fn earlier_pods(&self) -> Result<Vec<Pod>> {
        let mut pods = self.pods(&self.servers("!=")).await?;
        pods.retain(|pod| !has_ended(pod) && (is_kept(pod) || is_ready(pod)));
        Ok(pods)
    }

    /// Selects the servers by how their revision compares with this one.
    fn servers(&self, operator: &str) -> String {
        format!(",{COMPONENT}=server,{REVISION}{operator}{}", self.placement.revision)
    }

    /// Until every pod has been told to stop. An older KServe never tells them.
    pub(super) async fn await_stopping(&self) -> Result<()> {
        let is_stopping = async || Ok(self.pods("").await?.iter().all(|pod| !is_kept(pod) || has_ended(pod)));
        if !within(TIMEOUT, is_stopping).await? {
            return fail("its pods go on running. Tear it down with --keep-weights instead");
        }
        Ok(())
    }

    /// A finalizer may hold an object, and with it the pods, which would crash for ever without their weights.
    pub(super) async fn await_removal(&self, types: &[Type]) -> Result<()> {
        let start = Instant::now();
        // What owns something comes before it. KServe's Deployment is not among the types.
        for &kind in types.iter().chain(&[DEPLOYMENT, POD]) {
            let mut is_announced = false;
            while let Some(object) = self.list_retrying(kind, "").await?.pop() {
                let name = format!("the {} {}", kind[1], object.name_any());
                if start.elapsed() > REMOVAL_TIMEOUT {
                    let finalizers = object.finalizers();
                    return fail(format!(
                        "{name} is still there, with the finalizers {finalizers:?}. The weights stay"
                    ));
                }
                if !std::mem::replace(&mut is_announced, true) {
                    tracing::info!("waiting for {name} to go");
                }
                self.align_mode().await?;
                tokio::time::sleep(INTERVAL).await;
            }
        }
        Ok(())
    }

    async fn await_pods(
        &self,
        kind: Type,
        selector: &str,
        timeout: Duration,
        progress: impl AsyncFn(&OwnerStatus, &[Pod]) -> Result<Progress>,
    ) -> Result<()> {
        let start = Instant::now();
        let mut reported = String::new();
        let mut pulls = Pulls::default();
        let mut earlier_evictions = None;
        loop {
            let Some(owner) = self.list_retrying(kind, "").await?.pop() else {
                return fail(format!("its {} is gone", kind[1]));
            };
            let mut pods = self.pods(selector).await?;
            let evictions = pods.iter().filter(|pod| is_kept(pod)).filter_map(eviction_for_disk);
            let mut evictions: Vec<_> = evictions.collect();
            // A server that was evicted stays listed for long, and its successor may have done well since.
            let earlier = earlier_evictions.get_or_insert_with(|| if kind == JOB { vec![] } else { evictions.clone() });
            evictions.retain(|eviction| !earlier.contains(eviction));
            // Those of a deleted owner may not have been collected yet, and what is evicted is replaced.
            pods.retain(|pod| {
                is_kept(pod)
                    && !is_evicted(pod)
                    && pod.creation_timestamp() >= owner.creation_timestamp()
                    && (kind == JOB || !has_ended(pod))
            });
            let failure = evictions.pop().or_else(|| pods.iter().find_map(failure));
            let failure = failure.or_else(|| pulls.failure(&pods, Instant::now()));
            let status = OwnerStatus::of(&owner);
            let known = match (progress(&status, &pods).await, failure) {
                (Ok(Progress::Done), _) => return Ok(()),
                (_, Some(failure)) => return fail(failure),
                (Ok(Progress::Waiting(known)), None) => known,
                (Err(error), None) => return Err(error),
            };
            let newest = known
                .or_else(|| pods.iter().find_map(obstacle))
                .or_else(|| Some(format!("{} reports {}", owner.name_any(), status.obstacle()?)))
                .unwrap_or_else(|| "no pod has started".into());
            if newest != reported {
                tracing::info!("waiting: {newest}");
                reported = newest;
            }
            if start.elapsed() > timeout {
                let log = self.log(pods.first()).await.filter(|log| !log.is_empty());
                let log = log.map(|log| format!("\nIts last lines:\n{log}")).unwrap_or_default();
                return fail(format!("--timeout's {} s have passed, and {reported}{log}", timeout.as_secs()));
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    pub(super) async fn pods(&self, selector: &str) -> Result<Vec<Pod>> {
        let listed = self.list_retrying(POD, selector).await?;
        listed.into_iter().map(|pod| pod.try_parse().map_err(cannot("read a pod"))).collect()
    }

    /// A short outage of the API server must not cost a Job its work.
    async fn list_retrying(&self, kind: Type, selector: &str) -> Result<Vec<DynamicObject>> {
        let start = Instant::now();
        loop {
            match self.list(kind, selector).await {
                Err(error) if start.elapsed() < TIMEOUT => tracing::warn!("{error}. Trying again"),
                listed => return listed,
            }
            tokio::time::sleep(10 * INTERVAL).await;
        }
    }

    pub(super) async fn log(&self, pod: Option<&Pod>) -> Option<String> {
        let params = LogParams { tail_lines: Some(LAST_LINES as i64), ..LogParams::default() };
        let api = Api::<Pod>::namespaced(self.client.clone(), &self.placement.namespace);
        let name = pod?.name_any();
        tokio::time::timeout(Duration::from_secs(10), api.logs(&name, &params)).await.ok()?.ok()
    }
}
