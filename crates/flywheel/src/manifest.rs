//! `flywheel.json`: what a folder holds and where it came from.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use crate::{Architecture, Error, Result, StoredArchitecture};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// Mostly 4.25 bits a weight.
    #[default]
    Q4,
    /// 8 bits a weight.
    S0,
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(if *self == Self::Q4 { "q4" } else { "s0" })
    }
}

impl FromStr for Profile {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        [Self::Q4, Self::S0].into_iter().find(|profile| profile.to_string() == name).ok_or("expected q4 or s0")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The repo, or the name of the checkpoint's folder.
    pub name: String,
    pub commit: Option<String>,
    /// A hash of all that decided the output, by which a rerun knows that it has nothing to do.
    pub recipe: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format_version: u32,
    pub profile: Profile,
    pub source: Origin,
    /// Of a sample of the checkpoint's weights, by which fine-tunes know their base.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) weights_digest: Option<String>,
    #[serde(flatten)]
    pub(crate) architecture: StoredArchitecture,
    pub shards: usize,
    /// Checksums of the config and tokenizer files, by name.
    pub(crate) files: BTreeMap<String, String>,
    pub(crate) matrices: BTreeMap<String, Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub shard: usize,
    pub hadamard: usize,
    pub xxh3: String,
}

impl Manifest {
    pub const FILE: &str = "flywheel.json";
    /// What `quantize --tune` adds. It is optional, and has no checksum since it changes no result.
    pub const TILINGS_FILE: &str = "tilings.json";
    pub(crate) const VERSION: u32 = 2;

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        Self::parse(&fs::read(&path).map_err(Error::io("read", &path))?, &path)
    }

    /// `path` is for errors.
    pub fn parse(content: &[u8], path: &Path) -> Result<Self> {
        check_version(content, path, Self::VERSION)?;
        let manifest: Self = serde_json::from_slice(content).map_err(|e| Error::damaged(path, e))?;
        manifest.architecture.read(manifest.format_version).map_err(|problem| Error::damaged(path, problem))?;
        if !(1..=manifest.matrices.len()).contains(&manifest.shards) {
            return Err(Error::damaged(path, format!("it cannot have {} shards", manifest.shards)));
        }
        check_file_names(&manifest.files, path)?;
        Ok(manifest)
    }

    pub(crate) fn verify_small_files(&self, folder: &Path) -> Result<()> {
        for (name, checksum) in &self.files {
            let path = folder.join(name);
            verify_file(&fs::read(&path).map_err(Error::io("read", &path))?, checksum, &path)?;
        }
        Ok(())
    }

    pub fn architecture(&self) -> Architecture {
        self.architecture.read(self.format_version).expect("it was checked as it was parsed")
    }

    /// Refuses a base of format 1.
    pub fn check_takes_adapters(&self) -> Result<()> {
        if self.format_version < 2 { Err(Error::NoNorms { name: self.source.name.clone() }) } else { Ok(()) }
    }

    /// The files that it vouches for.
    pub fn files(&self) -> impl Iterator<Item = String> {
        self.small_files().chain((0..self.shards).map(shard_name))
    }

    /// Those of them that are not shards.
    pub fn small_files(&self) -> impl Iterator<Item = String> {
        self.files.keys().cloned()
    }

    pub fn is_shard_name(name: &str) -> bool {
        name.split('.').nth(1).and_then(|number| number.parse().ok()).is_some_and(|shard| shard_name(shard) == name)
    }

    /// Whether a file of this name belongs to the folder.
    pub fn lists(&self, name: &str) -> bool {
        [Self::FILE, Self::TILINGS_FILE].contains(&name) || self.files().any(|own| own == name)
    }
}

/// Before anything else, since a later version may have other keys.
pub(crate) fn check_version(content: &[u8], path: &Path, newest: u32) -> Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: u32,
    }
    let Versioned { format_version } = serde_json::from_slice(content).map_err(|e| Error::damaged(path, e))?;
    if format_version > newest {
        return Err(Error::TooNew { path: path.into(), feature: format!("format version {format_version}") });
    }
    Ok(())
}

/// A download writes to these names.
pub(crate) fn check_file_names(files: &BTreeMap<String, String>, path: &Path) -> Result<()> {
    match files.keys().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(Error::damaged(path, format!("{name:?} is not a file's name"))),
        None => Ok(()),
    }
}

pub(crate) fn verify_file(content: &[u8], checksum: &str, path: &Path) -> Result<()> {
    if file_checksum(content) != checksum {
        return Err(Error::damaged(path, "its checksum differs from the manifest's"));
    }
    Ok(())
}

pub(crate) fn shard_name(shard: usize) -> String {
    format!("flywheel_model.{shard}.safetensors")
}

pub(crate) fn file_checksum(content: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(content))
}
