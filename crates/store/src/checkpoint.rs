//! Hugging Face checkpoints in a folder or under a prefix: which version is there, and a copy of it.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use mkml_flywheel::Staging;
use object_store::ObjectMeta;
use tokio::task::{block_in_place, spawn_blocking};
use xxhash_rust::xxh3::Xxh3;

use crate::error::at;
use crate::{Bucket, Error, Result, Store, folder};

const EXTENSIONS: [&str; 6] = ["safetensors", "bin", "json", "jinja", "txt", "model"];
/// What trainers leave beside a model, by the starts of the names.
const TRAINING_STATE: [&str; 4] = ["optimizer", "scheduler", "trainer_state", "training_args"];
/// The same weights again, which are not read where there is `model.safetensors` or its index.
const DUPLICATES: [&str; 2] = ["consolidated", "pytorch_model"];
/// Beside a copy, `.NAME.files` has its files' names. Each ends in a slash, which no name can hold.
const LIST_SUFFIX: &str = ".files";

/// The checkpoint that a store holds at one moment.
pub struct Snapshot {
    /// XXH3-128 of its files' names and contents. In S3, ETags stand for the contents.
    pub digest: String,
    /// When its newest file was written.
    pub modified: SystemTime,
}

impl Store {
    /// In a folder, this reads every file of the checkpoint.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        match self {
            Self::Folder(path) => {
                let folder = path.clone();
                spawn_blocking(move || of_folder(&folder)).await.expect("hashing does not panic")
            }
            Self::Bucket(bucket) => Ok(of_objects(&bucket.checkpoint_objects().await?)),
        }
    }
}

impl Bucket {
    /// Whether it has a model's or an adapter's config, and is no flywheel folder, not even an unfinished one.
    pub async fn holds_checkpoint(&self) -> Result<bool> {
        let listing = self.list().await?;
        Ok(listing.names().any(is_config) && !listing.names().any(|name| name.starts_with("flywheel")))
    }

    /// Whether it has a PEFT adapter's config, and no whole model beside that.
    pub async fn holds_peft_adapter(&self) -> Result<bool> {
        let listing = self.list().await?;
        let is_of_a_model = |name: &str| name.starts_with("model.safetensors") || name.starts_with("pytorch_model.bin");
        Ok(listing.names().any(|name| name == "adapter_config.json") && !listing.names().any(is_of_a_model))
    }

    /// What a copy of the checkpoint takes.
    pub async fn checkpoint_bytes(&self) -> Result<u64> {
        Ok(self.checkpoint_objects().await?.iter().map(|object| object.size).sum())
    }

    /// Copies the checkpoint into a folder under `cache`, unless this version of it is there.
    pub async fn download_checkpoint(&self, cache: &Path) -> Result<PathBuf> {
        let objects = self.checkpoint_objects().await?;
        let digest = of_objects(&objects).digest;
        // A model is named after its folder.
        let folder = cache.join(format!("s3-{digest}")).join(self.last_name());
        let staging = block_in_place(|| Staging::claim(&folder, false))?;
        let list = folder.with_file_name(format!(".{}{LIST_SUFFIX}", self.last_name()));
        let names = String::from_iter(objects.iter().flat_map(|object| [name_of(object), "/"]));
        fs::write(&list, names).map_err(at(&list))?;
        if folder.exists() {
            return Ok(folder);
        }
        self.fetch_all(&objects, &staging).await?;
        // A checkpoint has no checksums, which would show a mix of two versions.
        if of_objects(&self.checkpoint_objects().await?).digest != digest {
            return Err(Error::Refused(format!("{self} changed while it was read. Let its upload finish")));
        }
        for object in &objects {
            // A folder's times tell whether it is quantized already, so every copy gets the same.
            let path = staging.folder().join(name_of(object));
            File::open(&path).and_then(|file| file.set_modified(object.last_modified.into())).map_err(at(&path))?;
        }
        staging.publish()?;
        Ok(folder)
    }

    async fn checkpoint_objects(&self) -> Result<Vec<ObjectMeta>> {
        let listing = self.list().await?;
        let names = checkpoint_files(listing.names().map(Into::into).collect());
        if !names.iter().any(|name| is_config(name)) {
            return Err(Error::Refused(format!("{self} has no config.json. Give the prefix that holds it")));
        }
        let mut objects = listing.files;
        objects.retain(|object| names.iter().any(|name| name == name_of(object)));
        objects.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(objects)
    }
}

/// Removes the files that [`Bucket::download_checkpoint`] listed in this folder of the cache, and its unfinished copies.
pub fn remove_checkpoint_copies(version: &Path) -> io::Result<()> {
    for entry in fs::read_dir(version)?.collect::<io::Result<Vec<_>>>()? {
        let list = entry.path();
        let name = list.file_name().and_then(|name| name.to_str()?.strip_prefix('.')?.strip_suffix(LIST_SUFFIX));
        let Some(copy) = name.map(|name| version.join(name)) else { continue };
        if !copy.is_symlink() {
            for name in fs::read_to_string(&list)?.split_terminator('/') {
                folder::remove_file(&copy.join(name))?;
            }
            let _ = fs::remove_dir(&copy);
        }
        folder::remove(&Staging::scratch_of(&copy))?;
        fs::remove_file(list)?;
    }
    Ok(())
}

pub(crate) fn name_of(object: &ObjectMeta) -> &str {
    object.location.filename().unwrap_or_default()
}

fn is_config(name: &str) -> bool {
    name == "config.json" || name == "adapter_config.json"
}

/// Those that can bear on the model, in order.
fn checkpoint_files(mut names: Vec<String>) -> Vec<String> {
    let has_safetensors =
        names.iter().any(|name| name == "model.safetensors" || name == "model.safetensors.index.json");
    names.retain(|name| {
        let is_of_a_model = name.rsplit_once('.').is_some_and(|(_, extension)| EXTENSIONS.contains(&extension));
        let is_training_state = TRAINING_STATE.iter().any(|start| name.starts_with(start));
        let is_duplicate = has_safetensors && DUPLICATES.iter().any(|start| name.starts_with(start));
        is_of_a_model && !is_training_state && !is_duplicate
    });
    names.sort();
    names
}

fn of_objects(objects: &[ObjectMeta]) -> Snapshot {
    let mut hash = Xxh3::new();
    let mut modified = SystemTime::UNIX_EPOCH;
    for object in objects {
        let version = object.e_tag.clone().unwrap_or_else(|| object.last_modified.to_string());
        hash.update(format!("{}\0{}\0{version}\0", name_of(object), object.size).as_bytes());
        modified = modified.max(object.last_modified.into());
    }
    Snapshot { digest: format!("{:032x}", hash.digest128()), modified }
}

fn of_folder(folder: &Path) -> Result<Snapshot> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(at(folder))?;
    let files = entries.iter().filter(|entry| entry.path().is_file());
    let names = files.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let mut hash = Xxh3::new();
    let mut modified = SystemTime::UNIX_EPOCH;
    for name in checkpoint_files(names) {
        let path = folder.join(&name);
        let file = File::open(&path).map_err(at(&path))?;
        let metadata = file.metadata().map_err(at(&path))?;
        hash.update(format!("{name}\0{}\0", metadata.len()).as_bytes());
        io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut Hashing(&mut hash)).map_err(at(&path))?;
        modified = modified.max(metadata.modified().map_err(at(&path))?);
    }
    Ok(Snapshot { digest: format!("{:032x}", hash.digest128()), modified })
}

struct Hashing<'a>(&'a mut Xxh3);

impl io::Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
