//! Points a stable name at submissions, and takes that back.
//!
//! Changes to the names of one base take turns with each other, and with the stopping of any of its models. So a name
//! never points at a model that is going.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use mkml_store::{Promotion, Promotions, Shares, Store};
use reqwest::StatusCode;
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, PodAnswer};
use crate::fine_tunes::{Servers, ServingBase, Waiting, ask_each, is_within_reach};
use crate::record::{NAME_RULE, describe_shares, is_plain_name};
use crate::turns::{Manner, in_turn};
use crate::{Lookup, Record, Registry, Result, Status, cannot, fail};

/// A server looks at the store at least once a second.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a name points, once every server has followed.
#[derive(Serialize)]
pub struct Pointer {
    name: String,
    /// Null if the name is no longer served.
    shares: Option<Shares>,
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} points at {}", self.name, describe_shares(self.shares.as_ref()))
    }
}

/// One name on the servers of one base.
pub struct StableName<'a> {
    registry: &'a Registry,
    api_key: Option<&'a str>,
    home: String,
    name: &'a str,
}

/// Of `/v1/models`.
#[derive(Deserialize)]
struct Listing {
    data: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    id: String,
    submission_id: Option<String>,
    blend: Option<Shares>,
}

/// What one server says of the name.
struct Replica {
    label: String,
    /// The id of the base's version that it runs.
    host: String,
    /// Or why the server cannot say.
    model: std::result::Result<Option<Listed>, String>,
}

impl<'a> StableName<'a> {
    /// The name on the servers of `record`.
    pub fn beside(registry: &'a Registry, api_key: Option<&'a str>, record: &Record, name: &'a str) -> Self {
        Self { registry, api_key, home: record.names_home().into(), name }
    }

    /// Finds the one base that has had this name.
    pub async fn find(lookup: &'a Lookup, api_key: Option<&'a str>, name: &'a str) -> Result<Self> {
        if let Some(base) = &lookup.base {
            return Ok(Self { registry: &lookup.registry, api_key, home: base.clone(), name });
        }
        let mut records = lookup.all().await?;
        records.retain(|record| record.promotions.names.contains_key(name));
        if records.iter().any(|record| record.promotions.shares(name).is_some()) {
            records.retain(|record| record.promotions.shares(name).is_some());
        }
        let homes = Vec::from_iter(BTreeSet::from_iter(records.iter().map(Record::names_home)));
        match homes[..] {
            [] => fail(format!("nothing has been promoted as {name}. `mkml status` shows the names")),
            [_] => Ok(Self::beside(&lookup.registry, api_key, &records[0], name)),
            _ => fail(format!("several bases have the name {name}: {}. Give one as --onto", homes.join(", "))),
        }
    }

    /// Gives a submission this share of the name's traffic. The others keep their proportions.
    pub async fn promote(&self, id: &str, share: f64) -> Result<Pointer> {
        if !is_plain_name(self.name) {
            return fail(format!("{:?} cannot be a name. Give {NAME_RULE}", self.name));
        }
        self.change(async |promotions| {
            let record = self.registry.get(id).await?;
            let earlier = promotions.shares(self.name).cloned().unwrap_or_default();
            let mut shares = earlier.clone();
            shares.remove(record.home());
            let rest: f64 = shares.values().sum();
            if rest == 0.0 && share < 1.0 {
                let name = self.name;
                return fail(format!("no other model could take the rest of {name}. Promote one --as {name} first"));
            }
            shares.values_mut().for_each(|other| *other = *other / rest * (1.0 - share));
            shares.insert(record.home().into(), share);
            shares.retain(|_, share| *share > 0.0);
            if share > 0.0 {
                self.check_serves(&record).await?;
            }
            // A rerun only waits for the servers, and leaves nothing more to roll back.
            let is_near = |(id, new): (&String, &f64)| earlier.get(id).is_some_and(|old| (old - new).abs() < 1e-9);
            if shares.len() != earlier.len() || !shares.iter().all(is_near) {
                self.append(promotions, shares);
            } else {
                let versions = if record.home.is_some() { ", since the versions of a base count as one" } else { "" };
                tracing::warn!("that is where {} points already{versions}, so there is no change to undo", self.name);
            }
            Ok(())
        })
        .await
    }

    /// Undoes the last change that has not been undone.
    pub async fn roll_back(&self) -> Result<Pointer> {
        self.change(async |promotions| {
            let mut history = promotions.names.get_mut(self.name).into_iter().flatten();
            let Some(last) = history.rfind(|promotion| promotion.undone.is_none()) else {
                return fail(format!("{} has no change left to undo", self.name));
            };
            last.undone = Some(now());
            let Some(earlier) = promotions.shares(self.name) else {
                let name = self.name;
                return fail(format!(
                    "{name} had no model before this one, so its requests would fail. For that, give --remove"
                ));
            };
            // Whichever version of the base runs, it serves itself.
            for id in earlier.keys().filter(|&id| *id != self.home) {
                self.check_serves(&self.registry.get(id).await?).await.map_err(cannot("go back"))?;
            }
            Ok(())
        })
        .await
    }

