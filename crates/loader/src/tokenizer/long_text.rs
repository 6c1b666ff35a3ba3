//! Tokenizes a long text in overlapping windows, since `tokenizers` takes up to 300 times a text's size in memory.
//!
//! A window can be wrong near its ends, so two are joined only where they agree. The ids are those of the whole text,
//! unless a split depends on what comes nearly a window later, as in 60 KB of spaces between newlines.

use std::ops::{ControlFlow, Range};

use parking_lot::Mutex;
use tokenizers::{Result, Tokenizer};

pub(crate) const WINDOW_BYTES: usize = 64 << 10;
/// A window that has no seam doubles, up to this many times its usual size.
const MAX_WIDENING: usize = 8;
/// Tokens this close to a window's end may change with what follows.
const UNSETTLED_TOKENS: usize = 64;
/// How many tokens the next window has to get in step, at least.
const RUN_UP_TOKENS: usize = 16;
/// How many tokens two windows must share to be joined inside a word.
const SHARED_TOKENS: usize = 8;

/// Wider windows take turns, so that their memory does not add up.
static WIDE_WINDOW: Mutex<()> = Mutex::new(());

#[derive(PartialEq)]
pub(crate) struct Token {
    pub id: u32,
    /// In bytes of the whole text.
    pub span: Range<usize>,
}

pub(crate) fn for_each_token(
    tokenizer: &Tokenizer,
    text: &str,
    visit: impl FnMut(&Token) -> ControlFlow<()>,
) -> Result<()> {
    Windows { tokenizer, text, bytes: WINDOW_BYTES }.for_each_token(visit)
}

struct Windows<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a str,
    bytes: usize,
}

struct Window {
    span: Range<usize>,
    lead: &'static str,
    tokens: Vec<Token>,
    /// The indices of the tokens that start a word, as the pre-tokenizer splits them.
    word_starts: Vec<usize>,
    /// The tokens before this one belong to the previous window.
    first: usize,
}

/// The index of the first token that the next window gives.
#[derive(Clone, Copy)]
enum Seam {
    WordStart(usize),
    /// BPE allows it: ids are a word's encoding if each adjacent pair of them is one.
    InsideWord(usize),
}

