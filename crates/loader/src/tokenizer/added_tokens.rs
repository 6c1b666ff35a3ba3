//! The tokens that files beside `tokenizer.json` declare, added to it in the order that transformers adds them.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::files::spelling;
use crate::names::{ADDED_TOKENS, SETTINGS, SPECIAL_TOKENS};
use crate::{Error, Result, TokenizerFiles};

/// New tokens get their ids in this order.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Adds what `files` declare to the JSON of a tokenizer, and returns whether that changed it.
pub(crate) fn add(tokenizer: &mut Value, files: &TokenizerFiles, path: &Path) -> Result<bool> {
    let wanted = missing(tokenizer, files)?;
    if wanted.is_empty() {
        return Ok(false);
    }
    let invalid = |error| Error::invalid(path, error);
    let mut built = Tokenizer::from_bytes(tokenizer.to_string()).map_err(invalid)?;
    built.add_tokens(wanted.iter().map(|declared| declared.token.clone())).map_err(invalid)?;
    for Declared { id, token } in &wanted {
        if let Some((stated, given)) = id.zip(built.token_to_id(&token.content))
            && stated != given
        {
            tracing::warn!("{} is declared as token {stated}, but gets id {given}, as in transformers", token.content);
        }
    }
    let by_id: BTreeMap<_, _> = built.get_added_tokens_decoder().into_iter().collect();
    let entries = by_id.into_iter().map(|(id, token)| {
        let mut entry = json!(token);
        entry["id"] = id.into();
        entry
    });
    tokenizer["added_tokens"] = entries.collect();
    Ok(true)
}

/// An entry of `added_tokens` in `tokenizer.json`.
pub(crate) fn special_token(id: usize, content: &str) -> Value {
    let mut entry = json!(AddedToken::from(content, true));
    entry["id"] = id.into();
    entry
}

struct Declared {
    id: Option<u32>,
    token: AddedToken,
}

/// The declared tokens that the tokenizer lacks, or has with other flags.
fn missing(tokenizer: &Value, files: &TokenizerFiles) -> Result<Vec<Declared>> {
    let entries = tokenizer["added_tokens"].as_array().map_or(&[][..], Vec::as_slice);
    let present: HashSet<_> = entries.iter().filter_map(|entry| token(entry, false)).collect();
    let mut known: HashSet<_> = present.iter().map(|token| token.content.clone()).collect();

    let mut settings = files.json(SETTINGS)?;
    // Where this key is, transformers reads neither of the older files.
    let decoder = settings["added_tokens_decoder"].as_object().cloned();
    if decoder.is_none()
        && let Value::Object(mut keys) = files.json(SPECIAL_TOKENS)?
    {
        for (key, value) in settings.as_object().into_iter().flatten() {
            match (keys.get_mut(key), value) {
                (Some(Value::Array(more)), Value::Array(first)) => *more = [first.as_slice(), more].concat(),
                (Some(_), _) => {}
                (None, _) => {
                    keys.insert(key.clone(), value.clone());
                }
            }
        }
        settings = keys.into();
    }
    let specials = specials(&settings);

    let mut numbered = BTreeMap::new();
    if let Some(decoder) = decoder {
        for (id, entry) in decoder {
            let Some((number, mut token)) = id.parse::<u32>().ok().zip(token(&entry, false)) else {
                return Err(files.invalid(SETTINGS, format!("added_tokens_decoder.{id} is not a token under its id")));
            };
            if !present.contains(&token) {
                token.special |= ROLES.iter().any(|role| spelling(&settings[role]) == Some(&token.content));
                numbered.insert(number, token);
            }
        }
    } else {
        for (content, id) in files.parsed::<BTreeMap<String, u32>>(ADDED_TOKENS)?.unwrap_or_default() {
            if !known.contains(&content) && entries.iter().all(|entry| entry["id"] != id) {
                let is_special = specials.iter().any(|special| special.content == content);
                numbered.insert(id, AddedToken::from(content, is_special));
            }
        }
    }
    known.extend(numbered.values().map(|token| token.content.clone()));
    let unnumbered = specials.into_iter().filter(|token| known.insert(token.content.clone()));
    let numbered = numbered.into_iter().map(|(id, token)| Declared { id: Some(id), token });
    Ok(numbered.chain(unnumbered.map(|token| Declared { id: None, token })).collect())
}

/// Those with a role, and then the listed ones.
fn specials(settings: &Value) -> Vec<AddedToken> {
    let mut entries: Vec<_> = ROLES.iter().map(|role| &settings[role]).collect();
    let keys = settings.as_object().into_iter().flatten();
    entries.extend(keys.filter(|(key, _)| key.ends_with("_token")).map(|(_, entry)| entry));
    for key in ["extra_special_tokens", "additional_special_tokens"] {
        match &settings[key] {
            Value::Array(listed) => entries.extend(listed),
            Value::Object(named) => entries.extend(named.values()),
            _ => {}
        }
    }
    entries.into_iter().filter_map(|entry| token(entry, true)).filter(|token| !token.content.is_empty()).collect()
}

/// From a spelling alone, or an object with flags.
fn token(entry: &Value, is_special: bool) -> Option<AddedToken> {
    let is_special = is_special || entry["special"] == true;
    let token = AddedToken::from(spelling(entry)?, is_special)
        .normalized(entry["normalized"].as_bool().unwrap_or(!is_special))
        .single_word(entry["single_word"] == true)
        .lstrip(entry["lstrip"] == true)
        .rstrip(entry["rstrip"] == true);
    Some(token)
}
