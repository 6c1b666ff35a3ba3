//! Lists the cache's entries, and removes them. A file or folder that mkml did not name is no entry.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use mkml_loader::TokenizerFiles;
use mkml_store::Store;
use regex::Regex;

use super::locks;
use crate::folders::{self, CHECKPOINTS, GENERATIONS, MODELS, SCORES};
use crate::runtime::block_on;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A flywheel folder, quantized here or copied from S3.
    Model,
    Adapter,
    /// A copy of a checkpoint in S3.
    Checkpoint,
    /// What a run that was killed had written of a model or an adapter.
    Partial,
    /// The progress of an unfinished `mkml score` or `mkml generate --conversations`.
    Journal,
    /// All compiled kernels, timings and passed checks.
    Kernels,
}

/// The folder that each kind is in, and its names there.
const NAMES: [(Kind, &str, &str); 7] = [
    // These are first, since removing a model also removes its scratch folder.
    (Kind::Partial, MODELS, r"^\.(.*-(q4|s0|adapter)-[0-9a-f]{16}|s3-[0-9a-f]{32}(-base)?)\.partial$"),
    (Kind::Model, MODELS, "^([^.].*-(q4|s0)-[0-9a-f]{16}|s3-[0-9a-f]{32}(-base)?)$"),
    (Kind::Adapter, MODELS, "^[^.].*-adapter-[0-9a-f]{16}$"),
    (Kind::Checkpoint, CHECKPOINTS, "^s3-[0-9a-f]{32}$"),
    (Kind::Journal, GENERATIONS, r"^[0-9a-f]{16}\.jsonl$"),
    (Kind::Journal, SCORES, r"^[0-9a-f]{32}\.jsonl$"),
    (Kind::Kernels, "", "^kernels$"),
];
const KERNEL_FILES: &str = r"^[0-9a-f]{32}\.[a-z-]+$";

#[derive(Debug)]
pub struct Entry {
    pub kind: Kind,
    pub path: PathBuf,
    pub bytes: u64,
    pub last_used: SystemTime,
    /// Whether a running process holds it.
    pub is_in_use: bool,
}

/// The cache's entries at one moment.
pub struct Survey {
    pub entries: Vec<Entry>,
    /// While it is held, no process takes up an entry.
    gate: Option<File>,
}

impl Survey {
    pub fn for_listing() -> Result<Self> {
        Ok(Self { entries: entries(&folders::cache()?)?, gate: None })
    }

    /// Waits for the processes that are filling the cache.
    pub fn for_pruning() -> Result<Self> {
        let cache = folders::cache()?;
        if !cache.exists() {
            return Self::for_listing();
        }
        let lock = || {
            let gate = locks::gate(&cache)?;
            if gate.try_lock().is_err() {
                tracing::info!("waiting for a run that is downloading or quantizing into the cache");
                gate.lock()?;
            }
            io::Result::Ok(gate)
        };
        let gate = lock().with_context(|| format!("cannot lock {}", cache.display()))?;
        Ok(Self { entries: entries(&cache)?, gate: Some(gate) })
    }

    /// Removes the files that mkml wrote there. Returns false, and removes nothing, if a process holds the entry.
    pub fn remove(&self, entry: &Entry) -> Result<bool> {
        assert!(self.gate.is_some(), "only a survey for pruning removes");
        let remove = || {
            let Some(_lock) = try_lock(&entry.path, entry.kind)? else { return Ok(false) };
            let folder = Store::Folder(entry.path.clone());
            match entry.kind {
                Kind::Model | Kind::Adapter => block_on(|| folder.remove_weights(TokenizerFiles::NAMES))?,
                Kind::Partial => fs::remove_dir_all(&entry.path)?,
                Kind::Journal => fs::remove_file(&entry.path)?,
                Kind::Kernels => matching(&entry.path, KERNEL_FILES)?.iter().try_for_each(fs::remove_file)?,
                Kind::Checkpoint => mkml_store::remove_checkpoint_copies(&entry.path)?,
            }
            folder.remove_if_empty();
            if entry.path.exists() {
                tracing::warn!("{} keeps the files that mkml did not write", entry.path.display());
            }
            anyhow::Ok(true)
        };
        remove().with_context(|| format!("cannot remove {}", entry.path.display()))
    }
}

fn entries(cache: &Path) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for (kind, section, pattern) in NAMES {
        let section = cache.join(section);
        for path in matching(&section, pattern).with_context(|| format!("cannot list {}", section.display()))? {
            match describe(kind, &path) {
                // A start makes the kernels' folder, and may put nothing in it.
                Ok(entry) => entries.extend(Some(entry).filter(|entry| entry.bytes > 0 || kind != Kind::Kernels)),
                // Its run has just ended.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
            }
        }
    }
    Ok(entries)
}

fn describe(kind: Kind, path: &Path) -> io::Result<Entry> {
    let last_used = fs::metadata(path)?.modified()?;
    Ok(Entry { kind, path: path.into(), bytes: size(path)?, last_used, is_in_use: try_lock(path, kind)?.is_none() })
}

/// `None` if another process has a lock on the entry.
fn try_lock(entry: &Path, kind: Kind) -> io::Result<Option<File>> {
    // A writer locks a file within its scratch folder.
    let inner = Some(entry.join("lock")).filter(|lock| kind == Kind::Partial && lock.exists());
    let path = inner.as_deref().unwrap_or(entry);
    // NFS grants an exclusive lock only on a file that is open for writing.
    let file = File::options().read(true).write(path.is_file()).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Links are left out: mkml makes none, and what one leads to is the user's.
fn matching(folder: &Path, pattern: &str) -> io::Result<Vec<PathBuf>> {
    let pattern = Regex::new(pattern).expect("our own pattern");
    let listing = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listing => listing?,
    };
    let mut paths = Vec::new();
    for item in listing {
        let item = item?;
        if pattern.is_match(&item.file_name().to_string_lossy()) && !item.file_type()?.is_symlink() {
            paths.push(item.path());
        }
    }
    paths.sort();
    Ok(paths)
}

fn size(path: &Path) -> io::Result<u64> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.is_dir() { fs::read_dir(path)?.map(|item| size(&item?.path())).sum() } else { Ok(metadata.len()) }
}
