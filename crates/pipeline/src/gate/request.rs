//! What `mkml eval` is asked, and what it answers. Both go through the store, since a Job has no other way back.

use mkml_eval::{Figures, Quality, Sample};
use mkml_profiler::Recording;
use mkml_store::Store;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::record::{Shared, SourceRole};
use crate::sources::Names;
use crate::sources::check_sources;
use crate::{Conversations, Error, Record, Registry, Result, Target, cannot, digest, fail};

const REQUEST: &str = "request.json";
const OUTCOME: &str = "outcome.json";
const SAMPLES: usize = 4;

#[derive(Serialize, Deserialize)]
pub struct EvalRequest {
    /// As `mkml eval` takes its MODEL. For a fine-tune, its base's.
    pub weights: String,
    pub adapter: Option<String>,
    pub max_lora_rank: Option<u16>,
    /// The checkpoint. Without one, it is the repo that the weights name.
    pub reference: Option<String>,
    pub revision: Option<String>,
    pub base: Option<String>,
    /// A submission file's JSON.
    pub submission: Value,
    /// `/chat` bodies.
    pub conversations: Vec<Value>,
    /// What the same weights gave on the same prompts. Then only samples are needed.
    pub known: Option<Figures>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub quality: std::result::Result<Quality, String>,
    pub seconds: f64,
}

impl EvalRequest {
    /// More than any usual `--windows` takes.
    pub const MOST_CONVERSATIONS: usize = 1024;

    /// By default on the built-in conversations.
    pub fn new(weights: String, submission: Value, conversations: Option<&Conversations>) -> Self {
        let conversations = conversations.cloned().unwrap_or_else(Conversations::built_in);
        let bodies = (0..conversations.count().min(Self::MOST_CONVERSATIONS)).map(|index| conversations.body(index));
        // The settings are the submission's, whatever a body has beside its conversation.
        let keys = ["memory", "prompt", "chat_history", "bot_name", "user_name"];
        let conversation = |body: Value| keys.iter().filter_map(|&key| Some((key, body.get(key)?.clone()))).collect();
        Self {
            weights,
            adapter: None,
            max_lora_rank: None,
            reference: None,
            revision: None,
            base: None,
            submission,
            conversations: bodies.map(conversation).collect(),
            known: None,
        }
    }

    /// The `/chat` bodies whose replies are shown. Each is one draw, so that no ranking hides what the model does.
    pub fn sample_bodies(&self) -> impl Iterator<Item = Value> {
        self.conversations.iter().take(SAMPLES).cloned().enumerate().map(|(seed, mut body)| {
            body["seed"] = seed.into();
            body["generation_params"] = json!({ "best_of": 1 });
            body
        })
    }

    pub fn sample(body: &Value, reply: String) -> Sample {
        let last = body["chat_history"].as_array().and_then(|history| history.last()?["message"].as_str());
        Sample::new(last.unwrap_or_default().into(), reply)
    }

    /// `None` if nothing is asked there.
    pub async fn take(folder: &Store) -> Result<Option<Self>> {
        read(folder, REQUEST).await
    }

    pub async fn answer(folder: &Store, quality: std::result::Result<Quality, String>, seconds: f64) -> Result<()> {
        write(folder, OUTCOME, &Outcome { quality, seconds }).await
    }

    pub(crate) async fn put(&self, folder: &Store) -> Result<()> {
        folder.remove(OUTCOME).await?;
        write(folder, REQUEST, self).await
    }

    /// With its outcome.
    pub(crate) async fn remove(folder: &Store) -> Result<()> {
        folder.remove(REQUEST).await?;
        folder.remove(OUTCOME).await?;
        folder.remove_if_empty();
        Ok(())
    }

    pub(crate) async fn outcome(folder: &Store) -> Result<Option<Outcome>> {
        read(folder, OUTCOME).await
    }

    pub(crate) fn prompts(&self) -> String {
        let budget = &self.submission["generation_params"]["max_input_tokens"];
        digest(&mkml_loader::canonical_json(json!([self.conversations, self.submission["formatter"], budget])), 16)
    }
}

async fn read<T: DeserializeOwned>(folder: &Store, name: &str) -> Result<Option<T>> {
    let parsed = folder.read(name).await?.map(|content| serde_json::from_slice(&content));
    parsed.transpose().map_err(cannot(format_args!("read {folder}/{name}")))
}

async fn write(folder: &Store, name: &str, content: &impl Serialize) -> Result<()> {
    folder.update(name, |_| Ok::<_, Error>(serde_json::to_vec(content).expect("plain data"))).await
}

/// For `mkml eval` of a submission. `None` if it has no weights.
pub async fn eval_request(
    registry: &Registry,
    record: &Record,
    on: Option<&Conversations>,
) -> Result<Option<EvalRequest>> {
    if !registry.has_weights(record).await? {
        return Ok(None);
    }
    let request = request_for(registry, record, on, None).await?;
    // Or else the reference would be another model.
    check_sources(record, &Names::pinned(record, None)?).await?;
    Ok(Some(request))
}

pub(crate) async fn request_for(
    registry: &Registry,
    record: &Record,
    conversations: Option<&Conversations>,
    target: Option<&Target>,
) -> Result<EvalRequest> {
    let host = record.host();
    if record.is_fine_tune() && record.base.is_none() {
        return fail(format!("the base of {} has no record", record.submission_id));
    }
    let mut request = EvalRequest::new(registry.weights(host)?.to_string(), record.whole_submission(), conversations);
    if !record.names_finished_weights() {
        let names = Names::pinned(record, target)?;
        request.reference = Some(names.model);
        request.revision = names.revision;
        request.base = names.base;
    }
    if record.is_fine_tune() {
        request.adapter = Some(registry.weights(record)?.to_string());
        request.max_lora_rank = host.capacity.map(|capacity| capacity.max_lora_rank);
        // The adapter may name a mirror of it.
        let original = host.sources.get(&SourceRole::Model).filter(|_| !host.names_finished_weights());
        request.base = request.base.or(original.map(|pin| pin.name.clone()));
    }
    Ok(request)
}

/// So that a change of temperature costs no download of the checkpoint.
pub(crate) async fn add_known_figures(registry: &Registry, record: &Record, request: &mut EvalRequest) -> Result<()> {
    let Some(Shared::Of(owner)) = &record.weights else { return Ok(()) };
    let findings = registry.read(owner).await?.and_then(|owner| owner.quality);
    let figures = findings.filter(|found| found.prompts == request.prompts()).map(|found| found.quality.figures);
    request.known = figures.filter(|figures| figures.kld.is_some());
    Ok(())
}
