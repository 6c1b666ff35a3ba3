use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use mkml_chat::{Conversation, Submission};
use mkml_core::{ChatModel, Corpus, Evaluation, QuantizedModel, StartOptions};
use mkml_eval::{Figures, Precision, Quality, Sample};
use mkml_flywheel::Manifest;
use mkml_loader::SourceOptions;
use mkml_pipeline::{Conversations, EvalRequest, Lookup, Record};
use mkml_store::Store;
use mkml_store::redact;
use serde_json::json;

use crate::flags::ModelArgs;
use crate::output::Format;
use crate::runtime::block_on;
use crate::submissions::StoreArgs;

const USUAL_WINDOWS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(clap::Args)]
pub struct Args {
    /// A submission's id or file, or a model as `serve` takes it
    #[arg(required_unless_present = "request")]
    model: Option<String>,
    /// The unquantized model: a Hugging Face repo, or a checkpoint folder [default: what MODEL was made from]
    #[arg(long, value_name = "SOURCE")]
    reference: Option<String>,
    /// f32 on the CPU, or s0 on --device, which is quicker [default: s0 on a GPU, unless --reference is given]
    #[arg(long, value_name = "PRECISION")]
    reference_precision: Option<Precision>,
    /// A text to score in place of conversations
    #[arg(long, value_name = "FILE", conflicts_with = "conversations")]
    text: Option<PathBuf>,
    /// A chat log, to score through the submission's formatter [default: 24 built-in ones]
    #[arg(long, value_name = "FILE")]
    conversations: Option<PathBuf>,
    /// How many windows of 512 tokens to take from their start
    #[arg(long, default_value_t = USUAL_WINDOWS)]
    windows: NonZeroUsize,
    /// A fine-tune to run on MODEL: an adapter folder, an s3:// prefix, or a PEFT repo or folder
    #[arg(long, value_name = "SOURCE")]
    lora: Option<String>,
    /// The highest rank of that fine-tune [default: 64]
    #[arg(long, value_name = "RANK", requires = "lora")]
    max_lora_rank: Option<u16>,
    /// Where `submit` has left its request, and looks for the outcome.
    #[arg(long, env = "MKML_EVAL_REQUEST", hide = true)]
    request: Option<PathBuf>,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    options: ModelArgs,
}

/// How a request is carried out.
struct Method {
    text: Option<String>,
    windows: usize,
    /// `None` goes by the device.
    precision: Option<Precision>,
}

pub fn run(mut args: Args) -> Result<()> {
    if let Some(folder) = &args.request {
        return answer(folder, |request| args.options.open(&request.weights));
    }
    let start = Instant::now();
    let method = Method {
        text: args.text.as_deref().map(mkml_loader::read_lines).transpose()?,
        windows: args.windows.get(),
        precision: args.reference_precision.or(args.reference.as_ref().map(|_| Precision::F32)),
    };
    let (mut request, record) = args.subject()?;
    if let Some(reference) = &args.reference {
        request.reference = Some(reference.clone());
        request.revision = None;
        request.base = args.options.source.options().base;
    }
    let quality = evaluate(args.options.open(&request.weights)?, &request, &method)?;
    // Only what compares with other records' is kept.
    let is_usual = args.reference.is_none() && args.text.is_none() && args.windows == USUAL_WINDOWS;
    if let Some(record) = record.filter(|_| is_usual) {
        let seconds = start.elapsed().as_secs_f64();
        block_on(mkml_pipeline::offer_quality(&args.store.open()?, &record, &request, &quality, seconds))?;
    }
    args.format.print(&quality, &quality)
}

