//! Holds a candidate to its grammar, by a mask of the tokens that may come next.

use mkml_model::TokenId;

use super::{Drawn, Edits, Processor, Review, StoppedBy};
use crate::grammar::{Grammar, summary};
use crate::tokens::allow;
use crate::{Failure, Request};

pub(super) struct Constrained {
    grammar: Grammar,
    /// What the matcher has read.
    consumed: Vec<TokenId>,
    stop_tokens: Vec<TokenId>,
}

impl Constrained {
    pub fn new(grammar: Grammar, request: &Request) -> Self {
        Self { grammar, consumed: Vec::new(), stop_tokens: request.stop.tokens.clone() }
    }

    /// Brings the matcher to the reply's end. Returns false if the grammar does not allow the reply, or has failed.
    fn follow(&mut self, reply: &[TokenId]) -> bool {
        let matcher = &mut self.grammar.matcher;
        let common = self.consumed.iter().zip(reply).take_while(|(old, new)| old == new).count();
        if common < self.consumed.len() && matcher.rollback(self.consumed.len() - common).is_err() {
            return false;
        }
        self.consumed.truncate(common);
        for &token in &reply[common..] {
            if matcher.is_stopped() || matcher.try_consume_tokens(&[token]).ok() != Some(1) {
                return false;
            }
            self.consumed.push(token);
        }
        true
    }

    /// A stop word may have cut the text within a token.
    fn accepts(&mut self, text: &str) -> bool {
        let Ok(tokens) = self.grammar.matcher.tok_env() else { return false };
        self.follow(&tokens.tok_trie().greedy_tokenize(text.as_bytes())) && self.is_complete()
    }

    fn is_complete(&mut self) -> bool {
        self.grammar.matcher.is_accepting().unwrap_or(false)
    }
}

impl Processor for Constrained {
    fn edit(&mut self, reply: &[TokenId], edits: &mut Edits) {
        // Only a draft goes astray or past the end, and the draw after it then counts for nothing.
        if !self.follow(reply) || self.grammar.matcher.is_stopped() {
            return;
        }
        // The next review reports a failure.
        let Ok(mask) = self.grammar.matcher.compute_mask() else { return };
        edits.mask.extend(mask.as_slice());
        if self.is_complete() {
            self.stop_tokens.iter().for_each(|&token| allow(&mut edits.mask, token));
        }
    }

    fn review(&mut self, &Drawn { reply, text, stop }: &Drawn) -> Result<Review, Failure> {
        let is_allowed = self.follow(&reply[..reply.len() - usize::from(stop == Some(StoppedBy::Token))]);
        if let Some(error) = self.grammar.matcher.get_error() {
            return Err(Failure::Grammar { field: self.grammar.field, problem: summary(&error) });
        }
        Ok(match stop {
            // Every token that the grammar allowed was banned.
            _ if !is_allowed => Review::DeadEnd(reply.len() - 1),
            Some(StoppedBy::Token) if self.is_complete() => Review::Keep,
            Some(StoppedBy::Word) if self.accepts(text.as_str()) => Review::Keep,
            Some(_) => Review::DeadEnd(reply.len()),
            None if self.grammar.matcher.is_stopped() => Review::Complete,
            None => Review::Keep,
        })
    }
}
