//! Finds a checkpoint's weight files, and maps their tensors.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Cursor;
use std::panic;
use std::path::Path;
use std::sync::Arc;

use candle_core::DType;
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use zip::{CompressionMethod, ZipArchive};

use super::Tensor;
use crate::names::{ADAPTER_FILES, MODEL_FILES};
use crate::text::read_json;
use crate::{Error, Result, Source};

pub(super) fn model(source: &Source) -> Result<Vec<Tensor>> {
    tensors(source, &MODEL_FILES)
}

pub(super) fn adapter(source: &Source) -> Result<Vec<Tensor>> {
    tensors(source, &ADAPTER_FILES)
}

fn tensors(source: &Source, names: &[&str]) -> Result<Vec<Tensor>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let missing = || source.error(format!("it has none of {}. Save it with transformers", names.join(", ")));
    let path = source.first_of(names)?.ok_or_else(missing)?;
    if path.extension().is_none_or(|extension| extension != "json") {
        return map_shard(&path);
    }
    let shards: BTreeSet<String> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    if let Some(name) = shards.iter().find(|name| name.contains(['/', '\\'])) {
        return Err(Error::invalid(&path, format!("shard {name} is outside the checkpoint's folder")));
    }
    let paths = source.require_all(&Vec::from_iter(shards))?;
    let mapped = paths.par_iter().map(|path| map_shard(path)).collect::<Result<Vec<_>>>()?;
    Ok(mapped.concat())
}

fn map_shard(path: &Path) -> Result<Vec<Tensor>> {
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: as with any mapped file, nobody may rewrite the checkpoint in place while it is being read.
    let map = Arc::new(unsafe { Mmap::map(&file) }.map_err(Error::io(path))?);
    let tensors = match path.extension() {
        _ if map.starts_with(b"version https://git-lfs") => {
            Err("it is only a Git LFS pointer. Run `git lfs pull`".into())
        }
        Some(extension) if extension == "bin" => pickled(path, &map),
        _ => safetensors(&map),
    };
    tensors.map_err(|problem| Error::invalid(path, problem))
}

fn damaged(cause: impl ToString) -> String {
    format!("it is cut short or damaged ({}). Delete it and fetch it again", cause.to_string())
}

fn safetensors(map: &Arc<Mmap>) -> std::result::Result<Vec<Tensor>, String> {
    let (header_bytes, metadata) = SafeTensors::read_metadata(map).map_err(damaged)?;
    let start = size_of::<u64>() + header_bytes;
    let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        Tensor::new(name, info.dtype, info.shape.clone(), map, start + info.data_offsets.0..start + info.data_offsets.1)
    };
    Ok(metadata.tensors().into_iter().map(tensor).collect())
}

/// `torch.save` writes an uncompressed zip. Its pickle is only parsed, and never run.
fn pickled(path: &Path, map: &Arc<Mmap>) -> std::result::Result<Vec<Tensor>, String> {
    const REMEDY: &str = "Load the model with transformers, and save it as safetensors";
    if map.starts_with(&[0x80]) {
        return Err(format!("it is in the format of PyTorch before 1.6. {REMEDY}"));
    }
    let mut archive = ZipArchive::new(Cursor::new(&map[..])).map_err(damaged)?;
    let infos = panic::catch_unwind(|| candle_core::pickle::read_pth_tensor_info(path, false, None));
    let tensor = |info: candle_core::pickle::TensorInfo| {
        let storage = archive.by_name(&info.path).map_err(damaged)?;
        let is_plain = storage.compression() == CompressionMethod::Stored && info.layout.is_contiguous();
        let start = storage.data_start().filter(|_| is_plain);
        let start = start.ok_or_else(|| format!("tensor {} is compressed or strided. {REMEDY}", info.name))? as usize;
        let size = info.layout.dims().iter().fold(info.dtype.size_in_bytes(), |size, &dim| size.saturating_mul(dim));
        // candle gives this offset in bytes.
        let (first, end) = (info.layout.start_offset(), info.layout.start_offset().saturating_add(size));
        if end as u64 > storage.size() || end > map.len().saturating_sub(start) {
            return Err(damaged(format!("tensor {} ends past its storage", info.name)));
        }
        let dtype = match info.dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            DType::F64 => Dtype::F64,
            DType::I64 => Dtype::I64,
            _ => Dtype::U8,
        };
        Ok(Tensor::new(info.name, dtype, info.layout.dims().into(), map, start + first..start + end))
    };
    infos.map_err(|_| damaged("its pickle is malformed"))?.map_err(damaged)?.into_iter().map(tensor).collect()
}
