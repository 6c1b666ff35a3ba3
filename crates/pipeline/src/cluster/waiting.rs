//! Waits for pods, and gives up at once on those that will never start.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, LogParams};
use kube::{Api, ResourceExt};
use serde_json::Value;

use super::manifests::COMPONENT;
use super::pod::REVISION;
use super::{Cluster, DEPLOYMENT, INFERENCE_SERVICE, JOB, POD, Type};
use crate::{Kind, Result, fail};

const INTERVAL: Duration = Duration::from_millis(500);
const LAST_LINES: usize = 20;
/// `ErrImagePull` is not among them, since the next try may work. It soon turns into one that is.
const HOPELESS: [&str; 7] = [
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
];

impl Cluster {
    pub(super) async fn await_job(&self, uid: &str, timeout: Duration) -> Result<()> {
        let is_complete = async |job: &DynamicObject, _: &[DynamicObject]| match condition(job, "Failed") {
            Some(failed) => fail(format!("the Job failed: {}", reason(failed))),
            None => Ok(job.data["status"]["succeeded"].as_u64() > Some(0)),
        };
        self.await_pods(JOB, &format!(",batch.kubernetes.io/controller-uid={uid}"), timeout, is_complete).await
    }

    /// Until a pod of this revision is ready, and the Service leads to one.
    pub async fn await_ready(&self, timeout: Duration) -> Result<()> {
        let owner = if self.placement.target == Kind::Kserve { INFERENCE_SERVICE } else { DEPLOYMENT };
        let is_ready = async |_: &DynamicObject, pods: &[DynamicObject]| {
            Ok(pods.iter().any(|pod| condition(pod, "Ready").is_some()) && self.is_healthy().await?)
        };
        self.await_pods(
            owner,
            &format!(",{COMPONENT}=server,{REVISION}={}", self.placement.revision),
            timeout,
            is_ready,
        )
        .await
    }

    async fn await_pods(
        &self,
        kind: Type,
        selector: &str,
        timeout: Duration,
        is_done: impl AsyncFn(&DynamicObject, &[DynamicObject]) -> Result<bool>,
    ) -> Result<()> {
        let (start, mut obstacle) = (Instant::now(), String::new());
        loop {
            let Some(owner) = self.list(kind, "").await?.pop() else { return fail(format!("its {} is gone", kind[1])) };
            let mut pods = self.list(POD, selector).await?;
            // Those of an owner that was deleted may not have been collected yet.
            pods.retain(|pod| {
                pod.metadata.deletion_timestamp.is_none() && pod.creation_timestamp() >= owner.creation_timestamp()
            });
            let outcome = is_done(&owner, &pods).await;
            if !matches!(outcome, Ok(true))
                && let Some(failure) = pods.iter().find_map(failure)
            {
                return fail(failure);
            }
            if outcome? {
                return Ok(());
            }
            let newest =
                pods.iter().chain([&owner]).find_map(holding_up).unwrap_or_else(|| "no pod has started".into());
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

    async fn log(&self, pod: Option<&DynamicObject>) -> Option<String> {
        let params = LogParams { tail_lines: Some(LAST_LINES as i64), ..LogParams::default() };
        let (api, name) = (Api::<Pod>::namespaced(self.client.clone(), &self.placement.namespace), pod?.name_any());
        tokio::time::timeout(Duration::from_secs(10), api.logs(&name, &params)).await.ok()?.ok()
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn condition<'a>(object: &'a DynamicObject, name: &str) -> Option<&'a Value> {
    items(&object.data["status"]["conditions"])
        .find(|condition| condition["type"] == name && condition["status"] == "True")
}

fn reason(state: &Value) -> String {
    ["reason", "message"].iter().filter_map(|key| state[key].as_str()).collect::<Vec<_>>().join(": ")
}

fn failure(pod: &DynamicObject) -> Option<String> {
    let status = &pod.data["status"];
    let of_container = |container: &Value| {
        let waiting = Some(&container["state"]["waiting"])
            .filter(|state| HOPELESS.iter().any(|&reason| state["reason"] == reason));
        let ends = ["state", "lastState"].map(|when| &container[when]["terminated"]);
        let crash = ends
            .into_iter()
            .find(|end| container["ready"] != true && end["exitCode"].as_i64().is_some_and(|code| code != 0))
            .map(|end| {
                let lines: Vec<_> = end["message"].as_str().unwrap_or_default().lines().collect();
                let (cause, log) = (
                    end["reason"].as_str().unwrap_or("Error"),
                    lines[lines.len().saturating_sub(LAST_LINES)..].join("\n"),
                );
                format!("{cause}, with exit code {}. Its last lines:\n{log}", end["exitCode"])
            });
        waiting.map(reason).into_iter().chain(crash).reduce(|waiting, crash| format!("{waiting}. {crash}"))
    };
    let evicted = || (status["phase"] == "Failed").then(|| reason(status));
    let cause = items(&status["containerStatuses"]).find_map(of_container).or_else(evicted)?;
    Some(format!("pod {}: {cause}", pod.name_any()))
}

fn holding_up(object: &DynamicObject) -> Option<String> {
    let status = &object.data["status"];
    let waiting = items(&status["containerStatuses"])
        .map(|container| &container["state"]["waiting"])
        .find(|state| state.is_object());
    let unmet = || {
        items(&status["conditions"]).find(|condition| condition["status"] == "False" && condition["reason"].is_string())
    };
    let running = || status["phase"].as_str().map(Into::into);
    let cause = waiting.or_else(|| condition(object, "ReplicaFailure")).or_else(unmet).map(reason).or_else(running)?;
    Some(format!("{} reports {cause}", object.name_any()))
}
