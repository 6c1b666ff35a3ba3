//! Writes to a repo's folder in the cache that `huggingface_hub` keeps. Either program may use it while the other does.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.folder.join("refs").join(revision);
        if fs::read_to_string(&path).is_ok_and(|known| known.trim() == commit) {
            return Ok(());
        }
        create_parent(&path)?;
        // No reader may see it half written.
        let staged = path.with_added_extension(format!("{:08x}.tmp", fastrand::u32(..)));
        fs::write(&staged, commit)?;
        fs::rename(staged, path)
    }

    pub fn set_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        let path = self.folder.join(".no_exist").join(commit).join(file);
        create_parent(&path)?;
        fs::write(path, "")
    }

    /// Stores a blob, with `download` if it is new, and gives it a name in a commit's snapshot.
    pub fn insert<E: From<io::Error>>(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        download: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<PathBuf, E> {
        let _lock = self.lock(file, etag)?;
        let blob = self.folder.join("blobs").join(etag);
        if !blob.exists() {
            create_parent(&blob)?;
            let partial = blob.with_added_extension("incomplete");
            download(&partial)?;
            fs::rename(partial, blob)?;
        }
        let link = self.folder.join("snapshots").join(commit).join(file);
        if !link.exists() {
            create_parent(&link)?;
            // Its blob was deleted.
            if link.is_symlink() {
                fs::remove_file(&link)?;
            }
            symlink(Path::new("../../blobs").join(etag), &link)?;
        }
        Ok(link)
    }

    fn lock(&self, file: &str, etag: &str) -> io::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        let lock = File::create(path)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another download of {file}");
                lock.lock()?;
            }
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
        Ok(lock)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
