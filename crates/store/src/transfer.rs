//! Moves flywheel folders to and from S3, many parts at a time.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use futures_util::TryStreamExt;
use mkml_flywheel::{Flywheel, Manifest, Staging};
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, WriteMultipart};
use tokio::task::{JoinSet, block_in_place};

use crate::{Bucket, Error, Result, at};

const PART_BYTES: usize = 16 << 20;
const PARTS_AT_ONCE: usize = 16;
/// S3 takes no more for one object.
const MOST_PARTS: u64 = 10_000;
/// Marks a prefix as an unfinished upload's, whose objects may be overwritten.
const MARKER: &str = "flywheel.partial";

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
            for name in flywheel.manifest().files() {
                self.send(&flywheel.folder().join(&name), &name).await?;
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
        let Some((content, _)) = self.read(Manifest::FILE).await? else {
            // A bucket that does not exist shows here.
            let state = if self.list().await?.files.is_empty() { "is empty" } else { "has no flywheel.json" };
            return Err(Error::Refused(format!(
                "{self} {state}. Write it with `mkml quantize --out`, or let that finish"
            )));
        };
        let manifest = self.parse(&content)?;
        let folder = cache.join(format!("s3-{:032x}", xxhash_rust::xxh3::xxh3_128(&content)));
        let staging = block_in_place(|| Staging::claim(&folder, true))?;
        if block_in_place(|| Flywheel::open(&folder)?.verify()).is_err() {
            self.fetch_all(&manifest, &staging).await?;
            fs::write(staging.folder().join(Manifest::FILE), content).map_err(at(&folder))?;
            block_in_place(|| Flywheel::open(&staging.folder())?.verify()).map_err(|error| {
                Error::Refused(error.to_string().replace(&*staging.folder().to_string_lossy(), &self.to_string()))
            })?;
            staging.publish()?;
        }
        if let Some((tilings, _)) = self.read(Manifest::TILINGS_FILE).await? {
            fs::write(folder.join(Manifest::TILINGS_FILE), tilings).map_err(at(&folder))?;
        }
        Ok(Flywheel::open(&folder)?)
    }

    fn parse(&self, content: &[u8]) -> std::result::Result<Manifest, mkml_flywheel::Error> {
        Manifest::parse(content, Path::new(&format!("{self}/{}", Manifest::FILE)))
    }

    /// Each part is signed with its SHA-256, which S3 checks.
    async fn send(&self, path: &Path, name: &str) -> Result<()> {
        let file = File::open(path).map_err(at(path))?;
        let size = file.metadata().map_err(at(path))?.len();
        let part_bytes = size.div_ceil(MOST_PARTS).max(PART_BYTES as u64);
        let part = |start: u64| {
            let mut part = vec![0; part_bytes.min(size - start) as usize];
            block_in_place(|| file.read_exact_at(&mut part, start)).map(|()| part).map_err(at(path))
        };
        if size <= part_bytes {
            return self.write(name, part(0)?).await;
        }
        let upload = self.s3.put_multipart(&self.path(name)).await.map_err(self.failed())?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
        let sent = async {
            for start in (0..size).step_by(part_bytes as usize) {
                upload.wait_for_capacity(PARTS_AT_ONCE).await.map_err(self.failed())?;
                upload.put(part(start)?.into());
            }
            upload.wait_for_capacity(0).await.map_err(self.failed())
        };
        match sent.await {
            Ok(()) => upload.finish().await.map(drop).map_err(self.failed()),
            Err(error) => {
                // Parts that are left behind are billed. If this fails too, the first cause is the one to tell.
                let _ = upload.abort().await;
                Err(error)
            }
        }
    }

    async fn fetch_all(&self, manifest: &Manifest, staging: &Staging) -> Result<()> {
        let listing = self.list().await?;
        let find = |name: String| {
            let found = listing.files.iter().find(|file| file.location == self.path(&name));
            let missing = || Error::Refused(format!("{self}/{name} is missing, though the manifest lists it"));
            found.ok_or_else(missing).map(|object| (staging.folder().join(&name), object))
        };
        let objects = manifest.files().map(find).collect::<Result<Vec<_>>>()?;
        staging.check_room(objects.iter().map(|(_, object)| object.size).sum())?;

        // Tasks of their own, so that decrypting and writing use several cores.
        let mut tasks = JoinSet::new();
        for (path, object) in objects {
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

    /// The library retries, and resumes a body that is cut.
    async fn fetch_part(&self, object: &ObjectMeta, mut start: u64, file: &File, path: &Path) -> Result<()> {
        let range = start..object.size.min(start + PART_BYTES as u64);
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let mut chunks = self.s3.get_opts(&object.location, options).await.map_err(self.failed())?.into_stream();
        while let Some(chunk) = chunks.try_next().await.map_err(self.failed())? {
            file.write_all_at(&chunk, start).map_err(at(path))?;
            start += chunk.len() as u64;
        }
        Ok(())
    }
}

async fn next(tasks: &mut JoinSet<Result<()>>) -> Result<()> {
    tasks.join_next().await.map_or(Ok(()), |joined| joined.expect("a transfer does not panic"))
}
