//! The disk that a Job reserves, and pods that were evicted for want of disk.

use std::path::Path;

use bytesize::ByteSize;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use mkml_flywheel::Shape;
use mkml_loader::Source;
use mkml_store::Store;
use serde_json::Value;

use super::objects::{items, pod_spec};
use super::pod::{CACHE_VOLUME, DISK};
use crate::record::{Pin, SourceRole};
use crate::sources::{is_url, off_the_runtime};
use crate::{Record, Registry, Result, cannot};

const GIB: u64 = 1 << 30;
/// The kubelet gives no code for the cause of an eviction, only words.
const DISK_WORDS: [&str; 4] = ["ephemeral", "EmptyDir", "DiskPressure", "inodes"];

/// Bytes of ephemeral storage.
#[derive(Clone, Copy)]
pub(crate) struct JobDisk(u64);

impl JobDisk {
    /// For a source that cannot be read from here: enough at 24B.
    pub const USUAL: Self = Self(80 * GIB);

    pub fn parse(size: &str) -> Result<Self> {
        Ok(Self(size.parse::<ByteSize>().map_err(cannot("read --disk"))?.0))
    }

    /// Room for the checkpoint, and for the weights that are made of it.
    pub async fn of(registry: &Registry, record: &Record) -> Self {
        let checkpoint_bytes = match record.sources.get(&SourceRole::Base).or(record.sources.get(&SourceRole::Model)) {
            Some(pin) if !record.names_finished_weights() => checkpoint_bytes(pin).await.ok(),
            _ => registry
                .manifest(record)
                .await
                .ok()
                .flatten()
                .map(|manifest| bytes_of(manifest.architecture().shape(), 2)),
        };
        // s0, the larger profile, takes under 0.6 of a 16-bit checkpoint. The rest is for adapters, kernels and logs.
        checkpoint_bytes.map_or(Self::USUAL, |bytes| Self(bytes / 10 * 17 + GIB))
    }

    /// A merged fine-tune is compared with its base's checkpoint, and its adapter is small.
    pub fn for_two_checkpoints(self) -> Self {
        Self(self.0 / 4 * 5)
    }

    /// A request alone, since a limit would evict a Job that is a little over the estimate.
    pub(super) fn reserve(self, job: &Value) -> Value {
        let pod = pod_spec(job);
        let is_on_node =
            items(&pod["volumes"]).any(|volume| volume["name"] == CACHE_VOLUME && volume["emptyDir"].is_object());
        let is_given = ["requests", "limits"].iter().any(|key| !pod["containers"][0]["resources"][key][DISK].is_null());
        let mut job = job.clone();
        let requests = job.pointer_mut("/spec/template/spec/containers/0/resources/requests");
        if let Some(requests) = requests.and_then(Value::as_object_mut).filter(|_| is_on_node && !is_given) {
            requests.insert(DISK.into(), format!("{}Gi", self.0.div_ceil(GIB)).into());
        }
        job
    }
}

async fn checkpoint_bytes(pin: &Pin) -> Result<u64> {
    if is_url(&pin.name)
        && let Store::Bucket(bucket) = Store::open(Path::new(&pin.name))?
    {
        return Ok(bucket.checkpoint_bytes().await?);
    }
    let Pin { name, commit, .. } = pin.clone();
    off_the_runtime(move || {
        let source = Source::locate(&name, commit.as_deref())?;
        let config: Value = source.config()?;
        let is_f32 = config["dtype"] == "float32" || config["torch_dtype"] == "float32";
        Ok(bytes_of(source.architecture()?.shape(), if is_f32 { 4 } else { 2 }))
    })
    .await
}

fn bytes_of(shape: &Shape, bytes_per_weight: u64) -> u64 {
    shape.parameters() as u64 * bytes_per_weight
}

/// Its successor would run out too.
pub(super) fn eviction_for_disk(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref().filter(|status| status.reason.as_deref() == Some("Evicted"))?;
    let message = status.message.as_deref()?.trim_end_matches([' ', '.']);
    let report = || format!("pod {} was evicted for want of disk: {message}. Reserve more with --disk", pod.name_any());
    DISK_WORDS.iter().any(|word| message.contains(word)).then(report)
}
