//! `tekken.json`, Mistral's own tokenizer file: byte strings in order of rank, after a block of special ids.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use super::added_tokens::special_token;
use super::pieces::byte_alphabet;
use crate::text::read_json;
use crate::{Error, Result};

/// The special tokens of the files that list none.
#[rustfmt::skip]
const EARLY_SPECIALS: [&str; 20] = [
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
];
const BOS: usize = 1;

#[derive(Deserialize)]
struct Tekken {
    config: Config,
    vocab: Vec<Entry>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    pub pattern: String,
    pub version: Option<String>,
    default_vocab_size: usize,
    default_num_special_tokens: u16,
}

/// All but the vocabulary.
#[derive(Deserialize)]
pub(crate) struct Head {
    pub config: Config,
    #[serde(default)]
    pub model_settings_builder: Value,
    pub special_tokens: Option<Vec<Value>>,
}

#[derive(Deserialize)]
struct Entry {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct Special {
    rank: usize,
    token_str: String,
}

/// Gives the equivalent `tokenizer.json`.
pub(crate) fn convert(path: &Path) -> Result<String> {
    let Tekken { config, vocab, special_tokens } = read_json(path)?;
    let special_count = usize::from(config.default_num_special_tokens).max(BOS + 1);
    let named: HashMap<usize, String> = match special_tokens {
        Some(specials) => specials.into_iter().map(|special| (special.rank, special.token_str)).collect(),
        None => EARLY_SPECIALS.into_iter().map(String::from).enumerate().collect(),
    };
    let mut spellings: Vec<_> =
        (0..special_count).map(|id| named.get(&id).cloned().unwrap_or(format!("<SPECIAL_{id}>"))).collect();

    let letters: HashMap<u8, char> = byte_alphabet().into_iter().map(|(letter, byte)| (byte, letter)).collect();
    for (rank, entry) in vocab.iter().take(config.default_vocab_size.saturating_sub(special_count)).enumerate() {
        let bytes = BASE64_STANDARD.decode(&entry.token_bytes).ok().filter(|_| entry.rank == rank);
        let bytes = bytes
            .ok_or_else(|| Error::invalid(path, format!("entry {rank} of vocab is out of order, or not base64")))?;
        spellings.push(bytes.iter().map(|byte| letters[byte]).collect());
    }

    let (specials, ordinary) = spellings.split_at(special_count);
    let added = specials.iter().enumerate().map(|(id, content)| special_token(id, content));
    let ids: serde_json::Map<_, _> =
        spellings.iter().enumerate().map(|(id, spelling)| (spelling.clone(), id.into())).collect();
    let bos = &specials[BOS];
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": pre_tokenizer(&config.pattern),
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{ "SpecialToken": { "id": bos, "type_id": 0 } }, text],
            "pair": [text, { "Sequence": { "id": "B", "type_id": 1 } }],
            "special_tokens": { bos: { "id": bos, "ids": [BOS], "tokens": [bos] } },
        },
        "decoder": byte_level(),
        "model": { "type": "BPE", "ignore_merges": true, "vocab": ids, "merges": merges(ordinary) },
    });
    Ok(crate::canonical_json(tokenizer))
}

pub(crate) fn pre_tokenizer(pattern: &str) -> Value {
    let split = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    json!({ "type": "Sequence", "pretokenizers": [split, byte_level()] })
}

fn byte_level() -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false })
}

/// Tekken joins the two neighbours that make the lowest rank, however that token is split.
fn merges(by_rank: &[String]) -> Vec<(&str, &str)> {
    let ranks: HashMap<&str, usize> = by_rank.iter().map(String::as_str).zip(0..).collect();
    let mut merges = Vec::new();
    for token in by_rank {
        let first = merges.len();
        let splits = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        merges.extend(splits.filter(|(left, right)| ranks.contains_key(left) && ranks.contains_key(right)));
        merges[first..].sort_by_key(|(left, right)| (ranks[left], ranks[right]));
    }
    merges
}
