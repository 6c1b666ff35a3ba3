//! A flywheel model as its fine-tunes know it: without its weights.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Architecture, Flywheel, Manifest, Result};

/// A folder's manifest and small files, verified. Its shards need not be there.
#[derive(Clone)]
pub struct Base {
    folder: PathBuf,
    manifest: Manifest,
    architecture: Architecture,
}

/// The checkpoint that a flywheel was made from. All its profiles and copies have the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BaseId {
    pub name: String,
    pub commit: Option<String>,
    pub weights_digest: Option<String>,
}

impl Base {
    pub fn open(folder: &Path) -> Result<Self> {
        let manifest = Manifest::read(folder)?;
        manifest.verify_small_files(folder)?;
        let architecture = manifest.architecture();
        Ok(Self { folder: folder.into(), manifest, architecture })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    pub fn id(&self) -> BaseId {
        let Manifest { source, weights_digest, .. } = &self.manifest;
        BaseId { name: source.name.clone(), commit: source.commit.clone(), weights_digest: weights_digest.clone() }
    }

    /// Changes with anything that a fine-tune takes from it, and not with its profile.
    pub fn fingerprint(&self) -> String {
        format!("{} {:?}", self.id().fingerprint(), self.manifest.files)
    }
}

impl From<&Flywheel> for Base {
    fn from(flywheel: &Flywheel) -> Self {
        Self {
            folder: flywheel.folder().into(),
            manifest: flywheel.manifest().clone(),
            architecture: flywheel.architecture().clone(),
        }
    }
}

impl BaseId {
    /// Stored recipes hash this text, so its spelling is fixed.
    pub(crate) fn fingerprint(&self) -> String {
        let Self { name, commit, weights_digest } = self;
        format!("BaseId {{ name: {name:?}, commit: {commit:?}, weights_digest: {weights_digest:?} }}")
    }

    /// The weights decide, under whatever name. Only where a digest is missing do the names.
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (&self.weights_digest, &other.weights_digest) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.name == other.name && self.commit == other.commit,
        }
    }
}

impl fmt::Display for BaseId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(commit) = &self.commit {
            write!(f, " at commit {commit:.12}")?;
        }
        if let Some(digest) = &self.weights_digest {
            write!(f, " (weights {digest:.12})")?;
        }
        Ok(())
    }
}
