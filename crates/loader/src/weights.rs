//! A checkpoint's tensors, memory-mapped and read a row at a time.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::f16;
use memmap2::Mmap;
use mkml_flywheel::Shape;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::error::read_json;
use crate::{Error, Result, Source};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const FINAL_NORM: &str = "model.norm.weight";

/// The tensors of a decoder layer.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOut,
    MlpNorm,
    Gate,
    Up,
    Down,
}

/// Names and dimensions, in the order of [`Part`].
fn parts(shape: &Shape) -> [(&'static str, Vec<usize>); 9] {
    let Shape { hidden, intermediate, .. } = *shape;
    [
        ("input_layernorm", vec![hidden]),
        ("self_attn.q_proj", vec![shape.query_width(), hidden]),
        ("self_attn.k_proj", vec![shape.kv_width(), hidden]),
        ("self_attn.v_proj", vec![shape.kv_width(), hidden]),
        ("self_attn.o_proj", vec![hidden, shape.query_width()]),
        ("post_attention_layernorm", vec![hidden]),
        ("mlp.gate_proj", vec![intermediate, hidden]),
        ("mlp.up_proj", vec![intermediate, hidden]),
        ("mlp.down_proj", vec![hidden, intermediate]),
    ]
}

pub struct Weights {
    pub embedding: Tensor,
    pub final_norm: Tensor,
    /// The embedding again, if the head is tied.
    pub head: Tensor,
    layers: Vec<Vec<Tensor>>,
}

impl Weights {
    /// Checks every tensor's name, type and dimensions. The tensors have the last word on vocabulary and tying.
    pub(crate) fn open(source: &Source, shape: &mut Shape) -> Result<Self> {
        let mut tensors = HashMap::new();
        for file in shard_names(source)? {
            map_shard(&source.require(&file)?, &mut tensors)?;
        }
        shape.tied_head &= !tensors.contains_key(HEAD);
        if let Some(&rows) = tensors.get(EMBEDDING).and_then(|tensor| tensor.dims.first()) {
            shape.vocabulary = rows;
        }
        shape.validate().map_err(|problem| source.error(problem))?;

        let mut take = |name: &str, dims: &[usize]| match tensors.remove(name) {
            None => Err(source.error(format!("tensor {name} is missing. Check that every shard is there"))),
            Some(tensor) if tensor.dims != dims => {
                Err(source.error(format!("tensor {name} is {:?}, but config.json implies {dims:?}", tensor.dims)))
            }
            Some(tensor) if ![Dtype::BF16, Dtype::F16, Dtype::F32].contains(&tensor.dtype) => {
                Err(source.error(format!("tensor {name} is {}, and must be BF16, F16 or F32", tensor.dtype)))
            }
            Some(tensor) => Ok(tensor),
        };
        let table = [shape.vocabulary, shape.hidden];
        let embedding = take(EMBEDDING, &table)?;
        let head = if shape.tied_head { embedding.clone() } else { take(HEAD, &table)? };
        let final_norm = take(FINAL_NORM, &[shape.hidden])?;
        let layer = |layer| {
            parts(shape).iter().map(|(part, dims)| take(&format!("model.layers.{layer}.{part}.weight"), dims)).collect()
        };
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;

        // Older checkpoints store rope's frequencies. Any other leftover would have changed the model's output.
        if let Some(name) = tensors.keys().filter(|name| !name.ends_with("inv_freq")).min() {
            return Err(source.error(format!("tensor {name} has no place in the model that config.json describes")));
        }
        Ok(Self { embedding, final_norm, head, layers })
    }

    pub fn part(&self, layer: usize, part: Part) -> &Tensor {
        &self.layers[layer][part as usize]
    }
}

/// Goes by the standard names alone, and so never touches `consolidated.safetensors`.
fn shard_names(source: &Source) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    const SINGLE: &str = "model.safetensors";
    if source.fetch(SINGLE)?.is_some() {
        return Ok([SINGLE.into()].into());
    }
    let missing = || source.error(format!("it has neither {SINGLE} nor {SINGLE}.index.json. Save it as safetensors"));
    let path = source.fetch(&format!("{SINGLE}.index.json"))?.ok_or_else(missing)?;
    let names: BTreeSet<String> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    match names.iter().find(|name| name.contains(['/', '\\'])) {
        Some(name) => Err(Error::invalid(&path, format!("shard {name} is outside the checkpoint's folder"))),
        None => Ok(names),
    }
}

fn map_shard(path: &Path, tensors: &mut HashMap<String, Tensor>) -> Result<()> {
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: as with any mapped file, nobody may rewrite the checkpoint in place while it is being read.
    let map = Arc::new(unsafe { Mmap::map(&file) }.map_err(Error::io(path))?);
    let damaged = |e| Error::invalid(path, format!("it is cut short or damaged ({e}). Delete it and fetch it again"));
    let (header_bytes, metadata) = SafeTensors::read_metadata(&map).map_err(damaged)?;
    let start = size_of::<u64>() + header_bytes;
    for (name, info) in metadata.tensors() {
        let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
        let tensor =
            Tensor { name: name.clone(), dtype: info.dtype, dims: info.shape.clone(), map: map.clone(), bytes };
        tensors.insert(name, tensor);
    }
    Ok(())
}

/// A matrix, or a vector, which counts as one row.
#[derive(Clone)]
pub struct Tensor {
    name: String,
    dtype: Dtype,
    dims: Vec<usize>,
    map: Arc<Mmap>,
    bytes: Range<usize>,
}

impl Tensor {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// Fills `out` with the values from the start of `row` on.
    pub fn read(&self, row: usize, out: &mut [f32]) {
        fn convert<const N: usize>(bytes: &[u8], first: usize, out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
            let stored = &bytes.as_chunks().0[first..][..out.len()];
            out.iter_mut().zip(stored).for_each(|(out, &stored)| *out = decode(stored));
        }
        let (bytes, first) = (&self.map[self.bytes.clone()], row * self.dims[self.dims.len() - 1]);
        match self.dtype {
            Dtype::BF16 => convert(bytes, first, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)),
            Dtype::F16 => convert(bytes, first, out, |b| f16::from_le_bytes(b).to_f32()),
            _ => convert(bytes, first, out, f32::from_le_bytes),
        }
    }

    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.dims.iter().product()];
        self.read(0, &mut values);
        values
    }
}
