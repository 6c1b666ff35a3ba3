//! The pattern that splits text into words. Many copies of Mistral's tokenizer carry another model's.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use super::pieces::byte_alphabet;
use super::tekken;

/// That of Mistral's published `tekken.json` files.
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const PLACE: &str = "/pre_tokenizer/pretokenizers/0/pattern/Regex";
const MISTRAL_TYPES: [&str; 5] = ["mistral", "mistral3", "ministral", "pixtral", "voxtral"];

/// Whose pattern splits text into words, where a checkpoint's two tokenizer files differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    TokenizerJson,
    TekkenJson,
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.trim_end_matches(".json") {
            "tokenizer" => Ok(Self::TokenizerJson),
            "tekken" => Ok(Self::TekkenJson),
            _ => Err("expected tokenizer.json or tekken.json"),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::TekkenJson { "tekken.json" } else { "tokenizer.json" })
    }
}

/// Whether transformers would obey a `fix_mistral_regex` in `settings`. It takes what its version 5 saved to be right.
pub(crate) fn is_fix_asked_for(settings: &Value, config: &Value) -> bool {
    let major = config["transformers_version"].as_str().and_then(|version| version.split('.').next()?.parse().ok());
    settings["fix_mistral_regex"] == true
        && major.is_none_or(|major: u32| major < 5)
        && config["model_type"].as_str().is_none_or(|name| MISTRAL_TYPES.contains(&name))
}

/// Without a choice, keeps the pattern of `tokenizer.json`, which is what a fine-tune saw in training.
///
/// `beside` is the pattern of the checkpoint's `tekken.json`. Returns whether `tokenizer` changed.
pub(crate) fn settle(tokenizer: &mut Value, beside: Option<&str>, choice: Option<Pattern>) -> bool {
    let is_tekken = has_tekken_vocabulary(tokenizer);
    let ours = tokenizer.pointer(PLACE);
    let Some(theirs) = beside.filter(|_| ours.is_some() || is_tekken).or(is_tekken.then_some(TEKKEN)) else {
        return false;
    };
    if ours.is_some_and(|ours| ours == theirs) {
        return false;
    }
    match choice {
        Some(Pattern::TokenizerJson) => false,
        Some(Pattern::TekkenJson) => {
            match tokenizer.pointer_mut(PLACE) {
                Some(ours) => *ours = theirs.into(),
                None => tokenizer["pre_tokenizer"] = tekken::pre_tokenizer(theirs),
            }
            true
        }
        None => {
            tracing::warn!(
                "tokenizer.json splits words by another pattern than Mistral's tekken.json. Using that of \
                 tokenizer.json, as transformers does. Choose with --tokenizer-pattern tokenizer.json or tekken.json"
            );
            false
        }
    }
}

/// Tekken has the 256 bytes in order, after 1,000 special ids. Fine-tunes rename those, and leave the bytes alone.
fn has_tekken_vocabulary(tokenizer: &Value) -> bool {
    let ids = &tokenizer["model"]["vocab"];
    byte_alphabet().into_iter().all(|(letter, byte)| ids[letter.to_string()] == 1000 + u32::from(byte))
}
