//! Makes a folder appear whole or not at all: it is filled under a hidden name, then renamed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with, statvfs};

use crate::{AdapterManifest, Error, Manifest, Result};

/// The sole right to write a destination. Dropping it leaves nothing behind.
pub struct Staging {
    /// Holds `new`, and for a moment the `old` folder that it replaces.
    scratch: PathBuf,
    destination: PathBuf,
    replace: bool,
    kind: Kind,
    _lock: File,
}

/// A folder replaces only one of its own kind.
enum Kind {
    Model,
    Adapter,
}

impl Staging {
    /// Waits for any other run that is writing there, and clears up after one that was killed.
    ///
    /// With `replace`, an earlier flywheel folder gives way once the new one is finished.
    pub fn claim(destination: &Path, replace: bool) -> Result<Self> {
        Self::claim_for(Kind::Model, destination, replace)
    }

    /// As [`claim`](Self::claim), for an adapter folder. Files that were put beside an earlier adapter stay.
    pub fn claim_for_adapter(destination: &Path, replace: bool) -> Result<Self> {
        Self::claim_for(Kind::Adapter, destination, replace)
    }

    fn claim_for(kind: Kind, destination: &Path, replace: bool) -> Result<Self> {
        // Resolving links keeps the scratch folder on the destination's file system.
        let destination = fs::canonicalize(destination)
            .or_else(|_| path::absolute(destination))
            .map_err(Error::io("resolve", destination))?;
        let disk = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.dev());
        let is_mount_point = disk(&destination).is_some_and(|own| Some(own) != destination.parent().and_then(disk));
        if is_mount_point || std::env::current_dir().is_ok_and(|current| current == destination) {
            let reason = "a finished folder cannot be renamed onto a mount point or the working directory. Name a folder within it";
            return Err(Error::Occupied { path: destination, reason: reason.into() });
        }
        let scratch = Self::scratch_of(&destination);
        let lock = lock(&scratch).map_err(Error::io("create", &scratch))?;
        let staging = Self { scratch, destination, replace, kind, _lock: lock };
        staging
            .tidy()
            .and_then(|()| fs::create_dir(staging.folder()))
            .map_err(Error::io("prepare", &staging.scratch))?;
        Ok(staging)
    }

    /// Where a folder is written until it is whole.
    pub fn scratch_of(destination: &Path) -> PathBuf {
        let name = [".".as_ref(), destination.file_name().unwrap_or_default(), ".partial".as_ref()];
        destination.with_file_name(OsString::from_iter(name))
    }

    /// Says at once what would otherwise fail at the end.
    pub fn check_room(&self, needed_bytes: u64) -> Result<()> {
        self.check_vacant(|_| true)?;
        // Some network file systems report no size at all.
        let free_bytes = statvfs(&self.scratch)
            .ok()
            .filter(|disk| disk.f_blocks > 0)
            .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        match free_bytes {
            Some(free_bytes) if free_bytes < needed_bytes => {
                Err(Error::NoSpace { path: self.destination.clone(), needed_bytes, free_bytes })
            }
            _ => Ok(()),
        }
    }

    /// Where the files go meanwhile.
    pub fn folder(&self) -> PathBuf {
        self.scratch.join("new")
    }

    pub(crate) fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        let path = self.folder().join(name);
        let written = File::create(&path).and_then(|mut file| file.write_all(content).and_then(|()| file.sync_all()));
        written.map_err(Error::io("write", &path))
    }

    pub fn publish(self) -> Result<()> {
        let (new, destination) = (self.folder(), &self.destination);
        self.check_vacant(|name| new.join(name).exists())?;
        if let Kind::Adapter = self.kind {
            self.keep_added_files()?;
        }
        sync_folder(&new)?;
        // An exchange is atomic. Where the file system has none, `tidy` undoes a replacement that was cut short.
        if renameat_with(CWD, &new, CWD, destination, RenameFlags::EXCHANGE).is_err() {
            if destination.exists() {
                fs::rename(destination, self.scratch.join("old")).map_err(Error::io("replace", destination))?;
            }
            fs::rename(&new, destination).map_err(Error::io("create", destination))?;
        }
        sync_folder(destination.parent().unwrap_or(destination))
    }

    /// Only what an earlier run wrote is ever replaced.
    fn check_vacant(&self, is_rewritten: impl Fn(&str) -> bool) -> Result<()> {
        match self.kind {
            _ if !self.destination.exists() => Ok(()),
            Kind::Model => self.check_vacant_for_model(is_rewritten),
            Kind::Adapter => self.check_vacant_for_adapter(),
        }
    }

    /// Where a manifest is too damaged to say what its run wrote, that is its shards, and the files that this run writes
    /// again.
    fn check_vacant_for_model(&self, is_rewritten: impl Fn(&str) -> bool) -> Result<()> {
        let destination = &self.destination;
        let manifest = Manifest::read(destination);
        let is_ours = |name: &str| match &manifest {
            Ok(manifest) => manifest.lists(name),
            Err(Error::Damaged { .. }) => {
                Manifest::is_shard_name(name) || name == Manifest::TILINGS_FILE || is_rewritten(name)
            }
            Err(_) => false,
        };
        let occupied = |reason| Err(Error::Occupied { path: destination.clone(), reason });
        for name in self.occupants()? {
            let name = name.to_string_lossy();
            if !is_ours(&name) {
                return occupied(format!("it holds {name}, which no flywheel manifest lists. Choose another --out"));
            }
        }
        match manifest {
            _ if self.replace => Ok(()),
            Ok(_) => occupied("it holds another quantization. Pass --force to replace it".into()),
            Err(Error::Damaged { .. }) => occupied("its manifest is damaged. Pass --force to replace it".into()),
            Err(_) => Ok(()),
        }
    }

    fn check_vacant_for_adapter(&self) -> Result<()> {
        let destination = &self.destination;
        let occupied = |reason| Err(Error::Occupied { path: destination.clone(), reason });
        let is_adapter = AdapterManifest::is_meant_in(destination);
        if let Some(name) = self.occupants()?.iter().find(|name| !is_adapter || !destination.join(name).is_file()) {
            return occupied(format!(
                "it holds {}, which is no part of an adapter. Choose another --out",
                name.display()
            ));
        }
        if is_adapter && !self.replace {
            return occupied("it holds another adapter, or a damaged one. Pass --force to replace it".into());
        }
        Ok(())
    }

    /// Copies what the earlier adapter's manifest does not list.
    fn keep_added_files(&self) -> Result<()> {
        if !self.destination.exists() {
            return Ok(());
        }
        let earlier = AdapterManifest::read(&self.destination).ok();
        for name in self.occupants()? {
            let kept = self.folder().join(&name);
            let is_listed = earlier.as_ref().is_some_and(|earlier| earlier.lists(&name.to_string_lossy()));
            if !is_listed && !kept.exists() {
                let copied = fs::copy(self.destination.join(&name), &kept).and_then(|_| File::open(&kept)?.sync_all());
                copied.map_err(Error::io("write", &kept))?;
            }
        }
        Ok(())
    }

    fn occupants(&self) -> Result<Vec<OsString>> {
        let names = fs::read_dir(&self.destination)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>());
        names.map_err(Error::io("list", &self.destination))
    }

    fn tidy(&self) -> io::Result<()> {
        let old = self.scratch.join("old");
        if old.exists() && !self.destination.exists() {
            fs::rename(&old, &self.destination)?;
        }
        [old, self.folder()].iter().filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be removed now, the next run removes.
        let _ = self
            .tidy()
            .and_then(|()| fs::remove_file(self.scratch.join("lock")))
            .and_then(|()| fs::remove_dir(&self.scratch));
    }
}

fn lock(scratch: &Path) -> io::Result<File> {
    let path = scratch.join("lock");
    loop {
        fs::create_dir_all(scratch)?;
        let file = match File::create(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            created => created?,
        };
        if file.try_lock().is_err() {
            tracing::info!("waiting for the other run that holds {}", path.display());
            file.lock()?;
        }
        // The last holder removes the file, so this may be the lock of one that is gone.
        if fs::metadata(&path).ok().map(|current| current.ino()) == Some(file.metadata()?.ino()) {
            return Ok(file);
        }
    }
}

fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|file| file.sync_all()).map_err(Error::io("sync", folder))
}
