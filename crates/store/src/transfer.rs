//! Moves flywheel folders to and from S3, many parts at a time.

use std::collections::BTreeMap;
use std::fs;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use mkml_flywheel::{AdapterManifest, Base, Flywheel, Manifest, Staging};
use object_store::multipart::MultipartStore;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload};
use tokio::task::{JoinSet, block_in_place};

use crate::checkpoint::name_of;
use crate::error::at;
use crate::{Bucket, Error, Result};

pub(crate) const PART_BYTES: usize = 16 << 20;
pub(crate) const PARTS_AT_ONCE: usize = 16;
/// S3 takes no more for one object.
const MOST_PARTS: u64 = 10_000;
/// With the usual read timeout, the last of them may take 8 minutes.
const SEND_ATTEMPTS: u32 = 5;
/// Marks a prefix as an unfinished upload's, whose objects may be overwritten.
pub(crate) const MARKER: &str = "flywheel.partial";

impl Bucket {
    pub async fn manifest(&self) -> Result<Option<Manifest>> {
        let content = self.read(Manifest::FILE).await?;
        Ok(content.map(|(content, _)| self.parse(&content)).transpose()?)
    }

    /// Only what an earlier upload wrote is ever replaced.
    pub async fn check_vacant(&self, replace: bool) -> Result<()> {
        let (listing, manifest) = (self.list().await?, self.manifest().await?);
        let refuse = |reason: String| Err(Error::Refused(format!("refusing to write to {self}: {reason}")));
        let is_ours = |name: &str| manifest.as_ref().is_some_and(|manifest| manifest.lists(name));
        match listing.names().find(|name| !is_ours(name)) {
            Some(name) if !listing.names().any(|name| name == MARKER) => {
                refuse(format!("it holds {name}, which no flywheel manifest lists. Choose another prefix"))
            }
            _ if manifest.is_some() && !replace => {
                refuse("it holds another quantization. Pass --force to replace it".into())
            }
            _ => Ok(()),
        }
    }

    /// The manifest goes last, so a prefix that has one is whole. Without `replace`, the same weights are left alone.
    pub async fn upload(&self, flywheel: &Flywheel, replace: bool) -> Result<()> {
        let read = |name: &str| fs::read(flywheel.folder().join(name));
        let manifest = read(Manifest::FILE).map_err(at(flywheel.folder()))?;
        if replace || self.read(Manifest::FILE).await?.is_none_or(|(there, _)| there != manifest) {
            self.check_vacant(replace).await?;
            let replaced = self.manifest().await?;
            self.write(MARKER, Vec::new()).await?;
            self.delete(Manifest::FILE).await?;
            for name in replaced.iter().flat_map(Manifest::files).filter(|name| !flywheel.manifest().lists(name)) {
                self.delete(&name).await?;
            }
            let pace = Arc::default();
            for name in flywheel.manifest().files() {
                self.send(&flywheel.folder().join(&name), &name, &pace).await?;
            }
            self.write(Manifest::FILE, manifest).await?;
            self.delete(MARKER).await?;
        }
        match read(Manifest::TILINGS_FILE) {
            Ok(tilings) => self.write(Manifest::TILINGS_FILE, tilings).await,
            Err(_) => Ok(()),
        }
    }

    /// Copies the weights into a folder under `cache`, unless they are there, and verifies them.
    pub async fn download(&self, cache: &Path) -> Result<Flywheel> {
        let content = self.require_manifest().await?;
        let manifest = self.parse(&content)?;
        let folder = cache.join(format!("s3-{:032x}", xxhash_rust::xxh3::xxh3_128(&content)));
        let staging = block_in_place(|| Staging::claim(&folder, true))?;
        if block_in_place(|| Flywheel::open(&folder)?.verify()).is_err() {
            self.fetch_all(&self.objects_of(manifest.files()).await?, &staging).await?;
            fs::write(staging.folder().join(Manifest::FILE), content).map_err(at(&folder))?;
            block_in_place(|| Flywheel::open(&staging.folder())?.verify())
                .map_err(|error| self.blamed_for(error, &staging))?;
            staging.publish()?;
        }
        if let Some((tilings, _)) = self.read(Manifest::TILINGS_FILE).await? {
            fs::write(folder.join(Manifest::TILINGS_FILE), tilings).map_err(at(&folder))?;
        }
        Ok(Flywheel::open(&folder)?)
    }

