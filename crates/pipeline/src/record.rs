//! All that is known of a submission. `docs/format.md` specifies how it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use mkml_chat::Submission;
use mkml_eval::Quality;
use mkml_flywheel::Profile;
use mkml_profiler::{Report, Stress};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::fine_tunes::{Capacity, Onto};
use crate::gate::Findings;
use crate::lease::Lease;
use crate::rollback::Rollback;
use crate::safety::Summary;
use crate::sources::{Role, Sources};
use crate::weights::Shared;
use crate::{Kind, Result, cannot, digest, fail};

/// Leaves room for what Kubernetes and KServe append to a name.
pub(crate) const MAX_ID_BYTES: usize = 40;
const ID_DIGITS: usize = 10;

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub(crate) format_version: u32,
    pub submission_id: String,
    pub(crate) state: Status,
    pub(crate) protected: bool,
    pub(crate) failure: Option<String>,
    /// The file's JSON.
    pub(crate) submission: Value,
    /// What it is made from.
    #[serde(default, skip_serializing_if = "Sources::is_empty")]
    pub(crate) sources: Sources,
    /// The first version's id, in a later one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) version_of: Option<String>,
    /// A hash of all that decided its weights. Submissions with the same share them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) recipe: Option<String>,
    /// Unless they are its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) weights: Option<Shared>,
    /// The ids of the others that use its weights.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) lent_to: BTreeSet<String>,
    /// Only in a fine-tune.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) onto: Option<Onto>,
    /// What a fine-tune takes from its base's file, where its own is silent. Absent in a record that inherits nothing.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub(crate) inherited: Map<String, Value>,
    /// In a fine-tune, until the gate is passed or waived.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) awaits_gate: bool,
    /// Only if it takes fine-tunes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) capacity: Option<Capacity>,
    /// The ids of those that its servers may have, by the names that they answer to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) fine_tunes: BTreeMap<String, String>,
    /// Present from the moment that a cluster may hold anything of it.
    pub(crate) placement: Option<Placement>,
    /// While an update is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rollback: Option<Rollback>,
    /// Those that `mkml deploy` keeps up on the local target.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) servers: Vec<Lease>,
    /// The stages that are finished.
    pub(crate) seconds: BTreeMap<Stage, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) quality: Option<Findings>,
    pub(crate) stress: Option<Stress>,
    pub(crate) profile: Option<Report>,
    pub(crate) safety: Option<Summary>,
    /// What a later release added, so that this one does not drop it.
    #[serde(flatten)]
    pub(crate) unknown: Map<String, Value>,
    /// It is not in a store yet, so which version it is has still to be found out.
    #[serde(skip)]
    pub(crate) is_from_file: bool,
    /// In a fine-tune from a store, its base as it was then, since that decides whether and where it runs.
    #[serde(skip)]
    pub(crate) base: Option<Box<Record>>,
}

impl Record {
    const VERSION: u32 = 1;
    /// An earlier release would take a fine-tune for a whole model, and deactivate it without unloading it.
    const FINE_TUNE_VERSION: u32 = 2;

    /// Unless an id is given, the same settings always get the same one, which is their first version's.
    pub fn for_file(file: &Path, id: Option<&str>) -> Result<Self> {
        let (_, mut submission) = Submission::read(file)?;
        submission.sort_all_objects();
        let submission_id = id.map_or_else(|| id_for(&submission, None), Into::into);
        check_id(&submission_id)?;
        Ok(Self {
            format_version: Self::VERSION,
            submission_id,
            state: Status::Pending,
            protected: false,
            failure: None,
            submission,
            sources: Sources::new(),
            version_of: None,
            recipe: None,
            weights: None,
            lent_to: BTreeSet::new(),
            onto: None,
            inherited: Map::new(),
            awaits_gate: false,
            capacity: None,
            fine_tunes: BTreeMap::new(),
            placement: None,
            rollback: None,
            servers: Vec::new(),
            seconds: BTreeMap::new(),
            quality: None,
            stress: None,
            profile: None,
            safety: None,
            unknown: Map::new(),
            is_from_file: true,
            base: None,
        })
    }

    /// As [`for_file`](Self::for_file), for a fine-tune that is to run on the servers of `base`. Each base gives another id.
    pub fn for_file_onto(file: &Path, id: Option<&str>, base: &Self) -> Result<Self> {
        let mut record = Self::for_file(file, id)?;
        if id.is_none() {
            record.submission_id = id_for(&record.submission, Some(&base.submission_id));
        }
        record.onto = Some(Onto::new(base, &record.submission)?);
        record.inherited = Submission::heritage(&base.submission);
        record.awaits_gate = true;
        record.format_version = Self::FINE_TUNE_VERSION;
        Ok(record)
    }

