//! Whether a fine-tune can use its base's tokenizer. Saving one again rewrites its file, so it goes by what they do.

use std::collections::HashSet;

use serde_json::Value;

use crate::names::SETTINGS;
use crate::{Error, PromptText, Result, TextEncoder, TokenizerFiles};

/// No version of transformers changes the ids of this text.
const PLAIN: &str = "The naïve Keeper said, \"Good morning!\" and left. Привет, мир";
/// Its classes bring their own rules for spaces, digits and capitals, which it then saves.
const DELICATE: &str = " It's  12345 km,\r\n\n\tisn't  it? eBay 'The' NaOH / cafe\u{301}";

/// Says how `own` differs, if that rules the base's out. Lesser differences get a warning about `name`.
pub(crate) fn difference(own: &TokenizerFiles, base: &TokenizerFiles, name: &str) -> Result<Option<String>> {
    let asks_for_bos = |files: &TokenizerFiles| Ok::<_, Error>(files.json(SETTINGS)?["add_bos_token"] == true);
    if own.tokenizer().text == base.tokenizer().text && asks_for_bos(own)? == asks_for_bos(base)? {
        return Ok(None);
    }
    let (ours, theirs) = rayon::join(|| TextEncoder::new(own), || TextEncoder::new(base));
    let ours = ours?;
    let theirs = theirs?;
    if let Some(difference) = vocabulary_difference(&ours, &theirs) {
        return Ok(Some(difference));
    }
    let (our_merges, their_merges) = rayon::join(|| merges(&ours), || merges(&theirs));
    if our_merges != their_merges {
        return Ok(Some("its merges differ".into()));
    }
    let agree_on = |text: &str| -> Result<bool> {
        let text = PromptText::template(text);
        Ok(ours.encode(&text, false)? == theirs.encode(&text, false)?)
    };
    if !agree_on(PLAIN)? {
        return Ok(Some("it gives plain text other ids".into()));
    }
    let ascii = PromptText::template(String::from_iter('!'..='~'));
    let read_back =
        |encoder: &TextEncoder| Ok::<_, Error>(encoder.inner.decode(&encoder.encode(&ascii, false)?, false).ok());
    if read_back(&ours)?.as_deref().map(str::trim) != read_back(&theirs)?.as_deref().map(str::trim) {
        return Ok(Some("it drops or replaces some characters".into()));
    }
    let after_special = theirs.special_tokens().keys().min().map(|special| format!("{special}Hello {special} there"));
    let normalizer = |encoder: &TextEncoder| serde_json::to_value(encoder.inner.get_normalizer()).ok();
    let has_same_rules = normalizer(&ours) == normalizer(&theirs) && ours.bos() == theirs.bos();
    if !has_same_rules
        || !agree_on(DELICATE)?
        || !agree_on(ascii.as_str())?
        || !agree_on(&after_special.unwrap_or_default())?
    {
        tracing::warn!(
            "the tokenizer of {name} has the base's tokens, with other rules for spaces, digits or the BOS, as saving \
             it with transformers can leave. Using the base's tokenizer"
        );
    }
    Ok(None)
}

fn vocabulary_difference(own: &TextEncoder, base: &TextEncoder) -> Option<String> {
    let ours = own.inner.get_vocab(true);
    let theirs = base.inner.get_vocab(true);
    let added = ours.iter().filter(|&(token, id)| theirs.get(token) != Some(id));
    if let Some((token, id)) = added.min_by_key(|&(_, id)| id) {
        return Some(match base.inner.id_to_token(*id) {
            Some(other) => format!("token {id} is {token:?}, and not {other:?}"),
            None => format!("it adds {token:?} as token {id}"),
        });
    }
    let (token, id) = theirs.iter().filter(|(token, _)| !ours.contains_key(*token)).min_by_key(|&(_, id)| id)?;
    Some(format!("it lacks token {id}, {token:?}"))
}

/// As the library writes them, whichever way the file did. Converters order the merges that make one token differently.
fn merges(encoder: &TextEncoder) -> HashSet<Value> {
    let model = serde_json::to_value(encoder.inner.get_model());
    match model.map(|mut model| model["merges"].take()) {
        Ok(Value::Array(merges)) => merges.into_iter().collect(),
        _ => HashSet::new(),
    }
}
