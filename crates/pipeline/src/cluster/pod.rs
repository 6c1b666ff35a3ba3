//! The pods that quantize and serve.

use std::collections::BTreeMap;

use mkml_store::redact;
use serde_json::{Value, json};

use crate::record::LoraCapacity;
use crate::sources::{Names, is_url};
use crate::target::ClusterOptions;
use crate::{Record, Result, Target, fail};

pub(super) const CACHE_VOLUME: &str = "cache";
pub(super) const CONTAINER: &str = "mkml";
/// Enough for a full queue at one request a second.
pub(super) const GRACE_SECONDS: u64 = 300;
pub(super) const GPU: &str = "nvidia.com/gpu";
pub(super) const PORT: u16 = 8080;
pub(super) const REVISION: &str = "mkml-revision";
pub(super) const SUBMISSION_FILE: &str = "submission.json";
pub(super) const SUBMISSION_VOLUME: &str = "submission";

const CACHE: &str = "/cache";
const CONFIG: &str = "/etc/mkml";
const CUSTOMER_KEY: &str = "AWS_SSE_CUSTOMER_KEY_BASE64";
const USER: u32 = 65532;
const STARTUP_PERIOD_SECONDS: u64 = 2;
/// Pods reach the store, and write to it, as this command does.
const INHERITED: [&str; 18] = [
    "AWS_ALLOW_HTTP",
    "AWS_ALLOW_INVALID_CERTIFICATES",
    "AWS_CHECKSUM_ALGORITHM",
    "AWS_CONDITIONAL_PUT",
    "AWS_DEFAULT_REGION",
    "AWS_DISABLE_BULK_DELETE",
    "AWS_DISABLE_TAGGING",
    "AWS_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_REQUEST_PAYER",
    "AWS_S3_EXPRESS",
    "AWS_SERVER_SIDE_ENCRYPTION",
    "AWS_SSE_BUCKET_KEY_ENABLED",
    "AWS_SSE_KMS_KEY_ID",
    "AWS_UNSIGNED_PAYLOAD",
    "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
];

pub(super) struct Pods<'a> {
    options: &'a ClusterOptions,
    record: &'a Record,
    /// In S3. Without them, a server quantizes the repo itself.
    weights: Option<String>,
    /// In S3, where a Job finds what to evaluate.
    eval_folder: Option<String>,
    variables: BTreeMap<String, String>,
    startup_probes: u64,
    server_memory: String,
}

impl<'a> Pods<'a> {
    pub fn new(
        target: &'a Target,
        record: &'a Record,
        weights: Option<String>,
        eval_folder: Option<String>,
    ) -> Result<Self> {
        if target.cluster.image.is_none() {
            return fail("a cluster target needs --image. The Dockerfile builds one");
        }
        // A pod that fell back to the CPU would look healthy, and bill for its GPU.
        let fixed = [
            ("MKML_DEVICE", "cuda"),
            ("MKML_LOG_FORMAT", "json"),
            ("MKML_CACHE", CACHE),
            ("HOME", CACHE),
            ("TMPDIR", CACHE),
        ];
        let reads_s3 = eval_folder.is_some() || Names::of(record, target)?.all().any(is_url);
        let has_secrets = !target.cluster.secrets.is_empty() || !target.cluster.patches.is_empty();
        if reads_s3 && !has_secrets && std::env::var_os(CUSTOMER_KEY).is_some() {
            return fail(format!("{CUSTOMER_KEY} is a secret, which pods do not inherit. Put it in a --secret"));
        }
        let inherited = INHERITED.into_iter().filter(|_| reads_s3);
        let inherited = inherited.filter_map(|name| Some((name.into(), redact(&std::env::var(name).ok()?))));
        let variables = fixed.map(|(name, value)| (name.into(), value.into())).into_iter().chain(inherited);
        let variables = variables.chain(target.variables()?).chain(record.reward_variables());
        let variables = variables.filter(|(name, _)| name != LoraCapacity::VARIABLE).collect();
        let startup_probes = target.timeout().as_secs().max(Target::USUAL_TIMEOUT.into()) / STARTUP_PERIOD_SECONDS;
        Ok(Self {
            options: &target.cluster,
            record,
            weights,
            eval_folder,
            variables,
            startup_probes,
            server_memory: target.server_memory()?,
        })
    }

    pub fn quantizer(&self) -> Option<Value> {
        let output = ["--out".into(), self.weights.clone().filter(|_| self.record.weights.is_none())?, "--tune".into()];
        self.job(self.record.quantize_arguments().into_iter().chain(output))
    }

    pub fn evaluator(&self) -> Option<Value> {
        self.job(["eval".into()].into_iter())
    }

