//! Keeps compiled kernels, timings and the results of checks on disk. Losing any of it only costs time.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_128;

use crate::Result;

pub struct Cache {
    folder: Option<PathBuf>,
    /// What every entry depends on.
    salt: String,
    warning: Once,
}

impl Cache {
    pub fn new(folder: Option<PathBuf>, salt: String) -> Self {
        Self { folder, salt, warning: Once::new() }
    }

    /// A hash of a key and the salt.
    pub fn name(&self, key: &str) -> String {
        format!("{:032x}", xxh3_128([&self.salt, key].concat().as_bytes()))
    }

    pub fn path(&self, kind: &str, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{}.{kind}", self.name(key))))
    }

    /// An entry starts with its checksum, and a damaged entry counts as absent.
    pub fn get(&self, kind: &str, key: &str) -> Option<Vec<u8>> {
        let entry = fs::read(self.path(kind, key)?).ok()?;
        let (checksum, content) = entry.split_first_chunk()?;
        (*checksum == xxh3_128(content).to_le_bytes()).then(|| content.into())
    }

    pub fn put(&self, kind: &str, key: &str, content: &[u8]) {
        let Some((folder, path)) = self.folder.as_ref().zip(self.path(kind, key)) else { return };
        if let Err(error) = store(folder, &path, content) {
            let folder = folder.display();
            self.warning
                .call_once(|| tracing::warn!("cannot cache kernels or timings in {folder} ({error}). Set MKML_CACHE"));
        }
    }

    pub fn get_or_make(&self, kind: &str, key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        self.get(kind, key).map_or_else(|| make().inspect(|content| self.put(kind, key, content)), Ok)
    }
}

fn store(folder: &Path, path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&xxh3_128(content).to_le_bytes())?;
    file.write_all(content)?;
    file.persist(path).map(drop).map_err(Into::into)
}
