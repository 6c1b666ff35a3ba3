//! PEFT's `adapter_config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use indexmap::IndexMap;
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::text::read_json;
use crate::{Error, Result};

/// Variants that are more than a plain merge. Each is off unless it has a value.
const UNSUPPORTED: [&str; 11] = [
    "use_dora",
    "use_bdlora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "velora_config",
    "monteclora_config",
];
/// The named values of `init_lora_weights` that leave the base as it is. PiSSA, LoRA-GA and others train against a
/// changed one, and PEFT keeps adding more.
const SAFE_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
#[derive(Deserialize)]
pub(crate) struct PeftConfig {
    pub base_model_name_or_path: Option<String>,
    pub revision: Option<String>,
    lora_alpha: Option<f32>,
    pub use_rslora: Option<bool>,
    /// In the file's order, since the first key that matches wins.
    alpha_pattern: Option<IndexMap<String, Value>>,
    pub modules_to_save: Option<Vec<String>>,
    pub trainable_token_indices: Option<TokenIndices>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of token ids, or such lists by module")]
pub(crate) enum TokenIndices {
    OfEmbedding(Vec<usize>),
    ByModule(BTreeMap<String, Vec<usize>>),
}

impl PeftConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_or(path, "Merge the adapter with PEFT's merge_and_unload first")
    }

    /// For use beside its base's weights, which then stay as they are.
    pub fn read_unmerged(path: &Path) -> Result<Self> {
        let adapter = Self::read_or(path, "Merge the adapter with PEFT's merge_and_unload, and quantize it whole")?;
        if let Some(module) = adapter.modules_to_save.iter().flatten().next() {
            return Err(Error::invalid(path, not_low_rank(&format!("modules_to_save trains {module} in full"))));
        }
        if adapter.trainable_token_indices.is_some() {
            return Err(Error::invalid(path, not_low_rank("trainable_token_indices trains tokens' embeddings")));
        }
        Ok(adapter)
    }

    fn read_or(path: &Path, remedy: &str) -> Result<Self> {
        let adapter: Self = read_json(path)?;
        if let Some((key, value)) = adapter.others.iter().find(|(key, value)| is_refused(key, value)) {
            return Err(Error::invalid(path, format!("{key} {value} is not supported. {remedy}")));
        }
        let is_unreadable = |(key, alpha): &(&String, &Value)| module_pattern(key).is_err() || !alpha.is_number();
        if let Some((key, alpha)) = adapter.alpha_pattern.iter().flatten().find(is_unreadable) {
            return Err(Error::invalid(path, format!("alpha_pattern {key:?}: {alpha} is not supported. {remedy}")));
        }
        Ok(adapter)
    }

    pub fn alpha(&self, module: &str) -> f32 {
        let module = module.trim_start_matches("base_model.model.");
        let matches = |pattern: &str| module_pattern(pattern).is_ok_and(|regex| regex.is_match(module));
        let specific = self.alpha_pattern.iter().flatten().find(|(pattern, _)| matches(pattern));
        specific.and_then(|(_, alpha)| alpha.as_f64()).map_or(self.lora_alpha.unwrap_or(8.0), |alpha| alpha as f32)
    }
}

/// PEFT matches each key of `alpha_pattern` as a regular expression, against the end of a module's name.
fn module_pattern(key: &str) -> std::result::Result<Regex, regex::Error> {
    Regex::new(&format!(r"^(.*\.)?({key})$"))
}

fn is_refused(key: &str, value: &Value) -> bool {
    match (key, value.as_str()) {
        ("peft_type", Some(kind)) => kind != "LORA",
        ("init_lora_weights", Some(start)) => !SAFE_STARTS.contains(&&*start.to_lowercase()),
        ("init_lora_weights", None) => !matches!(value, Value::Null | Value::Bool(_)),
        _ => UNSUPPORTED.contains(&key) && !matches!(value, Value::Null | Value::Bool(false)),
    }
}

pub(crate) fn not_low_rank(problem: &str) -> String {
    format!("{problem}. An adapter holds only low-rank changes to the seven projections. Quantize it whole")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_alpha_pattern_in_the_file_wins() {
        let config = r#"{ "lora_alpha": 5, "alpha_pattern": { "q_proj": 3, "0.*proj": 17 } }"#;
        let adapter: PeftConfig = serde_json::from_str(config).unwrap();
        assert_eq!(adapter.alpha("base_model.model.model.layers.0.self_attn.q_proj"), 3.0);
        assert_eq!(adapter.alpha("base_model.model.model.layers.0.self_attn.v_proj"), 17.0);
        assert_eq!(adapter.alpha("base_model.model.model.layers.1.self_attn.v_proj"), 5.0);
    }
}
