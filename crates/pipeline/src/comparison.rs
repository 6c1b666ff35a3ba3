//! Runs submissions and settings over the same conversations and seeds, under one reward model.

use std::num::NonZeroUsize;
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use mkml_chat::Formatter;
use mkml_profiler::{Arm, Comparison, Endpoint, Recording, Turn};
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::fine_tunes::{ServingBase, is_same_source};
use crate::link::Link;
use crate::local::{LocalServer, Log, Variables};
use crate::record::SourceRole;
use crate::{Conversations, Lookup, Record, Registry, Result, RunningService, fail};

/// A log's own would hide the differences that are to be measured.
const SETTINGS_KEYS: [&str; 3] = ["generation_params", "formatter", "model"];

pub struct Comparing {
    pub conversations: Conversations,
    pub variations: Vec<Variation>,
    /// In place of the submissions' own.
    pub reward_model: Option<String>,
    /// The first conversation's. Each next one has one more.
    pub seed: u64,
    pub concurrency: NonZeroUsize,
    pub timeout: Duration,
    pub api_key: Option<String>,
    pub progress: fn(&'static str, usize) -> ProgressBar,
}

/// A key of `generation_params` or `formatter`, and the values to try. It is written `KEY=V1,V2`.
#[derive(Clone)]
pub struct Variation {
    key: String,
    values: Vec<Value>,
}

impl FromStr for Variation {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (key, values) =
            text.split_once('=').filter(|(_, values)| !values.trim().is_empty()).ok_or("expected KEY=V1,V2")?;
        if key == "reward_max_token_input" {
            return Err("it would change the scale that all are judged on".into());
        }
        let values = serde_json::from_str(&format!("[{values}]"))
            .unwrap_or_else(|_| values.split(',').map(Into::into).collect());
        Ok(Self { key: key.into(), values })
    }
}

/// One value of each variation.
#[derive(Clone)]
struct Settings {
    label: String,
    /// A part of a `/chat` body.
    keys: Value,
}

/// A reward model, and what it reads.
#[derive(PartialEq)]
struct Judge {
    model: String,
    revision: Option<String>,
    formatter: Value,
    tokens: Value,
}

impl Judge {
    fn of(record: &Record) -> Option<Self> {
        let host = record.host();
        let pin = host.sources.get(&SourceRole::RewardModel);
        let model = pin.map(|pin| pin.name.as_str()).or(host.submission["reward_repo"].as_str())?;
        Some(Self { revision: pin.and_then(|pin| pin.commit.clone()), ..Self::reading_as(record, model) })
    }

    fn reading_as(record: &Record, model: &str) -> Self {
        let settings = record.whole_submission();
        let tokens = settings["generation_params"]["reward_max_token_input"].clone();
        Self { model: model.into(), revision: None, formatter: settings["reward_formatter"].clone(), tokens }
    }

    /// The record with this judge in place of its own, for a server that no store learns of.
    fn imposed_on(&self, record: &Record) -> Record {
        let mut judged = record.clone();
        judged.sources.retain(|&role, _| role < SourceRole::RewardModel);
        judged.submission = record.whole_submission();
        judged.inherited.clear();
        judged.submission["reward_repo"] = self.model.as_str().into();
        judged.submission["reward_formatter"] = self.formatter.clone();
        judged.submission["generation_params"]["reward_max_token_input"] = self.tokens.clone();
        mkml_chat::tidy(&mut judged.submission);
        judged
    }

    fn variables(&self) -> Variables {
        let revision = self.revision.clone().map(|revision| ("MKML_REWARD_REVISION".into(), revision));
        [("MKML_REWARD_MODEL".into(), self.model.clone())].into_iter().chain(revision).collect()
    }
}

impl Comparing {
    /// `names` are ids or files. The first, with the first value of each variation, is what the others are held against.
    pub async fn run(&self, lookup: &Lookup, names: &[String]) -> Result<Comparison> {
        for (index, Variation { key, .. }) in self.variations.iter().enumerate() {
            if self.variations[..index].iter().any(|earlier| earlier.key == *key) {
                return fail(format!("--vary has {key} twice. Give its values together"));
            }
        }
        let mut records = Vec::new();
        for name in names {
            records.push(subject(lookup, name).await?);
        }
        let judge = self.judge(&records)?;
        let settings = self.settings();
        for (record, Settings { keys, .. }) in
            records.iter().flat_map(|record| settings.iter().map(move |it| (record, it)))
        {
            let changes = keys["generation_params"].as_object().cloned().unwrap_or_default();
            let params = mkml_chat::overridden(&record.settings()?.generation_params, changes, "--vary");
            params.map_err(mkml_chat::Error::from)?;
        }

        let bar = (self.progress)("comparing", records.len() * settings.len() * self.conversations.count());
        let mut arms = Vec::new();
        for (name, record) in names.iter().zip(records) {
            // One at a time, since each may need the whole device.
            let mut service = self.reach(&lookup.registry, record, &judge).await?;
            for Settings { label, keys } in &settings {
                let name = format!("{name}{label}");
                arms.push(service.with_endpoint(async |endpoint| self.arm(name, endpoint, keys, &bar).await).await?);
            }
        }
        Ok(Comparison::new(mkml_store::redact(&judge.model), &arms)?)
    }

