//! `config.json`, as any version of transformers writes it: the keys that all families share.

use mkml_flywheel::{Activation, Shape};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// An error says what is wrong in the words of the file.
pub(super) type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Default)]
pub(super) struct Config(pub Map<String, Value>);

impl Config {
    /// `None` if it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        serde::Deserialize::deserialize(value).map_err(|error| format!("{key}: {error}"))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| format!("{key} is missing"))
    }

    pub fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)? == Some(true))
    }

    /// Null and absent differ: only an absent key takes its default.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    pub fn max_positions(&self) -> Result<usize> {
        Ok(self.get("max_position_embeddings")?.unwrap_or(2048))
    }

    pub fn shape(&self) -> Result<Shape> {
        let hidden: usize = self.require("hidden_size")?;
        let heads: usize = self.require("num_attention_heads")?;
        Ok(Shape {
            layers: self.require("num_hidden_layers")?,
            hidden,
            intermediate: self.require("intermediate_size")?,
            heads,
            kv_heads: self.get("num_key_value_heads")?.unwrap_or(heads),
            head_dim: self.get("head_dim")?.unwrap_or(hidden / heads.max(1)),
            vocabulary: self.require("vocab_size")?,
            max_positions: self.max_positions()?,
            norm_epsilon: self.get("rms_norm_eps")?.unwrap_or(1e-6),
            activation: Activation::Swiglu,
            tied_head: self.is_on("tie_word_embeddings")?,
        })
    }

    /// What `layer_types` says of a layer, if it is there.
    pub fn is_sliding(&self, layer: usize) -> Result<Option<bool>> {
        let Some(kinds) = self.get::<Vec<String>>("layer_types")? else { return Ok(None) };
        // A merge that adds layers may leave the list short, which is harmless if they are all alike.
        if layer >= kinds.len() && kinds.iter().any(|kind| *kind != kinds[0]) {
            return Err(format!("layer_types has {} entries, which is fewer than num_hidden_layers", kinds.len()));
        }
        match kinds.get(layer).or(kinds.first()).map(String::as_str) {
            None | Some("full_attention") => Ok(Some(false)),
            Some("sliding_attention") => Ok(Some(true)),
            Some(kind) => Err(format!("layer_types has {kind}. mkml has full_attention and sliding_attention")),
        }
    }
}
