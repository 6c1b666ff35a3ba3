//! Text to ids, for any model's tokenizer.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;
use tokenizers::{AddedToken, Encoding, ModelWrapper};

use super::files::File;
use super::long_text::{WINDOW_BYTES, for_each_token};
use crate::{Error, PromptText, Result, TokenizerFiles};

/// Stands for a template's special token while users' text is encoded as plain text.
static STAND_IN: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| format!("\u{10fffd}{:032x}", fastrand::u128(..)));

/// Tokens this near to where a text was cut may differ from those of the whole.
const CUT_MARGIN_TOKENS: usize = 64;

pub struct TextEncoder {
    pub(crate) inner: tokenizers::Tokenizer,
    specials: HashMap<String, u32>,
    spellings: AhoCorasick,
    bos: Option<u32>,
    appended: Vec<u32>,
    /// A copy that knows no special tokens, made when a user first spells one.
    plain: OnceLock<tokenizers::Tokenizer>,
}

/// The ids of two texts in a model's own arrangement, such as `[CLS] a [SEP] b [SEP]`.
pub struct Pair {
    pub ids: Vec<u32>,
    pub type_ids: Vec<u32>,
}

impl TextEncoder {
    pub fn new(tokenizer_files: &TokenizerFiles) -> Result<Self> {
        let File { path, text } = tokenizer_files.tokenizer();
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

        // Whatever the post-processor puts first is the BOS.
        let probe = inner.encode("a", true).map_err(invalid)?;
        let prepended = probe.get_ids().first().copied().filter(|_| probe.get_special_tokens_mask()[0] == 1);
        let is_asked_for = tokenizer_files.json("tokenizer_config.json")?["add_bos_token"] == true;
        let declared = tokenizer_files.declared_ids("bos_token", &inner)?.first().copied().filter(|_| is_asked_for);
        let text_end = probe.get_special_tokens_mask().iter().rposition(|&is_added| is_added == 0);
        let appended = text_end.map(|last| probe.get_ids()[last + 1..].into()).unwrap_or_default();
        Ok(Self { appended, ..Self::around(inner, prepended.or(declared))? })
    }

    pub(crate) fn around(inner: tokenizers::Tokenizer, bos: Option<u32>) -> Result<Self> {
        let added = inner.get_added_tokens_decoder().into_iter();
        let specials: HashMap<_, _> =
            added.filter(|(_, token)| token.special).map(|(id, token)| (token.content, id)).collect();
        let spellings = AhoCorasick::new(specials.keys()).map_err(failed)?;
        Ok(Self { inner, specials, spellings, bos, appended: Vec::new(), plain: OnceLock::new() })
    }

    /// With `add_bos`, the ids start with exactly one BOS, if the model has one.
    pub fn encode(&self, text: &PromptText, add_bos: bool) -> Result<Vec<u32>> {
        Ok(self.encode_at_most(text, add_bos, usize::MAX)?.expect("no text has that many tokens"))
    }

