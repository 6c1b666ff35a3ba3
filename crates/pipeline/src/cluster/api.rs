//! Requests to the API server, each confined to what carries this submission's labels.

use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, Preconditions,
};
use kube::{Api, ResourceExt};
use serde_json::Value;

use super::manifests::{MANAGER, labels};
use super::names::{BUDGET, INFERENCE_SERVICE, Type};
use super::{Cluster, kserve};
use crate::{Error, Result, cannot, fail};

impl Cluster {
    fn api(&self, [api_version, kind]: Type) -> Api<DynamicObject> {
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        Api::namespaced_with(self.client.clone(), &self.placement.namespace, &resource)
    }

    /// The types of its objects, in the order in which they are applied.
    ///
    /// A role that was written for mkml 0.1 has no say over disruption budgets, and must go on working.
    pub(super) async fn permitted_types(&self) -> Vec<Type> {
        let listed = self.api(BUDGET).list(&ListParams::default().limit(1)).await;
        let is_forbidden = listed.is_err_and(|error| has_code(&error, 403));
        self.types().into_iter().filter(|&kind| kind != BUDGET || !is_forbidden).collect()
    }

    /// Whoever it belongs to.
    pub(super) async fn get(&self, kind: Type, name: &str) -> Result<Option<DynamicObject>> {
        match self.api(kind).get(name).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            found => found.map(Some).map_err(refused("read", kind)),
        }
    }

    /// `more` is empty, or further terms of the selector after a comma.
    pub(super) async fn list(&self, kind: Type, more: &str) -> Result<Vec<DynamicObject>> {
        let selector = labels(&self.id).map(|(name, value)| format!("{name}={value}")).join(",") + more;
        match self.api(kind).list(&ListParams::default().labels(&selector)).await {
            // The cluster has no such type.
            Err(error) if has_code(&error, 404) => Ok(Vec::new()),
            found => Ok(found.map_err(refused("list", kind))?.items),
        }
    }

    /// The one that mkml applied. What KServe makes of it has the same labels.
    pub(super) async fn own(&self, kind: Type) -> Result<Option<DynamicObject>> {
        let is_kserves =
            |object: &DynamicObject| object.owner_references().iter().any(|owner| owner.kind == INFERENCE_SERVICE[1]);
        Ok(self.list(kind, "").await?.into_iter().find(|object| !is_kserves(object)))
    }

    pub(super) async fn apply(&self, kind: Type, object: &Value, dry_run: bool) -> Result<DynamicObject> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let live = self.get(kind, name).await?;
        let is_ours = |live: &DynamicObject| {
            labels(&self.id).iter().all(|&(name, value)| live.labels().get(name).is_some_and(|own| own == value))
        };
        if live.as_ref().is_some_and(|live| !is_ours(live)) {
            return fail(format!("{} {name} exists, and is not ours. Choose another --id", kind[1]));
        }
        let mut object = object.clone();
        if kind == INFERENCE_SERVICE {
            kserve::adapt(&mut object, live.as_ref());
        }
        let params = PatchParams { dry_run, ..PatchParams::apply(MANAGER).force().validation_strict() };
        self.api(kind).patch(name, &params, &Patch::Apply(object)).await.map_err(refused("apply", kind))
    }

    pub(super) async fn patch(&self, kind: Type, change: Value) -> Result<()> {
        let Some(object) = self.own(kind).await? else { return Ok(()) };
        match self.api(kind).patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(&change)).await {
            Err(error) if has_code(&error, 404) => Ok(()),
            patched => patched.map(drop).map_err(refused("change", kind)),
        }
    }

    pub(super) async fn delete(&self, kind: Type) -> Result<()> {
        let Some(object) = self.own(kind).await? else { return Ok(()) };
        self.delete_object(kind, &object).await
    }

    pub(super) async fn delete_object(&self, kind: Type, object: &DynamicObject) -> Result<()> {
        let params =
            DeleteParams::background().preconditions(Preconditions { uid: object.uid(), resource_version: None });
        self.api(kind).delete_opt(&object.name_any(), &params).await.map(drop).map_err(refused("delete", kind))
    }
}

fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

pub(super) fn refused(action: &str, kind: Type) -> impl FnOnce(kube::Error) -> Error {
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
