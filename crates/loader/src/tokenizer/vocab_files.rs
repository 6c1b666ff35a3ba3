//! The tokenizer files from before `tokenizer.json`, which many classifiers still have alone.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::added_tokens::special_token;
use super::files::File;
use crate::text::{read_json, read_text};
use crate::{Error, Result, Source};

/// Gives the equivalent `tokenizer.json`. `settings` is `tokenizer_config.json`.
pub(crate) fn convert(source: &Source, settings: &Value) -> Result<Option<File>> {
    if let Some(path) = source.fetch_inherited("vocab.txt")? {
        let ids = read_text(&path)?.lines().map(String::from).zip(0..).collect();
        let tokenizer = word_piece(&ids, settings).ok_or_else(|| Error::invalid(&path, "it lacks [CLS] or [SEP]"))?;
        return Ok(Some(File { text: crate::canonical_json(tokenizer), path }));
    }
    let (Some(path), Some(merges)) = (source.fetch_inherited("vocab.json")?, source.fetch_inherited("merges.txt")?)
    else {
        return Ok(None);
    };
    Ok(Some(File { text: crate::canonical_json(byte_pairs(&read_json(&path)?, &read_text(&merges)?)), path }))
}

fn specials(ids: &HashMap<String, usize>, spellings: &[&str]) -> Vec<Value> {
    spellings.iter().filter_map(|&spelling| Some(special_token(*ids.get(spelling)?, spelling))).collect()
}

/// BERT's.
fn word_piece(ids: &HashMap<String, usize>, settings: &Value) -> Option<Value> {
    Some(json!({
        "version": "1.0",
        "added_tokens": specials(ids, &["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "strip_accents": settings["strip_accents"],
            "handle_chinese_chars": settings["tokenize_chinese_chars"] != false, "lowercase": settings["do_lower_case"] != false,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", ids.get("[CLS]")?], "sep": ["[SEP]", ids.get("[SEP]")?] },
        "model": { "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": ids },
    }))
}

/// GPT-2's, or RoBERTa's if it has `<s>` and `</s>`.
fn byte_pairs(ids: &HashMap<String, usize>, merges: &str) -> Value {
    let merges: Vec<_> =
        merges.lines().filter(|line| !line.starts_with("#version")).filter_map(|line| line.split_once(' ')).collect();
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    let roberta = |(cls, sep)| json!({ "type": "RobertaProcessing", "cls": ["<s>", cls], "sep": ["</s>", sep], "trim_offsets": false, "add_prefix_space": false });
    json!({
        "version": "1.0",
        "added_tokens": specials(ids, &["<|endoftext|>", "<s>", "<pad>", "</s>", "<unk>", "<mask>"]),
        "pre_tokenizer": byte_level,
        "post_processor": ids.get("<s>").zip(ids.get("</s>")).map(roberta),
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": ids, "merges": merges },
    })
}
