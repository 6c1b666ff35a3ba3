//! A running model, and the one path that every request takes: encode, generate, rank.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mkml_chat::{ChatMessage, ChatTemplate, Submission};
use mkml_engine::{
    Completion, Engine, Event, FineTune, GrammarCompiler, Rejection, Reply, Request, SpecialTokenText, Ticket,
    Vocabulary,
};
use mkml_loader::{PromptText, Tokenizer};
use mkml_scorer::{Context, Scorer};
use tokio::sync::mpsc;

use crate::adapter_base::AdapterBase;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::prompt_config::PromptConfig;
use crate::ranking::{Answer, CutReplies, Ranking, Selection};
use crate::safety::SafetyModel;

/// How often a request that hears nothing asks whether the engine is stuck.
const LIVENESS_PERIOD: Duration = Duration::from_secs(1);

/// Requests that share it are batched. Its futures need a tokio runtime, and dropping one cancels its request.
pub struct Model {
    name: String,
    config: PromptConfig,
    pub(crate) fine_tune: Option<Arc<FineTune>>,
    // A base shares the rest with its fine-tunes.
    tokenizer: Arc<Tokenizer>,
    engine: Arc<Engine>,
    scorer: Option<Arc<Scorer>>,
    pub(crate) safety: Option<Arc<SafetyModel>>,
    /// Made for the first request that has a constraint.
    grammars: Arc<OnceLock<GrammarCompiler>>,
    special_token_text: Arc<SpecialTokenText>,
    pub(crate) base: Option<Arc<AdapterBase>>,
}

impl Model {
    /// The engine must have been started with [`Self::vocabulary`].
    pub(crate) fn new(
        name: String,
        tokenizer: Tokenizer,
        config: PromptConfig,
        engine: Engine,
        scorer: Option<Scorer>,
    ) -> Self {
        let specials = tokenizer.special_tokens().iter();
        let special_token_text = Arc::new(specials.map(|(spelling, &id)| (id, spelling.clone())).collect());
        Self {
            name,
            config,
            fine_tune: None,
            tokenizer: tokenizer.into(),
            engine: engine.into(),
            scorer: scorer.map(Arc::new),
            safety: None,
            grammars: Arc::default(),
            special_token_text,
            base: None,
        }
    }

    pub(crate) fn with_fine_tune(&self, name: String, fine_tune: Arc<FineTune>, config: PromptConfig) -> Self {
        Self {
            name,
            config,
            fine_tune: Some(fine_tune),
            tokenizer: self.tokenizer.clone(),
            engine: self.engine.clone(),
            scorer: self.scorer.clone(),
            safety: self.safety.clone(),
            grammars: self.grammars.clone(),
            special_token_text: self.special_token_text.clone(),
            base: self.base.clone(),
        }
    }

