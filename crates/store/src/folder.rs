//! Small files in a folder.

use std::fs::{self, File};
use std::io::{ErrorKind, Result, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

fn unless_absent<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn read(file: &Path) -> Result<Option<Vec<u8>>> {
    unless_absent(fs::read(file))
}

pub fn remove(folder: &Path) -> Result<()> {
    unless_absent(fs::remove_dir_all(folder)).map(drop)
}

pub fn remove_file(file: &Path) -> Result<()> {
    unless_absent(fs::remove_file(file)).map(drop)
}

pub fn children(folder: &Path) -> Result<Vec<String>> {
    let entries = unless_absent(fs::read_dir(folder))?.into_iter().flatten().collect::<Result<Vec<_>>>()?;
    let folders = entries.into_iter().filter(|entry| entry.path().is_dir());
    Ok(folders.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Held until it is dropped, or the process ends.
pub fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::open(folder)?;
    lock.lock().map(|()| lock)
}

/// Readers see the old content or the new. The caller holds the folder's lock. Only its owner reads a key.
pub fn replace(file: &Path, content: &[u8]) -> Result<()> {
    let partial = file.with_added_extension("partial");
    let mode = if file.extension().is_some_and(|extension| extension == "key") { 0o600 } else { 0o666 };
    let created = File::options().write(true).create(true).truncate(true).mode(mode).open(&partial);
    let written = created.and_then(|mut out| out.write_all(content).and_then(|()| out.sync_all()));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.and_then(|()| fs::rename(partial, file))
}