    pub(crate) fn parse(content: &[u8], place: impl fmt::Display) -> Result<Self> {
        let reading = format!("read the record in {place}");
        let value: Value = serde_json::from_slice(content).map_err(cannot(&reading))?;
        if let Some(version) =
            value["format_version"].as_u64().filter(|&version| version > Self::FINE_TUNE_VERSION.into())
        {
            return fail(format!("the record in {place} has format version {version}. Upgrade mkml"));
        }
        let mut record: Self = serde_json::from_value(value).map_err(cannot(&reading))?;
        record.expire_leases();
        Ok(record)
    }

    pub(crate) fn status(&self) -> Status {
        if self.protected { Status::Protected } else { self.shown_state() }
    }

    /// A fine-tune serves only while its base does.
    fn shown_state(&self) -> Status {
        if self.awaits_base() { Status::Inactive } else { self.state }
    }

    /// The record with the addresses at which it answers. A fine-tune has its base's, while it is deployed.
    fn addressed(&self) -> &Self {
        if self.shown_state() == Status::Deployed { self.host() } else { self }
    }

    /// Whether it is the same file, onto the same base if any.
    pub(crate) fn has_settings_of(&self, other: &Self) -> bool {
        self.submission == other.submission && self.base_id() == other.base_id()
    }

    /// As it is stored, with the status that it shows, and in a fine-tune its base's addresses.
    pub fn to_json(&self) -> Value {
        let mut json = serde_json::json!(self);
        json["status"] = serde_json::json!(self.status());
        let host = self.addressed();
        json["placement"] = serde_json::json!(host.placement);
        if !host.servers.is_empty() {
            json["servers"] = serde_json::json!(host.servers);
        }
        json
    }

    pub fn line(&self) -> String {
        let onto = self.base_id().map(|base| format!(", onto {base}")).unwrap_or_default();
        let doubt = if self.is_degenerate() { ", with warnings from eval" } else { "" };
        format!("{:MAX_ID_BYTES$}  {:9}  {}{onto}{doubt}", self.submission_id, self.status(), self.repo())
    }

    /// Whether it is on a cluster, and not where these say.
    pub(crate) fn is_outside(&self, target: Option<Kind>, namespace: Option<&str>) -> bool {
        self.host().placement.as_ref().is_some_and(|own| {
            target.is_some_and(|kind| kind != own.target) || namespace.is_some_and(|name| name != own.namespace)
        })
    }

    /// The file's JSON, with what it inherits.
    pub(crate) fn whole_submission(&self) -> Value {
        Submission::inheriting(&self.submission, &self.inherited)
    }

    pub(crate) fn settings(&self) -> Result<Submission> {
        let settings = mkml_chat::parse(&self.whole_submission());
        settings.map_err(cannot(format_args!("read the settings of {}", self.submission_id)))
    }

    /// For a record that is not stored yet. A stored one keeps its templates, whatever they lose.
    pub fn check_templates(&self) -> Result<()> {
        let own: Submission = mkml_chat::parse(&self.submission).map_err(mkml_chat::Error::from)?;
        Ok(own.check_slips(&Submission::default()).map_err(mkml_chat::Error::from)?)
    }

    pub(crate) fn quality(&self) -> Option<&Quality> {
        self.quality.as_ref().map(|findings| &findings.quality)
    }

    pub(crate) fn is_degenerate(&self) -> bool {
        self.quality().is_some_and(|quality| !quality.warnings.is_empty())
    }

    /// What its server calls it, as far as the record tells.
    pub(crate) fn model_name(&self) -> &str {
        if let Some(onto) = &self.onto {
            return &onto.name;
        }
        let is_repo = self.commit(Role::Model).is_some() || (self.sources.is_empty() && !self.repo().starts_with('/'));
        let last_part = self.repo().rsplit('/').find(|part| !part.is_empty()).unwrap_or_default();
        self.submission["model_name"].as_str().unwrap_or(if is_repo { self.repo() } else { last_part })
    }

    pub(crate) fn repo(&self) -> &str {
        self.submission["model_repo"].as_str().unwrap_or_default()
    }

    /// The arguments of `mkml quantize`, short of its output.
    pub(crate) fn quantize_arguments(&self) -> Vec<String> {
        let profile = Profile::deserialize(&self.submission["profile"]).unwrap_or_default();
        let mut arguments: Vec<String> =
            ["quantize", self.repo(), "--profile", &profile.to_string()].map(Into::into).into();
        arguments.extend(self.source_flags());
        arguments
    }

