//! A fine-tune's base, and whether the fine-tune can go onto it.

use std::fs;

use mkml_chat::Submission;
use mkml_store::{Promotions, Store};

use crate::cluster::Cluster;
use crate::link::Link;
use crate::local::{self, Variables};
use crate::record::{Lease, LoraCapacity, Onto, SourceRole};
use crate::sources::Names;
use crate::{Kind, Record, Registry, Result, Status, Target, fail};

/// The base of one fine-tune.
#[derive(Clone)]
pub(crate) struct ServingBase<'a> {
    pub(super) registry: &'a Registry,
    /// For asking the base's servers.
    pub(super) api_key: Option<&'a str>,
    /// Of the version that checks are run on.
    pub(crate) record: Record,
    /// The other versions that serve its fine-tunes.
    peers: Vec<Record>,
    /// The fine-tune's.
    pub(super) fine_tune_id: String,
    pub(super) name: String,
    pub(super) adapter: Store,
}

impl<'a> ServingBase<'a> {
    /// `None` unless it is a fine-tune.
    pub async fn of(registry: &'a Registry, api_key: Option<&'a str>, fine_tune: &Record) -> Result<Option<Self>> {
        let Some(Onto { base, name }) = fine_tune.onto.clone() else { return Ok(None) };
        let mut hosts = registry.hosts(&base).await?.into_iter();
        let record = hosts.next().ok_or_else(|| registry.unknown(&base))?;
        let peers = hosts.filter(is_within_reach).collect();
        let adapter = registry.weights(fine_tune)?;
        let fine_tune_id = fine_tune.submission_id.clone();
        Ok(Some(Self { registry, api_key, record, peers, fine_tune_id, name, adapter }))
    }

    /// Itself, and then the same for each of its peers.
    pub(super) fn versions(&self) -> impl Iterator<Item = Self> {
        [&self.record].into_iter().chain(&self.peers).map(|record| Self { record: record.clone(), ..self.clone() })
    }

    pub(super) fn lora_store(&self) -> Store {
        self.registry.lora_store(self.record.home())
    }

    pub(super) fn id(&self) -> &str {
        &self.record.submission_id
    }

    /// Absent for the local target.
    pub async fn cluster(&self) -> Result<Option<Cluster>> {
        match &self.record.placement {
            Some(placement) => Cluster::holding(self.id(), placement).await.map(Some),
            None => Ok(None),
        }
    }

    /// To its running servers.
    pub async fn link(&self) -> Result<Link> {
        if let Some(cluster) = self.cluster().await? {
            return Ok(Link::Cluster(cluster.tunnel().await?));
        }
        match self.record.servers.iter().find(|lease| lease.is_here()) {
            Some(lease) => Ok(Link::Running(lease.url.clone())),
            None => fail(format!("{} has no server on this machine", self.id())),
        }
    }

    /// All that the records and the flags tell, which is before anything is made.
    pub async fn check(&self, fine_tune: &Record, target: &Target) -> Result<()> {
        self.check_vacancy(&self.record)?;
        let promotions = Promotions::read(&self.registry.folder(self.record.home())).await?;
        if let Some(name) = [&self.name, &self.fine_tune_id].into_iter().find(|name| promotions.shares(name).is_some())
        {
            return fail(format!(
                "{name} is a promoted name. Give this one another model_name or --id, and promote it"
            ));
        }
        self.check_settings(fine_tune, target).await?;
        // The servers' own limits show when they load the fine-tune.
        local::check_settings(fine_tune, &["serve".into(), format!("--max-num-seqs={}", u16::MAX)], &Variables::new())
            .await?;
        self.check_flags(target)
    }

    /// `home` is the record that lists the fine-tunes, perhaps a newer one.
    pub(super) fn check_vacancy(&self, home: &Record) -> Result<()> {
        let id = self.id();
        let base = if home.submission_id == id { home } else { &self.record };
        let name = &self.name;
        if let Some(own_base) = base.base_id() {
            return fail(format!("{id} is a fine-tune itself. Give its base: --onto {own_base}"));
        }
        capacity_of(base)?;
        if base.state() != Status::Deployed {
            return fail(format!("the base {id} is {}. Start it first, with `mkml deploy {id}`", base.state()));
        }
        if base.rollback.is_some() {
            return fail(format!("the base {id} is being updated. `mkml wait {id}` sees that through"));
        }
        if base.submission["model_name"] == **name {
            return fail(format!("the base {id} answers to the name {name}. Give the fine-tune another model_name"));
        }
        match home.fine_tunes.get(name) {
            Some(holder) if *holder != self.fine_tune_id => fail(format!(
                "{holder} answers to the name {name} on {id}. Give this one another model_name. `mkml promote` gives a name \
                 that can move from one to another"
            )),
            _ => Ok(()),
        }
    }

