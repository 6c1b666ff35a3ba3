//! What KServe needs beyond an apply.
//!
//! Up to 0.15 the mode without Knative is `RawDeployment`. Later releases take that name for a new service, but write
//! `Standard` in its status, and 0.16 then rejects every update whose annotation differs from the status, even its
//! own removal of the finalizer. So a service is created with the old name, and from then on has the status's.

use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::Cluster;
use super::names::{DEPLOYMENT, INFERENCE_SERVICE, MODE, PRIVATE, STRATEGY, Type, VISIBILITY, service_name};
use super::objects::remove;
use super::waiting::within;
use crate::{Kind, Result, fail};

/// For the controller to look at a change.
const TIMEOUT: Duration = Duration::from_secs(15);
const CONTROLLER: &str = "kserve-controller-manager";
const HTTP_ROUTE: Type = ["gateway.networking.k8s.io/v1", "HTTPRoute"];
const INGRESS: Type = ["networking.k8s.io/v1", "Ingress"];

fn mode(service: &DynamicObject) -> Option<&str> {
    service.data["status"]["deploymentMode"].as_str().filter(|mode| !mode.is_empty())
}

/// From a tag such as `v0.15.2`.
fn release_of(image: &str) -> Option<[u32; 3]> {
    let (_, tag) = image.split('@').next()?.rsplit_once(":v")?;
    let mut numbers = tag.split(['.', '-']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

fn is_private(object: &DynamicObject) -> bool {
    object.labels().get(VISIBILITY).is_some_and(|visibility| visibility == PRIVATE)
}

/// Makes `wanted` what KServe's webhook accepts in place of `live`.
pub(super) fn adapt(wanted: &mut Value, live: Option<&DynamicObject>) {
    match live.and_then(mode) {
        Some(mode) => wanted["metadata"]["annotations"][MODE] = mode.into(),
        // 0.16 takes the old name for Knative's mode when it validates, and that has no strategy.
        None => remove(wanted, "/spec/predictor", STRATEGY),
    }
}

impl Cluster {
    pub(super) async fn deploy_inference_service(&self, wanted: &Value) -> Result<()> {
        let applied = self.apply(INFERENCE_SERVICE, wanted, false).await?;
        if mode(&applied).is_none() {
            let has_mode = async || Ok(self.own(INFERENCE_SERVICE).await?.as_ref().and_then(mode).is_some());
            if !within(TIMEOUT, has_mode).await? {
                tracing::warn!("KServe has not taken it up yet. Check that its controller runs, at 0.15 or later");
                return Ok(());
            }
            self.apply(INFERENCE_SERVICE, wanted, false).await?;
        }
        // Every time, since an earlier run may have set the label and got no further.
        if is_private(&applied) {
            self.withdraw_routes(&applied).await?;
        }
        Ok(())
    }

    /// Only a role that may read KServe's controller can tell its release.
    pub(super) async fn check_takes_autoscaler(&self) -> Result<()> {
        let controller = Api::<Deployment>::namespaced(self.client.clone(), "kserve").get(CONTROLLER).await.ok();
        let containers = controller.and_then(|found| found.spec?.template.spec).map(|pod| pod.containers);
        let manager = containers.into_iter().flatten().find(|container| container.name == "manager");
        match manager.and_then(|manager| release_of(&manager.image?)) {
            Some(release) if release >= [0, 15, 1] => {}
            Some([major, minor, patch]) => {
                return fail(format!(
                    "--max-replicas needs KServe 0.15.1 or later, and this is {major}.{minor}.{patch}"
                ));
            }
            None => {
                tracing::info!("--max-replicas needs KServe 0.15.1 or later, and this cluster's release is unknown")
            }
        }
        Ok(())
    }

    /// Mends a service that was created by other means, or whose creator did not live to see its status.
    pub(super) async fn align_mode(&self) -> Result<()> {
        if self.placement.target != Kind::Kserve {
            return Ok(());
        }
        let Some(live) = self.own(INFERENCE_SERVICE).await? else { return Ok(()) };
        match mode(&live) {
            Some(mode) if live.annotations().get(MODE).is_some_and(|own| own != mode) => {
                self.patch(INFERENCE_SERVICE, json!({ "metadata": { "annotations": { MODE: mode } } })).await
            }
            _ => Ok(()),
        }
    }

    /// The label only keeps KServe from making routes. It leaves those that it has made.
    async fn withdraw_routes(&self, service: &DynamicObject) -> Result<()> {
        // Until it has seen the label, it would make them again.
        within(TIMEOUT, async || Ok(self.list(DEPLOYMENT, "").await?.iter().all(is_private))).await?;
        let predictor = service_name(&self.id, Kind::Kserve);
        for (kind, name) in [(INGRESS, &self.id), (HTTP_ROUTE, &self.id), (HTTP_ROUTE, &predictor)] {
            let withdrawal = async {
                let Some(route) = self.get(kind, name).await? else { return Ok(()) };
                if route.owner_references().iter().any(|owner| Some(&owner.uid) == service.metadata.uid.as_ref()) {
                    self.delete_object(kind, &route).await?;
                    tracing::warn!("the {} {name} is removed, so it is private now. --expose restores it", kind[1]);
                }
                Result::Ok(())
            };
            if let Err(error) = withdrawal.await {
                tracing::warn!("if there is a {} {name}, it stays exposed until that is deleted: {error}", kind[1]);
            }
        }
        Ok(())
    }
}
