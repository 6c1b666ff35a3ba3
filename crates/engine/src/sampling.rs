//! A request's sampling parameters.

use std::collections::BTreeMap;

use mkml_model::TokenId;
use serde::de::MapAccess;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::constraint::{Constraint, ResponseFormat, StructuredOutputs};
use crate::rejection::{Rejection, require};

const USUAL_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];

/// Declares each parameter once, as a field, a flag, a JSON key and a part of the schema.
macro_rules! sampling_params {
    (
        $(#[doc = $doc:literal] $name:ident: $type:ty = $default:literal,)+
        ;
        $($(#[$attribute:meta])+ $other:ident: $other_type:ty = $other_default:expr,)+
    ) => {
        #[derive(Clone, Debug, Serialize, Deserialize, ToSchema, clap::Args)]
        #[serde(default)]
        pub struct Sampling {
            $(#[doc = $doc] #[arg(long, default_value_t = $default)] pub $name: $type,)+
            $($(#[$attribute])+ pub $other: $other_type,)+
        }

        impl Default for Sampling {
            fn default() -> Self {
                Self { $($name: $default,)+ $($other: $other_default,)+ }
            }
        }

        impl Sampling {
            pub const KEYS: &[&str] = &[$(stringify!($name),)+ $(stringify!($other),)+];

            /// Reads the value of one of [`Self::KEYS`], in an object that has other keys too.
            pub fn read_value<'de, M: MapAccess<'de>>(&mut self, key: &str, map: &mut M) -> Result<(), M::Error> {
                match key {
                    $(stringify!($name) => map.next_value().map(|value| self.$name = value),)+
                    $(stringify!($other) => map.next_value().map(|value| self.$other = value),)+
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
    /// DRY: taken off the logit of a token that would make a repeat longer. 0 is off, and 0.8 is usual
    dry_multiplier: f32 = 0.0,
    /// DRY's penalty grows by this factor for each token of a repeat
    dry_base: f32 = 1.75,
    /// Repeats of up to so many tokens are free
    dry_allowed_length: u32 = 2,
    /// DRY looks at so many of the last tokens. -1 is all, and 0 is off
    dry_penalty_last_n: i64 = -1,
    /// Drop logits that are more than so many standard deviations below the highest. 0 or less keeps all
    top_n_sigma: f32 = 0.0,
    /// XTC: the chance that a draw drops its top choices
    xtc_probability: f32 = 0.0,
    /// Those are the tokens that are at least this likely, but for the least likely of them
    xtc_threshold: f32 = 0.1,
    ;
    /// No repeat reaches across one of these
    #[arg(long, value_name = "TEXT", default_values = USUAL_BREAKERS, hide_default_value = true)]
    dry_sequence_breakers: Vec<String> = USUAL_BREAKERS.map(String::from).into(),
    /// Never in a reply, in any letter case
    #[arg(long, value_name = "TEXT")]
    banned_strings: Vec<String> = Vec::new(),
    /// Added to the logits of some tokens, by id
    #[arg(skip)]
    #[schema(value_type = BTreeMap<String, f32>)]
    logit_bias: BTreeMap<TokenId, f32> = BTreeMap::new(),
    /// Makes every reply JSON
    #[arg(skip)]
    response_format: Option<ResponseFormat> = None,
    /// Makes every reply fit a JSON schema or a regular expression, or be one of some choices
    #[arg(skip)]
    structured_outputs: Option<StructuredOutputs> = None,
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
            ("dry_multiplier", self.dry_multiplier >= 0.0, "at least 0"),
            ("dry_base", self.dry_base >= 1.0 || self.dry_multiplier == 0.0, "at least 1"),
            ("dry_penalty_last_n", self.dry_penalty_last_n >= -1, "at least -1"),
            ("top_n_sigma", self.top_n_sigma < f32::INFINITY, "finite"),
            ("xtc_probability", (0.0..=1.0).contains(&self.xtc_probability), "from 0 to 1"),
            ("xtc_threshold", (0.0..=1.0).contains(&self.xtc_threshold), "from 0 to 1"),
        ];
        rules.into_iter().try_for_each(|(field, holds, range)| require(holds, field, || format!("must be {range}")))?;
        check_texts("banned_strings", &self.banned_strings, 4096, 256)?;
        check_texts("dry_sequence_breakers", if self.has_dry() { &self.dry_sequence_breakers } else { &[] }, 256, 64)?;
        self.constraint()?;
        let highest = self.logit_bias.keys().next_back().copied().unwrap_or(0);
        require((highest as usize) < vocabulary, "logit_bias", || {
            format!("has token {highest}, and the model has only {vocabulary}")
        })
    }

    pub(crate) fn has_dry(&self) -> bool {
        self.dry_multiplier > 0.0 && self.dry_penalty_last_n != 0
    }

    /// What `response_format` or `structured_outputs` asks for.
    pub fn constraint(&self) -> Result<Option<Constraint<'_>>, Rejection> {
        Constraint::of(self.response_format.as_ref(), self.structured_outputs.as_ref())
    }
}

pub(crate) fn check_texts(
    field: &'static str,
    texts: &[String],
    most: usize,
    most_bytes: usize,
) -> Result<(), Rejection> {
    let fits = texts.len() <= most && texts.iter().all(|text| (1..=most_bytes).contains(&text.len()));
    require(fits, field, || format!("takes up to {most} words of 1 to {most_bytes} bytes"))
}
