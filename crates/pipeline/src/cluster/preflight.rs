//! What pods would fail on, as far as that shows before any pod runs: a path on this machine, or a setting.

use std::path::{Component, Path};

use serde_json::{Value, json};

use super::Manifests;
use super::objects::{items, pod_spec};
use super::pod::{CACHE_VOLUME, SUBMISSION_VOLUME};
use crate::{Record, Result, fail, local};

impl Manifests {
    /// `with_job` says that the weights have still to be made.
    pub async fn check(&self, record: &Record, with_job: bool) -> Result<()> {
        self.check_paths(with_job)?;
        self.check_settings(record).await
    }

    async fn check_settings(&self, record: &Record) -> Result<()> {
        let container = &pod_spec(self.service.workload().expect("every target has one"))["containers"][0];
        if container["command"] != json!(["mkml"]) {
            return Ok(());
        }
        let mut arguments: Vec<_> = items(&container["args"]).filter_map(Value::as_str).map(String::from).collect();
        if let Some(flag) = arguments.iter().position(|argument| argument == "--submission") {
            arguments.drain(flag..arguments.len().min(flag + 2));
        }
        // Only the cluster knows what a reference to another variable comes to.
        let setting = |variable: &Value| {
            let name = variable["name"].as_str().filter(|name| name.starts_with("MKML_"))?;
            Some((name.into(), variable["value"].as_str().filter(|value| !value.contains('$'))?.into()))
        };
        local::check_settings(record, &arguments, &items(&container["env"]).filter_map(setting).collect()).await
    }

    /// Refuses a source that these objects' pods would look for in vain, or on the hub, as it is only on this machine.
    fn check_paths(&self, with_job: bool) -> Result<()> {
        let server = self.service.workload().expect("every target has one");
        if with_job || self.eval_job.is_none() {
            for name in [&self.names.model].into_iter().chain(&self.names.base) {
                check_path(name, self.eval_job.as_ref().unwrap_or(server))?;
            }
        }
        self.names.companions().try_for_each(|name| check_path(name, server))
    }
}

fn check_path(name: &str, reader: &Value) -> Result<()> {
    let path = Path::new(name);
    if is_mounted(path, reader) {
        return Ok(());
    }
    if path.exists() || name.starts_with(['.', '~']) {
        return fail(format!(
            "{name} is a local path, which a pod cannot see. Name a hub repo or an s3:// prefix, \
             or an absolute path in a volume that --patch mounts"
        ));
    }
    if path.is_absolute() {
        tracing::warn!("no volume has {name}, so the image must");
    }
    Ok(())
}

fn is_mounted(path: &Path, reader: &Value) -> bool {
    let mounts = items(&pod_spec(reader)["containers"][0]["volumeMounts"]);
    let theirs = mounts.filter(|mount| mount["name"] != CACHE_VOLUME && mount["name"] != SUBMISSION_VOLUME);
    let is_within = theirs.filter_map(|mount| mount["mountPath"].as_str()).any(|mount| path.starts_with(mount));
    is_within && path.is_absolute() && !path.components().any(|part| part == Component::ParentDir)
}
