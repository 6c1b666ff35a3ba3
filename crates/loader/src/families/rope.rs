//! Rope's settings, wherever transformers put them.

use mkml_flywheel::{QueryScale, Rotary};
use serde_json::{Map, Value};

use super::config::{Config, Result};

pub(super) struct RopeConfig {
    keys: Config,
    kind: String,
    theta: f32,
    max_positions: f32,
    original_positions: f32,
}

impl RopeConfig {
    pub fn of(config: &Config) -> Result<Self> {
        let scaling = config.get::<Map<String, Value>>("rope_scaling")?.filter(|keys| !keys.is_empty());
        let keys = Config(scaling.or(config.get("rope_parameters")?).unwrap_or_default());
        if let Some((key, _)) = keys.0.iter().find(|(_, value)| value.is_object()) {
            return Err(format!("rope_parameters for {key} alone are not supported"));
        }
        let share = keys.get::<f32>("partial_rotary_factor")?.or(config.get("partial_rotary_factor")?);
        if share.is_some_and(|share| share != 1.0) {
            return Err("partial_rotary_factor is not supported. Choose a model without it".into());
        }
        let max_positions = config.max_positions()? as f32;
        let original = "original_max_position_embeddings";
        Ok(Self {
            kind: keys.get("rope_type")?.or(keys.get("type")?).unwrap_or_else(|| "default".into()),
            theta: keys.get("rope_theta")?.or(config.get("rope_theta")?).unwrap_or(1e4),
            max_positions,
            original_positions: config.get(original)?.or(keys.get(original)?).unwrap_or(max_positions),
            keys,
        })
    }

    pub fn rotary(&self) -> Result<Rotary> {
        let theta = self.theta;
        let kind = self.kind.as_str();
        let need = |key: &str| self.keys.get(key)?.ok_or_else(|| format!("rope type {kind} needs {key}"));
        Ok(match kind {
            "default" => Rotary::Default { theta },
            "linear" => Rotary::Linear { theta, factor: need("factor")? },
            "llama3" => Rotary::Llama3 {
                theta,
                factor: need("factor")?,
                low_turns: need("low_freq_factor")?,
                high_turns: need("high_freq_factor")?,
                original_positions: self.original_positions,
            },
            "yarn" => self.yarn()?,
            _ => return Err(format!("rope type {kind} is not supported. mkml has default, linear, llama3 and yarn")),
        })
    }

    /// Qwen's users turn YaRN on for longer contexts, and leave `max_position_embeddings` as it was.
    pub fn extended_positions(&self) -> Result<Option<usize>> {
        let Rotary::Yarn { factor, original_positions, .. } = self.rotary()? else { return Ok(None) };
        Ok(Some(((factor * original_positions) as usize).min(i32::MAX as usize)))
    }

    /// That of `llama_4_scaling_beta`.
    pub fn query_scale(&self) -> Result<Option<QueryScale>> {
        let beta = self.nonzero("llama_4_scaling_beta")?;
        Ok(beta.map(|beta| QueryScale::new(beta, self.original_positions as u32)))
    }

    fn yarn(&self) -> Result<Rotary> {
        let factor = self.keys.get("factor")?.unwrap_or(self.max_positions / self.original_positions);
        let temperature = |mscale: f32| if factor > 1.0 { 0.1 * mscale * factor.ln() + 1.0 } else { 1.0 };
        let implied_factor = match self.nonzero("mscale")?.zip(self.nonzero("mscale_all_dim")?) {
            Some((mscale, all_dim)) => temperature(mscale) / temperature(all_dim),
            None => temperature(1.0),
        };
        Ok(Rotary::Yarn {
            theta: self.theta,
            factor,
            low_turns: self.nonzero("beta_slow")?.unwrap_or(1.0),
            high_turns: self.nonzero("beta_fast")?.unwrap_or(32.0),
            original_positions: self.original_positions,
            truncate: self.keys.get("truncate")?.unwrap_or(true),
            attention_factor: self.keys.get("attention_factor")?.unwrap_or(implied_factor),
        })
    }

    /// transformers takes a zero in these as unset.
    fn nonzero(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.keys.get(key)?.filter(|value| *value != 0.0))
    }
}
