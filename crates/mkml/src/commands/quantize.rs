use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use mkml_flywheel::Profile;
use mkml_loader::Source;

use super::inspect::Summary;
use crate::backend::BackendArgs;
use crate::output::Format;
use crate::quantization::{DEFAULT_MAX_SHARD_BYTES, Quantization, SourceArgs};

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face repo, or a checkpoint folder
    source: String,
    /// q4 (mostly 4.25 bits a weight) or s0 (8 bits)
    #[arg(long, default_value = "q4")]
    profile: Profile,
    /// The folder to write [default: one in the cache, where the other commands find it by SOURCE]
    #[arg(long)]
    out: Option<PathBuf>,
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
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(
        !args.out.as_ref().is_some_and(|out| out.to_string_lossy().contains("://")),
        "--out takes a folder, and not a URL"
    );
    let calibration = args.calibration.as_deref().map(super::read_text).transpose()?;
    let quantization = Quantization {
        source: &Source::open(&args.source, &args.options.options())?,
        profile: args.profile,
        calibration: calibration.as_deref().unwrap_or(mkml_quantizer::TEXT),
        out: args.out.as_deref(),
        max_shard_bytes: args.max_shard_size.map_or(DEFAULT_MAX_SHARD_BYTES, |size| size.0),
        force: args.force,
    };
    let summary = Summary::verified(&quantization.run(&args.backend.choose()?)?)?;
    args.format.print(&summary, &summary)
}
