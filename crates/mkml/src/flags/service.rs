//! The flags of the commands that start a service, and what a submission file adds to them.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use mkml_chat::Submission;
use mkml_core::{ChatModel, StartOptions};
use mkml_loader::SourceOptions;
use mkml_server::{Catalog, OpenAiOptions, Service, ServiceConfig};
use serde_json::{Map, Value, json};

use super::draft::DraftArgs;
use super::limits::LimitArgs;
use super::lora::LoraArgs;
use super::model::ModelArgs;
use super::safety::SafetyArgs;
use crate::runtime::block_on;

#[derive(Clone, clap::Args)]
pub struct ServiceArgs {
    /// A submission file, which gives /chat its defaults, and the models and profile unless flags do
    #[arg(long, env = "MKML_SUBMISSION", value_name = "FILE")]
    submission: Option<PathBuf>,
    /// The id of its record. Answers and votes carry it, and requests may give it as the model's name
    #[arg(long, env = "MKML_SUBMISSION_ID", value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    submission_id: Option<String>,
    /// Refuse a template that loses text even with --submission-id, under which a stored record runs as it did
    #[arg(long, env = "MKML_CHECK_TEMPLATES", value_parser = BoolishValueParser::new(), hide = true)]
    check_templates: bool,
    /// Have /v1/chat/completions take the submission's parameters as its defaults, rank as /chat does, and give the scores
    #[arg(long, env = "MKML_OPENAI_USES_SUBMISSION", value_parser = BoolishValueParser::new())]
    openai_uses_submission: bool,
    /// auto takes the model's generation_config.json as the sampling defaults of OpenAI's routes, and vllm does not
    #[arg(long, env = "MKML_GENERATION_CONFIG", default_value = "auto", value_parser = ["auto", "vllm"])]
    generation_config: String,
    /// Variables for the chat template, under a request's own, such as '{"enable_thinking": false}'
    #[arg(long, env = "MKML_DEFAULT_CHAT_TEMPLATE_KWARGS", value_name = "JSON", value_parser = json_object)]
    default_chat_template_kwargs: Option<Map<String, Value>>,
    /// A sequence classifier that ranks the candidates: a Hugging Face repo or a checkpoint folder
    #[arg(long, env = "MKML_REWARD_MODEL", value_name = "SOURCE")]
    reward_model: Option<String>,
    /// A branch, tag or commit of the reward model's repo
    #[arg(long, env = "MKML_REWARD_REVISION", value_name = "REVISION")]
    reward_revision: Option<String>,
    /// The model's name in requests and responses [default: its source's]
    #[arg(long, env = "MKML_SERVED_MODEL_NAME")]
    served_model_name: Option<String>,
    /// Have /chat drop old messages in large steps, so that most turns find their prompt in the cache
    #[arg(long, env = "MKML_STABLE_TRUNCATION", value_parser = BoolishValueParser::new())]
    stable_truncation: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    safety: SafetyArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    pub limits: LimitArgs,
    #[command(flatten)]
    pub lora: LoraArgs,
}

fn json_object(text: &str) -> Result<Map<String, Value>> {
    let mut keys: Map<_, _> = serde_json::from_str(text).context("expected a JSON object")?;
    keys.retain(|_, value| !value.is_null());
    Ok(keys)
}

impl ServiceArgs {
    /// Whether `/chat` may answer otherwise than OpenAI's chat route, by what a submission or a reward model adds.
    pub fn openai_ignores_submission(&self) -> bool {
        !self.openai_uses_submission
            && (self.submission.is_some() || self.reward_model.is_some() || self.lora.expects_any())
    }

    /// Refuses what [`start`](Self::start) would refuse of any model. It opens no model and no device.
    pub fn check(&self) -> Result<()> {
        let mut limits = self.limits.options();
        self.lora.set_limits(&mut limits)?;
        let limits = limits.at_most(self.model.backend.may_use_gpu())?;
        let Some(file) = &self.submission else { return Ok(()) };
        Ok(mkml_core::check_params(&Submission::read(file)?.0.generation_params, &limits)?)
    }

