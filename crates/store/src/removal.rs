//! Removes the weights that mkml wrote, and nothing that a user put beside them.

use std::path::Path;

use mkml_flywheel::{AdapterManifest, Manifest, Staging};

use crate::error::at;
use crate::transfer::MARKER;
use crate::{Result, Store, folder};

impl Store {
    /// Removes a flywheel or adapter folder's files, whole or not, and what an interrupted run left beside it.
    ///
    /// `small_files` are those that such a folder may have, for when no manifest says which.
    pub async fn remove_weights(&self, small_files: &[&str]) -> Result<()> {
        let names = Vec::from_iter(self.files().await?.unwrap_or_default().into_iter().map(|file| file.name));
        // Only mkml writes files of these names. They go last, so that a removal that is cut short can be taken up.
        let is_large = |name: &&String| Manifest::is_shard_name(name) || *name == AdapterManifest::FACTORS_FILE;
        let telltales = Vec::from_iter(names.iter().filter(is_large).chain(names.iter().find(|name| *name == MARKER)));
        let listed = match self.listed_files().await? {
            Some(listed) => listed,
            None if telltales.is_empty() => Vec::new(),
            None => [&[Manifest::FILE, AdapterManifest::FILE, Manifest::TILINGS_FILE], small_files]
                .concat()
                .into_iter()
                .map(Into::into)
                .collect(),
        };
        let small = listed.iter().filter(|name| names.contains(name) && !telltales.contains(name));
        for name in small.chain(telltales.iter().copied()) {
            self.remove(name).await?;
        }
        if let Self::Folder(path) = self {
            folder::remove(&Staging::scratch_of(path)).map_err(at(path))?;
        }
        self.remove_if_empty();
        Ok(())
    }

    /// A manifest and its files. The manifest is first, so that what is left is never taken for a whole model.
    async fn listed_files(&self) -> Result<Option<Vec<String>>> {
        if let Some(content) = self.read(Manifest::FILE).await?
            && let Ok(manifest) = Manifest::parse(&content, Path::new(Manifest::FILE))
        {
            let own = [Manifest::FILE, Manifest::TILINGS_FILE].map(String::from);
            return Ok(Some(own.into_iter().chain(manifest.files()).collect()));
        }
        let content = self.read(AdapterManifest::FILE).await?;
        let manifest =
            content.and_then(|content| AdapterManifest::parse(&content, Path::new(AdapterManifest::FILE)).ok());
        Ok(manifest
            .map(|manifest| [AdapterManifest::FILE].into_iter().chain(manifest.files()).map(Into::into).collect()))
    }

    /// A folder that holds anything stays. A prefix is gone once it is empty.
    pub fn remove_if_empty(&self) {
        if let Self::Folder(path) = self {
            let _ = std::fs::remove_dir(path);
        }
    }
}
