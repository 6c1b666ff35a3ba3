//! A submission's `generation_params`.

use std::fmt;
use std::sync::LazyLock;

use mkml_engine::Sampling;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(default)]
pub struct GenerationParams {
    #[serde(flatten)]
    pub sampling: Sampling,
    pub stopping_words: Vec<String>,
    pub max_input_tokens: usize,
    pub best_of: usize,
    pub max_output_tokens: usize,
    /// Until a reply is this long, it cannot end.
    pub min_tokens: usize,
    /// A reply that is cut short goes back to its last whole sentence, before it is ranked.
    pub trim_incomplete_sentence: bool,
    /// The tokens of context that the reward model sees. By default 256, or through its chat template all that it can.
    pub reward_max_token_input: Option<usize>,
}

impl GenerationParams {
    /// The keys that OpenAI's routes spell otherwise, or lack.
    pub(crate) const OWN_NAMES: [&str; 4] =
        ["stopping_words", "max_input_tokens", "max_output_tokens", "reward_max_token_input"];

    /// For a reward model that reads a text, and not a chat.
    pub fn reward_text_tokens(&self) -> usize {
        self.reward_max_token_input.unwrap_or(256)
    }
}

impl Default for GenerationParams {
    fn default() -> Self {
        Self {
            sampling: Sampling { top_k: 40, ..Sampling::default() },
            stopping_words: vec!["\n".into()],
            max_input_tokens: 1024,
            best_of: 8,
            max_output_tokens: 64,
            min_tokens: 0,
            trim_incomplete_sentence: false,
            reward_max_token_input: None,
        }
    }
}

/// By hand, since serde's `flatten` neither refuses an unknown key nor names the key at fault.
impl<'de> Deserialize<'de> for GenerationParams {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for GenerationParams {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        let mut seen = Vec::new();
        while let Some(Key(key)) = map.next_key()? {
            // A constraint's keys may be null, and are checked with the sampling.
            let is_constraint = ["response_format", "structured_outputs"].contains(&key);
            if let Some(twin) = crate::twin_of(key).filter(|twin| seen.contains(twin) && !is_constraint) {
                return Err(Error::custom(format!("{key} and {twin} are one setting. Give one of them")));
            }
            seen.push(key);
            match key {
                "stopping_words" => self.stopping_words = map.next_value()?,
                "max_input_tokens" => self.max_input_tokens = map.next_value()?,
                "best_of" => self.best_of = map.next_value()?,
                "max_output_tokens" => self.max_output_tokens = map.next_value()?,
                "reward_max_token_input" => self.reward_max_token_input = map.next_value()?,
                "min_tokens" => self.min_tokens = map.next_value()?,
                "trim_incomplete_sentence" => self.trim_incomplete_sentence = map.next_value()?,
                // Aphrodite's and TabbyAPI's names. Their range of 0 is everything.
                "nsigma" => self.sampling.top_n_sigma = map.next_value()?,
                "dry_range" => {
                    self.sampling.dry_penalty_last_n = Some(map.next_value()?).filter(|&it| it != 0).unwrap_or(-1)
                }
                _ => self.sampling.read_value(key, &mut map)?,
            }
        }
        Ok(self)
    }
}

/// One that is known.
struct Key(&'static str);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const OTHERS: [&str; 5] = ["best_of", "min_tokens", "trim_incomplete_sentence", "nsigma", "dry_range"];
        static KEYS: LazyLock<Vec<&str>> =
            LazyLock::new(|| [Sampling::KEYS, &GenerationParams::OWN_NAMES, &OTHERS].concat());
        let name = String::deserialize(deserializer)?;
        KEYS.iter().find(|&&key| key == name).map(|key| Self(key)).ok_or_else(|| Error::unknown_field(&name, &KEYS))
    }
}
