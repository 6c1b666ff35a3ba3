//! All that is known of a submission. `docs/format.md` specifies how it is stored.

mod display;
mod ids;
mod lease;
mod names;
mod parts;
mod transitions;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use mkml_chat::Submission;
use mkml_eval::Quality;
use mkml_flywheel::Profile;
use mkml_profiler::{Report, Stress};
use mkml_store::Promotions;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::ids::{MAX_ID_BYTES, check_id, id_for, id_stem};
pub(crate) use self::lease::Lease;
pub(crate) use self::names::{describe_shares, percent};
pub use self::parts::Kind;
pub(crate) use self::parts::*;
use crate::error::{Error, Result, cannot, fail};
use crate::safety::SafetySummary;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub(crate) format_version: u32,
    pub submission_id: String,
    /// Only `transitions.rs` changes the state.
    state: Status,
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
    /// Where the weights are, unless they are in this submission's own folder.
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
    /// Whether a fine-tune's last `eval` stage failed it. Only another `submit` overturns that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) failed_gate: bool,
    /// The room that a base's servers keep for fine-tunes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) capacity: Option<LoraCapacity>,
    /// The ids of those that its servers may have, by the names that they answer to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) fine_tunes: BTreeMap<String, String>,
    /// The earlier version of a base whose fine-tunes and names are this one's too, since the weights are the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) home: Option<String>,
    /// The later versions whose home this is, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) heirs: Vec<String>,
    /// Present from the moment that a cluster may hold anything of it.
    pub(crate) placement: Option<Placement>,
    /// Whether its objects are a Helm release's, which mkml leaves alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) registered: bool,
    /// While an update is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rollback: Option<Rollback>,
    /// Those that `mkml deploy` keeps up on the local target.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) servers: Vec<Lease>,
    /// The stages that are finished, and what each took.
    pub(crate) seconds: BTreeMap<Stage, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) quality: Option<Findings>,
    pub(crate) stress: Option<Stress>,
    pub(crate) profile: Option<Report>,
    pub(crate) safety: Option<SafetySummary>,
    /// What a later release added, so that this one does not drop it.
    #[serde(flatten)]
    pub(crate) unknown: Map<String, Value>,
    /// It is not in a store yet, so which version it is has still to be found out.
    #[serde(skip)]
    pub(crate) is_from_file: bool,
    /// In a fine-tune from a store, its base as it was then, since that decides whether and where it runs.
    #[serde(skip)]
    pub(crate) base: Option<Box<Record>>,
    /// Those of its servers, if a [`Lookup`](crate::Lookup) found it.
    #[serde(skip)]
    pub(crate) promotions: Arc<Promotions>,
}

impl Record {
    const VERSION: u32 = 1;
    /// An earlier release would take a fine-tune for a whole model, and deactivate it without unloading it.
    const FINE_TUNE_VERSION: u32 = 2;

    /// Unless an id is given, the same settings always get the same one, which is their first version's. A fine-tune
    /// is to run on the servers of `base`, and each base gives another id.
    pub fn for_file(file: &Path, id: Option<&str>, base: Option<&Self>) -> Result<Self> {
        let (_, mut submission) = Submission::read(file)?;
        submission.sort_all_objects();
        let base_id = base.map(Self::home);
        let submission_id = id.map_or_else(|| id_for(&submission, base_id), Into::into);
        let onto = base_id.map(|base| Onto::new(base, &submission)).transpose()?;
        check_id(&submission_id)?;
        Ok(Self {
            format_version: if base.is_some() { Self::FINE_TUNE_VERSION } else { Self::VERSION },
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
            onto,
            inherited: base.map(|base| Submission::heritage(&base.submission)).unwrap_or_default(),
            awaits_gate: base.is_some(),
            failed_gate: false,
            capacity: None,
            fine_tunes: BTreeMap::new(),
            home: None,
            heirs: Vec::new(),
            placement: None,
            registered: false,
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
            promotions: Arc::default(),
        })
    }

    pub(crate) fn parse(content: &[u8], place: impl fmt::Display) -> Result<Self> {
        let damaged = |cause| Error::Unreadable(format!("cannot read the record in {place}: {cause}"));
        let value: Value = serde_json::from_slice(content).map_err(damaged)?;
        if let Some(version) =
            value["format_version"].as_u64().filter(|&version| version > Self::FINE_TUNE_VERSION.into())
        {
            return Err(Error::Unreadable(format!("the record in {place} has format version {version}. Upgrade mkml")));
        }
        let mut record: Self = serde_json::from_value(value).map_err(damaged)?;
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
        for (name, history) in self.histories() {
            json["names"][name] = serde_json::json!({ "shares": self.promotions.shares(name), "history": history });
        }
        json
    }