    /// How to open the model, for `quantize` and `serve`.
    pub(crate) fn source_flags(&self) -> Vec<String> {
        let key = |name: &str| self.submission[name].as_str();
        let flags = [
            ("--revision", self.commit(Role::Model).or(key("revision"))),
            ("--base", key("base")),
            ("--tokenizer-pattern", key("tokenizer_pattern")),
        ];
        flags.into_iter().filter_map(|(flag, value)| Some([flag, value?])).flatten().map(Into::into).collect()
    }

    /// Nothing of it runs any longer, so a rerun starts it and checks it again.
    pub(crate) fn stop(&mut self, state: Status) {
        self.state = state;
        self.rollback = None;
        self.seconds.remove(&Stage::Ready);
    }
}

/// `base` is a fine-tune's.
pub(crate) fn id_for(submission: &Value, base: Option<&str>) -> String {
    let settings = format!("{submission}{}", base.unwrap_or_default());
    format!("{}{}", id_stem(submission), digest(&settings, ID_DIGITS))
}

/// How the file's ids start, whatever it is submitted onto.
pub(crate) fn id_stem(submission: &Value) -> String {
    let name = submission["model_name"].as_str().or(submission["model_repo"].as_str()).unwrap_or_default();
    let name = name.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default().to_ascii_lowercase();
    let words: Vec<_> = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut stem = words.join("-");
    if !stem.starts_with(|c: char| c.is_ascii_alphabetic()) {
        stem.insert_str(0, "m-");
    }
    stem.truncate(MAX_ID_BYTES - ID_DIGITS - 1);
    format!("{}-", stem.trim_end_matches('-'))
}

/// An id names a folder and a Service.
pub(crate) fn check_id(id: &str) -> Result<()> {
    let is_plain = id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if is_plain && id.len() <= MAX_ID_BYTES && id.starts_with(char::is_alphabetic) && !id.ends_with('-') {
        return Ok(());
    }
    fail(format!(
        "{id} is not a submission id: up to {MAX_ID_BYTES} lower-case letters, digits and inner hyphens, a letter first"
    ))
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

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "id         {}\nmodel      {}\nstatus     {}", self.submission_id, self.repo(), self.status())?;
        if self.protected {
            write!(f, ", and {}", self.shown_state())?;
        }
        if let Some(Onto { base, name }) = &self.onto {
            if self.awaits_base() {
                write!(f, ", until its base runs again")?;
            }
            write!(f, "\nonto       {base}, under the name {name}")?;
            if self.awaits_gate {
                write!(f, ", and in no battle or blend until it passes the gate")?;
            }
        }
        self.capacity.iter().try_for_each(|capacity| write!(f, "\ntakes      {capacity}"))?;
        for (name, id) in &self.fine_tunes {
            write!(f, "\nfine-tune  {id}, under the name {name}")?;
        }
        for (role, pin) in &self.sources {
            write!(f, "\nmade from  {} at {:.12}, as its {}", pin.name, pin.version(), role.noun())?;
        }
        match &self.weights {
            Some(Shared::Of(owner)) => write!(f, "\nweights    shared with {owner}")?,
            Some(Shared::At(location)) => write!(f, "\nweights    {location}")?,
            None => self.lent_to.iter().try_for_each(|user| write!(f, "\nweights    shared with {user}"))?,
        }
        let host = self.addressed();
        host.placement.iter().try_for_each(|placement| write!(f, "\naddress    {}", placement.url))?;
        host.servers.iter().try_for_each(|lease| write!(f, "\naddress    {lease}"))?;
        for (stage, seconds) in &self.seconds {
            let result = match stage {
                Stage::Eval => self.quality().map(|quality| quality.figures.verdict()),
                Stage::Stress => self.stress.as_ref().map(Stress::verdict),
                Stage::Profile => self.profile.as_ref().map(Report::verdict),
                Stage::Score => self.safety.as_ref().map(Summary::to_string),
                _ => None,
            };
            write!(f, "\n{stage:9} {seconds:7.1} s")?;
            result.iter().try_for_each(|result| write!(f, "  {result}"))?;
        }
        if let Some(Quality { samples, warnings, .. }) = self.quality() {
            samples.iter().try_for_each(|sample| write!(f, "\nsample     {sample}"))?;
            warnings.iter().try_for_each(|warning| write!(f, "\nwarning    {warning}"))?;
        }
        self.failure.iter().try_for_each(|failure| write!(f, "\nfailure    {failure}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    proptest::proptest! {
        #[test]
        fn any_name_gives_a_valid_id_of_its_own(name in "\\PC{0,80}|[-_./A9a]{0,60}") {
            let [id, other] = [name.clone(), name.clone() + "_"].map(|repo| id_for(&json!({ "model_repo": repo }), None));
            proptest::prop_assert!(check_id(&id).is_ok() && id != other, "{id}");
        }
    }
}
