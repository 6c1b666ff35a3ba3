//! Banned strings. A candidate that writes one goes back to where it began, and draws again without that token.

use std::collections::HashMap;
use std::sync::Arc;

use mkml_model::{LogitBias, TokenId};

use super::{Drawn, Edits, Processor, Review};
use crate::Failure;

/// Alike in any letter case. Going through the capitals also joins σ with ς, and ß with ss.
fn folded(text: &str) -> impl Iterator<Item = char> {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase)
}

/// A trie, whose root is node 0.
pub(super) struct Phrases {
    children: HashMap<(u32, char), u32>,
    /// For each node.
    ends_a_phrase: Vec<bool>,
    /// No text that matches one is longer.
    most_bytes: usize,
}

enum Match {
    None,
    /// The text ends within a phrase.
    Partial,
    Whole,
}

impl Phrases {
    pub fn new(phrases: &[String]) -> Self {
        let most_bytes = phrases.iter().map(|phrase| 4 * folded(phrase).count()).fold(0, usize::max);
        let mut trie = Self { children: HashMap::new(), ends_a_phrase: vec![false], most_bytes };
        for phrase in phrases {
            let last = folded(phrase).fold(0, |node, letter| {
                let new = trie.children.len() as u32 + 1;
                *trie.children.entry((node, letter)).or_insert(new)
            });
            trie.ends_a_phrase.resize(trie.children.len() + 1, false);
            trie.ends_a_phrase[last as usize] = true;
        }
        trie
    }

    fn at_start_of(&self, text: &str) -> Match {
        let mut node = 0;
        for letter in folded(text) {
            let Some(&child) = self.children.get(&(node, letter)) else { return Match::None };
            if self.ends_a_phrase[child as usize] {
                return Match::Whole;
            }
            node = child;
        }
        Match::Partial
    }
}

pub(super) struct BannedStrings {
    phrases: Arc<Phrases>,
    /// Where each token's bytes end in the text.
    ends: Vec<usize>,
    /// No phrase can still begin before this byte.
    scanned: usize,
    /// The tokens that a stream may have shown. No rewind takes those back, with or without a stream.
    settled: usize,
    /// Each with its position, in rising order of those.
    bans: Vec<(usize, TokenId)>,
    /// How many more tokens it may take back.
    allowance: usize,
}

impl BannedStrings {
    pub fn new(phrases: Arc<Phrases>, max_tokens: usize) -> Self {
        Self { phrases, ends: Vec::new(), scanned: 0, settled: 0, bans: Vec::new(), allowance: 64 + 2 * max_tokens }
    }

    /// The token that has this byte, or else the first that is not settled.
    fn token_at(&self, byte: usize) -> usize {
        self.settled + self.ends[self.settled..].iter().take_while(|&&end| end <= byte).count()
    }

    fn bytes_before(&self, token: usize) -> usize {
        self.ends[..token].last().copied().unwrap_or(0)
    }

    fn banned_at(&self, position: usize) -> impl Iterator<Item = TokenId> {
        let later = self.bans.iter().rev().take_while(move |&&(at, _)| at >= position);
        later.filter(move |&&(at, _)| at == position).map(|&(_, token)| token)
    }

    fn rewind(&mut self, reply: &[TokenId], position: usize) -> Review {
        let Some(allowance) = self.allowance.checked_sub(reply.len() - position) else {
            return Review::DeadEnd(position);
        };
        self.allowance = allowance;
        self.bans.retain(|&(at, _)| (self.settled..=position).contains(&at));
        self.bans.push((position, reply[position]));
        self.ends.truncate(position);
        // The next token may complete a phrase that the last one had broken off.
        self.scanned = self.bytes_before(position).saturating_sub(self.phrases.most_bytes);
        Review::Rewind(position)
    }
}

impl Processor for BannedStrings {
    fn edit(&mut self, reply: &[TokenId], edits: &mut Edits) {
        edits.biases.extend(self.banned_at(reply.len()).map(|token| LogitBias { token, bias: f32::NEG_INFINITY }));
    }

    fn review(&mut self, Drawn { reply, text, .. }: &Drawn) -> Result<Review, Failure> {
        let position = reply.len() - 1;
        // A device draws a banned token only if it has no other.
        if self.banned_at(position).any(|token| token == reply[position]) {
            return Ok(Review::DeadEnd(position));
        }
        self.ends.push(text.bytes());
        let text = text.as_str();
        let from = text.floor_char_boundary(self.scanned);
        self.scanned = text.len();
        for start in text[from..].char_indices().map(|(offset, _)| from + offset) {
            match self.phrases.at_start_of(&text[start..]) {
                Match::None => {}
                Match::Partial => self.scanned = self.scanned.min(start),
                Match::Whole => return Ok(self.rewind(reply, self.token_at(start).min(position))),
            }
        }
        self.settled = self.token_at(self.scanned);
        Ok(Review::Hold { tokens: self.settled, bytes: self.bytes_before(self.settled) })
    }
}
