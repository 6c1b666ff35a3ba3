//! A service's objects as JSON, whether they are wanted or were found on the cluster.

use serde_json::Value;

use super::names::{DEPLOYMENT, INFERENCE_SERVICE, Type};

/// At most one of each type.
pub(crate) struct Objects(pub(crate) Vec<Value>);

impl Objects {
    pub(super) fn of(&self, kind: Type) -> Option<&Value> {
        self.0.iter().find(|object| object["kind"] == kind[1])
    }

    pub(super) fn workload(&self) -> Option<&Value> {
        self.0.iter().find(|object| is_workload(object))
    }
}

/// Whether it makes the servers' pods.
pub(super) fn is_workload(object: &Value) -> bool {
    object["kind"] == DEPLOYMENT[1] || object["kind"] == INFERENCE_SERVICE[1]
}

/// Of a Job, a Deployment or an InferenceService.
pub(super) fn pod_spec(object: &Value) -> &Value {
    if object["kind"] == INFERENCE_SERVICE[1] {
        &object["spec"]["predictor"]
    } else {
        &object["spec"]["template"]["spec"]
    }
}

/// Where such an object has its pods' labels, as a JSON pointer.
pub(super) fn pod_labels(object: &Value) -> &'static str {
    if object["kind"] == INFERENCE_SERVICE[1] { "/spec/predictor/labels" } else { "/spec/template/metadata/labels" }
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn remove(object: &mut Value, parent: &str, key: &str) {
    if let Some(Value::Object(fields)) = object.pointer_mut(parent) {
        fields.remove(key);
    }
}
