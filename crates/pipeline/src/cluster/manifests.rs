//! The objects that a submission becomes.

use mkml_store::{Store, is_secret};
use serde_json::{Value, json};

use super::JobDisk;
use super::access::{REQUIRE_KEY, needs_key};
use super::names::{
    AUTOSCALER, AUTOSCALER_CLASS, BUDGET, CONFIG_MAP, DEPLOYMENT, INFERENCE_SERVICE, JOB, KSERVE_CONTAINER, MODE,
    PRIVATE, RAW_MODE, SERVICE, STOP, STRATEGY, Type, VISIBILITY, service_name,
};
use super::objects::{Objects, is_workload, items, pod_labels, pod_spec, remove};
use super::patch::{POD_KIND, Patches};
use super::pod::{PORT, Pods, REVISION, SUBMISSION_FILE};
use crate::record::LoraCapacity;
use crate::sources::Names;
use crate::{Kind, Record, Registry, Result, Target, cannot, digest, fail};

pub(super) const MANAGER: &str = "mkml";
pub(super) const COMPONENT: &str = "app.kubernetes.io/component";
/// The Job's deadline is for when no command waits any longer. One that does ends it first, and has its log.
const DEADLINE_SLACK_SECONDS: u64 = 60;

pub(super) fn labels(id: &str) -> [(&'static str, &str); 2] {
    [("app.kubernetes.io/managed-by", MANAGER), ("app.kubernetes.io/instance", id)]
}

pub struct Manifests {
    /// It quantizes, and then evaluates if it is asked to. Absent if the weights are shared, or the store is a folder.
    pub(super) job: Option<Value>,
    /// Absent if the store is a folder, which pods cannot reach.
    pub(super) eval_job: Option<Value>,
    /// No part of the revision, so that another estimate restarts no pod.
    pub(crate) job_disk: JobDisk,
    pub(super) service: Objects,
    pub(super) revision: String,
    pub(super) names: Names,
}

impl Manifests {
    pub fn new(registry: &Registry, target: &Target, record: &Record) -> Result<Self> {
        if let Some(base) = record.base_id() {
            return fail(format!("{} has no objects of its own, as it runs on {base}", record.submission_id));
        }
        if target.cluster.max_replicas.is_some_and(|most| most < target.cluster.replicas) {
            return fail("--max-replicas must be at least --replicas");
        }
        if target.cluster.expose && target.kind != Kind::Kserve {
            return fail("--expose needs --target kserve. Here, --patch can give the Service another type");
        }
        let id = &record.submission_id;
        let reachable = |store: Store| matches!(store, Store::Bucket(_)).then(|| store.to_string());
        let weights = reachable(registry.weights(record)?);
        let eval_folder = reachable(registry.eval_folder(id));
        let capacity = LoraCapacity::of(record, target)?;
        if capacity.is_some() && eval_folder.is_none() {
            return fail("pods read their fine-tunes from the store, and cannot read a folder. Use --store s3://…");
        }
        let lora_flags =
            capacity.map(|capacity| capacity.flags(&registry.lora_store(record.home()))).unwrap_or_default();
        let mut server_variables = vec![("MKML_SUBMISSION_ID", id.clone())];
        server_variables.extend(record.check_templates().ok().map(|()| ("MKML_CHECK_TEMPLATES", "true".into())));
        if let Store::Bucket(_) = registry.root() {
            server_variables.push(registry.name_store_variable(record));
        }
        if capacity.is_some() || (target.has_own_fine_tunes()? && eval_folder.is_some()) {
            server_variables.push(registry.battle_log_variable(id));
        }
        let patches = Patches::read(&target.cluster.patches)?;
        let pods = Pods::new(target, record, weights, eval_folder)?;
        let mut template = Template { target, record, pods, lora_flags, server_variables, patches };
        let needs_key = needs_key(&Objects(template.service()?), target, target.api_key.is_some())?;
        template.server_variables.extend(needs_key.then(|| (REQUIRE_KEY, "true".into())));
        let mut job = template.pods.quantizer().map(|spec| template.job(spec)).transpose()?;
        let mut eval_job = template.pods.evaluator().map(|spec| template.job(spec)).transpose()?;
        let mut service = template.service()?;
        let kinds = eval_job.iter().chain(&service).filter_map(|object| object["kind"].as_str());
        template.patches.check_kinds(&kinds.chain([POD_KIND]).collect::<Vec<_>>())?;

        let workload = service.iter_mut().find(|object| is_workload(object)).expect("every target has one");
        let revision = revision(workload, job.as_ref());
        for object in job.iter_mut().chain(&mut eval_job).chain([workload]) {
            let labels = object.pointer_mut(pod_labels(object)).expect("its labels have been checked");
            labels[REVISION] = revision.as_str().into();
        }
        for job in job.iter_mut().chain(&mut eval_job) {
            job["metadata"]["labels"][REVISION] = revision.as_str().into();
        }
        Ok(Self {
            job,
            eval_job,
            job_disk: JobDisk::USUAL,
            service: Objects(service),
            revision,
            names: Names::of(record, target)?,
        })
    }

    pub(crate) fn can_evaluate(&self) -> bool {
        self.eval_job.is_some()
    }

    pub fn yaml(&self, with_job: bool) -> Result<String> {
        let job = self.job.as_ref().filter(|_| with_job).map(|job| self.job_disk.reserve(job));
        let objects = job.iter().chain(&self.service.0);
        let documents = objects.map(|object| serde_saphyr::to_string(object).map_err(cannot("write YAML")));
        Ok(documents.collect::<Result<Vec<_>>>()?.join("---\n"))
    }
}

/// Of all that reaches the pods and nothing else, since the label that holds it restarts them.
fn revision(workload: &Value, job: Option<&Value>) -> String {
    let mut server = workload["spec"]["template"].clone();
    if workload["kind"] == INFERENCE_SERVICE[1] {
        // KServe hands its labels and annotations down.
        server = workload.clone();
        remove(&mut server, "/metadata", "namespace");
        for key in ["minReplicas", "maxReplicas", STRATEGY] {
            remove(&mut server, "/spec/predictor", key);
        }
    }
    digest(&mkml_loader::canonical_json(json!([server, job.map(|job| &job["spec"]["template"])])), 10)
}

pub(super) fn job_spec(target: &Target, pod: Value) -> Value {
    let evicted = json!([{ "type": "DisruptionTarget", "status": "True" }]);
    json!({
        "activeDeadlineSeconds": target.timeout().as_secs() + DEADLINE_SLACK_SECONDS,
        // An error of its own would only come again.
        "backoffLimit": 0,
        "podFailurePolicy": { "rules": [{ "action": "Ignore", "onPodConditions": evicted }] },
        "template": pod,
    })
}

struct Template<'a> {
    target: &'a Target,
    record: &'a Record,
    pods: Pods<'a>,
    lora_flags: Vec<String>,
    server_variables: Vec<(&'static str, String)>,
    patches: Patches,
}

impl Template<'_> {
    fn job(&self, spec: Value) -> Result<Value> {
        let labels = self.selector("quantize");
        let pod = self.pod(json!({ "metadata": { "labels": labels }, "spec": spec }))?;
        let mut job = self.object(JOB, "spec", job_spec(self.target, pod));
        job["metadata"]["name"] = format!("{}-quantize", self.record.submission_id).into();
        job["metadata"]["labels"] = labels;
        self.patched(job, "quantize")
    }

    fn service(&self) -> Result<Vec<Value>> {
        let mut objects = vec![self.submission()];
        if self.target.kind == Kind::Kserve {
            objects.push(self.inference_service()?);
        } else {
            let ports = json!([{ "name": "http", "port": 80, "targetPort": PORT }]);
            objects.push(self.deployment()?);
            objects.push(self.object(SERVICE, "spec", json!({ "selector": self.selector("server"), "ports": ports })));
        }
        objects.extend(self.autoscaler());
        objects.extend(self.disruption_budget());
        objects.into_iter().map(|object| self.patched(object, "server")).collect()
    }

    fn server(&self) -> Result<Value> {
        let labels = self.selector("server");
        let annotations = json!({ "prometheus.io/scrape": "true", "prometheus.io/port": PORT.to_string() });
        let mut spec = self.pods.server(&self.lora_flags, &self.server_variables);
        // Also for one replica, so that adding a second restarts no pod. A zone's key would void it on nodes without one.
        spec["topologySpreadConstraints"] = json!([{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": { "matchLabels": labels },
        }]);
        self.pod(json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": spec }))
    }

    fn strategy(&self) -> Option<Value> {
        let strategy = json!({ "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 0, "maxUnavailable": 1 } });
        self.target.cluster.no_surge.then_some(strategy)
    }

    fn deployment(&self) -> Result<Value> {
        let mut spec = json!({ "selector": { "matchLabels": self.selector("server") }, "template": self.server()? });
        if self.target.cluster.max_replicas.is_none() {
            spec["replicas"] = self.target.cluster.replicas.into();
        }
        if let Some(strategy) = self.strategy() {
            spec["strategy"] = strategy;
        }
        Ok(self.object(DEPLOYMENT, "spec", spec))
    }

    fn inference_service(&self) -> Result<Value> {
        let options = &self.target.cluster;
        let pod = self.server()?;
        let mut predictor = pod["spec"].clone();
        predictor["containers"][0]["name"] = KSERVE_CONTAINER.into();
        predictor["labels"] = pod["metadata"]["labels"].clone();
        predictor["annotations"] = pod["metadata"]["annotations"].clone();
        // It hides the service's own from the pods, which would restart when that is respelled.
        predictor["annotations"][MODE] = RAW_MODE.into();
        predictor["minReplicas"] = options.replicas.into();
        predictor["maxReplicas"] = options.max_replicas.unwrap_or(options.replicas).into();
        if let Some(strategy) = self.strategy() {
            predictor[STRATEGY] = strategy;
        }
        let mut service = self.object(INFERENCE_SERVICE, "spec", json!({ "predictor": predictor }));
        let metadata = &mut service["metadata"];
        metadata["annotations"] = json!({ MODE: RAW_MODE, STOP: "false" });
        if options.max_replicas.is_some() {
            // KServe's own knows only CPU and memory.
            metadata["annotations"][AUTOSCALER_CLASS] = "external".into();
        }
        if !self.target.cluster.expose {
            metadata["labels"][VISIBILITY] = PRIVATE.into();
        }
        Ok(service)
    }

    fn autoscaler(&self) -> Option<Value> {
        let options = &self.target.cluster;
        // Either target names its Deployment as its Service.
        let name = service_name(&self.record.submission_id, self.target.kind);
        let spec = json!({
            "scaleTargetRef": { "apiVersion": DEPLOYMENT[0], "kind": DEPLOYMENT[1], "name": name },
            "minReplicas": options.replicas,
            "maxReplicas": options.max_replicas?,
            "metrics": [{ "type": "Pods", "pods": {
                "metric": { "name": "vllm:num_requests_running" },
                "target": { "type": "AverageValue", "averageValue": options.scale_target.to_string() },
            } }],
        });
        Some(self.object(AUTOSCALER, "spec", spec))
    }

    fn disruption_budget(&self) -> Option<Value> {
        if self.target.cluster.max_replicas.unwrap_or(self.target.cluster.replicas) == 1 {
            return None;
        }
        let spec = json!({
            "selector": { "matchLabels": self.selector("server") },
            "maxUnavailable": 1,
            // A pod that crashes must not hold up a node's drain.
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        });
        Some(self.object(BUDGET, "spec", spec))
    }

    /// A file, because Kubernetes expands `$(…)` in arguments and variables. In ASCII, which YAML leaves alone.
    fn submission(&self) -> Value {
        let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        let text: String = format!("{:#}\n", self.record.submission).encode_utf16().map(escape).collect();
        self.object(CONFIG_MAP, "data", json!({ SUBMISSION_FILE: text }))
    }

    fn object(&self, kind: Type, key: &str, content: Value) -> Value {
        let id = &self.record.submission_id;
        let mut metadata = json!({ "name": id, "labels": Value::from_iter(labels(id)) });
        if let Some(namespace) = &self.target.cluster.namespace {
            metadata["namespace"] = namespace.as_str().into();
        }
        json!({ "apiVersion": kind[0], "kind": kind[1], "metadata": metadata, key: content })
    }

    fn selector(&self, component: &str) -> Value {
        labels(&self.record.submission_id).into_iter().chain([(COMPONENT, component)]).collect()
    }

    fn pod(&self, mut pod: Value) -> Result<Value> {
        self.patches.apply(POD_KIND, &mut pod);
        if !pod["spec"]["containers"][0].is_object() {
            return fail("--patch must leave a pod's containers a list");
        }
        Ok(pod)
    }

    /// `component` is that of its pods, if it has any.
    fn patched(&self, mut object: Value, component: &str) -> Result<Value> {
        let kind = object["kind"].as_str().unwrap_or_default().to_owned();
        let has_pods = pod_spec(&object).is_object();
        self.patches.apply(&kind, &mut object);
        let is_ours = |own: &Value| labels(&self.record.submission_id).iter().all(|&(name, value)| own[name] == value);
        let of_pods = object.pointer(pod_labels(&object));
        let finds_pods = of_pods.is_some_and(|own| is_ours(own) && own[COMPONENT] == component);
        if !is_ours(&object["metadata"]["labels"]) || (has_pods && !finds_pods) {
            return fail(format!("--patch changes the labels by which mkml finds its {kind}, or that one's pods"));
        }
        let spec = pod_spec(&object);
        for container in items(&spec["containers"]).chain(items(&spec["initContainers"])) {
            let literals = items(&container["env"]).filter(|variable| variable.get("value").is_some());
            if let Some(name) = literals.filter_map(|variable| variable["name"].as_str()).find(|name| is_secret(name)) {
                return fail(format!("{name} holds a secret. Give it by --secret, or in --patch by valueFrom"));
            }
        }
        Ok(object)
    }
}
