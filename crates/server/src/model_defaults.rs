//! What OpenAI's routes take where a request says nothing: the submission's parameters if the server is told to, and
//! then the model's `generation_config.json`.

use mkml_chat::GenerationParams;
use mkml_core::{Model, Options};
use mkml_engine::Sampling;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::ApiError;
use crate::json::Body;

/// The server's flags for these routes, which hold for a base and its fine-tunes.
#[derive(Clone, Default)]
pub struct OpenAiOptions {
    /// Has `/v1/chat/completions` take the submission's parameters as its defaults, and rank its candidates.
    pub uses_submission: bool,
    pub ignores_generation_config: bool,
    /// Variables for the chat template, under a request's own.
    pub template_variables: Map<String, Value>,
}

/// What a model's `generation_config.json` gives.
#[derive(Default)]
pub(crate) struct ModelDefaults {
    sampling: Map<String, Value>,
    /// For a chat's reply.
    pub max_tokens: Option<usize>,
}

impl ModelDefaults {
    /// They are logged, since a file's `top_k` of 1 cancels a request's temperature.
    pub fn of(model: &Model) -> Self {
        let name = model.name();
        let mut file = model.generation_config().clone();
        mkml_chat::tidy(&mut file);
        let mut sampling = Map::new();
        for (key, value) in
            Sampling::KEYS.iter().chain(&["skip_special_tokens"]).filter_map(|&key| Some((key, file.get(key)?)))
        {
            match check(model, &Body(json!({ key: value }))) {
                Ok(()) => drop(sampling.insert(key.into(), value.clone())),
                Err(error) => tracing::warn!("the generation_config.json of {name} is not followed where {error}"),
            }
        }
        let max_tokens = file["max_new_tokens"].as_u64().filter(|&count| count > 0).map(|count| count as usize);
        let mut listed = Vec::from_iter(sampling.iter().map(|(key, value)| format!("{key} {value}")));
        listed.extend(max_tokens.map(|count| format!("max_tokens {count}")));
        if !listed.is_empty() {
            tracing::info!(
                "on OpenAI's routes, {name} takes these defaults from its generation_config.json: {}. \
                 --generation-config vllm leaves them out",
                listed.join(", ")
            );
        }
        Self { sampling, max_tokens }
    }

    pub fn fill(&self, body: &mut Body) {
        fill(body, self.sampling.iter().map(|(key, value)| (key.as_str(), value.clone())));
    }
}

/// Whether a request could have these keys.
fn check(model: &Model, body: &Body) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    struct Decoding {
        #[serde(rename = "skip_special_tokens")]
        _skips: Option<bool>,
    }
    body.read::<Decoding>()?;
    let options = Options { sampling: body.read()?, max_tokens: 0, ..Options::default() };
    Ok(model.engine().check(&model.request(vec![0], options)?)?)
}

pub(crate) fn fill_from_submission(body: &mut Body, params: &GenerationParams) {
    let n = body.0["n"].as_u64().unwrap_or(1);
    let sampling = json!(params.sampling);
    let others = [
        ("stop", json!(params.stopping_words)),
        ("best_of", json!(n.max(params.best_of as u64))),
        ("max_tokens", json!(params.max_output_tokens)),
        ("min_tokens", json!(params.min_tokens)),
        ("trim_incomplete_sentence", json!(params.trim_incomplete_sentence)),
    ];
    fill(body, Sampling::KEYS.iter().map(|&key| (key, sampling[key].clone())).chain(others));
}

/// Gives the keys that the body leaves out.
fn fill<'k>(Body(body): &mut Body, defaults: impl IntoIterator<Item = (&'k str, Value)>) {
    for (key, mut value) in defaults {
        if [key].into_iter().chain(mkml_chat::twin_of(key)).all(|key| body.get(key).is_none()) && !value.is_null() {
            mkml_chat::tidy(&mut value);
            body[key] = value;
        }
    }
}