    /// As [`download`](Self::download), without the shards.
    pub async fn download_base(&self, cache: &Path) -> Result<Base> {
        let content = self.require_manifest().await?;
        let manifest = self.parse(&content)?;
        let folder = cache.join(format!("s3-{:032x}-base", xxhash_rust::xxh3::xxh3_128(&content)));
        let staging = block_in_place(|| Staging::claim(&folder, true))?;
        if Base::open(&folder).is_err() {
            self.fetch_all(&self.objects_of(manifest.small_files()).await?, &staging).await?;
            fs::write(staging.folder().join(Manifest::FILE), content).map_err(at(&folder))?;
            Base::open(&staging.folder()).map_err(|error| self.blamed_for(error, &staging))?;
            staging.publish()?;
        }
        Ok(Base::open(&folder)?)
    }

    async fn require_manifest(&self) -> Result<Vec<u8>> {
        if let Some((content, _)) = self.read(Manifest::FILE).await? {
            return Ok(content);
        }
        // A bucket that does not exist shows here.
        let listing = self.list().await?;
        if listing.names().any(|name| name == AdapterManifest::FACTORS_FILE) {
            return Err(mkml_flywheel::Error::AdapterAlone { path: self.to_string().into() }.into());
        }
        let state = if listing.files.is_empty() { "is empty" } else { "has no flywheel.json" };
        Err(Error::Refused(format!("{self} {state}. Write it with `mkml quantize --out`, or let that finish")))
    }

    /// Damage to a fresh copy is the original's.
    fn blamed_for(&self, error: mkml_flywheel::Error, copy: &Staging) -> Error {
        Error::Refused(error.to_string().replace(&*copy.folder().to_string_lossy(), &self.to_string()))
    }

    fn parse(&self, content: &[u8]) -> std::result::Result<Manifest, mkml_flywheel::Error> {
        Manifest::parse(content, Path::new(&format!("{self}/{}", Manifest::FILE)))
    }

    /// Each part is signed with its SHA-256, which S3 checks.
    pub(crate) async fn send(&self, path: &Path, name: &str, pace: &Arc<Pace>) -> Result<()> {
        let file = File::open(path).map_err(at(path))?;
        let size = file.metadata().map_err(at(path))?.len();
        let part_bytes = size.div_ceil(MOST_PARTS).max(PART_BYTES as u64);
        let part = |start: u64| {
            let mut part = vec![0; part_bytes.min(size - start) as usize];
            block_in_place(|| file.read_exact_at(&mut part, start)).map(|()| PutPayload::from(part)).map_err(at(path))
        };
        let location = self.path(name);
        if size <= part_bytes {
            let payload = part(0)?;
            return self.until_sent(pace, || self.uploader.put(&location, payload.clone())).await.map(drop);
        }
        let id = self.s3.create_multipart(&location).await.map_err(self.failed())?;
        let sent = async {
            // Tasks of their own, so that signing uses several cores.
            let mut tasks = JoinSet::new();
            let mut parts = BTreeMap::new();
            for index in 0..size.div_ceil(part_bytes) as usize {
                if tasks.len() == PARTS_AT_ONCE {
                    parts.extend(next(&mut tasks).await?);
                }
                let payload = part(index as u64 * part_bytes)?;
                let bucket = self.clone();
                let location = location.clone();
                let id = id.clone();
                let pace = pace.clone();
                tasks.spawn(async move {
                    let request = || bucket.uploader.put_part(&location, &id, index, payload.clone());
                    Ok((index, bucket.until_sent(&pace, request).await?))
                });
            }
            while !tasks.is_empty() {
                parts.extend(next(&mut tasks).await?);
            }
            let parts = parts.into_values().collect();
            self.uploader.complete_multipart(&location, &id, parts).await.map(drop).map_err(self.failed())
        };
        let outcome = sent.await;
        if outcome.is_err() {
            // Parts that are left behind are billed. If this fails too, the first cause is the one to tell.
            let _ = self.s3.abort_multipart(&location, &id).await;
        }
        outcome
    }

