//! The cluster targets: Kubernetes and KServe.

mod access;
mod api;
mod applying;
mod connection;
mod disk;
mod fine_tunes;
mod images;
mod kserve;
mod manifests;
mod names;
mod objects;
mod patch;
mod pod;
mod preflight;
mod release;
mod status;
mod tunnel;
mod waiting;

use kube::Client;

pub(crate) use self::disk::JobDisk;
pub(crate) use self::fine_tunes::{GpuRequest, PodAnswer};
pub use self::manifests::Manifests;
pub(crate) use self::objects::Objects;
pub(crate) use self::tunnel::Tunnel;
use crate::record::Placement;

/// One submission's share of a cluster.
#[derive(Clone)]
pub(crate) struct Cluster {
    client: Client,
    /// Never retries, so that the checks see what a pod answered.
    proxy: Client,
    id: String,
    pub placement: Placement,
}
