//! The kinds, labels and annotations of a submission's objects.

use crate::Kind;

/// An `apiVersion` and a `kind`.
pub(super) type Type = [&'static str; 2];
pub(super) const AUTOSCALER: Type = ["autoscaling/v2", "HorizontalPodAutoscaler"];
pub(super) const BUDGET: Type = ["policy/v1", "PodDisruptionBudget"];
pub(super) const CONFIG_MAP: Type = ["v1", "ConfigMap"];
pub(super) const DEPLOYMENT: Type = ["apps/v1", "Deployment"];
pub(super) const INFERENCE_SERVICE: Type = ["serving.kserve.io/v1beta1", "InferenceService"];
pub(super) const JOB: Type = ["batch/v1", "Job"];
pub(super) const POD: Type = ["v1", "Pod"];
pub(super) const SERVICE: Type = ["v1", "Service"];

pub(super) const AUTOSCALER_CLASS: &str = "serving.kserve.io/autoscalerClass";
pub(super) const KSERVE_CONTAINER: &str = "kserve-container";
pub(super) const MODE: &str = "serving.kserve.io/deploymentMode";
pub(super) const PRIVATE: &str = "cluster-local";
pub(super) const RAW_MODE: &str = "RawDeployment";
pub(super) const STOP: &str = "serving.kserve.io/stop";
pub(super) const STRATEGY: &str = "deploymentStrategy";
pub(super) const VISIBILITY: &str = "networking.kserve.io/visibility";

/// KServe makes one DNS label of a Service's name and its namespace.
pub(super) const MAX_LABEL_BYTES: usize = 63;

pub(super) fn service_name(id: &str, target: Kind) -> String {
    if target == Kind::Kserve { format!("{id}-predictor") } else { id.into() }
}
