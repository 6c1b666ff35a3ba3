//! A loaded model, with all that its routes need.

use std::sync::Arc;

use mkml_chat::{Submission, TokenCounts};
use mkml_core::Model;
use serde_json::{Map, Value};

use crate::model_metrics::ModelMetrics;
use crate::openai::{ModelDefaults, OpenAiOptions};
use crate::truncation::TruncationWatch;
use crate::{ApiError, FineTune, params};

pub struct Service {
    pub(crate) model: Model,
    /// Gives `/chat` its defaults.
    pub(crate) submission: Submission,
    /// That of its record, if it has one.
    pub(crate) submission_id: Option<String>,
    /// The keys of a submission file that say what it is made from.
    pub(crate) sources: Map<String, Value>,
    pub(crate) openai: OpenAiOptions,
    pub(crate) model_defaults: ModelDefaults,
    /// `--stable-truncation`, which holds for its fine-tunes too.
    forces_stable_truncation: bool,
    pub(crate) counts: Arc<TokenCounts>,
    pub(crate) reward_counts: Arc<TokenCounts>,
    pub(crate) metrics: Arc<ModelMetrics>,
    pub(crate) truncation: TruncationWatch,
    /// Whether the tokenizer drops the space before a text's first word, as SentencePiece does.
    pub(crate) drops_leading_space: bool,
}

impl From<Model> for Service {
    fn from(model: Model) -> Self {
        let tokenizer = model.tokenizer();
        let starts_word =
            |&id: &u32| matches!(tokenizer.piece(id), Some([b' ', letter, ..]) if letter.is_ascii_alphabetic());
        let word = (0..model.engine().vocabulary_size() as u32).find(starts_word);
        let drops_leading_space =
            word.is_some_and(|id| tokenizer.decode(&[id]).is_ok_and(|text| !text.starts_with(' ')));
        Self {
            metrics: ModelMetrics::new(model.name()).into(),
            model,
            truncation: TruncationWatch::default(),
            submission: Submission::default(),
            submission_id: None,
            sources: Map::new(),
            openai: OpenAiOptions::default(),
            model_defaults: ModelDefaults::default(),
            forces_stable_truncation: false,
            counts: Arc::default(),
            reward_counts: Arc::default(),
            drops_leading_space,
        }
    }
}

impl Service {
    /// Fails if this server could never answer with the submission's settings.
    pub fn with_submission(self, submission: Submission) -> Result<Self, ApiError> {
        self.check_submission(&submission)?;
        Ok(Self { submission, ..self })
    }

    /// Answers carry it, and requests may give it as the model's name.
    pub fn with_submission_id(self, submission_id: Option<String>) -> Self {
        Self { submission_id, ..self }
    }

    /// For the file that the playground exports: `model_repo`, and the other keys that say how to make this model.
    pub fn with_sources(self, sources: Map<String, Value>) -> Self {
        Self { sources, ..self }
    }

    /// Fails if the model's chat template cannot take the variables.
    pub fn with_openai(self, openai: OpenAiOptions) -> Result<Self, ApiError> {
        let variables = self.model.template().variables(Map::new(), &openai.template_variables);
        let in_the_flag = |name: &str| format!("--default-chat-template-kwargs: {name}");
        variables.map_err(|invalid| ApiError::from(invalid).renamed(in_the_flag))?;
        Ok(self.following(openai))
    }

    fn following(mut self, openai: OpenAiOptions) -> Self {
        if !openai.ignores_generation_config {
            self.model_defaults = ModelDefaults::of(&self.model);
        }
        Self { openai, ..self }
    }

    pub fn with_stable_truncation(mut self) -> Self {
        self.submission.formatter.stable_truncation = true;
        self.forces_stable_truncation = true;
        self
    }

    /// The service for one of its model's fine-tunes. The submission must have been checked.
    pub(crate) fn fine_tuned(&self, model: Model, fine_tune: &FineTune, submission: Submission) -> Self {
        let mut service = Self::from(model).following(self.openai.clone());
        service.submission = submission;
        service.submission_id = fine_tune.submission_id.clone();
        service.sources = fine_tune.sources.clone();
        for shared in ["profile", "reward_repo"] {
            service.sources.extend(self.sources.get(shared).map(|value| (shared.into(), value.clone())));
        }
        service.submission.formatter.stable_truncation |= self.forces_stable_truncation;
        // A count is of text that a formatter has already rendered, and the tokenizers are the base's.
        service.counts = self.counts.clone();
        service.reward_counts = self.reward_counts.clone();
        service
    }

    pub(crate) fn check_submission(&self, submission: &Submission) -> Result<(), ApiError> {
        params::check_params(&submission.generation_params, self.model.engine().limits())
    }

    pub(crate) fn answers_to(&self, name: &str) -> bool {
        name == self.model.name() || self.submission_id.as_deref() == Some(name)
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<(), ApiError> {
        let served = self.model.name();
        if !self.answers_to(name) {
            return Err(ApiError::unknown_model(format!("model {name} is not served here, but {served} is")));
        }
        Ok(())
    }
}
