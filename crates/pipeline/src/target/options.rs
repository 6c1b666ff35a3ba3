//! The flags for a cluster, and for a base that takes fine-tunes.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use serde_json::{Value, json};

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Fine-tunes")]
pub(crate) struct LoraOptions {
    /// Let fine-tunes be submitted --onto this one. Later runs remember it
    #[arg(long, env = "MKML_ENABLE_LORA", value_parser = BoolishValueParser::new())]
    pub(crate) enable_lora: bool,
    /// The same, with room on the device for this many at once. 0 takes none any longer [default: 8]
    #[arg(long, env = "MKML_MAX_LORAS", value_name = "N")]
    pub(crate) max_loras: Option<u16>,
    /// The highest rank that a fine-tune may have [default: 64, or with --onto the base's]
    #[arg(long, env = "MKML_MAX_LORA_RANK", value_name = "RANK", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) max_lora_rank: Option<u16>,
}

impl LoraOptions {
    pub(crate) fn asks_for_room(&self) -> bool {
        self.enable_lora || self.max_loras.is_some()
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct ClusterOptions {
    /// The image to run, built from the Dockerfile
    #[arg(long, env = "MKML_IMAGE")]
    pub(crate) image: Option<String>,
    /// The namespace to deploy in [default: the context's]
    #[arg(long, env = "MKML_NAMESPACE")]
    pub(crate) namespace: Option<String>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long)]
    pub(crate) context: Option<String>,
    /// Run only on nodes with this GPU, such as NVIDIA-L40S
    #[arg(long, env = "MKML_GPU_TYPE")]
    pub(crate) gpu_type: Option<String>,
    /// The node label that names the GPU
    #[arg(long, default_value = "nvidia.com/gpu.product")]
    pub(crate) gpu_label: String,
    /// The cores that a pod gets
    #[arg(long, default_value = "4")]
    pub(crate) cpus: String,
    /// The memory that a pod gets
    #[arg(long, default_value = "16Gi")]
    pub(crate) memory: String,
    /// The ephemeral storage that a pod gets, such as 100Gi [default: for a Job, what its model needs]
    #[arg(long)]
    pub(crate) disk: Option<String>,
    /// Pods, or with --max-replicas the fewest
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) replicas: u16,
    /// Autoscale up to this many pods
    #[arg(long)]
    pub(crate) max_replicas: Option<u16>,
    /// The running requests for each pod that the autoscaler aims at
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) scale_target: u16,
    /// A Secret whose keys become variables, such as AWS_SECRET_ACCESS_KEY or HF_TOKEN. May be given several times
    #[arg(long = "secret", value_name = "NAME")]
    pub(crate) secrets: Vec<String>,
    /// A Secret for pulling the image
    #[arg(long, value_name = "NAME")]
    pub(crate) image_pull_secret: Option<String>,
    /// The pods' service account, for credentials that come from a role
    #[arg(long, value_name = "NAME")]
    pub(crate) service_account: Option<String>,
    /// A taint that the pods tolerate, such as sku=gpu:NoSchedule. May be given several times
    #[arg(long = "toleration", value_name = "KEY[=VALUE][:EFFECT]", value_parser = toleration)]
    pub(crate) tolerations: Vec<Value>,
    /// The pods' RuntimeClass, such as nvidia
    #[arg(long, value_name = "NAME")]
    pub(crate) runtime_class: Option<String>,
    /// YAML or JSON to merge into the pods, or into the object of its `kind`. May be given several times
    #[arg(long = "patch", value_name = "FILE")]
    pub(crate) patches: Vec<PathBuf>,
    /// Let KServe route to it from outside the cluster
    #[arg(long)]
    pub(crate) expose: bool,
    /// Let requests in from outside the cluster with no API key
    #[arg(long)]
    pub(crate) allow_unauthenticated: bool,
    /// In an update, stop a pod before its successor starts, so that no spare GPU is needed
    #[arg(long)]
    pub(crate) no_surge: bool,
}

/// As `kubectl taint` spells a taint. What is left out matches anything.
fn toleration(text: &str) -> Result<Value, String> {
    let (taint, effect) = text.split_once(':').map_or((text, None), |(taint, effect)| (taint, Some(effect)));
    let mut toleration = match taint.split_once('=') {
        Some((key, value)) => json!({ "key": key, "operator": "Equal", "value": value }),
        None => json!({ "key": taint, "operator": "Exists" }),
    };
    if toleration["key"] == "" {
        return Err("it needs a key".into());
    }
    if let Some(effect) = effect {
        if !EFFECTS.contains(&effect) {
            return Err(format!("the effect must be one of {}", EFFECTS.join(", ")));
        }
        toleration["effect"] = effect.into();
    }
    Ok(toleration)
}
