//! From `config.json` to an [`Architecture`]. Each family has a file, and a place in [`FAMILIES`].
//!
//! What changes the maths is implemented or refused by name.

mod config;
pub(crate) mod difference;
mod family;
mod llama;
mod ministral3;
mod mistral;
mod qwen2;
mod qwen3;
mod refusals;
mod rope;
mod smollm3;
mod wrapper;

use std::path::Path;

use mkml_flywheel::Architecture;
use serde_json::{Map, Value};

use self::config::{Config, Result};
use self::family::Family;
use self::rope::RopeConfig;
use crate::Error;

#[cfg(test)]
mod tests;

const FAMILIES: &[Family] = &[
    mistral::MISTRAL,
    mistral::MINISTRAL,
    ministral3::MINISTRAL_3,
    llama::LLAMA,
    qwen2::QWEN_2,
    qwen3::QWEN_3,
    smollm3::SMOLLM_3,
];

const EXPERT_COUNTS: [&str; 3] = ["num_local_experts", "num_experts", "n_routed_experts"];

/// The `model_type` of each family of decoders that mkml runs.
pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|family| family.model_type)
}

pub(crate) fn read(keys: Map<String, Value>, path: &Path) -> crate::Result<Architecture> {
    identify(Config(keys)).and_then(|(family, config)| describe(family, config)).map_err(|e| Error::invalid(path, e))
}

/// Finds the language model's family, and its part of the config.
fn identify(mut config: Config) -> Result<(&'static Family, Config)> {
    let is_wrapped = [wrapper::CLASS, wrapper::MODEL_TYPE].contains(&name_of(&config)?);
    if is_wrapped {
        config = wrapper::language_model(config)?;
    }
    let name = name_of(&config)?;
    if let Some(family) = FAMILIES.iter().find(|family| [family.class, family.model_type].contains(&name)) {
        // Several families have the same tensors. Where a config names two, transformers goes by model_type.
        let model_type = config.0.get("model_type").and_then(Value::as_str);
        return Ok((FAMILIES.iter().find(|other| Some(other.model_type) == model_type).unwrap_or(family), config));
    }
    let subject = if is_wrapped { format!("its language model, {name},") } else { format!("architecture {name}") };
    let has_experts = EXPERT_COUNTS.iter().any(|key| config.0.get(*key).and_then(Value::as_u64) > Some(0));
    let problem = if has_experts { "is a mixture of experts, which is not supported" } else { "is not supported" };
    let classes = Vec::from_iter(FAMILIES.iter().map(|family| family.class)).join(", ");
    Err(format!("{subject} {problem}. mkml runs these, alone or within {}: {classes}", wrapper::CLASS))
}

fn name_of(config: &Config) -> Result<&str> {
    let class = config.0.get("architectures").and_then(|names| names[0].as_str());
    let model_type = config.0.get("model_type").and_then(Value::as_str);
    Ok(class.or(model_type).ok_or("it names neither architectures nor model_type")?)
}

fn describe(family: &Family, mut config: Config) -> Result<Architecture> {
    // For this key alone, transformers takes null as absent.
    config.0.retain(|key, value| key != "rope_parameters" || !value.is_null());
    let config = config.with_defaults((family.defaults)());
    refusals::check_supported(&config)?;

    let rope = RopeConfig::of(&config)?;
    let mut shape = config.shape()?;
    shape.validate()?;
    shape.max_positions = shape.max_positions.max(rope.extended_positions()?.unwrap_or(0));
    let layers = (0..shape.layers).map(|index| (family.layer)(&config, index)).collect::<Result<Vec<_>>>()?;
    refusals::check_all_took_effect(family, &config, &layers)?;
    Architecture::new(shape, layers)
}