    /// Requests for the name then get 404, and its models may be stopped.
    pub async fn remove(&self) -> Result<Pointer> {
        self.change(async |promotions| {
            if promotions.shares(self.name).is_some() {
                self.append(promotions, Shares::new());
            }
            Ok(())
        })
        .await
    }

    fn append(&self, promotions: &mut Promotions, shares: Shares) {
        promotions.names.entry(self.name.into()).or_default().push(Promotion { time: now(), shares, undone: None });
    }

    async fn change(&self, edit: impl AsyncFnOnce(&mut Promotions) -> Result<()>) -> Result<Pointer> {
        let work = async {
            let folder = self.registry.folder(&self.home);
            let mut promotions = Promotions::read(&folder).await?;
            let was_served = promotions.shares(self.name).is_some();
            // Before the change, so that a wrong key changes nothing.
            let replicas = self.replicas().await?;
            edit(&mut promotions).await?;
            let shares = promotions.shares(self.name).cloned();
            let is_new = !was_served && shares.is_some();
            if is_new && replicas.iter().any(|replica| matches!(replica.model, Ok(Some(_)))) {
                let name = self.name;
                return fail(format!(
                    "a model or a blend already answers to {name} on these servers. Choose another --as"
                ));
            }
            promotions.base = self.home.clone();
            promotions.write(&folder).await?;
            self.await_followed(shares.as_ref()).await?;
            Ok(Pointer { name: self.name.into(), shares })
        };
        in_turn(self.registry, &turn_of(&self.home), Manner::Steadfast, Box::pin(work)).await
    }

    /// Returns once every server could answer with it.
    async fn check_serves(&self, record: &Record) -> Result<()> {
        let id = &record.submission_id;
        if record.state() != Status::Deployed || record.awaits_base() {
            return fail(format!("{id} is not deployed. Start it first, with `mkml deploy {id}`"));
        }
        if record.awaits_gate {
            return fail(format!("{id} has not passed the gate. `mkml submit {id}` runs that"));
        }
        if record.host().placement.is_some() && matches!(self.registry.root(), Store::Folder(_)) {
            return fail(format!("the pods of {id} cannot read {}. Use --store s3://…", self.registry.root()));
        }
        match ServingBase::of(self.registry, self.api_key, record).await? {
            Some(base) => base.await_loaded(FOLLOW_TIMEOUT).await,
            None => Ok(()),
        }
    }

    async fn await_followed(&self, shares: Option<&Shares>) -> Result<()> {
        let mut waiting = Waiting::new();
        loop {
            let Some(obstacle) = self.replicas().await?.iter().find_map(|replica| self.obstacle(replica, shares))
            else {
                return Ok(());
            };
            if waiting.start.elapsed() > FOLLOW_TIMEOUT {
                return fail(format!(
                    "the store has the change, but {obstacle}. A server that an earlier release started follows no names \
                     until it is deployed again"
                ));
            }
            waiting.pause(obstacle).await;
        }
    }

    fn obstacle(&self, Replica { label, host, model }: &Replica, shares: Option<&Shares>) -> Option<String> {
        let as_served = |(id, &share): (&String, &f64)| (if *id == self.home { host } else { id }.clone(), share);
        let expected = shares.map(|shares| Shares::from_iter(shares.iter().map(as_served)));
        match model {
            Ok(model) if model.as_ref().and_then(|model| model.blend.as_ref()) == expected.as_ref() => None,
            Ok(_) => Some(format!("{label} has not followed it yet")),
            Err(trouble) => Some(format!("{label} {trouble}")),
        }
    }

    /// Of every version of the base that runs.
    async fn replicas(&self) -> Result<Vec<Replica>> {
        let mut replicas = Vec::new();
        for host in self.registry.hosts(&self.home).await?.into_iter().filter(is_within_reach) {
            let id = &host.submission_id;
            let cluster = match &host.placement {
                Some(placement) => Some(Cluster::holding(id, placement).await?),
                None => None,
            };
            let servers = Servers::of(cluster.as_ref());
            for (label, answer) in ask_each(self.registry, self.api_key, id, servers, "/v1/models").await? {
                let model = match answer {
                    PodAnswer::Given(StatusCode::OK, body) => {
                        let Listing { data } =
                            serde_json::from_slice(&body).map_err(cannot("read a list of models"))?;
                        Ok(data
                            .into_iter()
                            .find(|it| it.id == self.name || it.submission_id.as_deref() == Some(self.name)))
                    }
                    PodAnswer::Given(StatusCode::UNAUTHORIZED, _) => {
                        return fail(format!("{label} wants its API key. Give --api-key, or set MKML_API_KEY"));
                    }
                    PodAnswer::Given(status, _) => Err(format!("answers with {status}")),
                    PodAnswer::Missing(cause) => Err(format!("does not answer: {cause}")),
                };
                replicas.push(Replica { label, host: id.clone(), model });
            }
        }
        Ok(replicas)
    }
}

/// What the changes to a base's names take turns for. No id has a dot.
pub(crate) fn turn_of(home: &str) -> String {
    format!("{home}.names")
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