    pub fn line(&self) -> String {
        let onto = self.base_id().map(|base| format!(", onto {base}")).unwrap_or_default();
        let doubt = if self.is_degenerate() { ", with warnings from eval" } else { "" };
        let names = String::from_iter(self.shares().map(|(name, share)| format!(", as {name}{}", percent(share))));
        format!("{:MAX_ID_BYTES$}  {:9}  {}{onto}{names}{doubt}", self.submission_id, self.status(), self.repo())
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
        let is_repo =
            self.commit(SourceRole::Model).is_some() || (self.sources.is_empty() && !self.repo().starts_with('/'));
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
            ("--revision", self.commit(SourceRole::Model).or(key("revision"))),
            ("--base", key("base")),
            ("--tokenizer-pattern", key("tokenizer_pattern")),
        ];
        flags.into_iter().filter_map(|(flag, value)| Some([flag, value?])).flatten().map(Into::into).collect()
    }

    /// Whether it runs on the servers of another submission.
    pub fn is_fine_tune(&self) -> bool {
        self.onto.is_some()
    }

    pub(crate) fn base_id(&self) -> Option<&str> {
        self.onto.as_ref().map(|onto| onto.base.as_str())
    }

    /// The id under which a base's fine-tunes and names are kept.
    pub fn home(&self) -> &str {
        self.home.as_deref().unwrap_or(&self.submission_id)
    }

    /// Whether it is a fine-tune that lacks only a running base.
    pub(crate) fn awaits_base(&self) -> bool {
        let is_base_up = self.base.as_ref().is_some_and(|base| base.state == Status::Deployed);
        self.is_fine_tune() && self.state == Status::Deployed && !is_base_up
    }

    /// The record that says where it runs: its base's, or else its own.
    pub(crate) fn host(&self) -> &Self {
        self.base.as_deref().unwrap_or(self)
    }

    /// Refuses what would pull a base from under its fine-tunes.
    pub(crate) fn check_has_no_fine_tunes(&self) -> Result<()> {
        if self.fine_tunes.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = self.fine_tunes.values().map(String::as_str).collect();
        fail(format!(
            "{} is the base of fine-tunes that run whenever it does. Deactivate them or tear them down first: {}",
            self.submission_id,
            ids.join(" ")
        ))
    }

    /// Refuses to start or stop what Helm runs.
    pub(crate) fn check_is_not_helms(&self) -> Result<()> {
        if self.registered {
            return fail(format!("{} is a Helm release. Change it with `helm upgrade`", self.submission_id));
        }
        Ok(())
    }

    /// Whether `model_repo` is no checkpoint, but weights that were quantized before.
    pub(crate) fn names_finished_weights(&self) -> bool {
        self.weights.is_some() && self.recipe.is_none()
    }

    /// Once it has let go of them, those in its folder are only there for others.
    pub(crate) fn keeps_weights(&self) -> bool {
        self.state != Status::Torndown || self.has_finished(Stage::Quantize)
    }

    pub(crate) fn can_lend(&self) -> bool {
        self.weights.is_none() && (self.has_finished(Stage::Quantize) || !self.lent_to.is_empty())
    }

    pub(crate) fn commit(&self, role: SourceRole) -> Option<&str> {
        self.sources.get(&role)?.commit.as_deref()
    }

    /// A reward model is read at every start, so a server is told which one.
    pub(crate) fn reward_variables(&self) -> BTreeMap<String, String> {
        let Some(pin) = self.sources.get(&SourceRole::RewardModel) else { return BTreeMap::new() };
        let mut variables = BTreeMap::from([("MKML_REWARD_MODEL".into(), pin.name.clone())]);
        variables.extend(pin.commit.clone().map(|commit| ("MKML_REWARD_REVISION".into(), commit)));
        variables
    }

    pub(crate) fn check(&self, now: &Sources) -> Result<()> {
        let Some(role) = changed(&self.sources, now) else { return Ok(()) };
        fail(format!(
            "the {} {} has changed since {} was submitted. Submit the file again, for a new version",
            role.noun(),
            now[&role].name,
            self.submission_id
        ))
    }

    pub(crate) fn state(&self) -> Status {
        self.state
    }

    pub(crate) fn is_gone(&self) -> bool {
        matches!(self.state, Status::Torndown | Status::Failed)
    }

    pub(crate) fn has_finished(&self, stage: Stage) -> bool {
        self.seconds.contains_key(&stage)
    }
}