impl Args {
    /// With the record, if it is a submission that has weights.
    fn subject(&mut self) -> Result<(EvalRequest, Option<Record>)> {
        let name = self.model.clone().unwrap_or_default();
        let read = |path| Conversations::read(path, EvalRequest::MOST_CONVERSATIONS);
        let conversations = self.conversations.as_deref().map(read).transpose()?;
        let is_file = Path::new(&name).is_file();
        // Anything else is a folder, a prefix or a repo, and needs no store.
        if is_file || !(name.contains('/') || Path::new(&name).exists()) {
            let registry = self.store.open()?;
            if let Some(record) = block_on(Lookup::new(registry.clone()).find_if_any(&name))? {
                ensure!(self.lora.is_none(), "--lora goes with a model. For a fine-tune, give its own id or file");
                if let Some(request) =
                    block_on(mkml_pipeline::eval_request(&registry, &record, conversations.as_ref()))?
                {
                    return Ok((request, Some(record)));
                }
                ensure!(is_file, "{name} has no weights. Submit it again, or give its file");
            }
        }

        let mut request = EvalRequest::new(name.clone(), json!({ "model_repo": name }), conversations.as_ref());
        if is_file {
            let (submission, json) = Submission::read(Path::new(&name))?;
            submission.check_slips(&Submission::default()).with_context(|| name.clone())?;
            self.options.default_profile = submission.profile;
            self.options.default_source = Submission::source_options(&json)?;
            request.weights = submission.model_repo;
            request.submission = json;
        }
        if block_on(Store::open(Path::new(&request.weights))?.read(Manifest::FILE))?.is_none() {
            let SourceOptions { revision, base, .. } = self.options.source_options();
            request.reference = Some(request.weights.clone());
            request.revision = revision;
            request.base = base;
        }
        if let Some(lora) = &self.lora {
            request.base = self.options.source.options().base.or(request.reference.take());
            request.reference = Some(lora.clone());
            request.revision = None;
            request.adapter = Some(lora.clone());
            request.max_lora_rank = self.max_lora_rank;
        }
        Ok((request, None))
    }
}

/// Carries out what `submit` has asked in `folder`, if anything. A failure is an outcome too.
pub(super) fn answer(folder: &Path, open: impl FnOnce(&EvalRequest) -> Result<QuantizedModel>) -> Result<()> {
    let folder = Store::open(folder)?;
    let Some(request) = block_on(EvalRequest::take(&folder))? else { return Ok(()) };
    let start = Instant::now();
    let method = Method { text: None, windows: USUAL_WINDOWS.get(), precision: None };
    let quality = open(&request).and_then(|weights| evaluate(weights, &request, &method));
    let quality = quality.map_err(|error| redact(&format!("{error:#}")));
    Ok(block_on(EvalRequest::answer(&folder, quality, start.elapsed().as_secs_f64()))?)
}

fn evaluate(weights: QuantizedModel, request: &EvalRequest, method: &Method) -> Result<Quality> {
    let submission = Submission::from_json(&request.submission)?;
    let figures = match &request.known {
        Some(figures) => figures.clone(),
        None => measure(&weights, request, &submission, method)?,
    };
    let samples = if method.text.is_some() { Vec::new() } else { sample(weights, request, submission)? };
    Ok(Quality::new(figures, samples))
}

fn measure(
    weights: &QuantizedModel,
    request: &EvalRequest,
    submission: &Submission,
    method: &Method,
) -> Result<Figures> {
    let conversations = request.conversations.iter().map(mkml_chat::parse).collect::<Result<Vec<Conversation>, _>>()?;
    let corpus = method.text.as_deref().map_or(Corpus::Conversations(&conversations, submission), Corpus::Text);
    let mut evaluation = Evaluation::new(weights, corpus);
    evaluation.windows = method.windows;
    evaluation.adapter = request.adapter.as_deref();
    evaluation.precision = method.precision.unwrap_or(if weights.is_on_gpu() { Precision::S0 } else { Precision::F32 });

    // Of a folder, the weights know only the last part of its path.
    let origin = &weights.flywheel()?.manifest().source;
    let Some(name) = request.reference.as_ref().or(origin.commit.as_ref().map(|_| &origin.name)) else {
        tracing::warn!("there is no divergence without --reference, since the weights were not made from a hub repo");
        return evaluation.run();
    };
    // A repo may have moved on since the model was made from it.
    let revision = origin.commit.clone().filter(|_| origin.name == *name).or(request.revision.clone());
    evaluation.reference = Some((name, SourceOptions { revision, base: request.base.clone(), pattern: None }));
    evaluation.run()
}

fn sample(weights: QuantizedModel, request: &EvalRequest, mut submission: Submission) -> Result<Vec<Sample>> {
    let mut options = StartOptions::default();
    options.limits.max_loras = request.adapter.as_ref().map(|_| NonZeroU16::MIN);
    options.limits.max_lora_rank = request.max_lora_rank.and_then(NonZeroU16::new);
    let mut model = weights.start(&options)?;
    if let Some(adapter) = &request.adapter {
        model = model.fine_tune(adapter.clone(), adapter)?;
    }
    submission.generation_params.best_of = 1;
    let chat = ChatModel::new(model, submission);
    let samples = request.sample_bodies().map(async |body| {
        let mut answer = chat.reply(Conversation::read(&body)?, body["seed"].as_u64()).await?;
        anyhow::Ok(EvalRequest::sample(&body, answer.candidates.remove(0).reply.text))
    });
    block_on(try_join_all(samples)).context("cannot sample a reply")
}
