use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use bytesize::ByteSize;
use mkml_core::{AdapterJob, Quantization, QuantizedModel};
use mkml_flywheel::Profile;
use mkml_store::Store;

use super::adapter_summary::AdapterSummary;
use super::inspect::Summary;
use crate::flags::{BackendArgs, SourceArgs};
use crate::output::Format;
use crate::runtime::block_on;

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face repo, or a checkpoint's folder or s3:// prefix
    source: String,
    /// q4 (mostly 4.25 bits a weight) or s0 (mostly 8)
    #[arg(long, default_value = "q4")]
    profile: Profile,
    /// The folder or s3://BUCKET/PREFIX to write [default: a folder in the cache, where the other commands find it by SOURCE]
    #[arg(long)]
    out: Option<PathBuf>,
    /// Make an adapter for this flywheel folder or s3:// prefix, of a PEFT adapter or a merged checkpoint
    #[arg(long, value_name = "BASE", conflicts_with_all = ["profile", "calibration", "max_shard_size", "tune"])]
    onto: Option<String>,
    /// The highest rank that the adapter may have
    #[arg(long, value_name = "RANK", requires = "onto", default_value_t = AdapterJob::DEFAULT_MAX_RANK)]
    max_lora_rank: NonZeroU16,
    #[command(flatten)]
    options: SourceArgs,
    /// Calibrate on this text in place of the built-in one
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Start a new shard beyond this size [default: 10GB]
    #[arg(long)]
    max_shard_size: Option<ByteSize>,
    /// Quantize again, and replace an earlier output
    #[arg(long)]
    force: bool,
    /// Also time this GPU's tilings and keep them with the weights, so that servers on the same card start warm
    #[arg(long)]
    tune: bool,
    /// Where `submit` may have left a request for `eval`, which costs least while the checkpoint is at hand.
    #[arg(long, env = "MKML_EVAL_REQUEST", hide = true)]
    eval_request: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run(args: Args) -> Result<()> {
    match &args.onto {
        Some(base) => make_adapter(&args, base),
        None => quantize(args),
    }
}

fn make_adapter(args: &Args, base: &str) -> Result<()> {
    args.backend.start_threads()?;
    let mut job = AdapterJob::new(&args.source, base);
    job.options = args.options.options();
    job.out = args.out.as_deref();
    job.max_rank = args.max_lora_rank;
    job.force = args.force;
    let made = job.run()?;
    let summary = AdapterSummary::new(&made.adapter, &made.place);
    args.format.print(&summary, &summary)
}

fn quantize(args: Args) -> Result<()> {
    let out = args.out.as_deref().map(Store::open).transpose()?;
    let calibration = args.calibration.as_deref().map(mkml_loader::read_lines).transpose()?;
    let source = mkml_core::open_source(&args.source, &args.options.options())?;
    let mut quantization = Quantization::new(&source, args.profile);
    quantization.out = args.out.as_deref().filter(|_| matches!(out, Some(Store::Folder(_))));
    quantization.force = args.force;
    if let Some(text) = &calibration {
        quantization.calibration = text.trim();
    }
    if let Some(size) = args.max_shard_size {
        quantization.max_shard_bytes = size.0;
    }
    let backend = args.backend.choose()?;
    let finish = |flywheel| {
        let model = QuantizedModel::stored(flywheel, backend.clone());
        let summary = Summary::verified(model.flywheel()?)?;
        if args.tune { model.save_tilings() } else { Ok(()) }.map(|()| (model, summary))
    };
    let Some(Store::Bucket(bucket)) = out else {
        let (_, summary) = finish(quantization.run(&backend)?)?;
        return args.format.print(&summary, &summary);
    };
    let there = if args.force { None } else { block_on(bucket.manifest())? };
    let (model, summary) = if there.map_or(Ok(false), |manifest| quantization.is_met_by(&manifest))? {
        tracing::info!("{} is already quantized to {}, in {bucket}", args.source, args.profile);
        finish(mkml_core::download(&bucket)?)?
    } else {
        block_on(bucket.check_vacant(args.force))?;
        finish(quantization.run(&backend)?)?
    };
    let start = Instant::now();
    block_on(bucket.upload(model.flywheel()?, args.force))?;
    tracing::info!("uploaded to {bucket} in {:.1?}", start.elapsed());
    if let Some(folder) = &args.eval_request {
        super::eval::answer(folder, |_| Ok(model))?;
    }
    let summary = summary.at(bucket);
    args.format.print(&summary, &summary)
}
