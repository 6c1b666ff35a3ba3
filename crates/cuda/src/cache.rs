//! Keeps compiled kernels and tuned tilings on disk. Losing any of it only costs time.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;

use mkml_model::Result;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_128;

pub(crate) struct Cache {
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

    /// An entry starts with its checksum, and a damaged one is made again.
    pub fn get_or_make(&self, kind: &str, key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return make() };
        let path = folder.join(format!("{}.{kind}", self.name(key)));
        if let Some((checksum, content)) = fs::read(&path).unwrap_or_default().split_first_chunk()
            && *checksum == xxh3_128(content).to_le_bytes()
        {
            return Ok(content.into());
        }
        let content = make()?;
        if let Err(error) = store(folder, &path, &content) {
            let folder = folder.display();
            self.warning.call_once(|| tracing::warn!("cannot cache kernels in {folder} ({error}). Set MKML_CACHE"));
        }
        Ok(content)
    }
}

fn store(folder: &Path, path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&xxh3_128(content).to_le_bytes())?;
    file.write_all(content)?;
    file.persist(path).map(drop).map_err(Into::into)
}
