//! Where weights and submission records are kept: a folder, or a prefix in S3.

mod adapter;
mod bucket;
mod checkpoint;
mod error;
mod folder;
mod listing;
mod names;
mod removal;
mod secrets;
mod transfer;
mod turn;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use mkml_flywheel::Manifest;

pub use self::bucket::Bucket;
pub use self::checkpoint::{Snapshot, remove_checkpoint_copies};
pub use self::error::Error;
use self::error::{Result, at};
pub use self::listing::ListedFile;
pub use self::names::{Promotion, Promotions, Shares};
pub use self::secrets::{is_secret, redact};
pub use self::turn::StoreLock;

#[derive(Clone)]
pub enum Store {
    Folder(PathBuf),
    Bucket(Bucket),
}

impl Store {
    /// Touches neither the disk nor the network.
    pub fn open(location: &Path) -> Result<Self> {
        match location.to_str().filter(|text| text.contains("://")) {
            Some(url) => Bucket::open(url).map(Self::Bucket),
            None => std::path::absolute(location).map(Self::Folder).map_err(at(location)),
        }
    }

    pub fn child(&self, name: &str) -> Self {
        match self {
            Self::Folder(path) => Self::Folder(path.join(name)),
            Self::Bucket(bucket) => Self::Bucket(bucket.child(name)),
        }
    }

    pub async fn children(&self) -> Result<Vec<String>> {
        match self {
            Self::Folder(path) => folder::children(path).map_err(at(path)),
            Self::Bucket(bucket) => Ok(bucket.list().await?.children),
        }
    }

    pub async fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Folder(path) => folder::read(&path.join(name)).map_err(at(path)),
            Self::Bucket(bucket) => Ok(bucket.read(name).await?.map(|(content, _)| content)),
        }
    }

    /// When a file was written.
    pub async fn modified(&self, name: &str) -> Result<SystemTime> {
        match self {
            Self::Folder(path) => path.join(name).metadata().and_then(|file| file.modified()).map_err(at(path)),
            Self::Bucket(bucket) => bucket.modified(name).await,
        }
    }

    /// Whether it has a flywheel manifest, and every file that this lists.
    pub async fn holds_model(&self) -> Result<bool> {
        match self {
            Self::Folder(path) => {
                let Some(content) = self.read(Manifest::FILE).await? else { return Ok(false) };
                Ok(Manifest::parse(&content, &path.join(Manifest::FILE))?.files().all(|file| path.join(file).exists()))
            }
            Self::Bucket(bucket) => {
                let (manifest, listing) = (bucket.manifest().await?, bucket.list().await?);
                Ok(manifest
                    .is_some_and(|manifest| manifest.files().all(|file| listing.names().any(|name| name == file))))
            }
        }
    }

    /// Replaces a file with what `change` makes of it. Of several changes at once, none is lost.
    ///
    /// `change` may be called again, on newer content.
    pub async fn update<E: From<Error>>(
        &self,
        name: &str,
        mut change: impl FnMut(Option<&[u8]>) -> std::result::Result<Vec<u8>, E>,
    ) -> std::result::Result<(), E> {
        match self {
            Self::Folder(path) => {
                let (_lock, file) = (folder::lock(path).map_err(at(path))?, path.join(name));
                let content = change(folder::read(&file).map_err(at(&file))?.as_deref())?;
                Ok(folder::replace(&file, &content).map_err(at(&file))?)
            }
            Self::Bucket(bucket) => bucket.update(name, change).await,
        }
    }

    /// Removes a file, if it is there.
    pub async fn remove(&self, name: &str) -> Result<()> {
        match self {
            Self::Folder(path) => folder::remove_file(&path.join(name)).map_err(at(path)),
            Self::Bucket(bucket) => bucket.delete(name).await,
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket(bucket) => bucket.fmt(f),
        }
    }
}
