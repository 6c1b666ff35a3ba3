//! Fits a conversation into a budget of tokens.
//!
//! Pieces may tokenize differently when joined, so their own counts only suggest where to cut. What decides is
//! the count of the whole.

use std::cmp::Reverse;

use mkml_loader::{PromptText, TextEncoder};

use crate::formatter::{render, shows_user_name};
use crate::{Conversation, Formatter, Invalid, Message, Note, Result, Speaker, TokenCounts};

/// Text beyond this many bytes for each token of the budget is not looked at. Only an unknown word's token is longer.
const LONGEST_TOKEN_BYTES: usize = 256;
/// Twice the largest body. Templates can make any length of a short one.
const MAX_PROMPT_BYTES: usize = 8 << 20;
/// Stable truncation drops this share of the budget at a time. The window is then about 85% full on average.
const STABLE_STEP: f64 = 0.3;

pub struct Prompt {
    pub text: PromptText,
    pub ids: Vec<u32>,
}

pub struct Assembly<'a> {
    pub conversation: &'a Conversation,
    /// The conversation's, or none.
    pub notes: &'a [Note],
    pub formatter: &'a Formatter,
    pub encoder: &'a TextEncoder,
    pub counts: &'a TokenCounts,
    pub budget: usize,
    /// The setting that gave the budget, for errors.
    pub budget_field: &'a str,
}

/// A template, and the users' text that goes in it.
#[derive(Clone, Copy)]
struct Piece<'a> {
    template: &'a str,
    text: &'a str,
    /// Who speaks in the user's place, in a turn of neither the bot's nor the user's.
    third_party: Option<&'a str>,
}

impl<'a> Piece<'a> {
    fn new(template: &'a str, text: &'a str) -> Self {
        Self { template, text, third_party: None }
    }
}