    /// A body's progress cannot be seen, so a request has stalled once it takes far longer than those before it.
    /// The link may only be slow, so each attempt gets twice the time.
    async fn until_sent<T, F>(&self, pace: &Pace, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        for attempt in 0..SEND_ATTEMPTS {
            let timeout = self.read_timeout.saturating_add(2 * pace.slowest()).saturating_mul(1 << attempt);
            let start = Instant::now();
            if let Ok(answer) = tokio::time::timeout(timeout, request()).await {
                pace.note(start.elapsed());
                return answer.map_err(self.failed());
            }
            tracing::warn!("a part for {self} had no answer in {timeout:.0?}");
        }
        Err(Error::Refused(format!(
            "cannot write to {self}: a part stalled {SEND_ATTEMPTS} times. On a slow link, raise AWS_READ_TIMEOUT"
        )))
    }

    async fn objects_of(&self, names: impl Iterator<Item = String>) -> Result<Vec<ObjectMeta>> {
        let listing = self.list().await?;
        let find = |name: String| {
            let found = listing.files.iter().find(|file| file.location == self.path(&name));
            let missing = || Error::Refused(format!("{self}/{name} is missing, though the manifest lists it"));
            found.cloned().ok_or_else(missing)
        };
        names.map(find).collect()
    }

    pub(crate) async fn fetch_all(&self, objects: &[ObjectMeta], staging: &Staging) -> Result<()> {
        staging.check_room(objects.iter().map(|object| object.size).sum())?;

        // Tasks of their own, so that decrypting and writing use several cores.
        let mut tasks = JoinSet::new();
        for object in objects {
            let path = staging.folder().join(name_of(object));
            let file = Arc::new(File::create(&path).map_err(at(&path))?);
            for start in (0..object.size).step_by(PART_BYTES) {
                if tasks.len() == PARTS_AT_ONCE {
                    next(&mut tasks).await?;
                }
                let (bucket, object, file, path) = (self.clone(), object.clone(), file.clone(), path.clone());
                tasks.spawn(async move { bucket.fetch_part(&object, start, &file, &path).await });
            }
        }
        while !tasks.is_empty() {
            next(&mut tasks).await?;
        }
        Ok(())
    }

    /// The library resumes a body that is cut or stalls, but only for 3 minutes. This goes on for as long as bytes come.
    async fn fetch_part(&self, object: &ObjectMeta, mut start: u64, file: &File, path: &Path) -> Result<()> {
        let end = object.size.min(start + PART_BYTES as u64);
        while start < end {
            let asked_from = start;
            let options = GetOptions { range: Some((start..end).into()), ..GetOptions::default() };
            let mut chunks = self.s3.get_opts(&object.location, options).await.map_err(self.failed())?.into_stream();
            while let Some(chunk) = chunks.next().await {
                let chunk = match chunk {
                    Err(_) if start > asked_from => break,
                    chunk => chunk.map_err(self.failed())?,
                };
                file.write_all_at(&chunk, start).map_err(at(path))?;
                start += chunk.len() as u64;
            }
            if start == asked_from {
                return Err(Error::Refused(format!("{self}/{} ends before its listed size", name_of(object))));
            }
        }
        Ok(())
    }
}

/// The longest that a request of one upload has taken, in milliseconds.
#[derive(Default)]
pub(crate) struct Pace(AtomicU64);

impl Pace {
    fn slowest(&self) -> Duration {
        Duration::from_millis(self.0.load(Ordering::Relaxed))
    }

    fn note(&self, time: Duration) {
        self.0.fetch_max(time.as_millis() as u64, Ordering::Relaxed);
    }
}

async fn next<T: 'static>(tasks: &mut JoinSet<Result<T>>) -> Result<Option<T>> {
    tasks.join_next().await.map(|joined| joined.expect("a transfer does not panic")).transpose()
}
