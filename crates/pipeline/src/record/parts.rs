//! The types of a record's fields.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use mkml_eval::Quality;
use mkml_profiler::{Report, Stress};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Result, fail};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A child process of this command
    #[default]
    Local,
    /// A Deployment and a Service
    Kubernetes,
    /// An InferenceService
    Kserve,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    /// Under way, or interrupted.
    Pending,
    Deployed,
    /// Its weights are kept, and nothing runs.
    Inactive,
    /// Only shown. It is stored as a flag beside the status that it covers.
    Protected,
    Torndown,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stage {
    Quantize,
    Upload,
    Eval,
    Template,
    Deploy,
    Ready,
    Stress,
    Profile,
    Score,
}

/// Where on a cluster it was put.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub target: Kind,
    /// Absent if the command ran in a pod.
    pub context: Option<String>,
    /// The API server's address.
    pub server: String,
    pub namespace: String,
    /// The address within the cluster.
    pub url: String,
    /// A hash of its pods.
    pub revision: String,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SourceRole {
    Model,
    Base,
    RewardModel,
    RewardBase,
}

impl SourceRole {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Base => "base",
            Self::RewardModel => "reward model",
            Self::RewardBase => "reward model's base",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub name: String,
    /// Of a hub repo.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// Of a folder or an S3 prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    #[serde(skip)]
    pub modified: Option<SystemTime>,
}

impl Pin {
    pub fn version(&self) -> &str {
        self.commit.as_deref().or(self.content.as_deref()).unwrap_or_default()
    }
}

/// A source that could not be read from here is absent.
pub(crate) type Sources = BTreeMap<SourceRole, Pin>;

/// The first that both have, in different versions.
pub(crate) fn changed(old: &Sources, new: &Sources) -> Option<SourceRole> {
    old.iter()
        .find(|(role, old)| new.get(role).is_some_and(|new| new.version() != old.version()))
        .map(|(&role, _)| role)
}

/// Weights that are not in the submission's own folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Shared {
    /// The id of their owner.
    Of(String),
    /// A folder or prefix that `model_repo` names. It is not the store's to delete.
    At(String),
}

pub(crate) const NAME_RULE: &str =
    "up to 200 ASCII letters, digits, inner spaces and -_.:+@, with a letter or digit first";

/// A fine-tune's name also names a file and an object in S3.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let has_plain_ends = name.starts_with(|c: char| c.is_ascii_alphanumeric()) && !name.ends_with(' ');
    has_plain_ends && name.len() <= 200 && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:+@ ".contains(c))
}

/// What makes a submission a fine-tune.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Onto {
    /// Its id.
    pub base: String,
    /// What requests call the fine-tune.
    pub name: String,
}

impl Onto {
    /// The name is the file's `model_name`, or else the last part of its `model_repo`.
    pub fn new(base: &str, submission: &Value) -> Result<Self> {
        let repo = submission["model_repo"].as_str().unwrap_or_default();
        let last_part = || repo.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
        let name = submission["model_name"].as_str().unwrap_or_else(last_part);
        if !is_plain_name(name) {
            return fail(format!("{name:?} cannot name a fine-tune. Give a model_name of {NAME_RULE}"));
        }
        Ok(Self { base: base.into(), name: name.into() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LoraCapacity {
    pub max_loras: u16,
    pub max_lora_rank: u16,
}

impl fmt::Display for LoraCapacity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "fine-tunes up to rank {}, with {} on the device at once", self.max_lora_rank, self.max_loras)
    }
}

/// A record's `quality`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Findings {
    #[serde(flatten)]
    pub quality: Quality,
    /// A hash of the conversations and how they were formatted. Only figures with the same one compare.
    pub prompts: String,
}

/// What served before. It is in the record, since `mkml wait` or a rerun may be the one to see the update fail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rollback {
    pub placement: Placement,
    pub objects: Vec<Value>,
    pub seconds: BTreeMap<Stage, f64>,
    pub stress: Option<Stress>,
    pub profile: Option<Report>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<LoraCapacity>,
}
