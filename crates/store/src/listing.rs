//! The files directly in a folder or under a prefix, for a reader that watches them.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use crate::error::at;
use crate::{Result, Store};

/// It differs from an earlier listing's if the file has been written since.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedFile {
    pub name: String,
    pub bytes: u64,
    modified: SystemTime,
    /// The ETag or the inode, since a time may be coarse.
    tag: Option<String>,
}

impl Store {
    /// `None` for a folder that does not exist. A prefix always does.
    pub async fn files(&self) -> Result<Option<Vec<ListedFile>>> {
        match self {
            Self::Folder(path) => {
                let folder = path.clone();
                let files = tokio::task::spawn_blocking(move || files_in(&folder)).await;
                files.unwrap_or_else(|panic| Err(panic.into())).map_err(at(path))
            }
            Self::Bucket(bucket) => {
                let files = bucket.list().await?.files.into_iter().filter_map(|file| {
                    let name = file.location.filename()?.into();
                    Some(ListedFile { name, bytes: file.size, modified: file.last_modified.into(), tag: file.e_tag })
                });
                Ok(Some(files.collect()))
            }
        }
    }
}

fn files_in(folder: &Path) -> io::Result<Option<Vec<ListedFile>>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        entries => entries?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry?;
        // Links are followed, since a mounted ConfigMap is made of them.
        let file = match fs::metadata(entry.path()) {
            // The file has gone, or is a link that leads nowhere.
            Err(error) if error.kind() == ErrorKind::NotFound || entry.path().is_symlink() => continue,
            file => file?,
        };
        if file.is_file()
            && let Ok(name) = entry.file_name().into_string()
        {
            let tag = Some(file.ino().to_string());
            files.push(ListedFile { name, bytes: file.len(), modified: file.modified()?, tag });
        }
    }
    Ok(Some(files))
}
