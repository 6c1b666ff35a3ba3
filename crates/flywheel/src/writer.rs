//! Writes matrices into shards as they arrive, so that only one is ever in memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::PathBuf;

use serde_json::{Map, Value, json};

use crate::layout::HADAMARD;
use crate::manifest::{Entry, file_checksum, shard_name};
use crate::staging::Staging;
use crate::{Architecture, Error, Manifest, Matrix, MatrixId, Origin, Profile, Result, StoredArchitecture};

/// Dropping a writer before [`finish`](Self::finish) leaves nothing behind.
pub struct Writer {
    staging: Staging,
    manifest: Manifest,
    max_shard_bytes: u64,
    shard: Option<Shard>,
}

impl Writer {
    /// `weights_digest` is of the checkpoint, and is how fine-tunes know their base. A matrix is never split, so one over
    /// `max_shard_bytes` gets a shard to itself.
    pub fn new(
        staging: Staging,
        architecture: &Architecture,
        profile: Profile,
        source: Origin,
        weights_digest: String,
        max_shard_bytes: u64,
    ) -> Self {
        let manifest = Manifest {
            format_version: Manifest::VERSION,
            profile,
            source,
            weights_digest: Some(weights_digest),
            architecture: StoredArchitecture::of(architecture),
            shards: 0,
            files: BTreeMap::new(),
            matrices: BTreeMap::new(),
        };
        Self { staging, manifest, max_shard_bytes, shard: None }
    }

    pub fn add_file(&mut self, name: &str, content: &[u8]) -> Result<()> {
        self.manifest.files.insert(name.into(), file_checksum(content));
        self.staging.write_file(name, content)
    }

    pub fn add_matrix(&mut self, id: MatrixId, matrix: &Matrix) -> Result<()> {
        let has_room = |shard: &Shard| shard.size_bytes() + matrix.size_bytes() as u64 <= self.max_shard_bytes;
        let mut shard = match self.shard.take() {
            Some(shard) if has_room(&shard) => shard,
            full => {
                full.map_or(Ok(()), Shard::close)?;
                self.start_shard()?
            }
        };
        shard.append(id, matrix).map_err(Error::io("write", &shard.path))?;
        self.shard = Some(shard);
        let entry = Entry { shard: self.manifest.shards - 1, hadamard: HADAMARD, xxh3: matrix.checksum() };
        self.manifest.matrices.insert(id.to_string(), entry);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.shard.take().map_or(Ok(()), Shard::close)?;
        let manifest = serde_json::to_vec_pretty(&self.manifest).expect("a manifest is plain data");
        self.staging.write_file(Manifest::FILE, &manifest)?;
        self.staging.publish()
    }

    fn start_shard(&mut self) -> Result<Shard> {
        let Manifest { profile, source, architecture: StoredArchitecture { shape, layers }, .. } = &self.manifest;
        let metadata = json!({
            "format": "mkml-flywheel",
            "format_version": Manifest::VERSION.to_string(),
            "profile": profile,
            "source": source.name,
            "source_commit": source.commit.as_deref().unwrap_or_default(),
            "recipe": source.recipe,
            "shape": serde_json::to_string(shape).expect("plain data"),
            "layers": serde_json::to_string(layers).expect("plain data"),
        });
        // The header is written last, into a gap large enough for every matrix still to come.
        let remaining =
            MatrixId::all(self.manifest.architecture().shape()).count().saturating_sub(self.manifest.matrices.len());
        let data_start =
            (metadata.to_string().len() + (remaining + 1) * HEADER_BYTES_PER_MATRIX).next_multiple_of(4096);
        let path = self.staging.folder().join(shard_name(self.manifest.shards));
        let mut file = File::create(&path).map_err(Error::io("create", &path))?;
        file.seek(SeekFrom::Start(data_start as u64)).map_err(Error::io("write", &path))?;
        self.manifest.shards += 1;
        let header = Map::from_iter([("__metadata__".into(), metadata)]);
        Ok(Shard { path, file, header, data_start, data_bytes: 0, synced_bytes: 0 })
    }
}

/// Up to nine tensors, each with a name, five dimensions and two offsets.
const HEADER_BYTES_PER_MATRIX: usize = 9 * 144;
/// A shard goes to the disk in pieces of about this size, while later matrices are encoded, and not all at its end.
const SYNC_BYTES: usize = 16 << 20;

struct Shard {
    path: PathBuf,
    file: File,
    header: Map<String, Value>,
    data_start: usize,
    data_bytes: usize,
    synced_bytes: usize,
}

impl Shard {
    fn size_bytes(&self) -> u64 {
        (self.data_start + self.data_bytes) as u64
    }

    fn append(&mut self, id: MatrixId, matrix: &Matrix) -> io::Result<()> {
        for tensor in matrix.tensors() {
            self.file.write_all(tensor.data)?;
            let offsets = [self.data_bytes, self.data_bytes + tensor.data.len()];
            let info = json!({ "dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets });
            self.header.insert(format!("{id}.{}", tensor.suffix), info);
            self.data_bytes = offsets[1];
        }
        if self.data_bytes - self.synced_bytes >= SYNC_BYTES {
            self.file.sync_data()?;
            self.synced_bytes = self.data_bytes;
        }
        Ok(())
    }

    fn close(mut self) -> Result<()> {
        let mut header = ((self.data_start - size_of::<u64>()) as u64).to_le_bytes().to_vec();
        let mut entries = Value::Object(self.header);
        entries.sort_all_objects();
        header.extend(entries.to_string().into_bytes());
        assert!(header.len() <= self.data_start, "the header outgrew its gap");
        header.resize(self.data_start, b' ');
        let written =
            self.file.rewind().and_then(|()| self.file.write_all(&header)).and_then(|()| self.file.sync_all());
        written.map_err(Error::io("write", &self.path))
    }
}
