//! Checkpoints in fp8, whose weights have a scale for the whole tensor, for each row, or for each block.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::Tensor;
use super::tensor::RowEdit;
use crate::text::read_json;
use crate::{Result, Source};

/// Both multiply the stored values, whatever the first one's name says.
const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];
/// These are for quantizing activations and KV, which mkml does in its own way.
const UNUSED: [&str; 6] = [".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale"];

struct Scales {
    values: Vec<f32>,
    /// The rows and columns that share a scale.
    block: [usize; 2],
}

impl RowEdit for Scales {
    fn apply(&self, row: usize, out: &mut [f32]) {
        let scales = &self.values[row / self.block[0] * out.len().div_ceil(self.block[1])..];
        for (block, scale) in out.chunks_mut(self.block[1]).zip(scales) {
            block.iter_mut().for_each(|value| *value *= scale);
        }
    }
}

impl Scales {
    /// `None` if the scales do not cover the weights.
    fn fit(scales: &Tensor, weights: &Tensor, declared_block: Option<[usize; 2]>) -> Option<Self> {
        scales.check_readable().ok()?;
        let &[rows, columns] = weights.dims() else { return None };
        let counts = [0, 1].map(|axis| scales.dims().get(axis).copied().unwrap_or(1));
        let covers =
            |block: &[usize; 2]| !block.contains(&0) && counts == [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let block = [[rows, columns], [1, columns]].into_iter().chain(declared_block).find(covers)?;
        Some(Self { values: scales.to_vec(), block }).filter(|scales| scales.values.len() == counts[0] * counts[1])
    }
}

pub(super) fn attach_scales(source: &Source, by_name: &mut BTreeMap<String, Tensor>) -> Result<()> {
    let names: Vec<String> =
        by_name.iter().filter(|(_, tensor)| tensor.is_fp8()).map(|(name, _)| name.clone()).collect();
    if names.is_empty() {
        return Ok(());
    }
    let config: Value = read_json(&source.require("config.json")?)?;
    let settings = &config["quantization_config"];
    let groups = settings["config_groups"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(_, group)| &group["weights"]["block_structure"]);
    let block =
        groups.chain([&settings["weight_block_size"]]).find_map(|sizes| serde_json::from_value(sizes.clone()).ok());
    for name in names {
        let scales = SCALE_SUFFIXES.iter().find_map(|suffix| by_name.remove(&format!("{name}{suffix}")));
        let weights = by_name.get_mut(&name).expect("it was listed above");
        // A plain cast to fp8 has neither scales nor settings.
        if scales.is_some() || !settings.is_null() {
            let problem = format!(
                "tensor {} is fp8, and its scales are missing or do not fit it. Start from the bf16 checkpoint",
                weights.name()
            );
            let fitted = scales.and_then(|scales| Scales::fit(&scales, weights, block));
            weights.scales = Some(Arc::new(fitted.ok_or_else(|| source.error(problem))?));
        }
    }
    by_name.retain(|name, _| !UNUSED.iter().any(|suffix| name.ends_with(suffix)));
    Ok(())
}
