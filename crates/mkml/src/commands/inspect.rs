use std::fmt;

use anyhow::Result;
use bytesize::ByteSize;
use mkml_flywheel::{Flywheel, Profile, Shape, StoredArchitecture};
use serde::Serialize;

use super::adapter_summary::AdapterSummary;
use crate::flags::{MODEL_HELP, ModelArgs};
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = format!("{MODEL_HELP}, or an adapter folder or prefix"))]
    model: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    options: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(adapter) = mkml_core::stored_adapter(&args.model)? {
        let summary = AdapterSummary::new(&adapter, &args.model);
        return args.format.print(&summary, &summary);
    }
    let summary = Summary::verified(args.options.open(&args.model)?.flywheel()?)?;
    args.format.print(&summary, &summary)
}

#[derive(Serialize)]
pub struct Summary {
    folder: String,
    format_version: u32,
    profile: Profile,
    source: String,
    source_commit: Option<String>,
    parameters: usize,
    shards: usize,
    size_bytes: usize,
    bits_per_weight: f64,
    #[serde(flatten)]
    architecture: StoredArchitecture,
    #[serde(skip)]
    shape: Shape,
}

impl Summary {
    /// For weights that are known by another place than their folder.
    pub fn at(self, place: impl ToString) -> Self {
        Self { folder: place.to_string(), ..self }
    }

    pub fn verified(flywheel: &Flywheel) -> Result<Self> {
        let manifest = flywheel.manifest();
        flywheel.verify()?;
        let parameters = flywheel.architecture().parameters();
        let size_bytes = flywheel.size_bytes();
        Ok(Self {
            folder: flywheel.folder().display().to_string(),
            format_version: manifest.format_version,
            profile: manifest.profile,
            source: manifest.source.name.clone(),
            source_commit: manifest.source.commit.clone(),
            parameters,
            shards: manifest.shards,
            size_bytes,
            bits_per_weight: 8.0 * size_bytes as f64 / parameters as f64,
            shape: flywheel.architecture().shape().clone(),
            architecture: StoredArchitecture::of(flywheel.architecture()),
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Shape { layers, hidden, vocabulary, .. } = self.shape;
        let size = ByteSize(self.size_bytes as u64).display().si();
        writeln!(f, "folder     {}", self.folder)?;
        writeln!(f, "source     {}", self.source)?;
        writeln!(f, "commit     {}", self.source_commit.as_deref().unwrap_or("none (not a hub repo)"))?;
        writeln!(
            f,
            "model      {} parameters, {layers} layers of width {hidden}, {vocabulary} tokens",
            self.parameters
        )?;
        writeln!(f, "profile    {}, {:.2} bits a weight", self.profile, self.bits_per_weight)?;
        writeln!(f, "shards     {}, {size} in all, format version {}", self.shards, self.format_version)?;
        write!(f, "checksums  verified")
    }
}