    /// What the file asks of the whole server must be what the base has.
    async fn check_settings(&self, fine_tune: &Record, target: &Target) -> Result<()> {
        let id = self.id();
        let refuse = |key: &str, asked: &str, theirs: &str| {
            fail(format!(
                "{key} {asked} cannot take effect, since the fine-tunes of {id} share its own, which is {theirs}. \
                 Leave it out, or submit this one without --onto"
            ))
        };
        let mut profile = self.record.settings()?.profile.unwrap_or_default();
        if self.record.names_finished_weights() {
            profile = self.registry.manifest(&self.record).await?.map_or(profile, |manifest| manifest.profile);
        }
        if let Some(asked) = fine_tune.settings()?.profile.filter(|&asked| asked != profile) {
            return refuse("profile", &asked.to_string(), &profile.to_string());
        }
        let pattern = self.record.submission["tokenizer_pattern"].as_str().unwrap_or("tokenizer.json");
        if let Some(asked) = fine_tune.submission["tokenizer_pattern"].as_str().filter(|&asked| asked != pattern) {
            return refuse("tokenizer_pattern", asked, pattern);
        }
        for key in Submission::SAFETY_KEYS {
            match [fine_tune, &self.record].map(|record| record.submission.get(key)) {
                [Some(asked), theirs] if Some(asked) != theirs => {
                    return refuse(key, &asked.to_string(), &theirs.map_or("none".into(), ToString::to_string));
                }
                _ => {}
            }
        }
        let [asked, theirs] = [fine_tune, &self.record].map(|record| record.submission["draft_repo"].as_str());
        if asked.is_some_and(|asked| theirs.is_none_or(|theirs| !is_same_source(asked, theirs))) {
            tracing::warn!("draft_repo has no effect, since the fine-tunes of {id} share its drafter, if it has one");
        }

        let pin = self.record.sources.get(&SourceRole::RewardModel);
        let reward_model = pin.map(|pin| pin.name.as_str()).or(self.record.submission["reward_repo"].as_str());
        let asked = Names::of(fine_tune, target)?.reward_model;
        match (asked.as_deref(), reward_model) {
            (Some(asked), Some(theirs)) if is_same_source(asked, theirs) => Ok(()),
            (Some(asked), theirs) => {
                let key =
                    if fine_tune.submission["reward_repo"] == asked { "reward_repo" } else { "MKML_REWARD_MODEL" };
                refuse(key, asked, theirs.unwrap_or("none"))
            }
            (None, Some(theirs)) => {
                tracing::info!("the reward model of {id}, {theirs}, ranks this one's candidates too");
                Ok(())
            }
            (None, None) => Ok(()),
        }
    }

    /// A script may give every submission the same flags, so those for pods of its own get only a warning.
    fn check_flags(&self, target: &Target) -> Result<()> {
        let id = self.id();
        let placement = self.record.placement.as_ref();
        // The local target is also what no flag gives.
        let kind = Some(target.kind).filter(|&kind| kind != Kind::Local);
        if self.record.is_outside(kind, target.cluster.namespace.as_deref()) || (placement.is_none() && kind.is_some())
        {
            let place = placement.map_or("on the local target".into(), |placement| format!("at {}", placement.url));
            return fail(format!("a fine-tune runs where its base does, and {id} is {place}. Leave --target out"));
        }
        self.max_rank(target)?;
        let flags = [
            ("--replicas", target.cluster.replicas != 1),
            ("--max-replicas", target.cluster.max_replicas.is_some()),
            ("--gpu-type", target.cluster.gpu_type.is_some()),
            ("--expose", target.cluster.expose),
            ("--env", !target.variables.is_empty()),
            ("--enable-lora or --max-loras", target.loras.asks_for_room()),
        ];
        for (flag, _) in flags.into_iter().filter(|&(_, is_given)| is_given) {
            tracing::warn!("{flag} does not change the servers of {id}. For that, deploy {id} with it");
        }
        Ok(())
    }

    pub(super) fn max_rank(&self, target: &Target) -> Result<u16> {
        let most = capacity_of(&self.record)?.max_lora_rank;
        match target.loras.max_lora_rank {
            Some(asked) if asked > most => {
                fail(format!("{} takes ranks up to {most}. Deploy it with --max-lora-rank {asked} first", self.id()))
            }
            asked => Ok(asked.unwrap_or(most)),
        }
    }
}

/// Whether a version of a base has servers that this command can ask.
pub(crate) fn is_within_reach(host: &Record) -> bool {
    host.state() == Status::Deployed && (host.placement.is_some() || host.servers.iter().any(Lease::is_here))
}

pub(super) fn capacity_of(base: &Record) -> Result<LoraCapacity> {
    let id = &base.submission_id;
    match base.capacity {
        Some(capacity) => Ok(capacity),
        None => fail(format!(
            "{id} was not started to take fine-tunes, which needs memory on its device. \
             Submit or deploy it again with --enable-lora, or with --max-loras N"
        )),
    }
}

/// A folder has many spellings.
pub(crate) fn is_same_source(one: &str, other: &str) -> bool {
    one == other || matches!((fs::canonicalize(one), fs::canonicalize(other)), (Ok(one), Ok(other)) if one == other)
}
