//! The bytes of every token, so that decoding a reply is a matter of appending.

use std::collections::HashMap;

use tokenizers::{DecoderWrapper, Tokenizer};

/// Far beyond any real vocabulary. A stray id must not size the table.
const MAX_ID: u32 = 1 << 22;

/// Indexed by id, with `None` for ids that the tokenizer lacks.
pub(crate) fn table(tokenizer: &Tokenizer) -> Result<Vec<Option<Box<[u8]>>>, String> {
    let decoders = match tokenizer.get_decoder() {
        Some(DecoderWrapper::Sequence(sequence)) => sequence.get_decoders(),
        Some(decoder) => std::slice::from_ref(decoder),
        None => &[],
    };
    let byte_level = decoders.iter().any(|decoder| matches!(decoder, DecoderWrapper::ByteLevel(_)));
    let spaced =
        |decoder: &DecoderWrapper| matches!(decoder, DecoderWrapper::Metaspace(_) | DecoderWrapper::Replace(_));
    if !byte_level && !decoders.iter().any(spaced) {
        return Err("its decoder is neither byte-level nor SentencePiece's".into());
    }

    let alphabet = byte_alphabet();
    let added = tokenizer.get_added_tokens_decoder();
    let mut table = Vec::new();
    for (spelling, id) in tokenizer.get_vocab(true) {
        if id > MAX_ID {
            return Err(format!("token id {id} is too large"));
        }
        let bytes = if added.contains_key(&id) {
            None
        } else if byte_level {
            spelling.chars().map(|letter| alphabet.get(&letter).copied()).collect()
        } else {
            Some(sentencepiece_bytes(&spelling))
        };
        table.resize(table.len().max(id as usize + 1), None);
        table[id as usize] = Some(bytes.unwrap_or_else(|| spelling.into_bytes()).into());
    }
    Ok(table)
}

/// GPT-2 spells printable bytes as themselves, and the others as U+0100 onwards.
pub(crate) fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

fn sentencepiece_bytes(spelling: &str) -> Vec<u8> {
    let digits = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => spelling.replace('▁', " ").into_bytes(),
    }
}
