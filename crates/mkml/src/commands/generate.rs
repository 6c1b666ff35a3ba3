use std::fmt;
use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::Result;
use mkml_chat::{GenerationParams, Submission};
use mkml_core::{ChatModel, Model, Options, Ranked, StartOptions};
use mkml_engine::Sampling;
use mkml_pipeline::Conversations;
use serde::Serialize;

use super::generate_all::{self, Fingerprint};
use crate::flags::{DraftArgs, LimitArgs, MODEL_HELP, ModelArgs, SafetyArgs};
use crate::output::Format;
use crate::runtime::block_on;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, mut_arg("top_k", |flag| flag.default_value("40")))]
pub struct Args {
    #[arg(help = MODEL_HELP, required_unless_present = "submission")]
    model: Option<String>,
    /// The text to continue. Special tokens spelled in it are special
    #[arg(
        long,
        allow_hyphen_values = true,
        required_unless_present = "conversations",
        conflicts_with = "conversations"
    )]
    prompt: Option<String>,
    /// Answer every conversation of this chat log as /chat would, in JSON Lines. Run again, it goes on where it stopped
    #[arg(long, value_name = "FILE", conflicts_with = "ignore_eos")]
    conversations: Option<PathBuf>,
    /// With --conversations: a submission file, for the formatter, the sampling and the reward model
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "Sampling"])]
    submission: Option<PathBuf>,
    /// Candidates to generate and rank [default: 1, or for conversations 8 or the submission's]
    #[arg(long)]
    best_of: Option<NonZeroU16>,
    /// Tokens in a candidate, at most [default: 64, or the submission's]
    #[arg(long)]
    max_tokens: Option<usize>,
    /// Ends a candidate. May be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Go on past the model's end-of-turn tokens
    #[arg(long)]
    ignore_eos: bool,
    /// A sequence classifier that ranks the candidates [default: their mean log-probability does]
    #[arg(long, value_name = "SOURCE")]
    reward_model: Option<String>,
    /// A fine-tune of MODEL to answer with: an adapter folder, an s3:// prefix, or a PEFT repo or folder
    #[arg(long, value_name = "SOURCE")]
    lora: Option<String>,
    /// The highest rank of that fine-tune [default: 64]
    #[arg(long, value_name = "RANK", requires = "lora")]
    max_lora_rank: Option<NonZeroU16>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    options: ModelArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten, next_help_heading = "Sampling")]
    sampling: Sampling,
    /// The same seed gives the same candidates on the same device [default: random]
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Serialize)]
struct Outcome {
    /// Best first.
    candidates: Vec<Candidate>,
    prompt_tokens: usize,
    prefill_seconds: f64,
    decode_seconds: f64,
}

#[derive(Serialize)]
struct Candidate {
    score: f32,
    text: String,
    finish_reason: &'static str,
    token_ids: Vec<u32>,
    logprobs: Vec<f32>,
}

impl Args {
    /// The file's settings, under the flags.
    fn submission(&mut self) -> Result<Submission> {
        let mut submission = Submission::default();
        submission.generation_params.sampling = self.sampling.clone();
        if let Some(file) = &self.submission {
            let json;
            (submission, json) = Submission::read(file)?;
            submission.check_slips(&Submission::default())?;
            self.options.default_profile = submission.profile;
            if self.model.as_ref().is_none_or(|model| *model == submission.model_repo) {
                self.options.default_source = Submission::source_options(&json)?;
            }
        }
        let GenerationParams { best_of, max_output_tokens, stopping_words, .. } = &mut submission.generation_params;
        *best_of = self.best_of.map_or(if self.prompt.is_some() { 1 } else { *best_of }, |count| count.get().into());
        *max_output_tokens = self.max_tokens.unwrap_or(*max_output_tokens);
        if self.prompt.is_some() || !self.stop.is_empty() {
            stopping_words.clone_from(&self.stop);
        }
        submission.reward_repo = self.reward_model.clone().or(submission.reward_repo);
        Ok(submission)
    }
}

pub fn run(mut args: Args) -> Result<()> {
    let submission = args.submission()?;
    let conversations = args.conversations.as_deref().map(|path| Conversations::read(path, usize::MAX)).transpose()?;
    let mut start = StartOptions::default();
    start.reward_model = submission.reward_repo.clone();
    start.safety = SafetyArgs::default().options(&submission)?;
    start.draft = args.draft.options(submission.draft_repo.clone());
    let best_of = submission.generation_params.best_of.try_into().unwrap_or(u16::MAX);
    start.limits = LimitArgs::default().with_room_for(best_of).options();
    start.limits.max_loras = args.lora.is_some().then_some(NonZeroU16::MIN);
    start.limits.max_lora_rank = args.max_lora_rank;
    let source = args.model.or_else(|| Some(submission.model_repo.clone()));
    let weights = args.options.open(source.as_deref().unwrap_or_default())?;
    let manifest = weights.flywheel().ok().map(|flywheel| flywheel.manifest().clone());
    let mut model = weights.start(&start)?;
    if let Some(source) = &args.lora {
        model = model.fine_tune(source.clone(), source)?;
    }
    let Some(conversations) = conversations else {
        let options =
            Options { ignore_eos: args.ignore_eos, seed: args.seed, ..(&submission.generation_params).into() };
        return continue_text(&model, &args.prompt.unwrap_or_default(), options, &args.format);
    };
    ChatModel::check(&model, &submission.generation_params)?;
    let sources = [&source, &args.lora, &start.reward_model, &start.safety.model];
    let fingerprint = Fingerprint::of(&(manifest, &submission, args.seed), sources.into_iter().flatten())?;
    block_on(generate_all::run(ChatModel::new(model, submission), &conversations, args.seed, fingerprint))
}

fn continue_text(model: &Model, prompt: &str, options: Options, format: &Format) -> Result<()> {
    let answer = block_on(model.best_of(prompt, options))?;
    let candidate = |Ranked { score, reply }| Candidate {
        score,
        text: reply.text,
        finish_reason: reply.finish.name(),
        token_ids: reply.scores.tokens,
        logprobs: reply.scores.logprobs,
    };
    let outcome = Outcome {
        candidates: answer.candidates.into_iter().map(candidate).collect(),
        prompt_tokens: answer.prompt_tokens,
        prefill_seconds: answer.prefill_time.as_secs_f64(),
        decode_seconds: answer.decode_time.as_secs_f64(),
    };
    format.print(&outcome, &outcome)
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (rank, Candidate { score, text, finish_reason, token_ids, .. }) in (1..).zip(&self.candidates) {
            writeln!(f, "#{rank}  score {score:.3}, {} tokens, {finish_reason}", token_ids.len())?;
            for line in text.trim().lines() {
                // A model's text must not drive the terminal.
                writeln!(f, "    {}", line.replace(|c: char| c.is_control() && c != '\t', " "))?;
            }
            writeln!(f)?;
        }
        let generated: usize = self.candidates.iter().map(|candidate| candidate.token_ids.len()).sum();
        let Self { prompt_tokens, prefill_seconds, decode_seconds, .. } = self;
        write!(
            f,
            "{prompt_tokens} prompt tokens in {prefill_seconds:.2} s, {generated} generated in {decode_seconds:.2} s"
        )
    }
}
