//! A conversation in, the best of several replies out.

use std::sync::Arc;

use mkml_chat::{Assembly, Conversation, Formatter, GenerationParams, Submission, TokenCounts};
use mkml_engine::{CacheSalt, Completion, GrammarCompiler, Limits, Request};
use mkml_loader::PromptText;
use mkml_scorer::Context;

use crate::error::{Error, Result};
use crate::model::Model;
use crate::options::Options;
use crate::ranking::{Answer, CutReplies};
use crate::truncation::TruncationWatch;

/// A model, and the submission that says how to chat with it.
pub struct ChatModel {
    model: Model,
    submission: Submission,
    counts: Arc<TokenCounts>,
    reward_counts: Arc<TokenCounts>,
    truncation: TruncationWatch,
}

/// A conversation, and the settings to answer it with.
pub struct ChatTurn {
    pub conversation: Conversation,
    pub params: GenerationParams,
    pub formatter: Formatter,
    /// Random if absent.
    pub seed: Option<u64>,
    pub cache_salt: CacheSalt,
}

/// A turn that has been formatted, tokenized and checked.
pub struct PreparedTurn {
    pub request: Request,
    pub prompt: PromptText,
    /// Whether the prompt has lost some of the conversation.
    pub is_truncated: bool,
    /// Absent without a reward model.
    pub reward_context: Option<Context>,
    cut_replies: CutReplies,
    /// Whether truncation moves the prompt's start at every turn.
    drifts: bool,
}

/// Fails if an engine with these limits could never answer with these parameters.
pub fn check_params(params: &GenerationParams, limits: &Limits) -> Result<()> {
    let check = || {
        Options::from(params).request(vec![0]).validate(limits, usize::MAX)?;
        params
            .sampling
            .constraint()?
            .map_or(Ok(()), |constraint| GrammarCompiler::of_bytes().compile(constraint).map(drop))
    };
    check().map_err(|error| Error::from(error).in_a_submission())
}

impl ChatModel {
    /// Parameters that the model could never answer with fail each turn. [`Self::check`] finds those beforehand.
    pub fn new(model: Model, submission: Submission) -> Self {
        let truncation = TruncationWatch::default();
        Self { model, submission, counts: Arc::default(), reward_counts: Arc::default(), truncation }
    }

    /// For one of this model's fine-tunes. The tokenizers are the base's, so what they have counted is shared.
    pub fn fine_tuned(&self, model: Model, submission: Submission) -> Self {
        let truncation = TruncationWatch::default();
        Self { model, submission, counts: self.counts.clone(), reward_counts: self.reward_counts.clone(), truncation }
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn submission(&self) -> &Submission {
        &self.submission
    }

    /// Answers with the submission's own settings.
    pub async fn reply(&self, conversation: Conversation, seed: Option<u64>) -> Result<Answer> {
        let params = self.submission.generation_params.clone();
        let formatter = self.submission.formatter.clone();
        let turn = ChatTurn { conversation, params, formatter, seed, cache_salt: CacheSalt::default() };
        self.run(self.prepare(&turn)?, |_| Ok::<_, Error>(())).await
    }

    /// Fails if this model could never answer with the submission's parameters.
    pub fn check(model: &Model, params: &GenerationParams) -> Result<()> {
        let check = || Ok(model.engine().check(&model.request(vec![0], params.into())?)?);
        check().map_err(Error::in_a_submission)
    }

    /// Refuses what can be refused before the conversation is tokenized: bad parameters, or a full queue.
    pub fn check_early(&self, turn: &ChatTurn) -> Result<()> {
        self.model.check_early(&Options::from(&turn.params)).map_err(Error::in_a_submission)
    }

    /// Tokenizing a long conversation takes milliseconds, and this blocks meanwhile.
    pub fn prepare(&self, turn: &ChatTurn) -> Result<PreparedTurn> {
        let ChatTurn { conversation, params, formatter, seed, cache_salt } = turn;
        let engine = self.model.engine();
        let room = engine.limits().context_tokens.saturating_sub(params.max_output_tokens);
        let assembly = Assembly {
            conversation,
            notes: &conversation.notes,
            formatter,
            encoder: self.model.tokenizer(),
            counts: &self.counts,
            budget: params.max_input_tokens.min(room),
            budget_field: if room < params.max_input_tokens {
                "generation_params.max_output_tokens"
            } else {
                "generation_params.max_input_tokens"
            },
        };
        let prompt = assembly.prompt()?;
        let is_truncated = assembly.is_truncated(&prompt);
        let reward_context = self.reward_context(conversation, params)?;
        let options = Options { seed: *seed, cache_salt: *cache_salt, ..params.into() };
        let cut_replies = options.cut_replies();
        let request = self.model.request(prompt.ids, options).map_err(Error::in_a_submission)?;
        engine.check(&request).map_err(|error| Error::from(error).in_a_submission())?;
        let drifts = is_truncated && !formatter.stable_truncation;
        Ok(PreparedTurn { request, prompt: prompt.text, is_truncated, reward_context, cut_replies, drifts })
    }

    /// Generates and ranks. `generated` sees the candidates in between, and may end the turn there.
    pub async fn run<E: From<Error>>(
        &self,
        turn: PreparedTurn,
        generated: impl FnOnce(&Completion) -> std::result::Result<(), E>,
    ) -> std::result::Result<Answer, E> {
        let completion = self.model.generate(turn.request).await.map_err(Error::in_a_submission)?;
        if turn.drifts && self.model.engine().limits().caches_prompts {
            self.truncation.observe(&completion);
        }
        generated(&completion)?;
        let mut answer = self.model.answer(turn.reward_context, turn.cut_replies, completion).await?;
        // Under a grammar, the spaces at a reply's ends are part of what it must match.
        for candidate in answer.candidates.iter_mut().filter(|_| turn.cut_replies != CutReplies::Lose) {
            candidate.reply.text = candidate.reply.text.trim().into();
        }
        Ok(answer)
    }

    /// What the reward model is to see of a conversation, if there is one.
    pub fn reward_context(&self, conversation: &Conversation, params: &GenerationParams) -> Result<Option<Context>> {
        if let Some(scorer) = self.model.chat_scorer(&self.submission) {
            let mut context = scorer.chat_context(conversation.messages(), false, params.reward_max_token_input);
            if let Err(mkml_chat::Error::Invalid(invalid)) = &mut context {
                invalid.field = "chat_history".into();
            }
            return Ok(context?);
        }
        let Some(scorer) = self.model.scorer() else { return Ok(None) };
        let assembly = Assembly {
            conversation,
            // They steer the writer, and would crowd the conversation out of a reward model's short context.
            notes: &[],
            formatter: &self.submission.reward_formatter.clone().unwrap_or_default(),
            encoder: scorer.encoder(),
            counts: &self.reward_counts,
            budget: params.reward_text_tokens().min(scorer.context_tokens()),
            budget_field: "generation_params.reward_max_token_input",
        };
        Ok(Some(Context::Text(assembly.prompt()?.text)))
    }
}
