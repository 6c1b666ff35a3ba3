use std::collections::BTreeSet;
use std::fmt;

use bytesize::ByteSize;
use mkml_flywheel::{AdapterFolder, BaseId};
use serde::Serialize;

/// What `quantize --onto`, `inspect` and `upload` say of an adapter folder.
#[derive(Serialize)]
pub struct AdapterSummary {
    folder: String,
    kind: &'static str,
    format_version: u32,
    source: String,
    source_commit: Option<String>,
    base: BaseId,
    parameters: usize,
    size_bytes: usize,
    matrices: usize,
    projections: Vec<String>,
    min_rank: usize,
    max_rank: usize,
}

impl AdapterSummary {
    pub fn new(adapter: &AdapterFolder, place: impl ToString) -> Self {
        let AdapterFolder { manifest, lora, size_bytes, .. } = adapter;
        let projections: BTreeSet<_> = lora.iter().map(|(_, projection, _)| projection).collect();
        Self {
            folder: place.to_string(),
            kind: "adapter",
            format_version: manifest.format_version,
            source: manifest.source.name.clone(),
            source_commit: manifest.source.commit.clone(),
            base: manifest.base.clone(),
            parameters: lora.iter().map(|(_, _, update)| update.a().len() + update.b().len()).sum(),
            size_bytes: *size_bytes,
            matrices: lora.iter().count(),
            projections: projections.iter().map(ToString::to_string).collect(),
            min_rank: lora.iter().map(|(_, _, update)| update.rank()).min().unwrap_or(0),
            max_rank: lora.max_rank(),
        }
    }
}

impl fmt::Display for AdapterSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { parameters, matrices, min_rank, max_rank, format_version, .. } = self;
        let size = ByteSize(self.size_bytes as u64).display().si();
        let ranks = if min_rank == max_rank { max_rank.to_string() } else { format!("{min_rank} to {max_rank}") };
        let changes = if self.projections.is_empty() { "no weights".into() } else { self.projections.join(", ") };
        writeln!(f, "folder     {}", self.folder)?;
        writeln!(f, "source     {}", self.source)?;
        writeln!(f, "commit     {}", self.source_commit.as_deref().unwrap_or("none (not a hub repo)"))?;
        writeln!(f, "base       {}", self.base)?;
        writeln!(f, "adapter    {parameters} parameters, {matrices} matrices of rank {ranks}")?;
        writeln!(f, "changes    {changes}")?;
        writeln!(f, "files      {size} in all, format version {format_version}")?;
        write!(f, "checksums  verified")
    }
}
