//! The local servers that a record lists, and how another command tells whether they still run.
//!
//! Each `mkml deploy` holds a lock on a file, which the kernel frees however the process ends. A store may be shared
//! with machines that do not have that file, so the command also renews a lease in the record.

use std::fmt;
use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

const TERM: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub url: String,
    /// Of the `mkml deploy`.
    pid: u32,
    pub lock: PathBuf,
    /// In seconds since 1970.
    expires: u64,
}

impl Lease {
    /// `lock` is a file that this process holds a lock on.
    pub fn new(url: String, lock: PathBuf) -> Self {
        Self { url, pid: std::process::id(), lock, expires: now() + TERM.as_secs() }
    }

    pub fn renew(&mut self) {
        self.expires = now() + TERM.as_secs();
    }

    pub fn is_held(&self) -> bool {
        match File::open(&self.lock).map(|file| file.try_lock_shared()) {
            Ok(Ok(())) => false,
            Ok(Err(TryLockError::WouldBlock)) => true,
            _ => now() < self.expires,
        }
    }

    /// Whether it is on this machine, so that its address leads to it.
    pub fn is_here(&self) -> bool {
        self.lock.exists()
    }

    /// Whether it has this port of this machine.
    pub fn occupies(&self, port: u16) -> bool {
        self.is_here() && self.url.ends_with(&format!(":{port}"))
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let machine = if self.is_here() { "" } else { " of another machine" };
        write!(f, "{} (process {}{machine})", self.url, self.pid)
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
