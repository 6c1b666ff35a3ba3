//! A checkpoint's tensors by name, whatever files they are in.

mod content;
mod fp8;
pub(crate) mod shards;
pub(crate) mod tensor;

use std::collections::BTreeMap;

pub use self::tensor::Tensor;
use crate::{Result, Source};

/// Wrappers put these before a name, in several orders.
const PREFIXES: [&str; 4] = ["base_model.", "model.", "language_model.", "transformer."];
const VISION: [&str; 2] = ["vision_tower.", "multi_modal_projector."];

pub(crate) const EMBEDDING: &str = "embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// Keyed by names without their prefixes.
pub struct Tensors<'a> {
    pub(crate) source: &'a Source,
    pub(crate) by_name: BTreeMap<String, Tensor>,
}

impl<'a> Tensors<'a> {
    /// With fp8 scales applied, and an adapter merged onto its base.
    pub fn open(source: &'a Source) -> Result<Self> {
        let Some((adapter, base)) = source.adapter() else {
            let mut tensors = Self::of(source, shards::model(source)?);
            return fp8::attach_scales(source, &mut tensors.by_name).map(|()| tensors);
        };
        let mut tensors = Self { source, ..Self::open(base)? };
        adapter.merge(Self::of(source, shards::adapter(source)?), &mut tensors).map(|()| tensors)
    }

    pub(crate) fn of(source: &'a Source, tensors: Vec<Tensor>) -> Self {
        let named = tensors.into_iter().map(|tensor| (bare(tensor.name()).to_owned(), tensor));
        Self { source, by_name: named.filter(|(name, _)| !VISION.iter().any(|part| name.starts_with(part))).collect() }
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(bare(name))
    }

    /// Checks that the tensor is there, holds floats, and has these dimensions.
    pub fn take(&mut self, name: &str, dims: &[usize]) -> Result<Tensor> {
        let problem = match self.by_name.remove(bare(name)) {
            None => format!("tensor {name} is missing. Check that every shard is there, and belongs with config.json"),
            Some(tensor) if tensor.dims() != dims => {
                format!(
                    "tensor {} is {:?}, but config.json implies {dims:?}. Check that they belong together",
                    tensor.name(),
                    tensor.dims()
                )
            }
            Some(tensor) => {
                return tensor.check_readable().map(|()| tensor).map_err(|problem| self.source.error(problem));
            }
        };
        Err(self.source.error(problem))
    }

    /// Fails if a tensor is left that would have changed the model's output.
    pub fn finish(self, is_harmless: impl Fn(&str) -> bool) -> Result<()> {
        let Some((_, tensor)) = self.by_name.iter().find(|(name, _)| !is_harmless(name)) else { return Ok(()) };
        let name = tensor.name();
        Err(self.source.error(format!(
            "tensor {name} has no place in the model that config.json describes. Check that they belong together"
        )))
    }
}

pub(crate) fn bare(mut name: &str) -> &str {
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    name
}
