//! The file locks that keep `mkml cache prune` from what a process uses. They end with the process, however it ends.
//!
//! A cache that cannot be locked, such as a read-only one, serves all the same.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use crate::folders;

static HELD: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

/// A prune locks this file exclusively.
pub(super) fn gate(cache: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(cache.join("prune.lock"))
}

/// No prune runs until the result is dropped. It covers the time from finding or making an entry to [holding](hold) it.
#[must_use]
pub(crate) fn delay_pruning() -> Option<File> {
    let cache = folders::cache().ok()?;
    let gate = fs::create_dir_all(&cache).and_then(|()| gate(&cache)).ok()?;
    gate.lock_shared().ok().map(|()| gate)
}

/// If `path` is in one of the cache's entries, marks that as used now, and keeps it for as long as this process runs.
pub(crate) fn hold(path: &Path) {
    let Some(entry) = entry_of(path) else { return };
    let Ok(folder) = File::open(&entry) else { return };
    let _ = folder.set_modified(SystemTime::now());
    if folder.lock_shared().is_ok() {
        HELD.lock().unwrap_or_else(PoisonError::into_inner).insert(entry, folder);
    }
}

/// The folder of compiled kernels and timings, [held](hold).
pub(crate) fn kernels() -> Option<PathBuf> {
    let folder = folders::cache().ok()?.join(folders::KERNELS);
    // A failure is reported when the first kernel is written.
    let _ = fs::create_dir_all(&folder);
    hold(&folder);
    Some(folder)
}

fn entry_of(path: &Path) -> Option<PathBuf> {
    let path = fs::canonicalize(path).ok()?;
    let cache = folders::cache().ok()?;
    // A section may be a link to another disk.
    let section = |name: &str| fs::canonicalize(cache.join(name)).ok();
    let parents = [section(folders::MODELS), section(folders::CHECKPOINTS)];
    let kernels = section(folders::KERNELS);
    let is_entry = |folder: &&Path| {
        kernels.as_deref() == Some(*folder) || parents.iter().flatten().any(|parent| folder.parent() == Some(parent))
    };
    path.ancestors().find(is_entry).map(Into::into)
}
