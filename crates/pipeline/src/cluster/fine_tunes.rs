//! What a fine-tune needs of its base's share of a cluster: a word with each pod, and perhaps a Job.

use std::time::Duration;

use axum::http::{Request, StatusCode};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::manifests::{COMPONENT, job_spec, labels};
use super::names::{DEPLOYMENT, JOB, service_name};
use super::objects::{items, remove};
use super::patch::{POD_KIND, Patches};
use super::pod::{CONTAINER, DISK, GPU, PORT, REVISION, literal};
use super::status::{is_kept, is_ready};
use super::{Cluster, JobDisk};
use crate::local::ONLY_WARNINGS;
use crate::{Result, Target, cannot, digest, fail};

/// What came of a request to one server.
pub(crate) enum PodAnswer {
    Given(StatusCode, Vec<u8>),
    /// Why there is none. The server may be starting or stopping.
    Missing(String),
}

/// What a fine-tune's Job gets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GpuRequest {
    None,
    /// One more of those that the servers have, if any.
    AsServers,
}

impl Cluster {
    /// The names of those that the Service leads to, whatever their revision.
    pub async fn ready_pods(&self) -> Result<Vec<String>> {
        let pods = self.pods(&format!(",{COMPONENT}=server")).await?;
        Ok(pods.iter().filter(|pod| is_kept(pod) && is_ready(pod)).map(ResourceExt::name_any).collect())
    }

    /// Through the API server's proxy.
    pub async fn ask_pod(&self, pod: &str, route: &str, api_key: Option<&str>, timeout: Duration) -> Result<PodAnswer> {
        let namespace = &self.placement.namespace;
        let mut request = Request::get(format!("/api/v1/namespaces/{namespace}/pods/{pod}:{PORT}/proxy{route}"));
        if let Some(key) = api_key {
            // The API server keeps the Authorization header for itself.
            request = request.header("x-api-key", key);
        }
        let request = request.body(Vec::new().into()).map_err(cannot("address a pod"))?;
        let exchange = async {
            let response = self.proxy.send(request).await?;
            Ok::<_, kube::Error>((response.status(), response.into_body().collect_bytes().await?))
        };
        let (status, body) = match tokio::time::timeout(timeout, exchange).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(error)) => return Ok(PodAnswer::Missing(error.to_string())),
            Err(_) => return Ok(PodAnswer::Missing("no answer came".into())),
        };
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        if json["kind"] != "Status" {
            return Ok(PodAnswer::Given(status, body.into()));
        }
        // It is the API server's own answer, and not the pod's.
        let message = json["message"].as_str().unwrap_or_default();
        if status == StatusCode::FORBIDDEN {
            return fail(format!(
                "cannot ask the pods what they have loaded: {message}. Add pods/proxy to mkml's role"
            ));
        }
        Ok(PodAnswer::Missing(message.into()))
    }

    /// Runs `mkml` for the fine-tune `id`, in a pod that can read and write what this submission's can.
    pub async fn run_job_for(
        &self,
        id: &str,
        arguments: &[String],
        target: &Target,
        gpu: GpuRequest,
        room: JobDisk,
    ) -> Result<()> {
        // By name, since it may be KServe's or Helm's.
        let Some(deployment) = self.get(DEPLOYMENT, &service_name(&self.id, self.placement.target)).await? else {
            return fail(format!("the Deployment of {} is gone", self.id));
        };
        let patches = Patches::read(&target.cluster.patches)?;
        let mut pod = job_pod(&deployment.data["spec"], arguments, gpu);
        // What a server reserves is too little for checkpoints.
        for list in ["requests", "limits"] {
            remove(&mut pod, &format!("/spec/containers/0/resources/{list}"), DISK);
        }
        patches.apply(POD_KIND, &mut pod);
        let metadata = json!({ "name": format!("{id}-quantize") });
        let mut job =
            json!({ "apiVersion": JOB[0], "kind": JOB[1], "metadata": metadata, "spec": job_spec(target, pod) });
        patches.apply(JOB[1], &mut job);

        let mut own = self.share_of(id);
        own.placement.revision = digest(&mkml_loader::canonical_json(job["spec"]["template"].clone()), 10);
        let ours = labels(id).into_iter().chain([(COMPONENT, "quantize"), (REVISION, own.placement.revision.as_str())]);
        for pointer in ["/metadata", "/spec/template/metadata"] {
            let metadata = job.pointer_mut(pointer).and_then(Value::as_object_mut);
            let all = metadata.and_then(|metadata| metadata.entry("labels").or_insert(json!({})).as_object_mut());
            let Some(all) = all else { return fail("--patch must leave the Job and its pod their labels") };
            all.extend(ours.clone().map(|(name, value)| (name.into(), value.into())));
        }
        own.complete_job(&room.reserve(&job), target.timeout()).await?;
        let pods = own.pods("").await?;
        if let Some(log) = own.log(pods.last()).await.filter(|log| log.contains("WARN")) {
            tracing::warn!("its Job logged:\n{}", log.trim_end());
        }
        own.delete(JOB).await
    }

    /// Returns once it is gone, and its pod too.
    pub async fn remove_job_of(&self, id: &str) -> Result<()> {
        let own = self.share_of(id);
        own.delete(JOB).await?;
        own.await_removal(&[JOB]).await
    }

    fn share_of(&self, id: &str) -> Self {
        Self { id: id.into(), ..self.clone() }
    }
}

/// A server's pod, with its image, credentials and volumes, but without all that makes it a server.
fn job_pod(deployment: &Value, arguments: &[String], gpu: GpuRequest) -> Value {
    let mut pod = deployment["template"].clone();
    let selector = &deployment["selector"]["matchLabels"];
    for pointer in ["/metadata/labels", "/metadata/annotations"] {
        if let Some(Value::Object(keys)) = pod.pointer_mut(pointer) {
            let is_for_servers = |key: &str| key.contains("kserve.io/") || key.starts_with("prometheus.io/");
            keys.retain(|key, _| selector.get(key).is_none() && !is_for_servers(key));
        }
    }
    remove(&mut pod, "/metadata", "name");
    remove(&mut pod, "/metadata", "namespace");
    remove(&mut pod, "/spec", "topologySpreadConstraints");
    remove(&mut pod, "/spec", "terminationGracePeriodSeconds");

    let mut container = pod["spec"]["containers"][0].clone();
    for key in ["ports", "startupProbe", "readinessProbe", "livenessProbe", "lifecycle"] {
        remove(&mut container, "", key);
    }
    if gpu == GpuRequest::None {
        remove(&mut container, "/resources/requests", GPU);
        remove(&mut container, "/resources/limits", GPU);
        set_variable(&mut container, ("MKML_DEVICE", "cpu"));
    }
    set_variable(&mut container, ONLY_WARNINGS);
    container["name"] = CONTAINER.into();
    container["args"] = arguments.iter().map(|argument| literal(argument)).collect();
    // Another container would keep the Job from ending.
    pod["spec"]["containers"] = json!([container]);
    pod["spec"]["restartPolicy"] = "Never".into();
    pod
}

fn set_variable(container: &mut Value, (name, value): (&str, &str)) {
    let others = items(&container["env"]).filter(|variable| variable["name"] != name).cloned();
    container["env"] = others.chain([json!({ "name": name, "value": value })]).collect();
}
