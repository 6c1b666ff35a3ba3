//! The cluster targets: applies a submission's objects, and removes them.

mod connection;
mod manifests;
mod pod;
mod status;
mod tunnel;
mod waiting;

use std::time::Duration;

use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, Preconditions,
};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

pub use self::manifests::Manifests;
use self::manifests::{MANAGER, STOP_ANNOTATION, labels};
pub(crate) use self::tunnel::Tunnel;
use crate::record::Placement;
use crate::{Error, Kind, Result, cannot, fail};

/// An `apiVersion` and a `kind`.
type Type = [&'static str; 2];

const AUTOSCALER: Type = ["autoscaling/v2", "HorizontalPodAutoscaler"];
const CONFIG_MAP: Type = ["v1", "ConfigMap"];
const DEPLOYMENT: Type = ["apps/v1", "Deployment"];
const INFERENCE_SERVICE: Type = ["serving.kserve.io/v1beta1", "InferenceService"];
const JOB: Type = ["batch/v1", "Job"];
const POD: Type = ["v1", "Pod"];
const SERVICE: Type = ["v1", "Service"];

/// One submission's share of a cluster.
pub(crate) struct Cluster {
    client: Client,
    /// Never retries, so that the checks see what a pod answered.
    proxy: Client,
    id: String,
    pub placement: Placement,
}

impl Cluster {
    /// Has the server check every object, and changes nothing.
    pub async fn validate(&self, manifests: &Manifests) -> Result<()> {
        for (kind, object) in &manifests.service {
            self.apply(*kind, object, true).await?;
        }
        Ok(())
    }

    /// Whether deploying would change nothing.
    pub async fn has_applied(&self, manifests: &Manifests) -> Result<bool> {
        let content = |object: &DynamicObject| ["spec", "data"].map(|key| object.data[key].clone());
        for &kind in self.types() {
            let wanted = match manifests.of(kind) {
                Some(object) => Some(self.apply(kind, object, true).await?),
                None => None,
            };
            if self.list(kind, "").await?.first().map(content) != wanted.as_ref().map(content) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn deploy(&self, manifests: &Manifests) -> Result<()> {
        for (kind, object) in &manifests.service {
            let applied = self.apply(*kind, object, false).await?;
            // An autoscaler's Deployment states no count, and never leaves zero unaided.
            if applied.data["spec"]["replicas"] == 0 {
                self.patch(*kind, json!({ "spec": { "replicas": 1 } })).await?;
            }
        }
        for &kind in self.types().iter().filter(|&&kind| manifests.of(kind).is_none()) {
            self.delete(kind).await?;
        }
        Ok(())
    }

    pub async fn quantize(&self, manifests: &Manifests, timeout: Duration) -> Result<()> {
        let Some(job) = &manifests.job else { return Ok(()) };
        // An interrupted run's Job is waited for, unless it has ended or was asked for something else.
        let revision = &self.placement.revision;
        let is_stale = |job: &DynamicObject| {
            job.labels().get(pod::REVISION) != Some(revision) || job.data["status"]["active"].is_null()
        };
        if self.list(JOB, "").await?.iter().any(is_stale) {
            self.delete(JOB).await?;
        }
        let uid = self.apply(JOB, job, false).await?.uid().unwrap_or_default();
        self.await_job(&uid, timeout).await?;
        self.delete(JOB).await
    }

    pub async fn scale_to_zero(&self) -> Result<()> {
        let (kind, change) = match self.placement.target {
            Kind::Kserve => (INFERENCE_SERVICE, json!({ "metadata": { "annotations": { STOP_ANNOTATION: "true" } } })),
            _ => (DEPLOYMENT, json!({ "spec": { "replicas": 0 } })),
        };
        self.patch(kind, change).await?;
        self.await_stopping().await
    }

    /// Kubernetes then removes what these own.
    pub async fn remove(&self) -> Result<()> {
        for &kind in self.types() {
            self.delete(kind).await?;
        }
        Ok(())
    }

    fn types(&self) -> &'static [Type] {
        match self.placement.target {
            Kind::Kserve => &[INFERENCE_SERVICE, JOB, CONFIG_MAP],
            _ => &[AUTOSCALER, DEPLOYMENT, SERVICE, JOB, CONFIG_MAP],
        }
    }

    fn api(&self, [api_version, kind]: Type) -> Api<DynamicObject> {
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Api::namespaced_with(self.client.clone(), &self.placement.namespace, &resource)
    }

    /// Only what carries our labels and this submission's. `more` is empty, or further terms after a comma.
    async fn list(&self, kind: Type, more: &str) -> Result<Vec<DynamicObject>> {
        let selector = labels(&self.id).map(|(name, value)| format!("{name}={value}")).join(",") + more;
        match self.api(kind).list(&ListParams::default().labels(&selector)).await {
            // The cluster has no such type.
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
            found => Ok(found.map_err(refused("list", kind))?.items),
        }
    }

    async fn apply(&self, kind: Type, object: &Value, dry_run: bool) -> Result<DynamicObject> {
        let (api, name) = (self.api(kind), object["metadata"]["name"].as_str().unwrap_or_default());
        let is_ours = |there: &DynamicObject| {
            labels(&self.id).iter().all(|&(name, value)| there.labels().get(name).is_some_and(|own| own == value))
        };
        match api.get(name).await {
            Ok(there) if !is_ours(&there) => {
                return fail(format!("{} {name} exists, and is not ours. Choose another --id", kind[1]));
            }
            Err(error) if !matches!(&error, kube::Error::Api(status) if status.code == 404) => {
                return Err(refused("read", kind)(error));
            }
            _ => {}
        }
        let params = PatchParams { dry_run, ..PatchParams::apply(MANAGER).force().validation_strict() };
        api.patch(name, &params, &Patch::Apply(object)).await.map_err(refused("apply", kind))
    }

    async fn patch(&self, kind: Type, change: Value) -> Result<()> {
        for object in self.list(kind, "").await? {
            let (api, params) = (self.api(kind), PatchParams::default());
            api.patch(&object.name_any(), &params, &Patch::Merge(&change)).await.map_err(refused("change", kind))?;
        }
        Ok(())
    }

    async fn delete(&self, kind: Type) -> Result<()> {
        for object in self.list(kind, "").await? {
            let params =
                DeleteParams::background().preconditions(Preconditions { uid: object.uid(), resource_version: None });
            self.api(kind).delete_opt(&object.name_any(), &params).await.map_err(refused("delete", kind))?;
        }
        Ok(())
    }
}

fn refused(action: &str, kind: Type) -> impl FnOnce(kube::Error) -> Error {
    move |error| {
        let cause = match error {
            kube::Error::Api(status) if kind == INFERENCE_SERVICE && status.code == 404 && status.details.is_none() => {
                "KServe is not installed. Use --target kubernetes".into()
            }
            kube::Error::Api(status) => status.message,
            other => format!("{other}. Check that the cluster is up, with kubectl"),
        };
        cannot(format_args!("{action} the {}", kind[1]))(cause)
    }
}
