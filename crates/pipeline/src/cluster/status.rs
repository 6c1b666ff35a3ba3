//! Reads what Kubernetes reports of pods, and of the objects that own them.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, Pod, PodCondition};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;

pub(super) const LAST_LINES: usize = 20;
const HOPELESS: [&str; 6] = [
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "InvalidImageName",
    "RunContainerError",
];

/// What the statuses of a Job, a Deployment and an InferenceService have in common.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct OwnerStatus {
    /// Every kind of condition has a pod's keys.
    conditions: Vec<PodCondition>,
    /// How many of a Job's pods have succeeded.
    pub succeeded: u32,
    /// How many of a Job's pods are running or pending.
    pub active: u32,
}

impl OwnerStatus {
    pub fn of(owner: &DynamicObject) -> Self {
        Self::deserialize(&owner.data["status"]).unwrap_or_default()
    }

    pub fn failure(&self) -> Option<String> {
        holding(&self.conditions, "Failed").map(condition_reason)
    }

    pub fn obstacle(&self) -> Option<String> {
        holding(&self.conditions, "ReplicaFailure").or_else(|| unmet(&self.conditions)).map(condition_reason)
    }
}

pub(super) fn is_kept(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
}

pub(super) fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), Some("Failed" | "Succeeded"))
}

pub(super) fn is_ready(pod: &Pod) -> bool {
    holding(conditions(pod), "Ready").is_some()
}

pub(super) fn is_scheduled(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some())
}

/// By a drain, a preemption or a node's shortage, and not through a fault of its own.
pub(super) fn is_evicted(pod: &Pod) -> bool {
    holding(conditions(pod), "DisruptionTarget").is_some()
}

pub(super) fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses])
        .flatten()
        .flatten()
}

pub(super) fn waiting(container: &ContainerStatus) -> Option<&ContainerStateWaiting> {
    container.state.as_ref()?.waiting.as_ref()
}

pub(super) fn waiting_reason(state: &ContainerStateWaiting) -> String {
    joined([&state.reason, &state.message])
}

/// Why a pod will never serve.
pub(super) fn failure(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let of_pod = || (phase(pod) == Some("Failed")).then(|| joined([&status.reason, &status.message]));
    let cause = containers(pod).find_map(container_failure).or_else(of_pod)?;
    Some(format!("pod {}: {cause}", pod.name_any()))
}

/// Why a pod does not serve yet.
pub(super) fn obstacle(pod: &Pod) -> Option<String> {
    let cause = containers(pod).find_map(waiting).map(waiting_reason);
    let cause =
        cause.or_else(|| unmet(conditions(pod)).map(condition_reason)).or_else(|| phase(pod).map(Into::into))?;
    Some(format!("{} reports {cause}", pod.name_any()))
}

fn container_failure(container: &ContainerStatus) -> Option<String> {
    let hopeless = waiting(container).filter(|state| state.reason.as_deref().is_some_and(|it| HOPELESS.contains(&it)));
    let mut ends = [&container.state, &container.last_state].into_iter().flatten().flat_map(|state| &state.terminated);
    let crash = ends.find(|end| !container.ready && end.exit_code != 0).map(crash_report);
    hopeless.map(waiting_reason).into_iter().chain(crash).reduce(|waiting, crash| format!("{waiting}. {crash}"))
}

fn crash_report(end: &ContainerStateTerminated) -> String {
    let cause = end.reason.as_deref().unwrap_or("Error");
    let lines: Vec<_> = end.message.as_deref().unwrap_or_default().lines().collect();
    let log = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
    format!("{cause}, with exit code {}. Its last lines:\n{log}", end.exit_code)
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

fn conditions(pod: &Pod) -> &[PodCondition] {
    pod.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default()
}

fn holding<'a>(conditions: &'a [PodCondition], name: &str) -> Option<&'a PodCondition> {
    conditions.iter().find(|condition| condition.type_ == name && condition.status == "True")
}

fn unmet(conditions: &[PodCondition]) -> Option<&PodCondition> {
    conditions.iter().find(|condition| condition.status == "False" && condition.reason.is_some())
}

fn condition_reason(condition: &PodCondition) -> String {
    joined([&condition.reason, &condition.message])
}

fn joined(parts: [&Option<String>; 2]) -> String {
    parts.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join(": ")
}
