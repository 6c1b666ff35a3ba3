//! Finds a checkpoint's weight files, and their tensors.

use std::collections::{BTreeSet, HashMap};
use std::io::Cursor;
use std::panic;
use std::path::Path;
use std::sync::Arc;

use candle_core::DType;
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use zip::{CompressionMethod, ZipArchive};

use super::Tensor;
use super::content::Content;
use crate::names::{ADAPTER_FILES, MODEL_FILES};
use crate::text::read_json;
use crate::{Error, Result, Source};

pub(super) fn model(source: &Source) -> Result<Vec<Tensor>> {
    tensors(source, &MODEL_FILES, Content::map)
}

pub(crate) fn adapter(source: &Source) -> Result<Vec<Tensor>> {
    tensors(source, &ADAPTER_FILES, Content::read)
}

fn tensors(source: &Source, names: &[&str], open: fn(&Path) -> Result<Content>) -> Result<Vec<Tensor>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let missing = || source.error(format!("it has none of {}. Save it with transformers", names.join(", ")));
    let path = source.first_of(names)?.ok_or_else(missing)?;
    if path.extension().is_none_or(|extension| extension != "json") {
        return shard(&path, open(&path)?);
    }
    let shards: BTreeSet<String> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    if let Some(name) = shards.iter().find(|name| name.contains(['/', '\\'])) {
        return Err(Error::invalid(&path, format!("shard {name} is outside the checkpoint's folder")));
    }
    let paths = source.require_all(&Vec::from_iter(shards))?;
    let tensors = paths.par_iter().map(|path| shard(path, open(path)?)).collect::<Result<Vec<_>>>()?;
    Ok(tensors.concat())
}

fn shard(path: &Path, content: Content) -> Result<Vec<Tensor>> {
    let content = Arc::new(content);
    let tensors = match path.extension() {
        _ if content.starts_with(b"version https://git-lfs") => {
            Err("it is only a Git LFS pointer. Run `git lfs pull`".into())
        }
        Some(extension) if extension == "bin" => pickled(path, &content),
        _ => safetensors(&content),
    };
    tensors.map_err(|problem| Error::invalid(path, problem))
}

fn damaged(cause: impl ToString) -> String {
    format!("it is cut short or damaged ({}). Delete it and fetch it again", cause.to_string())
}

fn safetensors(content: &Arc<Content>) -> std::result::Result<Vec<Tensor>, String> {
    let (header_bytes, metadata) = SafeTensors::read_metadata(content).map_err(damaged)?;
    let start = size_of::<u64>() + header_bytes;
    let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        Tensor::new(
            name,
            info.dtype,
            info.shape.clone(),
            content,
            start + info.data_offsets.0..start + info.data_offsets.1,
        )
    };
    Ok(metadata.tensors().into_iter().map(tensor).collect())
}

/// `torch.save` writes an uncompressed zip. Its pickle is only parsed, and never run.
fn pickled(path: &Path, content: &Arc<Content>) -> std::result::Result<Vec<Tensor>, String> {
    const REMEDY: &str = "Load the model with transformers, and save it as safetensors";
    if content.starts_with(&[0x80]) {
        return Err(format!("it is in the format of PyTorch before 1.6. {REMEDY}"));
    }
    let mut archive = ZipArchive::new(Cursor::new(&content[..])).map_err(damaged)?;
    let infos = panic::catch_unwind(|| candle_core::pickle::read_pth_tensor_info(path, false, None));
    let tensor = |info: candle_core::pickle::TensorInfo| {
        let storage = archive.by_name(&info.path).map_err(damaged)?;
        let is_plain = storage.compression() == CompressionMethod::Stored && info.layout.is_contiguous();
        let start = storage.data_start().filter(|_| is_plain);
        let start = start.ok_or_else(|| format!("tensor {} is compressed or strided. {REMEDY}", info.name))? as usize;
        let size = info.layout.dims().iter().fold(info.dtype.size_in_bytes(), |size, &dim| size.saturating_mul(dim));
        // candle gives this offset in bytes.
        let (first, end) = (info.layout.start_offset(), info.layout.start_offset().saturating_add(size));
        if end as u64 > storage.size() || end > content.len().saturating_sub(start) {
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
        Ok(Tensor::new(info.name, dtype, info.layout.dims().into(), content, start + first..start + end))
    };
    infos.map_err(|_| damaged("its pickle is malformed"))?.map_err(damaged)?.into_iter().map(tensor).collect()
}
