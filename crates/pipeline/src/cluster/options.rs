//! The flags that fit a submission to a particular cluster.

use std::path::PathBuf;

use serde_json::{Value, json};

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// For [`Target::with`](crate::Target::with).
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterOptions {
    /// A taint that the pods tolerate, such as sku=gpu:NoSchedule. May be given several times
    #[arg(long = "toleration", value_name = "KEY[=VALUE][:EFFECT]", value_parser = toleration)]
    pub(super) tolerations: Vec<Value>,
    /// The pods' RuntimeClass, such as nvidia
    #[arg(long, value_name = "NAME")]
    pub(super) runtime_class: Option<String>,
    /// YAML or JSON to merge into the pods, or into the object of its `kind`. May be given several times
    #[arg(long = "patch", value_name = "FILE")]
    pub(super) patches: Vec<PathBuf>,
    /// Let KServe route to it from outside the cluster
    #[arg(long)]
    pub(crate) expose: bool,
    /// Let requests in from outside the cluster with no API key
    #[arg(long)]
    pub(super) allow_unauthenticated: bool,
    /// In an update, stop a pod before its successor starts, so that no spare GPU is needed
    #[arg(long)]
    pub(super) no_surge: bool,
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
