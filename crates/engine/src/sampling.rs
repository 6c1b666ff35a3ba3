//! A request's sampling parameters.

use std::collections::BTreeMap;

use mkml_model::TokenId;
use serde::de::MapAccess;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::rejection::{Rejection, require};

/// Declares each parameter once, as a field, a flag, a JSON key and a part of the schema.
macro_rules! sampling_params {
    ($(#[doc = $doc:literal] $name:ident: $type:ty = $default:literal,)+) => {
        #[derive(Clone, Debug, Serialize, Deserialize, ToSchema, clap::Args)]
        #[serde(default)]
        pub struct Sampling {
            $(#[doc = $doc] #[arg(long, default_value_t = $default)] pub $name: $type,)+
            #[serde(skip)]
            #[arg(skip)]
            pub logit_bias: BTreeMap<TokenId, f32>,
        }

        impl Default for Sampling {
            fn default() -> Self {
                Self { $($name: $default,)+ logit_bias: BTreeMap::new() }
            }
        }

        impl Sampling {
            pub const KEYS: &[&str] = &[$(stringify!($name)),+];

            /// Reads the value of one of [`Self::KEYS`], in an object that has other keys too.
            pub fn read_value<'de, M: MapAccess<'de>>(&mut self, key: &str, map: &mut M) -> Result<(), M::Error> {
                match key {
                    $(stringify!($name) => map.next_value().map(|value| self.$name = value),)+
                    _ => Err(serde::de::Error::unknown_field(key, Self::KEYS)),
                }
            }
        }
    };
}

sampling_params! {
    /// 0 always takes the likeliest token
    temperature: f32 = 1.0,
    /// Keep the likeliest tokens up to this share of the probability
    top_p: f32 = 1.0,
    /// Drop tokens below this share of the likeliest one's probability
    min_p: f32 = 0.0,
    /// Keep this many of the likeliest tokens. 0 or -1 keeps all
    top_k: i64 = 0,
    /// Taken off a token's logit once the reply has the token
    presence_penalty: f32 = 0.0,
    /// Taken off a token's logit for each time that the reply has the token
    frequency_penalty: f32 = 0.0,
    /// Weakens the logits of tokens in the prompt or the reply by this factor
    repetition_penalty: f32 = 1.0,
}

impl Sampling {
    pub(crate) fn validate(&self, vocabulary: usize) -> Result<(), Rejection> {
        let rules = [
            ("temperature", self.temperature >= 0.0, "at least 0"),
            ("top_k", self.top_k >= -1, "at least -1"),
            ("top_p", (0.0..=1.0).contains(&self.top_p), "from 0 to 1"),
            ("min_p", (0.0..=1.0).contains(&self.min_p), "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty > 0.0, "above 0"),
            ("frequency_penalty", self.frequency_penalty.abs() <= 2.0, "from -2 to 2"),
            ("presence_penalty", self.presence_penalty.abs() <= 2.0, "from -2 to 2"),
            ("logit_bias", self.logit_bias.values().all(|bias| bias.abs() <= 100.0), "from -100 to 100"),
        ];
        rules.into_iter().try_for_each(|(field, holds, range)| require(holds, field, || format!("must be {range}")))?;
        let highest = self.logit_bias.keys().next_back().copied().unwrap_or(0);
        require((highest as usize) < vocabulary, "logit_bias", || {
            format!("has token {highest}, and the model has only {vocabulary}")
        })
    }
}
