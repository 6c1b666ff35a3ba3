//! A loaded model, with all that its routes need.

use std::sync::Arc;

use mkml_chat::Submission;
use mkml_core::{ChatModel, Model};
use serde_json::{Map, Value};

use crate::error::ApiError;
use crate::metrics::model::ModelMetrics;
use crate::model_defaults::{ModelDefaults, OpenAiOptions};

/// What a model is served with.
#[derive(Default)]
pub struct ServiceConfig {
    /// Gives `/chat` its defaults.
    pub submission: Submission,
    /// That of the model's record. Answers carry the id, and requests may give it as the model's name.
    pub submission_id: Option<String>,
    /// The keys of a submission file that say what the model is made from.
    pub sources: Map<String, Value>,
    pub openai: OpenAiOptions,
    /// Overrules the formatter's, in the model's fine-tunes too.
    pub stable_truncation: bool,
}

pub struct Service {
    pub(crate) chat: ChatModel,
    pub(crate) submission_id: Option<String>,
    pub(crate) sources: Map<String, Value>,
    pub(crate) openai: OpenAiOptions,
    pub(crate) model_defaults: ModelDefaults,
    stable_truncation: bool,
    pub(crate) metrics: Arc<ModelMetrics>,
    /// Whether the tokenizer drops the space before a text's first word, as SentencePiece does.
    pub(crate) drops_leading_space: bool,
}

impl Service {
    /// Fails if the model's chat template cannot take the variables.
    pub fn new(model: Model, config: ServiceConfig) -> Result<Self, ApiError> {
        let variables = model.template().variables(Map::new(), &config.openai.template_variables);
        let in_the_flag = |name: &str| format!("--default-chat-template-kwargs: {name}");
        variables.map_err(|invalid| ApiError::from(invalid).renamed(in_the_flag))?;
        Ok(Self::with_chat(config, |submission| ChatModel::new(model, submission)))
    }

    /// The service for one of this model's fine-tunes.
    pub(crate) fn fine_tuned(
        &self,
        model: Model,
        submission: Submission,
        submission_id: Option<String>,
        mut sources: Map<String, Value>,
    ) -> Self {
        for shared in ["profile", "reward_repo", "draft_repo"].into_iter().chain(Submission::SAFETY_KEYS) {
            sources.extend(self.sources.get(shared).map(|value| (shared.into(), value.clone())));
        }
        let openai = self.openai.clone();
        let config =
            ServiceConfig { submission, submission_id, sources, openai, stable_truncation: self.stable_truncation };
        Self::with_chat(config, |submission| self.chat.fine_tuned(model, submission))
    }

    fn with_chat(config: ServiceConfig, chat: impl FnOnce(Submission) -> ChatModel) -> Self {
        let ServiceConfig { mut submission, submission_id, sources, openai, stable_truncation } = config;
        submission.formatter.stable_truncation |= stable_truncation;
        let chat = chat(submission);
        let model = chat.model();
        Self {
            metrics: ModelMetrics::new(model.name()).into(),
            model_defaults: if openai.ignores_generation_config {
                Default::default()
            } else {
                ModelDefaults::of(model)
            },
            drops_leading_space: drops_leading_space(model),
            chat,
            submission_id,
            sources,
            openai,
            stable_truncation,
        }
    }

    pub(crate) fn model(&self) -> &Model {
        self.chat.model()
    }

    pub(crate) fn submission(&self) -> &Submission {
        self.chat.submission()
    }

    pub(crate) fn answers_to(&self, name: &str) -> bool {
        name == self.model().name() || self.submission_id.as_deref() == Some(name)
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<(), ApiError> {
        let served = self.model().name();
        if !self.answers_to(name) {
            return Err(ApiError::unknown_model(format!("model {name} is not served here, but {served} is")));
        }
        Ok(())
    }
}

fn drops_leading_space(model: &Model) -> bool {
    let tokenizer = model.tokenizer();
    let starts_word =
        |&id: &u32| matches!(tokenizer.piece(id), Some([b' ', letter, ..]) if letter.is_ascii_alphabetic());
    let word = (0..model.engine().vocabulary_size() as u32).find(starts_word);
    word.is_some_and(|id| tokenizer.decode(&[id]).is_ok_and(|text| !text.starts_with(' ')))
}
