//! Moves adapter folders to and from S3.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use mkml_flywheel::{AdapterFolder, AdapterManifest};
use object_store::{ObjectMeta, ObjectStoreExt};
use tokio::task::block_in_place;

use crate::checkpoint::name_of;
use crate::error::at;
use crate::transfer::{MARKER, PART_BYTES, PARTS_AT_ONCE};
use crate::{Bucket, Error, Result, Store};

impl Store {
    /// Whether it has an adapter's manifest, and every file that this lists.
    pub async fn holds_adapter(&self) -> Result<bool> {
        match self {
            // A folder appears whole, by a rename.
            Self::Folder(path) => Ok(path.join(AdapterManifest::FILE).exists()),
            Self::Bucket(bucket) => {
                let Some(manifest) = bucket.adapter_manifest().await? else { return Ok(false) };
                let listing = bucket.list().await?;
                Ok(manifest.files().all(|file| listing.names().any(|name| name == file)))
            }
        }
    }

    /// `None` unless it is meant to be an adapter folder. One that is damaged or unfinished is an error.
    pub async fn adapter(&self) -> Result<Option<AdapterFolder>> {
        match self {
            Self::Folder(path) if AdapterManifest::is_meant_in(path) => Ok(Some(AdapterFolder::open(path)?)),
            Self::Folder(_) => Ok(None),
            Self::Bucket(bucket) => bucket.adapter().await,
        }
    }
}

impl Bucket {
    pub async fn adapter_manifest(&self) -> Result<Option<AdapterManifest>> {
        let Some((content, _)) = self.read(AdapterManifest::FILE).await? else { return Ok(None) };
        Ok(Some(AdapterManifest::parse(&content, &self.place().join(AdapterManifest::FILE))?))
    }

    /// Only an earlier adapter is ever replaced, and files that were put beside it stay.
    pub async fn check_vacant_for_adapter(&self, replace: bool) -> Result<()> {
        let listing = self.list().await?;
        let has = |file: &str| listing.names().any(|name| name == file);
        let refuse = |reason: String| Err(Error::Refused(format!("refusing to write to {self}: {reason}")));
        // A model's upload leaves the same marker.
        let is_of_a_model = listing.names().any(|name| name == "flywheel.json" || name.starts_with("flywheel_model."));
        let is_ours = !is_of_a_model && (has(MARKER) || AdapterManifest::is_meant(has));
        match listing.names().next() {
            Some(name) if !is_ours => refuse(format!("it holds {name}, and no adapter. Choose another prefix")),
            _ if has(AdapterManifest::FILE) && !replace => {
                refuse("it holds another adapter. Pass --force to replace it".into())
            }
            _ => Ok(()),
        }
    }

    /// The manifest goes last, so a prefix that has one is whole. Without `replace`, the same adapter is left alone.
    pub async fn upload_adapter(&self, folder: &Path, replace: bool) -> Result<()> {
        let path = folder.join(AdapterManifest::FILE);
        let content = fs::read(&path).map_err(at(&path))?;
        let manifest = AdapterManifest::parse(&content, &path)?;
        let there = self.read(AdapterManifest::FILE).await?.map(|(there, _)| there);
        if !replace && there.as_ref() == Some(&content) {
            return Ok(());
        }
        self.check_vacant_for_adapter(replace).await?;
        self.write(MARKER, Vec::new()).await?;
        self.delete(AdapterManifest::FILE).await?;
        // A damaged manifest names nothing to delete.
        let replaced = there.and_then(|there| AdapterManifest::parse(&there, &self.place()).ok());
        for name in replaced.iter().flat_map(AdapterManifest::files).filter(|name| !manifest.lists(name)) {
            self.delete(name).await?;
        }
        let pace = Arc::default();
        for name in manifest.files() {
            self.send(&folder.join(name), name, &pace).await?;
        }
        self.write(AdapterManifest::FILE, content).await?;
        self.delete(MARKER).await
    }

    /// Straight into memory, so that a server's disk does not fill with the fine-tunes that it once had.
    async fn adapter(&self) -> Result<Option<AdapterFolder>> {
        let listing = self.list().await?;
        if !AdapterManifest::is_meant(|file| listing.names().any(|name| name == file)) {
            return Ok(None);
        }
        let Some(manifest) = self.adapter_manifest().await? else {
            return Err(Error::Refused(format!("{self} has no {}. Let its upload finish", AdapterManifest::FILE)));
        };
        let mut contents = BTreeMap::new();
        for name in manifest.files() {
            let Some(object) = listing.files.iter().find(|object| name_of(object) == name) else {
                return Err(Error::Refused(format!("{self}/{name} is missing, though the manifest lists it")));
            };
            contents.insert(name.to_owned(), self.read_in_parts(object).await?);
        }
        let read = |name: &str| Ok(contents.remove(name).unwrap_or_default());
        Ok(Some(block_in_place(|| AdapterFolder::parse(manifest, &self.place(), read))?))
    }

    async fn read_in_parts(&self, object: &ObjectMeta) -> Result<Vec<u8>> {
        let part = |start: u64| self.s3.get_range(&object.location, start..object.size.min(start + PART_BYTES as u64));
        let mut parts = stream::iter((0..object.size).step_by(PART_BYTES)).map(part).buffered(PARTS_AT_ONCE);
        let mut content = Vec::new();
        while let Some(part) = parts.try_next().await.map_err(self.failed())? {
            content.extend_from_slice(&part);
        }
        Ok(content)
    }

    /// For errors.
    fn place(&self) -> PathBuf {
        self.to_string().into()
    }
}
