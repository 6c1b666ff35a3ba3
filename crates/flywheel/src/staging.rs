//! Makes a folder appear whole or not at all: it is filled under a hidden name, then renamed.

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use tempfile::TempDir;

use crate::{Error, Manifest, Result};

pub(crate) struct Staging {
    /// Holds `new`, and for a moment the folder that it replaces. Removed on drop.
    scratch: TempDir,
    destination: PathBuf,
    replace: bool,
}

impl Staging {
    pub fn create(destination: &Path, replace: bool) -> Result<Self> {
        // Resolving links keeps the scratch folder on the destination's file system.
        let destination = fs::canonicalize(destination)
            .or_else(|_| path::absolute(destination))
            .map_err(Error::io("resolve", destination))?;
        check_vacant(&destination, replace)?;
        let parent = destination.parent().unwrap_or(&destination);
        fs::create_dir_all(parent).map_err(Error::io("create", parent))?;
        let scratch = TempDir::with_prefix_in(".mkml-partial-", parent).map_err(Error::io("write in", parent))?;
        let staging = Self { scratch, destination, replace };
        fs::create_dir(staging.folder()).map_err(Error::io("create", &staging.folder()))?;
        Ok(staging)
    }

    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join("new")
    }

    pub fn publish(self) -> Result<()> {
        let (new, old) = (self.folder(), self.scratch.path().join("old"));
        sync_folder(&new)?;
        check_vacant(&self.destination, self.replace)?;
        let displaced = self.destination.exists();
        if displaced {
            fs::rename(&self.destination, &old).map_err(Error::io("replace", &self.destination))?;
        }
        if let Err(cause) = fs::rename(&new, &self.destination) {
            if displaced && fs::rename(&old, &self.destination).is_err() {
                // The earlier output must outlive the scratch folder's removal.
                let _ = self.scratch.keep();
            }
            return Err(Error::io("create", &self.destination)(cause));
        }
        sync_folder(self.destination.parent().unwrap_or(&self.destination))
    }
}

/// Only what an earlier run wrote is ever replaced.
fn check_vacant(destination: &Path, replace: bool) -> Result<()> {
    if !destination.exists() {
        return Ok(());
    }
    let manifest = Manifest::read(destination).ok();
    let occupied = |reason| Err(Error::Occupied { path: destination.into(), reason });
    for entry in fs::read_dir(destination).map_err(Error::io("list", destination))? {
        let name = entry.map_err(Error::io("list", destination))?.file_name();
        let name = name.to_string_lossy();
        if !manifest.as_ref().is_some_and(|manifest| manifest.lists(&name)) {
            return occupied(format!("it holds {name}, which no flywheel manifest lists. Choose another --out"));
        }
    }
    if manifest.is_some() && !replace {
        return occupied("it holds another quantization. Pass --force to replace it".into());
    }
    Ok(())
}

fn sync_folder(folder: &Path) -> Result<()> {
    if cfg!(unix) {
        File::open(folder).and_then(|file| file.sync_all()).map_err(Error::io("sync", folder))
    } else {
        Ok(())
    }
}
