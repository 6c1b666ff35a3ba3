use std::fmt;
use std::num::NonZeroU16;

use anyhow::Result;
use mkml_core::{Options, Ranked, StartOptions};
use mkml_engine::Sampling;
use serde::Serialize;

use crate::flags::{DraftArgs, LimitArgs, MODEL_HELP, ModelArgs};
use crate::output::Format;
use crate::runtime::block_on;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, mut_arg("top_k", |flag| flag.default_value("40")))]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The text to continue. Special tokens spelled in it are special
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,
    /// Candidates to generate and rank
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    best_of: u16,
    /// Tokens in a candidate, at most
    #[arg(long, default_value_t = 64)]
    max_tokens: usize,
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

pub fn run(args: Args) -> Result<()> {
    let options = Options {
        candidates: args.best_of.into(),
        max_tokens: args.max_tokens,
        sampling: args.sampling,
        stop: args.stop,
        ignore_eos: args.ignore_eos,
        seed: args.seed,
        ..Options::default()
    };
    let mut start = StartOptions::default();
    start.reward_model = args.reward_model;
    start.draft = args.draft.options(None);
    start.limits = LimitArgs::default().with_room_for(args.best_of).options();
    start.limits.max_loras = args.lora.is_some().then_some(NonZeroU16::MIN);
    start.limits.max_lora_rank = args.max_lora_rank;
    let base = args.options.open(&args.model)?.start(&start)?;
    let fine_tune = args.lora.map(|source| base.fine_tune(source.clone(), &source)).transpose()?;
    let model = fine_tune.as_ref().unwrap_or(&base);
    let answer = block_on(model.best_of(&args.prompt, options))?;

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
    args.format.print(&outcome, &outcome)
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