    fn judge(&self, records: &[Record]) -> Result<Judge> {
        if let Some(model) = &self.reward_model {
            let own = Judge::of(&records[0]).filter(|own| is_same_source(&own.model, model));
            return Ok(own.unwrap_or_else(|| Judge::reading_as(&records[0], model)));
        }
        let mut judges = records.iter().filter_map(Judge::of);
        let Some(first) = judges.next() else {
            return fail("none of these has a reward_repo to judge by. Give --reward-model");
        };
        match judges.find(|other| !is_same_source(&other.model, &first.model)) {
            Some(other) => fail(format!(
                "the scores of {} and {} do not compare. Choose one as --reward-model",
                first.model, other.model
            )),
            None => Ok(first),
        }
    }

    fn settings(&self) -> Vec<Settings> {
        let mut all = vec![Settings { label: String::new(), keys: json!({}) }];
        for Variation { key, values } in &self.variations {
            let group = if Formatter::KEYS.contains(&key.as_str()) { "formatter" } else { "generation_params" };
            let with = |earlier: &Settings, value: &Value| {
                let mut keys = earlier.keys.clone();
                keys[group][key] = value.clone();
                Settings { label: format!("{} {key}={value}", earlier.label), keys }
            };
            all = all.iter().flat_map(|earlier| values.iter().map(move |value| with(earlier, value))).collect();
        }
        all
    }

    /// Its own servers serve if they judge alike. Otherwise a local one is started.
    async fn reach<'a>(&self, registry: &'a Registry, record: Record, judge: &Judge) -> Result<RunningService<'a>> {
        let api_key = self.api_key.clone();
        if !record.is_from_file && Judge::of(&record).as_ref() == Some(judge) {
            return RunningService::reach(registry, record, api_key).await;
        }
        if !record.is_from_file && !registry.has_weights(&record).await? {
            return fail(format!("{} has no weights in the store. Submit it again", record.submission_id));
        }
        let judged = judge.imposed_on(&record);
        let server = match ServingBase::of(registry, self.api_key.as_deref(), &record).await? {
            Some(mut base) => {
                base.record = judge.imposed_on(&base.record);
                base.start_server(&judged, &judge.variables()).await?
            }
            None => {
                let weights = (!record.is_from_file).then(|| registry.weights(&record)).transpose()?;
                let model = Vec::from_iter(weights.map(|weights| weights.to_string()));
                let mut server = LocalServer::start(&judged, model, 0, &judge.variables(), Log::Hidden).await?;
                server.ready().await.map(|()| server)?
            }
        };
        RunningService::new(registry, judged, Link::Local(server.into()), api_key)
    }

    async fn arm(&self, name: String, endpoint: &Endpoint, keys: &Value, bar: &ProgressBar) -> Result<Arm> {
        // Prompts that another arm has left in the cache would make this one look cheaper.
        let cache_salt = format!("{name} {:?}", std::time::SystemTime::now());
        let ask = async |index: usize| {
            let Value::Object(mut body) = self.conversations.body(index) else { unreachable!("a body is an object") };
            body.retain(|key, _| !SETTINGS_KEYS.contains(&key.as_str()));
            body.extend(keys.as_object().cloned().unwrap_or_default());
            body.insert("seed".into(), self.seed.wrapping_add(index as u64).into());
            body.insert("cache_salt".into(), cache_salt.as_str().into());
            let turn = match endpoint.chat_retrying::<Turn>(&body.into(), self.timeout).await {
                Err(refusal @ mkml_profiler::Error::Refused { status: StatusCode::BAD_REQUEST, .. }) => Err(refusal),
                answer => Ok(answer?),
            };
            bar.inc(1);
            Ok::<_, crate::Error>(turn)
        };
        let start = Instant::now();
        let turns = stream::iter(0..self.conversations.count()).map(ask).buffered(self.concurrency.get());
        let turns: Vec<_> = turns.try_collect().await?;
        let seconds = start.elapsed().as_secs_f64();
        let refusals =
            Vec::from_iter((1..).zip(&turns).filter_map(|(number, turn)| Some((number, turn.as_ref().err()?))));
        if let Some((number, refusal)) = refusals.first() {
            let count = refusals.len();
            if count == turns.len() {
                return fail(format!("{name} refuses every conversation: {refusal}"));
            }
            tracing::warn!(
                "{name} refuses {count} conversations, which are left out for all. Number {number}: {refusal}"
            );
        }
        Ok(Arm { name, turns: turns.into_iter().map(std::result::Result::ok).collect(), seconds })
    }
}

/// A file stands for its sources as they are now. Only a fine-tune's needs its record, which has what it inherits.
async fn subject(lookup: &Lookup, name: &str) -> Result<Record> {
    if !Path::new(name).is_file() {
        return lookup.find(name).await;
    }
    let whole = Record::for_file(name.as_ref(), None, None)?;
    let mut fine_tunes = lookup.all().await?;
    fine_tunes.retain(|record| record.is_fine_tune() && !record.is_gone() && record.submission == whole.submission);
    let ids = Vec::from_iter(fine_tunes.iter().map(|record| record.submission_id.as_str()));
    match ids[..] {
        [] => return Ok(whole),
        [id] => tracing::info!("{name} stands for {id}, as it was submitted"),
        _ => return fail(format!("{name} stands for several: {}. Give an id", ids.join(", "))),
    }
    Ok(fine_tunes.remove(0))
}