    /// Loads the model, and then its fine-tunes. It blocks.
    pub fn start(mut self, model: Option<&str>) -> Result<Arc<Catalog>> {
        let fine_tunes = self.lora.fine_tunes()?;
        let (submission, json) = self.submission.as_deref().map(Submission::read).transpose()?.unzip();
        let file = self.submission.unwrap_or_default();
        match submission.iter().try_for_each(|submission| submission.check_slips(&Submission::default())) {
            // A record keeps its behaviour.
            Err(slip) if self.submission_id.is_some() && !self.check_templates => tracing::warn!("{slip}"),
            checked => checked.with_context(|| file.display().to_string())?,
        }
        let Submission { model_repo, model_name, profile, reward_repo, draft_repo, .. } =
            submission.clone().unwrap_or_default();
        self.model.default_profile = profile;
        // They say how to open the file's model, and no other.
        if let Some(json) = json.as_ref().filter(|_| model.is_none_or(|model| model == model_repo)) {
            self.model.default_source = Submission::source_options(json)?;
        }
        let mut options = StartOptions::default();
        options.name = self.served_model_name.or(model_name);
        options.reward_model = self.reward_model.or(reward_repo);
        options.reward_revision = self.reward_revision;
        options.safety = self.safety.options(&submission.clone().unwrap_or_default())?;
        options.draft = self.draft.options(draft_repo);
        options.limits = self.limits.options();
        self.lora.set_limits(&mut options.limits)?;
        let model = model.unwrap_or(&model_repo);
        let weights = self.model.open(model)?;

        let mut sources = match json.filter(|_| self.submission_id.is_some()) {
            // A record's weights were made from what its file names.
            Some(json) => Submission::source_keys(&json),
            None => source_keys(model, self.model.source_options()),
        };
        sources.extend(weights.flywheel().ok().map(|flywheel| ("profile".into(), json!(flywheel.manifest().profile))));
        sources.extend(options.reward_model.as_deref().map(|name| ("reward_repo".into(), anywhere(name).into())));
        sources.extend(options.draft.model.as_deref().map(|name| ("draft_repo".into(), anywhere(name).into())));
        if let Some(name) = &options.safety.model {
            let values =
                [json!(anywhere(name)), json!(options.safety.policy.unsafe_labels), json!(options.safety.threshold)];
            sources.extend(Submission::SAFETY_KEYS.map(String::from).into_iter().zip(values));
        }

        let model = weights.start(&options)?;
        if let Some(submission) = &submission {
            let checked = ChatModel::check(&model, &submission.generation_params);
            checked.with_context(|| file.display().to_string())?;
        }
        let config = ServiceConfig {
            submission: submission.unwrap_or_default(),
            submission_id: self.submission_id,
            sources,
            openai: OpenAiOptions {
                uses_submission: self.openai_uses_submission,
                ignores_generation_config: self.generation_config == "vllm",
                template_variables: self.default_chat_template_kwargs.unwrap_or_default(),
            },
            stable_truncation: self.stable_truncation,
        };
        let catalog = Catalog::new(Service::new(model, config)?, options.reward_model, self.lora.blends)?;
        block_on(catalog.load_all(fine_tunes))?;
        match catalog.check_blends() {
            Err(absent) if self.lora.expects_more => tracing::warn!("{absent}. Until it is, the others take its turns"),
            checked => checked?,
        }
        Ok(catalog)
    }
}

/// As a submission file would name this model.
fn source_keys(model: &str, options: SourceOptions) -> Map<String, Value> {
    let keys = [
        ("model_repo", Some(anywhere(model))),
        ("revision", options.revision),
        ("base", options.base.as_deref().map(anywhere)),
        ("tokenizer_pattern", options.pattern.map(|pattern| pattern.to_string())),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))).collect()
}

/// A source's name as it holds from any working directory.
fn anywhere(source: &str) -> String {
    fs::canonicalize(source).map_or_else(|_| source.into(), |path| path.to_string_lossy().into())
}
