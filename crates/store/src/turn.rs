//! Lets commands take turns at something in a store. A turn ends with its holder, however the holder ends.
//!
//! In a folder, a turn is a lock on a file. S3 has no locks, so there a turn is a lease that its holder renews. The lease
//! names a locked file too, by which commands on the holder's machine know at once whether the holder lives.

use std::fs;
use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::error::at;
use crate::{Error, Result, Store};

const TERM: Duration = Duration::from_secs(30);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);

pub struct StoreLock {
    store: Store,
    name: String,
    lock_path: PathBuf,
    _lock: File,
}

impl StoreLock {
    /// `None` while another command has the turn of this name.
    pub async fn try_take(store: &Store, name: &str) -> Result<Option<Self>> {
        let lock_path = match store {
            Store::Folder(folder) => fs::create_dir_all(folder).map(|()| folder.join(name)).map_err(at(folder))?,
            Store::Bucket(_) => std::env::temp_dir().join(format!("mkml-{:032x}.lock", fastrand::u128(..))),
        };
        let Some(lock) = try_lock(&lock_path).map_err(at(&lock_path))? else { return Ok(None) };
        let turn = Self { store: store.clone(), name: name.into(), lock_path, _lock: lock };
        let has_lease = turn.claim(|lease| lease.is_none_or(|lease| !is_held(lease))).await;
        if !matches!(has_lease, Ok(true)) {
            let _ = fs::remove_file(&turn.lock_path);
        }
        Ok(has_lease?.then_some(turn))
    }

    /// Renews the lease, and returns only if another command has taken the turn, as after a long outage.
    pub async fn keep(&self) {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            if let Ok(false) = self.claim(|_| false).await {
                return;
            }
        }
    }

    /// A turn that is dropped ends too, and leaves a file for the next turn to remove.
    pub async fn end(self) {
        // A lease that has run out may be another command's by now.
        if matches!(self.store, Store::Bucket(_)) && matches!(self.claim(|_| false).await, Ok(true)) {
            let _ = self.store.remove(&self.name).await;
        }
        let _ = fs::remove_file(&self.lock_path);
    }

    /// Writes the lease, if the present one is ours or `is_free` says so.
    async fn claim(&self, is_free: impl Fn(Option<&str>) -> bool) -> Result<bool> {
        let Store::Bucket(_) = self.store else { return Ok(true) };
        let holder = self.lock_path.to_string_lossy();
        let write = |lease: Option<&[u8]>| {
            let lease = lease.map(String::from_utf8_lossy);
            if !lease.as_ref().is_some_and(|lease| lease.ends_with(&*holder)) && !is_free(lease.as_deref()) {
                return Err(None);
            }
            Ok(format!("{} {holder}", (now() + TERM).as_secs()).into_bytes())
        };
        match self.store.update::<Option<Error>>(&self.name, write).await {
            Ok(()) => Ok(true),
            Err(error) => error.map_or(Ok(false), Err),
        }
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn is_held(lease: &str) -> bool {
    let Some((expiry, lock_path)) = lease.split_once(' ') else { return false };
    match File::open(lock_path).map(|file| file.try_lock_shared()) {
        Ok(Ok(())) => false,
        Ok(Err(TryLockError::WouldBlock)) => true,
        _ => expiry.parse().is_ok_and(|expiry: u64| now().as_secs() < expiry),
    }
}

fn try_lock(path: &Path) -> std::io::Result<Option<File>> {
    let file = File::options().create(true).append(true).open(path)?;
    match file.try_lock() {
        // The last holder may have removed the file since it was opened.
        Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
