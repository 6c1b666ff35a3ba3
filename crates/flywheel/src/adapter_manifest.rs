//! An adapter folder's `adapter.json`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::manifest::{check_file_names, check_version};
use crate::{BaseId, Error, Origin, Result};

/// Every checkpoint and flywheel folder has one of these, and no adapter folder does.
const CHECKPOINT_FILES: [&str; 4] = ["adapter_config.json", "tokenizer.json", "tekken.json", "vocab.json"];

/// `adapter.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterManifest {
    pub format_version: u32,
    pub source: Origin,
    pub base: BaseId,
    /// Checksums by name, of the factors too.
    pub(crate) files: BTreeMap<String, String>,
}

impl AdapterManifest {
    pub const FILE: &str = "adapter.json";
    pub const FACTORS_FILE: &str = "flywheel_adapter.safetensors";
    pub(crate) const VERSION: u32 = 1;

    /// Changes with the adapter. Stored recipes hash this text, so its spelling is fixed.
    pub fn fingerprint(&self) -> String {
        let Self { format_version, source: Origin { name, commit, recipe }, base, files } = self;
        let source = format!("Origin {{ name: {name:?}, commit: {commit:?}, recipe: {recipe:?} }}");
        let base = base.fingerprint();
        format!(
            "AdapterManifest {{ format_version: {format_version}, source: {source}, base: {base}, files: {files:?} }}"
        )
    }

    /// Whether a folder that has such files is meant to be an adapter folder, whole or not.
    pub fn is_meant(has: impl Fn(&str) -> bool) -> bool {
        // A checkpoint may have an `adapter.json` of its trainer's.
        let is_checkpoint = CHECKPOINT_FILES.iter().any(|name| has(name));
        has(Self::FACTORS_FILE) || has(Self::FILE) && !is_checkpoint
    }

    pub fn is_meant_in(folder: &Path) -> bool {
        Self::is_meant(|name| folder.join(name).exists())
    }

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        Self::parse(&fs::read(&path).map_err(Error::io("read", &path))?, &path)
    }

    /// `path` is for errors.
    pub fn parse(content: &[u8], path: &Path) -> Result<Self> {
        check_version(content, path, Self::VERSION)?;
        let manifest: Self = serde_json::from_slice(content).map_err(|e| Error::damaged(path, e))?;
        check_file_names(&manifest.files, path)?;
        if !manifest.files.contains_key(Self::FACTORS_FILE) {
            return Err(Error::damaged(path, format!("it does not list {}", Self::FACTORS_FILE)));
        }
        Ok(manifest)
    }

    /// The files that it vouches for.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// Whether a file of this name belongs to the folder. Others may lie beside them.
    pub fn lists(&self, name: &str) -> bool {
        name == Self::FILE || self.files.contains_key(name)
    }
}
