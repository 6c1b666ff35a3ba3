//! Applies a submission's objects, and removes them.

use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::manifests::Manifests;
use super::names::{AUTOSCALER, BUDGET, CONFIG_MAP, DEPLOYMENT, INFERENCE_SERVICE, JOB, SERVICE, STOP, STRATEGY, Type};
use super::objects::Objects;
use super::status::OwnerStatus;
use super::{Cluster, pod};
use crate::{Kind, Result, fail};

impl Cluster {
    /// Has the server check every object, and changes nothing.
    pub async fn validate(&self, manifests: &Manifests) -> Result<()> {
        let types = self.permitted_types().await;
        if manifests.service.of(BUDGET).is_some() && !types.contains(&BUDGET) {
            tracing::warn!("it gets no disruption budget, since mkml's role does not cover poddisruptionbudgets");
        }
        if self.placement.target == Kind::Kserve && manifests.service.of(AUTOSCALER).is_some() {
            self.check_takes_autoscaler().await?;
        }
        for kind in types {
            if let Some(object) = self.wanted(&manifests.service, kind).await? {
                self.apply(kind, &object, true).await?;
            }
        }
        Ok(())
    }

    /// Whether deploying would change nothing.
    pub async fn has_applied(&self, manifests: &Manifests) -> Result<bool> {
        for kind in self.permitted_types().await {
            let wanted = match self.wanted(&manifests.service, kind).await? {
                Some(object) => Some(self.apply(kind, &object, true).await?),
                None => None,
            };
            let content = |object: DynamicObject| content(kind, &object);
            if self.own(kind).await?.map(content) != wanted.map(content) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn deploy(&self, manifests: &Manifests) -> Result<()> {
        self.converge(&manifests.service).await
    }

    /// What is applied now, unless that makes no pods.
    pub async fn snapshot(&self) -> Result<Option<Objects>> {
        let mut objects = Objects(Vec::new());
        for kind in self.permitted_types().await.into_iter().filter(|&kind| kind != JOB) {
            objects.0.extend(self.own(kind).await?.map(|live| content(kind, &live)));
        }
        Ok(objects.workload().is_some().then_some(objects))
    }

    /// Goes back to a snapshot.
    pub async fn restore(&self, mut objects: Objects) -> Result<()> {
        let kind = self.workload_type();
        let live = self.own(kind).await?.map(|live| live.data).unwrap_or_default();
        if let Some(workload) = objects.0.iter_mut().find(|object| object["kind"] == kind[1]) {
            // The way back is by the update's strategy, or a failed pod would keep the only GPU from its replacement.
            for (parent, key) in [("/spec", "strategy"), ("/spec/predictor", STRATEGY)] {
                let strategy = live.pointer(parent).and_then(|parent| parent.get(key));
                if let Some((parent, strategy)) = workload.pointer_mut(parent).zip(strategy) {
                    parent[key] = strategy.clone();
                }
            }
        }
        self.converge(&objects).await
    }

    async fn converge(&self, objects: &Objects) -> Result<()> {
        let types = self.permitted_types().await;
        // First, so that a departing autoscaler does not overrule the new count.
        for &kind in types.iter().filter(|&&kind| objects.of(kind).is_none()) {
            self.delete(kind).await?;
        }
        for kind in types {
            match self.wanted(objects, kind).await? {
                Some(object) if kind == INFERENCE_SERVICE => self.deploy_inference_service(&object).await?,
                Some(object) => drop(self.apply(kind, &object, false).await?),
                None => {}
            }
        }
        Ok(())
    }

    /// An autoscaled Deployment is given the count that it has. Left out of an apply, that would fall back to 1.
    async fn wanted(&self, objects: &Objects, kind: Type) -> Result<Option<Value>> {
        let Some(mut object) = objects.of(kind).cloned() else { return Ok(None) };
        if let Some(autoscaler) = objects.of(AUTOSCALER).filter(|_| kind == DEPLOYMENT) {
            let fewest = autoscaler["spec"]["minReplicas"].as_u64().unwrap_or(1);
            let live = self.own(DEPLOYMENT).await?.and_then(|live| live.data["spec"]["replicas"].as_u64());
            object["spec"]["replicas"] = live.unwrap_or(0).max(fewest).into();
        }
        Ok(Some(object))
    }

    pub async fn quantize(&self, manifests: &Manifests, timeout: Duration) -> Result<()> {
        let Some(job) = &manifests.job else { return Ok(()) };
        self.complete_job(&manifests.job_disk.reserve(job), timeout).await?;
        self.delete(JOB).await
    }

    /// The `eval` stage, where no Job that quantized has done it.
    pub async fn evaluate(&self, manifests: &Manifests, timeout: Duration) -> Result<()> {
        let Some(job) = &manifests.eval_job else {
            return fail("pods cannot read a store that is a folder. Use --store s3://…");
        };
        // An interrupted run's may have been asked something else.
        self.delete(JOB).await?;
        let outcome = self.complete_job(&manifests.job_disk.reserve(job), timeout).await;
        self.delete(JOB).await.and(outcome)
    }

    pub async fn complete_job(&self, job: &Value, timeout: Duration) -> Result<()> {
        // An interrupted run's Job is waited for, unless it has ended or was asked for something else.
        let revision = &self.placement.revision;
        let is_under_way =
            |job: &DynamicObject| job.labels().get(pod::REVISION) == Some(revision) && OwnerStatus::of(job).active > 0;
        let job = match self.own(JOB).await?.filter(is_under_way) {
            Some(job) => job,
            None => {
                self.delete(JOB).await?;
                self.apply(JOB, job, false).await?
            }
        };
        let uid = job.uid().unwrap_or_default();
        self.await_job(&uid, timeout).await
    }

    pub async fn scale_to_zero(&self) -> Result<()> {
        self.align_mode().await?;
        let change = match self.placement.target {
            Kind::Kserve => json!({ "metadata": { "annotations": { STOP: "true" } } }),
            _ => json!({ "spec": { "replicas": 0 } }),
        };
        self.patch(self.workload_type(), change).await?;
        self.await_stopping().await
    }

    /// Returns once they are gone, and their pods too.
    pub async fn remove(&self) -> Result<()> {
        let types = self.permitted_types().await;
        self.align_mode().await?;
        for &kind in types.iter().rev() {
            self.delete(kind).await?;
        }
        self.await_removal(&types).await
    }

    pub fn types(&self) -> Vec<Type> {
        match self.placement.target {
            Kind::Kserve => vec![CONFIG_MAP, JOB, INFERENCE_SERVICE, AUTOSCALER, BUDGET],
            _ => vec![CONFIG_MAP, JOB, DEPLOYMENT, SERVICE, AUTOSCALER, BUDGET],
        }
    }

    pub fn workload_type(&self) -> Type {
        if self.placement.target == Kind::Kserve { INFERENCE_SERVICE } else { DEPLOYMENT }
    }
}

/// An object as it could be applied, without what the cluster notes in it.
fn content(kind: Type, object: &DynamicObject) -> Value {
    let mut annotations = object.annotations().clone();
    annotations.remove("deployment.kubernetes.io/revision");
    annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    let metadata = json!({ "name": object.name_any(), "labels": object.labels(), "annotations": annotations });
    let key = if kind == CONFIG_MAP { "data" } else { "spec" };
    json!({ "apiVersion": kind[0], "kind": kind[1], "metadata": metadata, key: object.data[key] })
}