    /// `None` if there are more than `limit` ids. The rest of a long text is then not looked at.
    pub fn encode_at_most(&self, text: &PromptText, add_bos: bool, limit: usize) -> Result<Option<Vec<u32>>> {
        let bos = self.bos.filter(|_| add_bos);
        let mut ids = Vec::from_iter(bos);
        let mut push = |id| {
            let repeats_bos = ids.len() == 1 && Some(id) == bos;
            if !repeats_bos {
                ids.push(id);
            }
            if ids.len() > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        if self.special_spans(text.as_str()).any(|span| text.touches_literal(&span)) {
            // The text is still encoded whole, so that nothing else about its ids changes.
            let Some((rewritten, specials)) = self.with_stand_ins(text, limit)? else { return Ok(None) };
            let stand_in = self.plain().token_to_id(&STAND_IN);
            let mut specials = specials.into_iter();
            for_each_id(self.plain(), &rewritten, |id| {
                let id = if Some(id) == stand_in { specials.next() } else { Some(id) };
                id.map_or(ControlFlow::Continue(()), &mut push)
            })?;
        } else {
            for_each_id(&self.inner, text.as_str(), push)?;
        }
        Ok(Some(ids).filter(|ids| ids.len() <= limit))
    }

    /// Where each token starts, in bytes. Tokens that split a character all start where it does.
    pub fn token_starts(&self, text: &str) -> Result<Vec<usize>> {
        let mut starts = Vec::new();
        for_each_token(&self.inner, text, |token| {
            starts.push(text.floor_char_boundary(token.span.start));
            ControlFlow::Continue(())
        })
        .map_err(failed)?;
        Ok(starts)
    }

    /// A start of `text` that has its first `tokens` tokens. For a caller that keeps no more than those.
    pub fn start_holding<'t>(&self, text: &'t str, tokens: usize) -> Result<&'t str> {
        self.part_holding(text, tokens, |bytes| &text[..text.floor_char_boundary(bytes)])
    }

    /// An end of `text` that has its last `tokens` tokens.
    pub fn end_holding<'t>(&self, text: &'t str, tokens: usize) -> Result<&'t str> {
        self.part_holding(text, tokens, |bytes| &text[text.ceil_char_boundary(text.len() - bytes)..])
    }

    /// The end of `text` that its last `tokens` tokens spell.
    pub fn last_tokens<'t>(&self, text: &'t str, tokens: usize) -> Result<&'t str> {
        let end = self.end_holding(text, tokens)?;
        let starts = self.token_starts(end)?;
        let first = starts.len().saturating_sub(tokens);
        Ok(&end[if first == 0 { 0 } else { starts.get(first).copied().unwrap_or(end.len()) }..])
    }

    fn part_holding<'t>(&self, text: &'t str, tokens: usize, part: impl Fn(usize) -> &'t str) -> Result<&'t str> {
        let enough = tokens.saturating_add(CUT_MARGIN_TOKENS);
        let mut bytes = WINDOW_BYTES;
        while bytes < text.len() {
            if self.encode_at_most(&PromptText::template(part(bytes)), false, enough)?.is_none() {
                return Ok(part(bytes));
            }
            bytes *= 2;
        }
        Ok(text)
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

    /// What the post-processor puts after a text. A prompt goes without it, and a classifier was trained with it.
    pub fn appended(&self) -> &[u32] {
        &self.appended
    }

    /// The text with [`STAND_IN`] for each of its template's special tokens, and their ids. `None` if it plainly has
    /// more than `limit` tokens.
    fn with_stand_ins(&self, prompt: &PromptText, limit: usize) -> Result<Option<(String, Vec<u32>)>> {
        let text = prompt.as_str();
        let mut rewritten = String::new();
        let mut specials = Vec::new();
        let mut copied = 0;
        // A spelling that stays text may merge with its neighbours, so this count is only near the final one.
        let mut tokens_left = limit.saturating_mul(2).saturating_add(CUT_MARGIN_TOKENS);
        for_each_token(&self.inner, text, |token| {
            // A token's span may take in the spaces beside it.
            let spelling = text.get(token.span.clone()).unwrap_or_default();
            let first = token.span.end - spelling.trim_start().len();
            let is_special = self.specials.get(spelling.trim()) == Some(&token.id);
            if is_special && !prompt.touches_literal(&(first..first + spelling.trim().len())) {
                rewritten.extend([&text[copied..token.span.start.max(copied)], &STAND_IN]);
                specials.push(token.id);
                copied = token.span.end;
            }
            tokens_left -= 1;
            if tokens_left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
        .map_err(failed)?;
        Ok((tokens_left > 0).then(|| (rewritten + &text[copied..], specials)))
    }

    fn plain(&self) -> &tokenizers::Tokenizer {
        self.plain.get_or_init(|| {
            let mut plain = self.inner.clone();
            plain.set_encode_special_tokens(true);
            // This fails only for a token that is empty.
            let _ = plain.add_tokens([AddedToken::from(&**STAND_IN, false).normalized(false)]);
            plain
        })
    }
}

fn for_each_id(
    tokenizer: &tokenizers::Tokenizer,
    text: &str,
    mut visit: impl FnMut(u32) -> ControlFlow<()>,
) -> Result<()> {
    if text.len() > WINDOW_BYTES {
        return for_each_token(tokenizer, text, |token| visit(token.id)).map_err(failed);
    }
    // One window needs no offsets.
    let _ = tokenizer.encode_fast(text, false).map_err(failed)?.get_ids().iter().copied().try_for_each(visit);
    Ok(())
}

pub(crate) fn failed(cause: impl ToString) -> Error {
    Error::Tokenize(cause.to_string())
}