impl Windows<'_> {
    fn for_each_token(&self, mut visit: impl FnMut(&Token) -> ControlFlow<()>) -> Result<()> {
        let mut window = self.window(0, self.bytes, "")?;
        let mut widening = 1;
        while window.span.end < self.text.len() {
            let Some((end, next)) = self.successor(&window)? else {
                if widening == MAX_WIDENING {
                    let kibibytes = MAX_WIDENING * self.bytes / 1024;
                    return Err(format!("it has a stretch of over {kibibytes} KiB that cannot be split").into());
                }
                widening *= 2;
                let _turn = WIDE_WINDOW.lock();
                let wider = self.window(window.span.start, widening * self.bytes, window.lead)?;
                window = Window { first: window.first, ..wider };
                continue;
            };
            if window.tokens[window.first..end].iter().try_for_each(&mut visit).is_break() {
                return Ok(());
            }
            window = next;
            widening = 1;
        }
        let _ = window.tokens.iter().skip(window.first).try_for_each(visit);
        Ok(())
    }

    /// The index at which `window` hands over, and the window that takes over there.
    fn successor(&self, window: &Window) -> Result<Option<(usize, Window)>> {
        let Some(seam) = self.seam(window) else { return Ok(None) };
        let (Seam::WordStart(end) | Seam::InsideWord(end)) = seam;
        // Digits are grouped from the start of their word.
        let latest = end - SHARED_TOKENS - RUN_UP_TOKENS;
        let word_start = window.word_starts.iter().find(|index| (latest - RUN_UP_TOKENS..=latest).contains(index));
        let start = window.tokens[*word_start.unwrap_or(&latest)].span.start;
        // SentencePiece puts a space before a text, which shifts a run of one letter. A newline takes that space.
        for lead in ["", "\n"] {
            let next = self.window(start, self.bytes, lead)?;
            let first = match seam {
                Seam::WordStart(_) => {
                    next.word_starts.iter().copied().find(|&at| next.tokens[at] == window.tokens[end])
                }
                Seam::InsideWord(_) => {
                    let shared = &window.tokens[end - SHARED_TOKENS..end];
                    next.tokens.windows(SHARED_TOKENS).position(|run| run == shared).map(|at| at + SHARED_TOKENS)
                }
            };
            if let Some(first) = first.filter(|_| next.span.start > window.span.start) {
                return Ok(Some((end, Window { first, ..next })));
            }
        }
        Ok(None)
    }

    fn seam(&self, window: &Window) -> Option<Seam> {
        let Window { tokens, word_starts, .. } = window;
        let allowed = window.first + SHARED_TOKENS + 2 * RUN_UP_TOKENS..tokens.len().saturating_sub(UNSETTLED_TOKENS);
        if allowed.is_empty() {
            return None;
        }
        // Whether the last word starts where it seems to may depend on what follows.
        if let Some(&start) = word_starts.iter().rev().skip(1).find(|start| allowed.contains(start)) {
            return Some(Seam::WordStart(start));
        }
        let next_word = word_starts.iter().copied().find(|&start| start >= allowed.start).unwrap_or(tokens.len());
        // A vocabulary that lacks a byte drops it, and the spans in the rest of its word then fall short of their text.
        let word_end = tokens.get(next_word).map_or(window.span.end, |token| token.span.start);
        let spans_are_true = matches!(self.text.get(tokens[next_word - 1].span.end..word_end), Some("" | " "));
        spans_are_true.then_some(Seam::InsideWord(next_word.min(allowed.end)))
    }

    fn window(&self, start: usize, bytes: usize, lead: &'static str) -> Result<Window> {
        let start = self.text.floor_char_boundary(start);
        let end = self.text.floor_char_boundary(start + bytes);
        let encoding = self.tokenizer.encode([lead, &self.text[start..end]].concat(), false)?;
        let place = |offset: usize| start + offset.saturating_sub(lead.len());
        let token = |(&id, &(from, to)): (&u32, &(usize, usize))| Token { id, span: place(from)..place(to) };
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect();
        let words = encoding.get_word_ids();
        let word_starts = (1..words.len()).filter(|&index| words[index] != words[index - 1]).collect();
        Ok(Window { span: start..end, lead, tokens, word_starts, first: 0 })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const PIECES: [&str; 13] = ["\u{4}", "a", "a", "b", "A", "1", "2", " ", " ", "\n", "é", "你", "<s>"];

    /// Words of any length up to 400 bytes, and now and then a run of one letter that is longer than a window.
    fn text(rng: &mut fastrand::Rng) -> String {
        let mut text = String::new();
        while text.len() < 20_000 {
            let piece = PIECES[rng.usize(..PIECES.len())];
            let count = match rng.u32(..2000) {
                0 if ["a", "1"].contains(&piece) => 3000,
                0..40 => rng.usize(..130),
                _ => 1,
            };
            text += &piece.repeat(count);
        }
        text
    }

    /// With every merge of up to four of `letters`.
    fn bpe(letters: &[&str], others: Vec<String>) -> Value {
        let join = |parts: &[String]| -> Vec<[String; 2]> {
            parts.iter().flat_map(|left| parts.iter().map(move |right| [left.clone(), right.clone()])).collect()
        };
        let letters: Vec<String> = letters.iter().map(|&letter| letter.into()).collect();
        let mut merges = join(&letters);
        merges.extend(join(&merges.iter().map(|pair| pair.concat()).collect::<Vec<_>>()));
        let spellings = letters.into_iter().chain(others).chain(merges.iter().map(|pair| pair.concat()));
        let unique = std::collections::BTreeSet::from_iter(spellings);
        let vocab: serde_json::Map<_, _> = unique.into_iter().zip(0..).map(|(token, id)| (token, json!(id))).collect();
        json!({ "type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true })
    }

    fn tokenizers() -> Vec<Tokenizer> {
        let pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        let split =
            json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
        let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
        // It lacks a byte, as SmolLM2's does.
        let alphabet = crate::tokenizer::pieces::byte_alphabet().into_iter().filter(|&(_, byte)| byte != 4);
        let alphabet = alphabet.map(|(letter, _)| letter.into()).collect();
        let fallbacks = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
        let descriptions = [
            json!({
                "pre_tokenizer": { "type": "Sequence", "pretokenizers": [split, bytes] }, "post_processor": bytes,
                "model": bpe(&["a", "b", "1", "Ġ", "Ċ"], alphabet),
            }),
            json!({
                "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false },
                "model": bpe(&["a", "b", "1", "▁"], fallbacks),
            }),
            json!({
                "pre_tokenizer": { "type": "BertPreTokenizer" },
                "model": {
                    "type": "WordPiece", "unk_token": "?", "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100, "vocab": { "?": 0, "a": 1, "##a": 2, "b": 3, "##b": 4, "##1": 5 },
                },
            }),
        ];
        let build = |description: &Value| {
            let mut tokenizer = Tokenizer::from_bytes(description.to_string()).unwrap();
            tokenizer.add_special_tokens([tokenizers::AddedToken::from("<s>", true)]).unwrap();
            tokenizer
        };
        descriptions.iter().map(build).collect()
    }

    fn windowed(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        Windows { tokenizer, text, bytes: 2000 }.for_each_token(|token| {
            ids.push(token.id);
            ControlFlow::Continue(())
        })?;
        Ok(ids)
    }

    #[test]
    fn windows_give_the_ids_of_the_whole_text() {
        for (kind, tokenizer) in tokenizers().iter().enumerate() {
            for seed in 0..12 {
                let text = text(&mut fastrand::Rng::with_seed(seed));
                let whole = tokenizer.encode(&*text, false).unwrap();
                assert!(windowed(tokenizer, &text).unwrap() == whole.get_ids(), "tokenizer {kind}, seed {seed}");
            }
        }
    }

    #[test]
    fn a_word_with_a_dropped_byte_is_taken_whole_or_refused() {
        let tokenizer = &tokenizers()[0];
        for text in [format!("\u{4}{}", "~^".repeat(3000)), "\u{4}~".repeat(3000), "\u{4}~^~ b".repeat(9000)] {
            assert!(windowed(tokenizer, &text).unwrap() == tokenizer.encode(&*text, false).unwrap().get_ids());
        }
        let refusal = windowed(tokenizer, &format!("\u{4}{}", "~^".repeat(9000))).unwrap_err();
        assert!(refusal.to_string().contains("cannot be split"), "{refusal}");
    }

    #[test]
    fn a_run_of_one_character_needs_no_wider_window() {
        for tokenizer in &tokenizers()[..2] {
            for piece in &PIECES[1..] {
                let text = format!("b{}", piece.repeat(9000));
                let windows = Windows { tokenizer, text: &text, bytes: 2000 };
                assert!(windows.successor(&windows.window(0, 2000, "").unwrap()).unwrap().is_some(), "{piece:?}");
            }
        }
    }
}
