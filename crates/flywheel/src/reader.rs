//! Opens a flywheel folder and lends out its matrices, verified, straight from memory maps.

use std::borrow::Cow;
use std::fs::File;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use memmap2::{Mmap, UncheckedAdvice};
use rayon::prelude::*;
use safetensors::SafeTensors;
use safetensors::tensor::Metadata;

use crate::layout::HADAMARD;
use crate::manifest::{Entry, shard_name};
use crate::{Architecture, Error, Manifest, Matrix, MatrixId, QkNorm, Result, SecondPass};

pub struct Flywheel {
    folder: PathBuf,
    manifest: Manifest,
    architecture: Architecture,
    shards: Vec<Shard>,
}

impl Flywheel {
    /// Checks the manifest, the shards' headers and the small files. Weights are checked as they are read.
    pub fn open(folder: &Path) -> Result<Self> {
        let manifest = Manifest::read(folder)?;
        manifest.verify_small_files(folder)?;
        let shards = (0..manifest.shards).map(|shard| Shard::open(folder.join(shard_name(shard)), &manifest));
        let shards = shards.collect::<Result<_>>()?;
        let architecture = manifest.architecture();
        Ok(Self { folder: folder.into(), manifest, architecture, shards })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The size of all shards.
    pub fn size_bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.map.len()).sum()
    }

    /// Reads every matrix, and fails on the first whose checksum is wrong.
    pub fn verify(&self) -> Result<()> {
        let matrices: Vec<_> = MatrixId::all(self.architecture.shape()).collect();
        matrices.into_par_iter().try_for_each(|id| self.matrix(id).map(|_| self.release(id)))
    }

    /// Stops holding a matrix in memory, once it has been used. It can still be read.
    pub fn release(&self, id: MatrixId) {
        let name = id.to_string();
        let Some(shard) = self.manifest.matrices.get(&name).and_then(|entry| self.shards.get(entry.shard)) else {
            return;
        };
        let large = ["nibbles", "headers", "bytes", "second_bytes"];
        for info in large.iter().filter_map(|suffix| shard.metadata.info(&format!("{name}.{suffix}"))) {
            let (start, end) = info.data_offsets;
            // SAFETY: the map is a read-only view of a file, so dropped pages come back the same.
            let _ = unsafe {
                shard.map.unchecked_advise_range(UncheckedAdvice::DontNeed, shard.data_start + start, end - start)
            };
        }
    }

    /// [`Matrix::input_norm`] alone, for a matrix that has been verified already.
    pub fn input_norm(&self, id: MatrixId) -> Result<Cow<'_, [f32]>> {
        let name = id.to_string();
        self.locate(&name)?.1.tensor(&name, "input_norm")
    }

    fn locate(&self, name: &str) -> Result<(&Entry, &Shard)> {
        let unlisted = || Error::damaged(&self.folder.join(Manifest::FILE), format!("it gives no shard for {name}"));
        let entry = self.manifest.matrices.get(name).ok_or_else(unlisted)?;
        Ok((entry, self.shards.get(entry.shard).ok_or_else(unlisted)?))
    }

    pub fn matrix(&self, id: MatrixId) -> Result<Matrix<'_>> {
        let name = id.to_string();
        let (entry, shard) = self.locate(&name)?;
        if entry.hadamard != HADAMARD {
            let feature = format!("a {}-wide rotation in {name}", entry.hadamard);
            return Err(Error::TooNew { path: shard.path.clone(), feature });
        }
        let query = shard.tensor::<f32>(&name, "query_norm")?.into_owned();
        let qk_norm = QkNorm { query, key: shard.tensor(&name, "key_norm")?.into() };
        let second =
            SecondPass { scales: shard.tensor(&name, "second_scales")?, bytes: shard.tensor(&name, "second_bytes")? };
        let matrix = Matrix {
            gains: shard.tensor(&name, "gains")?,
            lookup_gains: shard.tensor(&name, "lookup_gains")?,
            scales: shard.tensor(&name, "scales")?,
            biases: shard.tensor(&name, "biases")?,
            nibbles: shard.tensor(&name, "nibbles")?,
            headers: shard.tensor(&name, "headers")?,
            bytes: shard.tensor(&name, "bytes")?,
            input_norm: shard.tensor(&name, "input_norm")?,
            qk_norm: if qk_norm.query.is_empty() { None } else { Some(qk_norm) },
            second_pass: if second.scales.is_empty() { None } else { Some(second) },
        };
        if !matrix.fits(&self.architecture, id) {
            let rows = self.architecture.shape().rows(id.role());
            let columns = self.architecture.shape().columns(id.role());
            return Err(Error::damaged(&shard.path, format!("{name} is not a whole {rows} × {columns} matrix")));
        }
        if matrix.checksum() != entry.xxh3 {
            return Err(Error::damaged(&shard.path, format!("the checksum of {name} differs from the manifest's")));
        }
        Ok(matrix)
    }
}

struct Shard {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
    metadata: Metadata,
}

impl Shard {
    fn open(path: PathBuf, manifest: &Manifest) -> Result<Self> {
        let file = File::open(&path).map_err(Error::io("open", &path))?;
        // SAFETY: a finished shard is replaced by renaming, and never written in place.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io("map", &path))?;
        let (header_bytes, metadata) = SafeTensors::read_metadata(&map)
            .map_err(|e| Error::damaged(&path, format!("it is cut short, or is not safetensors ({e})")))?;
        let own = |key: &str| metadata.metadata().as_ref()?.get(key);
        if own("recipe") != Some(&manifest.source.recipe) {
            return Err(Error::damaged(&path, "it is from another run than the manifest"));
        }
        if own("shape").and_then(|shape| serde_json::from_str(shape).ok()).as_ref()
            != Some(&manifest.architecture.shape)
        {
            return Err(Error::damaged(&path.with_file_name(Manifest::FILE), "its shape differs from the shards'"));
        }
        let layers = own("layers").map_or(Ok(Vec::new()), |layers| serde_json::from_str(layers));
        if layers.ok().as_ref() != Some(&manifest.architecture.layers) {
            return Err(Error::damaged(&path.with_file_name(Manifest::FILE), "its layers differ from the shards'"));
        }
        Ok(Self { path, map, data_start: size_of::<u64>() + header_bytes, metadata })
    }

    /// Empty tensors are not stored.
    fn tensor<T: Pod>(&self, matrix: &str, suffix: &str) -> Result<Cow<'_, [T]>> {
        let name = format!("{matrix}.{suffix}");
        let Some(info) = self.metadata.info(&name) else { return Ok(Cow::Borrowed(&[])) };
        let bytes = &self.map[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        let misaligned = |_| Error::damaged(&self.path, format!("{name} is misaligned"));
        bytemuck::try_cast_slice(bytes).map(Cow::Borrowed).map_err(misaligned)
    }
}
