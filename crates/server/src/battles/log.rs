//! Where votes are kept, a line of JSON each: in a file, or in objects in S3.
//!
//! A vote is durable before it is answered. Those that arrive during one write go together in the next.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, mem};

use mkml_store::Store;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::ballot::now_milliseconds;

/// S3 cannot append, so an object is written again with each group until it is this large: about 500 votes.
const OBJECT_BYTES: usize = 128 << 10;
/// The S3 client would try again for minutes, and a voter waits.
const STORE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_LINE_BYTES: u64 = 8192;

type Outcome = Result<(), String>;

pub(super) struct Log {
    waiting: Mutex<Group>,
    /// One group is written at a time.
    place: tokio::sync::Mutex<Place>,
}

#[derive(Default)]
struct Group {
    lines: String,
    voters: Vec<oneshot::Sender<Outcome>>,
}

enum Place {
    File(PathBuf),
    /// With the object that is being filled, and its size.
    Objects {
        store: Store,
        name: String,
        bytes: usize,
    },
}

impl Log {
    /// Fails now if no vote could be written.
    pub fn file(path: &Path) -> Result<Self, mkml_store::Error> {
        open(path).map_err(|cause| mkml_store::Error::Io { path: path.into(), cause })?;
        Ok(Self::at(Place::File(path.into())))
    }

    /// Replicas share the store, so each file has one writer.
    pub fn in_store(store: Store) -> Self {
        Self::at(match store {
            Store::Folder(folder) => Place::File(folder.join(new_file_name())),
            store => Place::Objects { store, name: new_file_name(), bytes: 0 },
        })
    }

    fn at(place: Place) -> Self {
        Self { waiting: Mutex::default(), place: place.into() }
    }

    /// Returns once the lines are durable. It must run to its end, since others' lines may be in its write.
    pub async fn append(&self, lines: &str) -> Outcome {
        let (voter, outcome) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            waiting.lines.push_str(lines);
            waiting.voters.push(voter);
        }
        // Either an earlier holder has taken these lines, or this one takes them with the rest.
        let mut place = self.place.lock().await;
        let Group { lines, voters } = mem::take(&mut *self.waiting.lock());
        if !voters.is_empty() {
            let written = place.write(lines).await;
            voters.into_iter().for_each(|voter| drop(voter.send(written.clone())));
        }
        drop(place);
        outcome.await.unwrap_or_else(|_| Err("the write was cut short".into()))
    }
}

impl Place {
    async fn write(&mut self, lines: String) -> Outcome {
        match self {
            Self::File(path) => {
                let file = path.clone();
                let written = spawn_blocking(move || append(&file, &lines)).await.unwrap_or_else(|it| Err(it.into()));
                written.map_err(|cause| format!("{}: {cause}", path.display()))
            }
            Self::Objects { store, name, bytes } => {
                if *bytes >= OBJECT_BYTES {
                    *name = new_file_name();
                    *bytes = 0;
                }
                *bytes += lines.len();
                // A write that is tried again may leave a repeat, which the leaderboard drops.
                let extended = |earlier: Option<&[u8]>| Ok([earlier.unwrap_or_default(), lines.as_bytes()].concat());
                let written = in_time(store, store.update(name, extended)).await;
                if written.is_err() && !lines.is_empty() {
                    *bytes = 0;
                    tokio::spawn(retract(store.clone(), mem::replace(name, new_file_name()), lines));
                }
                written.map_err(|cause| format!("{store}: {cause}"))
            }
        }
    }
}

pub(super) async fn in_time(
    store: &Store,
    change: impl Future<Output = Result<(), mkml_store::Error>>,
) -> Result<(), String> {
    match timeout(STORE_TIMEOUT, change).await {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err(format!("{store} did not answer in {STORE_TIMEOUT:?}")),
    }
}

/// They sort by age.
fn new_file_name() -> String {
    format!("{}-{:016x}.jsonl", now_milliseconds(), fastrand::u64(..))
}

fn open(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().read(true).append(true).create(true).open(path)
}

/// The file is opened each time, so it may be rotated, and under a lock, so servers may share it.
fn append(path: &Path, lines: &str) -> io::Result<()> {
    let mut file = open(path)?;
    file.lock()?;
    end_last_line(&mut file)?;
    let length = file.metadata()?.len();
    let mut write = || {
        file.write_all(lines.as_bytes())?;
        file.sync_data()?;
        match path.parent().filter(|_| length == 0) {
            Some(folder) => File::open(folder)?.sync_all(),
            None => Ok(()),
        }
    };
    // The voters are told that their votes do not count, so no part of those may stay.
    write().or_else(|error| file.set_len(length).and(Err(error)))
}

/// Takes refused votes out of an object, since a write that failed may have landed, or may yet.
async fn retract(store: Store, name: String, refused: String) {
    let without = |content: Option<&[u8]>| {
        let content = String::from_utf8_lossy(content.unwrap_or_default());
        let kept = content.split_inclusive('\n').filter(|line| !refused.contains(line));
        // The blank line changes the ETag, which a late write is conditional on.
        Ok(String::from_iter(kept.chain(["\n"])).into_bytes())
    };
    while in_time(&store, store.update(&name, without)).await.is_err() {
        tokio::time::sleep(STORE_TIMEOUT / 5).await;
    }
}

/// A crash or a full disk may have left half a vote, and only a last line may be half-written.
fn end_last_line(file: &mut File) -> io::Result<()> {
    let length = file.metadata()?.len();
    let mut end = vec![0; length.min(MAX_LINE_BYTES) as usize];
    let start = length - end.len() as u64;
    file.read_exact_at(&mut end, start)?;
    let last = end.rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
    if last.is_empty() {
        return Ok(());
    }
    if last.starts_with(b"{") && serde_json::from_slice::<Value>(last).is_err_and(|error| error.is_eof()) {
        tracing::warn!("dropping a half-written vote from --battle-log: {:?}", String::from_utf8_lossy(last));
        return file.set_len(length - last.len() as u64);
    }
    file.write_all(b"\n")
}