impl Assembly<'_> {
    pub fn prompt(&self) -> Result<Prompt> {
        self.conversation.check_sizes()?;
        let Formatter { truncate_by_message, stable_truncation, .. } = self.formatter;
        let pieces: Vec<_> = self.history().collect();
        let memory = self.memory()?;
        let attempt = |cut: Option<Piece>, whole: &[Piece]| {
            self.within(self.budget, self.arranged(memory, cut.into_iter().chain(whole.iter().copied())))
        };
        let newest = |count: usize| &pieces[pieces.len() - count..];
        let too_small = || {
            let notes = if self.notes.is_empty() { "" } else { ", the notes" };
            let problem = format!(
                "leaves {} tokens, too few for the templates, the memory{notes} and the newest message",
                self.budget
            );
            Invalid::new(self.budget_field, problem)
        };

        let guess = self.guess_kept(memory, &pieces)?;
        let (kept, whole) =
            greatest(pieces.len(), guess, |count| attempt(None, newest(count)))?.ok_or_else(too_small)?;
        if kept == pieces.len() {
            return Ok(whole);
        }
        if kept > 0 && *stable_truncation {
            let stable = attempt(None, newest(self.stable_count(&pieces, kept)?))?;
            return Ok(stable.unwrap_or(whole));
        } else if kept > 0 && *truncate_by_message {
            return Ok(whole);
        }

        let oldest = pieces[pieces.len() - kept - 1];
        let text = oldest.text;
        let text = &text[text.ceil_char_boundary(text.len().saturating_sub(self.most_bytes()))..];
        let text = self.encoder.end_holding(text, self.budget)?;
        let starts = self.encoder.token_starts(text)?;
        let guess = (self.budget - whole.ids.len()).saturating_sub(self.count(Piece { text: "", ..oldest })? + 1);
        let longest_end = |starts: &[usize], guess: usize| {
            greatest(starts.len(), guess, |extra| match starts.iter().nth_back(extra) {
                Some(&start) => attempt(Some(Piece { text: &text[start..], ..oldest }), newest(kept)),
                None => Ok(None),
            })
        };
        if let Some((_, prompt)) = longest_end(&starts, guess)? {
            return Ok(prompt);
        } else if kept > 0 || self.conversation.chat_history.is_empty() {
            return Ok(whole);
        }
        // WordPiece makes one token of a word of any length, and none of spaces, so the cut may be inside either.
        let characters: Vec<_> = text.char_indices().map(|(start, _)| start).collect();
        let (_, prompt) = longest_end(&characters, 0)?.ok_or_else(too_small)?;
        Ok(prompt)
    }

    /// Whether a [`prompt`](Self::prompt) has lost any of the conversation.
    pub fn is_truncated(&self, prompt: &Prompt) -> bool {
        let memory = Piece::new(&self.formatter.memory_template, &self.conversation.memory);
        let pieces = self.arranged(memory, self.history());
        // A template may repeat a text, so one that is plainly too long is not rendered.
        pieces.iter().any(|Piece { template, text, .. }| !template.is_empty() && text.len() > self.most_bytes())
            || self.rendered(pieces).is_none_or(|whole| whole.as_str() != prompt.text.as_str())
    }

    /// The whole prompt, with each note at its depth in what is kept of the history.
    fn arranged<'p>(&'p self, memory: Piece<'p>, history: impl Iterator<Item = Piece<'p>>) -> Vec<Piece<'p>> {
        let history = Vec::from_iter(history);
        // The conversation's `prompt` is no message, and stays before the notes.
        let messages = history.len().min(self.messages().count());
        let notes =
            self.notes().map(|(depth, piece)| (history.len() - depth.min(messages), false, Reverse(depth), piece));
        let history = history.iter().enumerate().map(|(place, &piece)| (place, true, Reverse(0), piece));
        let mut placed = Vec::from_iter(history.chain(notes));
        placed.sort_by_key(|&(place, is_history, depth, _)| (place, is_history, depth));
        let response = Piece::new(&self.formatter.response_template, "");
        [memory].into_iter().chain(placed.into_iter().map(|(.., piece)| piece)).chain([response]).collect()
    }

    /// Each with its depth. A blank one adds nothing.
    fn notes(&self) -> impl Iterator<Item = (usize, Piece<'_>)> {
        let notes = self.notes.iter().filter(|note| !note.text.trim().is_empty());
        notes.map(|note| (note.depth, Piece::new(&self.formatter.note_template, &note.text)))
    }

    /// The prompt and the messages, oldest first.
    fn history(&self) -> impl Iterator<Item = Piece<'_>> {
        let prompt = Piece::new(&self.formatter.prompt_template, &self.conversation.prompt);
        Some(prompt).filter(|piece| !piece.template.is_empty()).into_iter().chain(self.messages())
    }

    fn messages(&self) -> impl Iterator<Item = Piece<'_>> {
        let Formatter { bot_template, user_template, .. } = self.formatter;
        let chat_history = &self.conversation.chat_history;
        let messages = chat_history.iter().map(|Message { sender, message }| match self.conversation.speaker(sender) {
            Speaker::Bot => Piece::new(bot_template, message),
            Speaker::User => Piece::new(user_template, message),
            Speaker::Other(name) => Piece { third_party: Some(name), ..Piece::new(user_template, message) },
        });
        messages.filter(|piece| !piece.template.is_empty())
    }

    /// Takes at most half the budget, and loses its end.
    fn memory(&self) -> Result<Piece<'_>> {
        let (template, memory) = (&self.formatter.memory_template, &self.conversation.memory);
        let memory = &memory[..memory.floor_char_boundary(self.most_bytes() / 2)];
        if self.count(Piece::new(template, memory))? < self.budget / 2 {
            return Ok(Piece::new(template, memory));
        }
        let memory = self.encoder.start_holding(memory, self.budget / 2)?;
        let starts = self.encoder.token_starts(memory)?;
        let cut = |tokens: usize| Piece::new(template, starts.get(tokens).map_or(memory, |&end| &memory[..end]));
        let kept = greatest(starts.len(), self.budget / 2, |tokens| self.within(self.budget / 2, [cut(tokens)]))?;
        Ok(kept.map_or(Piece::new(template, ""), |(tokens, _)| cut(tokens)))
    }

    fn guess_kept(&self, memory: Piece, pieces: &[Piece]) -> Result<usize> {
        let mut total = self.count(memory)? + self.count(Piece::new(&self.formatter.response_template, ""))?;
        for (_, note) in self.notes() {
            total += if total < self.budget { self.count(note)? } else { 0 };
        }
        for (kept, &piece) in pieces.iter().rev().enumerate() {
            total += self.count(piece)?;
            if total >= self.budget {
                return Ok(kept);
            }
        }
        Ok(pieces.len())
    }

    /// The most pieces, up to `fitting`, whose first holds a multiple of the step. Counted from the
    /// conversation's start, those places stay where they are as it grows.
    fn stable_count(&self, pieces: &[Piece], fitting: usize) -> Result<usize> {
        let (step, mut total) = (((STABLE_STEP * self.budget as f64) as usize).max(1), 0);
        for (&first, left) in pieces.iter().zip((1..=pieces.len()).rev()) {
            let steps_before = total / step;
            total += self.count(first)?;
            if left <= fitting && total / step > steps_before {
                return Ok(left);
            }
        }
        Ok(fitting)
    }

    /// Stops counting just past the budget.
    fn count(&self, piece: Piece) -> Result<usize> {
        let Some(text) = self.rendered([piece]) else { return Ok(self.budget + 1) };
        Ok(self.counts.of(&text, self.encoder, self.budget)?.unwrap_or(self.budget + 1))
    }

    fn within<'p>(&self, tokens: usize, pieces: impl IntoIterator<Item = Piece<'p>>) -> Result<Option<Prompt>> {
        let Some(text) = self.rendered(pieces) else { return Ok(None) };
        Ok(self.encoder.encode_at_most(&text, true, tokens)?.map(|ids| Prompt { text, ids }))
    }

    /// `None` if it is plainly too long.
    fn rendered<'p>(&self, pieces: impl IntoIterator<Item = Piece<'p>>) -> Option<PromptText> {
        let Conversation { bot_name, user_name, .. } = self.conversation;
        let mut text = PromptText::default();
        for Piece { template, text: content, third_party } in pieces {
            let content = match third_party {
                Some(name) if !shows_user_name(template) => &format!("{name}: {content}"),
                _ => content,
            };
            render(&mut text, template, [bot_name, third_party.unwrap_or(user_name)], content);
            if text.as_str().len() > self.most_bytes() {
                return None;
            }
        }
        Some(text)
    }

    fn most_bytes(&self) -> usize {
        self.budget.saturating_mul(LONGEST_TOKEN_BYTES).min(MAX_PROMPT_BYTES)
    }
}

/// The greatest number up to `most` at which `attempt` succeeds, with its result. A good guess takes two attempts.
fn greatest<T>(most: usize, guess: usize, attempt: impl Fn(usize) -> Result<Option<T>>) -> Result<Option<(usize, T)>> {
    let (mut best, mut open, mut next, mut stride) = (None, 0..most + 1, guess.min(most), 1);
    while !open.is_empty() {
        let further = match attempt(next)? {
            Some(result) => {
                (best, open.start) = (Some((next, result)), next + 1);
                next + stride
            }
            None => {
                open.end = next;
                next.wrapping_sub(stride)
            }
        };
        next = if open.contains(&further) { further } else { open.start.midpoint(open.end) };
        stride *= 2;
    }
    Ok(best)
}
