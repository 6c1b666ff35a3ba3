//! Brings a file's bytes to disk, going on from whatever an earlier attempt or run left, and checks them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::failure::Failure;
use super::ranges;
use super::remote::{Body, Metadata, Remote};

const BUFFER_BYTES: usize = 1 << 20;
const LOGGED_BYTES: u64 = 50_000_000;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub(super) fn download(remote: &Remote, metadata: &Metadata, name: &str, path: &Path) -> Result<(), Failure> {
    let mut partial = Partial::open(path, name)?;
    match metadata.size {
        Some(size) => download_ranges(remote, size, name, &mut partial)?,
        None => partial.replace_with(remote.get(remote.client(), None)?)?,
    }
    if let Some(problem) = mismatch(&partial, path, metadata)? {
        fs::remove_file(path)?;
        return Err(Failure::Corrupt(problem));
    }
    // The blob's name must not reach the disk before its bytes do.
    Ok(partial.file.sync_data()?)
}

/// The start of a file, hashed as it grows.
struct Partial {
    file: File,
    length: u64,
    sha256: Sha256,
    bar: ProgressBar,
}

impl Partial {
    fn open(path: &Path, name: &str) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(path)?;
        let length = file.metadata()?.len();
        Ok(Self { file, length, sha256: hashed(Sha256::new(), path)?, bar: progress_bar(name).with_position(length) })
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.sha256.update(bytes);
        self.length += bytes.len() as u64;
        self.bar.set_position(self.length);
        Ok(())
    }

    /// Takes an answer that has the whole file.
    fn replace_with(&mut self, mut body: Body) -> Result<(), Failure> {
        self.file.set_len(0)?;
        self.length = 0;
        self.sha256 = Sha256::new();
        self.bar.set_length(body.length().unwrap_or(0));
        loop {
            let mut buffer = Vec::with_capacity(BUFFER_BYTES);
            let outcome = body.read_into(&mut buffer, BUFFER_BYTES);
            self.append(&buffer)?;
            if outcome.is_err() || buffer.is_empty() {
                return outcome;
            }
        }
    }
}

fn download_ranges(remote: &Remote, size: u64, name: &str, partial: &mut Partial) -> Result<(), Failure> {
    let left = size.saturating_sub(partial.length);
    if left > LOGGED_BYTES {
        tracing::info!("downloading {name}, {} MB", left / 1_000_000);
    }
    partial.bar.set_length(size);
    while partial.length < size {
        let ranges = ranges::split(partial.length..size);
        let first = remote.get(remote.client(), ranges.first())?;
        if !first.is_range {
            return partial.replace_with(first);
        }
        match ranges::fetch(remote, name, &ranges, first, |bytes| Ok(partial.append(bytes)?)) {
            // A long transfer may fail any number of times, so long as whole ranges come between.
            Err(failure) if failure.is_outage() && partial.length >= ranges[0].end => {
                tracing::warn!("resuming {name} at byte {}: {failure}", partial.length);
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// How the file differs from what the hub announced.
fn mismatch(partial: &Partial, path: &Path, metadata: &Metadata) -> io::Result<Option<String>> {
    let length = partial.length;
    if let Some(size) = metadata.size.filter(|&size| size != length) {
        return Ok(Some(format!("{length} bytes arrived, and it has {size}")));
    }
    let etag = &metadata.etag;
    if is_hex(etag, 64) && hex(partial.sha256.clone()) != *etag {
        return Ok(Some("its SHA-256 differs from the hub's".into()));
    }
    // A mirror's ETags may be SHA-1s of another kind, so they count only where there is nothing else.
    if metadata.size.is_none()
        && is_hex(etag, 40)
        && hex(hashed(Sha1::new_with_prefix(format!("blob {length}\0")), path)?) != *etag
    {
        return Ok(Some("its git object id differs from the hub's".into()));
    }
    Ok(None)
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn hashed<D: Digest>(mut hash: D, path: &Path) -> io::Result<D> {
    let mut file = File::open(path)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash)
}

fn hex(hash: impl Digest) -> String {
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn progress_bar(name: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar = ProgressBar::no_length().with_style(style.expect("a valid template"));
    BARS.add(bar.with_message(name.to_owned()).with_finish(ProgressFinish::AndClear))
}
