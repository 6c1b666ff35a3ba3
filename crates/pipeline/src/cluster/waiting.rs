//! Waits for pods, and gives up at once on those that will never start.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, LogParams};
use kube::{Api, ResourceExt};

use super::manifests::COMPONENT;
use super::pod::REVISION;
use super::status::{LAST_LINES, condition, failure, has_ended, holding_up, is_kept, reason};
use super::{Cluster, DEPLOYMENT, INFERENCE_SERVICE, JOB, POD, Type};
use crate::{Kind, Result, fail};

const INTERVAL: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(60);

enum Progress {
    Done,
    /// With the reason, unless the pods give it.
    Waiting(Option<String>),
}

impl Cluster {
    pub(super) async fn await_job(&self, uid: &str, timeout: Duration) -> Result<()> {
        let progress = async |job: &DynamicObject, _: &[DynamicObject]| match condition(job, "Failed") {
            Some(failed) => fail(format!("the Job failed: {}", reason(failed))),
            None if job.data["status"]["succeeded"].as_u64() > Some(0) => Ok(Progress::Done),
            None => Ok(Progress::Waiting(None)),
        };
        self.await_pods(JOB, &format!(",batch.kubernetes.io/controller-uid={uid}"), timeout, progress).await
    }

    /// Until a pod of this revision is ready, and the Service leads to one.
    pub async fn await_ready(&self, timeout: Duration) -> Result<()> {
        let owner = if self.placement.target == Kind::Kserve { INFERENCE_SERVICE } else { DEPLOYMENT };
        let progress = async |_: &DynamicObject, pods: &[DynamicObject]| {
            if !pods.iter().any(|pod| condition(pod, "Ready").is_some()) {
                return Ok(Progress::Waiting(None));
            }
            Ok(self.probe().await?.map_or(Progress::Done, |obstacle| Progress::Waiting(Some(obstacle))))
        };
        let selector = format!(",{COMPONENT}=server,{REVISION}={}", self.placement.revision);
        self.await_pods(owner, &selector, timeout, progress).await
    }

    /// Until every pod has been told to stop. An older KServe never tells them.
    pub(super) async fn await_stopping(&self) -> Result<()> {
        let start = Instant::now();
        while self.list(POD, "").await?.iter().any(|pod| is_kept(pod) && !has_ended(pod)) {
            if start.elapsed() > PATIENCE {
                return fail("its pods go on running. Tear it down with --keep-weights instead");
            }
            tokio::time::sleep(INTERVAL).await;
        }
        Ok(())
    }

    async fn await_pods(
        &self,
        kind: Type,
        selector: &str,
        timeout: Duration,
        progress: impl AsyncFn(&DynamicObject, &[DynamicObject]) -> Result<Progress>,
    ) -> Result<()> {
        let (start, mut obstacle) = (Instant::now(), String::new());
        loop {
            let Some(owner) = self.list_patiently(kind, "").await?.pop() else {
                return fail(format!("its {} is gone", kind[1]));
            };
            let mut pods = self.list_patiently(POD, selector).await?;
            // Those of a deleted owner may not have been collected yet, and an evicted server is replaced.
            pods.retain(|pod| {
                is_kept(pod)
                    && pod.creation_timestamp() >= owner.creation_timestamp()
                    && (kind == JOB || !has_ended(pod))
            });
            let known = match (progress(&owner, &pods).await, pods.iter().find_map(failure)) {
                (Ok(Progress::Done), _) => return Ok(()),
                (_, Some(failure)) => return fail(failure),
                (Ok(Progress::Waiting(known)), None) => known,
                (Err(error), None) => return Err(error),
            };
            let newest = known
                .or_else(|| pods.iter().chain([&owner]).find_map(holding_up))
                .unwrap_or_else(|| "no pod has started".into());
            if newest != obstacle {
                tracing::info!("waiting: {newest}");
                obstacle = newest;
            }
            if start.elapsed() > timeout {
                let log = self.log(pods.first()).await.filter(|log| !log.is_empty());
                let log = log.map(|log| format!("\nIts last lines:\n{log}")).unwrap_or_default();
                return fail(format!("--timeout's {} s have passed, and {obstacle}{log}", timeout.as_secs()));
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// A short outage of the API server must not cost a Job its work.
    async fn list_patiently(&self, kind: Type, selector: &str) -> Result<Vec<DynamicObject>> {
        let start = Instant::now();
        loop {
            match self.list(kind, selector).await {
                Err(error) if start.elapsed() < PATIENCE => tracing::warn!("{error}. Trying again"),
                listed => return listed,
            }
            tokio::time::sleep(10 * INTERVAL).await;
        }
    }

    async fn log(&self, pod: Option<&DynamicObject>) -> Option<String> {
        let params = LogParams { tail_lines: Some(LAST_LINES as i64), ..LogParams::default() };
        let (api, name) = (Api::<Pod>::namespaced(self.client.clone(), &self.placement.namespace), pod?.name_any());
        tokio::time::timeout(Duration::from_secs(10), api.logs(&name, &params)).await.ok()?.ok()
    }
}
