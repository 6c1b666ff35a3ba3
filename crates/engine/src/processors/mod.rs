//! Whatever makes a draw depend on the candidate's history, beyond the penalties that a device counts.

mod banned;
mod constrained;
mod dry;

use std::sync::Arc;

use mkml_model::{LogitBias, TokenId};

use self::banned::{BannedStrings, Phrases};
use self::constrained::Constrained;
use self::dry::{Dry, DryPrompt};
use crate::text::Text;
use crate::tokens::Tokens;
use crate::{Failure, Request};

/// One candidate's. It is told of no draft or rewind, and finds those from the replies that it is shown.
trait Processor: Send {
    /// Adds what the draw after `reply` must heed. The reply may end in drafted tokens.
    fn edit(&mut self, reply: &[TokenId], edits: &mut Edits);

    /// Judges a reply that has just drawn a token.
    fn review(&mut self, _: &Drawn) -> Result<Review, Failure> {
        Ok(Review::Keep)
    }
}

#[derive(Default)]
pub(crate) struct Edits {
    pub biases: Vec<LogitBias>,
    /// A bit for each token that is allowed. Empty allows all.
    pub mask: Vec<u32>,
}

pub(crate) struct Drawn<'a> {
    pub reply: &'a [TokenId],
    pub text: &'a Text,
    pub stop: Option<StoppedBy>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StoppedBy {
    Token,
    Word,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Review {
    Keep,
    /// Only so many tokens, which have so many bytes of text, are sure to stay.
    Hold {
        tokens: usize,
        bytes: usize,
    },
    /// Goes back to so many tokens, and draws again.
    Rewind(usize),
    /// Ends, incomplete, with so many tokens.
    DeadEnd(usize),
    /// Ends, since nothing may follow.
    Complete,
}

/// All of one candidate's.
#[derive(Default)]
pub(crate) struct Processors {
    each: Vec<Box<dyn Processor>>,
    edits: Edits,
    /// The length of the reply that the edits are for, if that had no drafted tokens.
    prepared: Option<usize>,
}

impl Processors {
    /// Makes them for one candidate after another. What depends on the request alone is shared.
    pub fn for_each_candidate<'a>(request: &'a Request, tokens: &Arc<Tokens>) -> impl Fn() -> Self + use<'a> {
        let sampling = &request.sampling;
        let phrases = (!sampling.banned_strings.is_empty()).then(|| Arc::new(Phrases::new(&sampling.banned_strings)));
        let dry_prompt = sampling.has_dry().then(|| Arc::new(DryPrompt::new(request, tokens.clone())));
        move || {
            // A rewind comes first, since it takes back what the others would judge.
            let mut each: Vec<Box<dyn Processor>> = Vec::new();
            each.extend(phrases.clone().map(|phrases| Box::new(BannedStrings::new(phrases, request.max_tokens)) as _));
            each.extend(request.grammar.clone().map(|grammar| Box::new(Constrained::new(grammar, request)) as _));
            each.extend(dry_prompt.clone().map(|prompt| Box::new(Dry::new(prompt)) as _));
            Self { each, ..Self::default() }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.each.is_empty()
    }

    /// Works out the edits for a reply with no drafted tokens, so that [`edits`](Self::edits) finds them ready.
    pub fn prepare(&mut self, reply: &[TokenId]) {
        self.edits(reply);
        self.prepared = Some(reply.len());
    }

    /// A token has one bias at most, which is the lowest of those that it was given.
    pub fn edits(&mut self, reply: &[TokenId]) -> &Edits {
        if self.prepared != Some(reply.len()) {
            self.prepared = None;
            self.edits.biases.clear();
            self.edits.mask.clear();
            self.each.iter_mut().for_each(|processor| processor.edit(reply, &mut self.edits));
            self.edits.biases.sort_unstable_by(|a, b| a.token.cmp(&b.token).then(a.bias.total_cmp(&b.bias)));
            self.edits.biases.dedup_by_key(|bias| bias.token);
        }
        &self.edits
    }

    pub fn review(&mut self, drawn: &Drawn) -> Result<Review, Failure> {
        self.prepared = None;
        let mut held = Review::Keep;
        for processor in &mut self.each {
            match processor.review(drawn)? {
                Review::Keep => {}
                hold @ Review::Hold { .. } => held = hold,
                decisive => return Ok(decisive),
            }
        }
        Ok(held)
    }
}
