//! Text to ids, for any model's tokenizer.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;
use tokenizers::{AddedToken, Encoding, ModelWrapper};

use crate::companions::File;
use crate::{Companions, Error, Marked, Result};

/// Stands for a template's special token while users' text is encoded as plain text.
static STAND_IN: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| format!("\u{10fffd}{:032x}", fastrand::u128(..)));

pub struct TextEncoder {
    pub(crate) inner: tokenizers::Tokenizer,
    specials: HashMap<String, u32>,
    spellings: AhoCorasick,
    bos: Option<u32>,
    /// A copy that knows no special tokens, made when a user first spells one.
    plain: OnceLock<tokenizers::Tokenizer>,
}

/// The ids of two texts in a model's own arrangement, such as `[CLS] a [SEP] b [SEP]`.
pub struct Pair {
    pub ids: Vec<u32>,
    pub type_ids: Vec<u32>,
}

impl TextEncoder {
    pub fn new(companions: &Companions) -> Result<Self> {
        let File { path, text } = companions.tokenizer();
        let invalid = |error| Error::invalid(path, error);
        let mut inner = tokenizers::Tokenizer::from_bytes(text).map_err(invalid)?;
        // Leftovers from training must not change the ids.
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        if let ModelWrapper::BPE(bpe) = inner.get_model() {
            let mut bpe = bpe.clone();
            bpe.dropout = None;
            // Every thread would keep up to 80 MB of users' words, for good.
            bpe.resize_cache(0);
            inner.with_model(bpe);
        }

        // Whatever the post-processor puts first is the BOS. What it appends is for training.
        let probe = inner.encode("a", true).map_err(invalid)?;
        let prepended = probe.get_ids().first().copied().filter(|_| probe.get_special_tokens_mask()[0] == 1);
        let is_asked_for = companions.json("tokenizer_config.json")?["add_bos_token"] == true;
        let declared = companions.declared_ids("bos_token", &inner)?.first().copied().filter(|_| is_asked_for);
        Self::around(inner, prepended.or(declared))
    }

    pub(crate) fn around(inner: tokenizers::Tokenizer, bos: Option<u32>) -> Result<Self> {
        let added = inner.get_added_tokens_decoder().into_iter();
        let specials: HashMap<_, _> =
            added.filter(|(_, token)| token.special).map(|(id, token)| (token.content, id)).collect();
        let spellings = AhoCorasick::new(specials.keys()).map_err(failed)?;
        Ok(Self { inner, specials, spellings, bos, plain: OnceLock::new() })
    }

    /// With `add_bos`, the ids start with exactly one BOS, if the model has one.
    pub fn encode(&self, text: &Marked, add_bos: bool) -> Result<Vec<u32>> {
        let ids = match self.special_spans(text.as_str()).any(|span| text.touches_literal(&span)) {
            true => self.encode_around_literals(text)?,
            false => self.inner.encode_fast(text.as_str(), false).map_err(failed)?.get_ids().into(),
        };
        let bos = self.bos.filter(|_| add_bos);
        Ok(bos.into_iter().chain(ids.into_iter().skip_while(|&id| Some(id) == bos)).collect())
    }

    /// Where each token starts, in bytes. Tokens that split a character all start where it does.
    pub fn token_starts(&self, text: &str) -> Result<Vec<usize>> {
        let encoding = self.inner.encode(text, false).map_err(failed)?;
        Ok(encoding.get_offsets().iter().map(|&(start, _)| text.floor_char_boundary(start)).collect())
    }

    /// Adds the tokens that the model puts around one text, or two.
    pub fn arrange(&self, first: &[u32], second: Option<&[u32]>) -> Result<Pair> {
        let encoding = |ids: &[u32], type_id| {
            Encoding::from_tokens(
                ids.iter().map(|&id| tokenizers::Token::new(id, String::new(), (0, 0))).collect(),
                type_id,
            )
        };
        let pair =
            self.inner.post_process(encoding(first, 0), second.map(|ids| encoding(ids, 1)), true).map_err(failed)?;
        Ok(Pair { ids: pair.get_ids().into(), type_ids: pair.get_type_ids().into() })
    }

    /// Everywhere that a special token is spelled, overlaps included.
    pub fn special_spans(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        self.spellings.find_overlapping_iter(text).map(|found| found.range())
    }

    /// Ids, by spelling.
    pub fn special_tokens(&self) -> &HashMap<String, u32> {
        &self.specials
    }

    pub fn vocabulary_size(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// Still encodes the text whole, so that nothing else about its ids changes.
    fn encode_around_literals(&self, marked: &Marked) -> Result<Vec<u32>> {
        let (text, mut rewritten, mut specials, mut copied) = (marked.as_str(), String::new(), Vec::new(), 0);
        let whole = self.inner.encode(text, false).map_err(failed)?;
        for (&id, &(start, end)) in whole.get_ids().iter().zip(whole.get_offsets()) {
            // A token's span may take in the spaces beside it.
            let Some(span) = text.get(start..end).filter(|span| self.specials.get(span.trim()) == Some(&id)) else {
                continue;
            };
            let first = end - span.trim_start().len();
            if !marked.touches_literal(&(first..first + span.trim().len())) {
                rewritten.extend([&text[copied..start.max(copied)], &STAND_IN]);
                specials.push(id);
                copied = end;
            }
        }
        let plain = self.plain.get_or_init(|| {
            let mut plain = self.inner.clone();
            plain.set_encode_special_tokens(true);
            // This fails only for a token that is empty.
            let _ = plain.add_tokens([AddedToken::from(&**STAND_IN, false).normalized(false)]);
            plain
        });
        let (ids, stand_in) =
            (plain.encode_fast(rewritten + &text[copied..], false).map_err(failed)?, plain.token_to_id(&STAND_IN));
        let mut specials = specials.into_iter();
        Ok(ids
            .get_ids()
            .iter()
            .filter_map(|&id| if Some(id) == stand_in { specials.next() } else { Some(id) })
            .collect())
    }
}

pub(crate) fn failed(cause: impl ToString) -> Error {
    Error::Tokenize(cause.to_string())
}
