//! The cluster targets: applies a submission's objects, and removes them.

mod manifests;
mod pod;
mod tunnel;
mod waiting;

use std::time::Duration;

use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, Preconditions,
};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use serde_json::{Value, json};

pub use self::manifests::Manifests;
use self::manifests::{MANAGER, STOP_ANNOTATION, labels};
pub(crate) use self::tunnel::Tunnel;
use crate::record::Placement;
use crate::{Error, Kind, Result, Target, cannot, fail};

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
    id: String,
    pub placement: Placement,
}

impl Cluster {
    pub async fn chosen(id: &str, target: &Target, manifests: &Manifests) -> Result<Self> {
        let context = target.pod.context.clone().or_else(|| Kubeconfig::read().ok()?.current_context);
        let client = connect(context.clone()).await?;
        let namespace = target.pod.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
        let url = format!("http://{}.{namespace}.svc", service_name(id, target.kind));
        let placement =
            Placement { target: target.kind, context, namespace, url, revision: manifests.revision.clone() };
        Ok(Self { client, id: id.into(), placement })
    }

    /// By the recorded context, whichever is current now.
    pub async fn holding(id: &str, placement: &Placement) -> Result<Self> {
        Ok(Self { client: connect(placement.context.clone()).await?, id: id.into(), placement: placement.clone() })
    }

    /// Has the server check every object, and changes nothing.
    pub async fn validate(&self, manifests: &Manifests) -> Result<()> {
        for (kind, object) in &manifests.service {
            self.apply(*kind, object, true).await?;
        }
        Ok(())
    }

    pub async fn deploy(&self, manifests: &Manifests) -> Result<()> {
        for (kind, object) in &manifests.service {
            let applied = self.apply(*kind, object, false).await?;
            // An autoscaler's Deployment states no count, and never leaves zero unaided.
            if applied.data["spec"]["replicas"] == 0 {
                self.patch(*kind, json!({ "spec": { "replicas": 1 } })).await?;
            }
        }
        let is_unused = |kind: &&Type| manifests.service.iter().all(|(used, _)| used != *kind);
        for &kind in self.types().iter().filter(is_unused) {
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
        match self.placement.target {
            Kind::Kserve => {
                self.patch(INFERENCE_SERVICE, json!({ "metadata": { "annotations": { STOP_ANNOTATION: "true" } } }))
                    .await
            }
            _ => self.patch(DEPLOYMENT, json!({ "spec": { "replicas": 0 } })).await,
        }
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

fn service_name(id: &str, target: Kind) -> String {
    if target == Kind::Kserve { format!("{id}-predictor") } else { id.into() }
}

async fn connect(context: Option<String>) -> Result<Client> {
    let action = "find a cluster (set KUBECONFIG, or --context)";
    let config = match context {
        None => Config::incluster().map_err(cannot(action))?,
        // The parser's own error would quote the file, credentials and all.
        context => match Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await {
            Err(kube::config::KubeconfigError::Parse(_)) => return fail("the kubeconfig is not valid YAML"),
            config => config.map_err(cannot(action))?,
        },
    };
    Client::try_from(config).map_err(cannot(action))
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