    /// What the engine needs to know of a model's `size` ids. Special tokens add nothing to a reply's text.
    pub fn vocabulary(tokenizer: &Tokenizer, size: usize) -> Vocabulary {
        let mut vocabulary: Vocabulary = (0..size as u32).map(|id| tokenizer.piece(id).map(Box::from)).collect();
        for &id in tokenizer.special_tokens().values().filter(|&&id| (id as usize) < size) {
            vocabulary[id as usize] = Some(Box::default());
        }
        vocabulary
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn template(&self) -> &ChatTemplate {
        &self.config.template
    }

    /// Its `generation_config.json`, or null.
    pub fn generation_config(&self) -> &serde_json::Value {
        &self.config.generation_config
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The reward model.
    pub fn scorer(&self) -> Option<&Scorer> {
        self.scorer.as_deref()
    }

    /// False after a device error, and while a step is past its timeout.
    pub fn is_running(&self) -> bool {
        let can_judge = self.safety.as_ref().is_none_or(|safety| safety.judge.is_running());
        self.engine.is_running() && self.scorer().is_none_or(Scorer::is_running) && can_judge
    }

    /// Whether a reply must be whole, and judged, before a user may see any of it.
    pub fn has_safety_model(&self) -> bool {
        self.safety.is_some()
    }

    /// Continues a text, in which special tokens are special, and ranks the candidates.
    pub async fn best_of(&self, text: &str, options: Options) -> Result<Answer> {
        let text = PromptText::template(text);
        let cut_replies = options.cut_replies();
        let completion = self.generate(self.request(self.encode(&text, true)?, options)?).await?;
        self.answer(self.reward_context(&text, &Submission::default())?, cut_replies, completion).await
    }

    pub(crate) async fn answer(
        &self,
        reward_context: Option<Context>,
        cut_replies: CutReplies,
        completion: Completion,
    ) -> Result<Answer> {
        let Completion { replies, prompt_tokens, cached_tokens, queue_time, prefill_time, decode_time, .. } =
            completion;
        let Ranking { candidates, time: ranking_time } = self.rank(reward_context, cut_replies, replies).await?;
        Ok(Answer { candidates, prompt_tokens, cached_tokens, queue_time, prefill_time, decode_time, ranking_time })
    }

    /// A prompt's ids. It gives up on a text far longer than the context, and counts a nearer miss for the engine's check.
    pub fn encode(&self, text: &PromptText, add_bos: bool) -> Result<Vec<u32>> {
        let context_tokens = self.engine.limits().context_tokens;
        let limit = (2 * context_tokens).max(1 << 16);
        self.tokenizer.encode_at_most(text, add_bos, limit)?.ok_or_else(|| {
            let problem = format!("has over {limit} tokens, and the context holds {context_tokens}");
            Rejection::PastContext { field: "prompt".into(), problem, context_tokens }.into()
        })
    }

    /// It blocks while it compiles a constraint.
    pub fn request(&self, prompt: Vec<u32>, options: Options) -> Result<Request> {
        let new_compiler = || GrammarCompiler::new(&Self::vocabulary(&self.tokenizer, self.engine.vocabulary_size()));
        let constraint = options.sampling.constraint()?;
        let grammar = constraint.map(|constraint| self.grammars.get_or_init(new_compiler).compile(constraint));
        Ok(Request { grammar: grammar.transpose()?, ..self.request_without_grammar(prompt, options) })
    }

    fn request_without_grammar(&self, prompt: Vec<u32>, options: Options) -> Request {
        let special = |word: &String| self.tokenizer.special_tokens().get(word);
        let named = options.stop.iter().filter_map(special);
        let ends = self.config.end_tokens.iter().filter(|_| !options.ignore_eos);
        let mut tokens: Vec<_> = named.chain(ends).chain(&options.stop_tokens).copied().collect();
        tokens.sort_unstable();
        tokens.dedup();
        Request {
            fine_tune: self.fine_tune.clone(),
            breaker_tokens: options.sampling.dry_sequence_breakers.iter().filter_map(special).copied().collect(),
            special_token_text: options.shows_special_tokens.then(|| self.special_token_text.clone()),
            ..Options { stop_tokens: tokens, ..options }.request(prompt)
        }
    }

    /// Refuses what can be refused before there is a prompt: bad options, or a full queue.
    pub fn check_early(&self, options: &Options) -> Result<()> {
        let any_length = Options { max_tokens: 0, min_tokens: 0, ..options.clone() };
        self.engine.check(&self.request_without_grammar(vec![0], any_length))?;
        self.check_queues()
    }

    fn check_queues(&self) -> Result<()> {
        let limit = self.engine.limits().queued_requests;
        let backlogs = [self.scorer().map(Scorer::backlog), self.safety.as_ref().map(|safety| safety.judge.backlog())];
        if backlogs.into_iter().flatten().any(|backlog| backlog >= limit) {
            return Err(Error::RewardBacklog);
        }
        if self.engine.is_full() {
            return Err(Rejection::Busy.into());
        }
        Ok(())
    }

    pub async fn generate(&self, request: Request) -> Result<Completion> {
        let (sender, mut outcomes) = mpsc::unbounded_channel();
        let _ticket = self.submit(request, move |event| {
            if let Event::Finished(outcome) = event {
                drop(sender.send(outcome));
            }
        })?;
        Ok(self.listen(outcomes.recv()).await??)
    }

    /// For streams. `listener` runs on the engine's thread, so it must not block.
    pub fn submit(&self, request: Request, listener: impl Fn(Event) + Send + 'static) -> Result<Ticket> {
        self.check_queues()?;
        Ok(self.engine.submit(request, listener)?)
    }

    /// Waits for a message from a listener, unless the engine hangs or ends first.
    pub async fn listen<T>(&self, message: impl Future<Output = Option<T>>) -> Result<T> {
        let mut message = pin!(message);
        loop {
            match tokio::time::timeout(LIVENESS_PERIOD, &mut message).await {
                Ok(message) => return message.ok_or(Error::Stopped),
                Err(_) if self.engine.is_stuck() => return Err(Error::Hung),
                Err(_) => {}
            }
        }
    }

    /// The reward model, if it is to read conversations through its own chat template.
    pub fn chat_scorer(&self, submission: &Submission) -> Option<&Scorer> {
        self.scorer().filter(|scorer| scorer.has_chat_template() && submission.reward_formatter.is_none())
    }

    /// What the reward model is to see of a raw prompt: its end, or in a chat all of it as the user's message.
    pub fn reward_context(&self, prompt: &PromptText, submission: &Submission) -> Result<Option<Context>> {
        let params = &submission.generation_params;
        if let Some(scorer) = self.chat_scorer(submission) {
            let messages = vec![ChatMessage::new("user", prompt.as_str())];
            return Ok(scorer.chat_context(messages, false, params.reward_max_token_input)?);
        }
        let Some(scorer) = self.scorer() else { return Ok(None) };
        let tokens = params.reward_text_tokens().min(scorer.context_tokens());
        let end = scorer.encoder().last_tokens(prompt.as_str(), tokens)?;
        Ok(Some(Context::Text(prompt.from(prompt.as_str().len() - end.len()))))
    }

    /// By the reward model if there is one and it is given a context, or else by mean log-probability.
    pub async fn rank(
        &self,
        reward_context: Option<Context>,
        cut_replies: CutReplies,
        replies: Vec<Reply>,
    ) -> Result<Ranking> {
        let reward = self.scorer().zip(reward_context);
        Ok(Selection { cut_replies, tokenizer: &self.tokenizer, reward, safety: self.safety.as_deref() }
            .rank(replies)
            .await?)
    }

    /// Trims and judges replies that are all to be shown, in their own order.
    pub async fn finish(&self, cut_replies: CutReplies, replies: Vec<Reply>) -> Result<Vec<Reply>> {
        Ok(Selection { cut_replies, tokenizer: &self.tokenizer, reward: None, safety: self.safety.as_deref() }
            .finish(replies)
            .await?)
    }
}
