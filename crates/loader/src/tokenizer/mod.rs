//! A language model's tokenizer: ids back to text, and the ids that end a reply.

mod added_tokens;
pub(crate) mod comparison;
pub(crate) mod encoder;
pub(crate) mod files;
mod llama;
mod long_text;
mod pieces;
pub(crate) mod prompt_text;
mod resolution;
pub(crate) mod split_pattern;
mod tekken;
mod tekken_template;
mod vocab_files;

use std::collections::BTreeSet;
use std::ops::Deref;

use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use self::encoder::failed;
use crate::{Error, Result, TextEncoder, TokenizerFiles};

pub struct Tokenizer {
    encoder: TextEncoder,
    pieces: Vec<Option<Box<[u8]>>>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    pub fn new(tokenizer_files: &TokenizerFiles) -> Result<Self> {
        let encoder = TextEncoder::new(tokenizer_files)?;
        let end_tokens = end_tokens(&encoder, tokenizer_files)?;
        let pieces = pieces::table(&encoder.inner)
            .map_err(|problem| Error::invalid(&tokenizer_files.tokenizer().path, problem))?;
        Ok(Self { encoder, pieces, end_tokens })
    }

    /// For a model that has none: a token for each byte, and the other ids spell a space and their own number.
    pub fn placeholder(vocabulary: usize) -> Result<Self> {
        let bytes = pieces::byte_alphabet().into_iter().map(|(letter, byte)| (letter.to_string(), u32::from(byte)));
        let spellings: Vocab = bytes.chain((256..vocabulary as u32).map(|id| (format!("Ġ{id}"), id))).collect();
        let model = BPE::builder().vocab_and_merges(spellings, Vec::new()).ignore_merges(true).build();
        let mut inner = tokenizers::Tokenizer::new(model.map_err(failed)?);
        let byte_level = ByteLevel::new(false, false, true);
        inner.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
        let pieces = pieces::table(&inner).map_err(failed)?;
        Ok(Self { encoder: TextEncoder::around(inner, None)?, pieces, end_tokens: Vec::new() })
    }

    pub fn into_encoder(self) -> TextEncoder {
        self.encoder
    }

    /// Spells special tokens out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.encoder.inner.decode(ids, false).map_err(failed)
    }

    /// The bytes that a token stands for in running text, which need not be whole characters.
    pub fn piece(&self, id: u32) -> Option<&[u8]> {
        self.pieces.get(id as usize)?.as_deref()
    }

    /// The first id that `other` spells otherwise or lacks. Tokens that were added to this vocabulary do not count.
    pub fn first_difference(&self, other: &Self) -> Option<u32> {
        let added = self.encoder.inner.get_added_tokens_decoder();
        let mut own = (0..self.pieces.len() as u32).filter(|&id| self.piece(id).is_some() && !added.contains_key(&id));
        own.find(|&id| self.piece(id) != other.piece(id))
    }

    /// The ids that end a reply, by the config, the generation config or the tokenizer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Those of another model that has this tokenizer.
    pub fn end_tokens_of(&self, tokenizer_files: &TokenizerFiles) -> Result<Vec<u32>> {
        end_tokens(&self.encoder, tokenizer_files)
    }
}

fn end_tokens(encoder: &TextEncoder, tokenizer_files: &TokenizerFiles) -> Result<Vec<u32>> {
    let mut ids = BTreeSet::from_iter(tokenizer_files.declared_ids("eos_token", &encoder.inner)?);
    if ids.is_empty() {
        // Mistral's own repos may declare none.
        ids.extend(encoder.inner.token_to_id("</s>"));
    }
    Ok(ids.into_iter().collect())
}

impl Deref for Tokenizer {
    type Target = TextEncoder;

    fn deref(&self) -> &TextEncoder {
        &self.encoder
    }
}