    fn job(&self, arguments: impl Iterator<Item = String>) -> Option<Value> {
        let mut pod = self.pod(arguments, &self.options.memory, &[("MKML_EVAL_REQUEST", self.eval_folder.clone()?)]);
        pod["restartPolicy"] = "Never".into();
        Some(pod)
    }

    /// `defaults` are variables that give way to the user's.
    pub fn server(&self, lora_flags: &[String], defaults: &[(&str, String)]) -> Value {
        let flags =
            ["--submission", &format!("{CONFIG}/{SUBMISSION_FILE}"), "--host", "0.0.0.0", "--port", &PORT.to_string()]
                .map(Into::into);
        let model = self.weights.clone().map_or_else(|| self.record.source_flags(), |weights| vec![weights]);
        let arguments = ["serve".into()].into_iter().chain(model).chain(flags).chain(lora_flags.to_vec());
        let mut pod = self.pod(arguments, &self.server_memory, defaults);
        let probe = |path: &str, period: u64, failures: u64| json!({ "httpGet": { "path": path, "port": PORT }, "periodSeconds": period, "timeoutSeconds": 2, "failureThreshold": failures });
        let container = &mut pod["containers"][0];
        container["ports"] = json!([{ "name": "http", "containerPort": PORT, "protocol": "TCP" }]);
        container["startupProbe"] = probe("/health", STARTUP_PERIOD_SECONDS, self.startup_probes);
        container["readinessProbe"] = probe("/health", 5, 2);
        container["livenessProbe"] = probe("/health/live", 10, 3);
        // Requests keep coming until every proxy has heard that the pod is going.
        container["lifecycle"] = json!({ "preStop": { "sleep": { "seconds": 5 } } });
        push(
            &mut container["volumeMounts"],
            json!({ "name": SUBMISSION_VOLUME, "mountPath": CONFIG, "readOnly": true }),
        );
        push(
            &mut pod["volumes"],
            json!({ "name": SUBMISSION_VOLUME, "configMap": { "name": self.record.submission_id } }),
        );
        pod["terminationGracePeriodSeconds"] = GRACE_SECONDS.into();
        pod
    }

    fn pod(&self, arguments: impl Iterator<Item = String>, memory: &str, defaults: &[(&str, String)]) -> Value {
        let ClusterOptions { image, cpus, secrets, gpu_type, gpu_label, .. } = self.options;
        let mut variables = BTreeMap::from_iter(defaults.iter().map(|(name, value)| (*name, value)));
        variables.extend(self.variables.iter().map(|(name, value)| (name.as_str(), value)));
        let variables = variables.iter().map(|(name, value)| json!({ "name": name, "value": literal(value) }));
        let has_gpu = self.variables["MKML_DEVICE"] != "cpu";
        let resources = [("cpu", &**cpus), ("memory", memory)].into_iter().chain(has_gpu.then_some((GPU, "1")));
        let resources = Value::from_iter(resources.chain(self.options.disk.as_deref().map(|size| (DISK, size))));
        let mut pod = json!({
            "enableServiceLinks": false,
            "automountServiceAccountToken": false,
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
            "containers": [{
                "name": CONTAINER,
                "image": image,
                "command": ["mkml"],
                "args": Value::from_iter(arguments.map(|argument| literal(&argument))),
                "env": Value::from_iter(variables),
                // KServe would fill a missing limit in with its own, which is below the request.
                "resources": { "requests": resources, "limits": resources },
                "securityContext": {
                    "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] },
                },
                // Puts the end of a failed container's log in its status.
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [{ "name": CACHE_VOLUME, "mountPath": CACHE }],
            }],
            "volumes": [{ "name": CACHE_VOLUME, "emptyDir": {} }],
        });
        for name in secrets {
            push(&mut pod["containers"][0]["envFrom"], json!({ "secretRef": { "name": name } }));
        }
        if has_gpu {
            pod["tolerations"] = json!([{ "key": GPU, "operator": "Exists", "effect": "NoSchedule" }]);
        }
        for toleration in &self.options.tolerations {
            push(&mut pod["tolerations"], toleration.clone());
        }
        if let Some(name) = &self.options.runtime_class {
            pod["runtimeClassName"] = name.as_str().into();
        }
        if let Some(name) = gpu_type {
            pod["nodeSelector"] = json!({ gpu_label: name });
        }
        if let Some(name) = &self.options.image_pull_secret {
            pod["imagePullSecrets"] = json!([{ "name": name }]);
        }
        if let Some(name) = &self.options.service_account {
            pod["serviceAccountName"] = name.as_str().into();
        }
        pod
    }
}

/// Kubernetes expands `$(…)` in arguments and variables.
pub(super) fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        absent => *absent = json!([item]),
    }
}

pub(crate) const DISK: &str = "ephemeral-storage";
