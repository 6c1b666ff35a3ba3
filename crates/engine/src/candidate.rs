//! One of a request's replies, as it grows.

use std::mem;
use std::ops::{AddAssign, Range};
use std::time::Duration;

use mkml_model::{BlockId, Sample, TokenId};

use crate::job::Job;
use crate::processors::{Drawn, Processors, Review, StoppedBy};
use crate::text::Text;
use crate::tokens::Tokens;
use crate::{Delta, Event, Failure, Finish, Logprobs, Reply, Request};

/// What became of some drafts. A draft is one candidate's drafted tokens in one step.
#[derive(Clone, Copy, Default)]
pub(crate) struct Verdict {
    pub drafts: usize,
    pub tokens: usize,
    /// The tokens up to each draft's first wrong one.
    pub compared: usize,
    pub accepted: usize,
}

impl AddAssign for Verdict {
    fn add_assign(&mut self, other: Self) {
        self.drafts += other.drafts;
        self.tokens += other.tokens;
        self.compared += other.compared;
        self.accepted += other.accepted;
    }
}

pub(crate) struct Candidate {
    pub tail: Vec<BlockId>,
    pub scores: Logprobs,
    pub finish: Option<Finish>,
    pub time: Duration,
    /// Its reply, and then its draft.
    pub tokens: Vec<TokenId>,
    /// How many of those the drafter has the keys of.
    pub drafted: usize,
    /// Its draws in the step under way, and in the one queued behind that.
    pub draws: Range<usize>,
    pub next_draws: Range<usize>,
    pub processors: Processors,
    /// Each gives it new noise. The old has favoured the tokens that were taken back.
    pub rewinds: u32,
    text: Text,
    /// The tokens that a stream has been given.
    released: usize,
}

impl Candidate {
    /// Reserves all that it can need, so that generating allocates nothing.
    pub fn new(request: &Request, tail: Vec<BlockId>, processors: Processors) -> Self {
        Self {
            tail,
            scores: Logprobs::with_capacity(request.max_tokens, request.top_logprobs),
            finish: (request.max_tokens == 0).then_some(Finish::Length),
            time: Duration::ZERO,
            tokens: Vec::with_capacity(request.max_tokens),
            drafted: 0,
            draws: 0..0,
            next_draws: 0..0,
            processors,
            rewinds: 0,
            text: Text::for_tokens(request.max_tokens),
            released: 0,
        }
    }

    pub fn is_live(&self) -> bool {
        self.finish.is_none()
    }

    /// The reply's, without the draft.
    pub fn length(&self) -> usize {
        self.scores.tokens.len()
    }

    /// Takes its draws of a step, for as long as each is the drafted token that the next one follows.
    pub fn record(&mut self, index: usize, samples: &[Sample], job: &Job, tokens: &Tokens) -> Result<Verdict, Failure> {
        let draft = self.tokens.len() - self.length();
        let mut verdict = Verdict { drafts: draft.min(1), tokens: draft, ..Verdict::default() };
        for sample in &samples[mem::replace(&mut self.draws, mem::take(&mut self.next_draws))] {
            if !sample.chosen.logprob.is_finite() {
                return Err(Failure::NotFinite);
            }
            let drafted = self.tokens.get(self.length()).copied();
            let is_accepted = drafted == Some(sample.chosen.token);
            verdict.compared += usize::from(drafted.is_some());
            verdict.accepted += usize::from(is_accepted);
            if !is_accepted {
                self.tokens.truncate(self.length());
                self.drafted = self.drafted.min(self.tokens.len());
                self.tokens.push(sample.chosen.token);
            }
            let review = self.push(sample, &job.request, tokens)?;
            if job.request.streams {
                self.delta(index, &job.request, review).into_iter().for_each(|delta| job.tell(Event::Grew(delta)));
            }
            if !is_accepted || !self.is_live() || matches!(review, Review::Rewind(_)) {
                break;
            }
        }
        Ok(verdict)
    }

    fn push(&mut self, sample: &Sample, request: &Request, tokens: &Tokens) -> Result<Review, Failure> {
        self.scores.push(sample);
        let token = sample.chosen.token;
        let words = if self.length() > request.stop.min_tokens { &request.stop.words[..] } else { &[] };
        let stop = match request.stop.tokens.contains(&token) {
            true => Some(StoppedBy::Token),
            false => self.text.push(tokens.text_of(token, request), words).then_some(StoppedBy::Word),
        };
        let review = self.processors.review(&Drawn { reply: &self.scores.tokens, text: &self.text, stop })?;
        if let Review::Rewind(length) | Review::DeadEnd(length) = review
            && length < self.length()
        {
            self.rewind(length, request, tokens);
        }
        self.finish = match review {
            Review::Rewind(_) => None,
            Review::DeadEnd(_) => Some(Finish::Length),
            _ if stop.is_some() || review == Review::Complete => Some(Finish::Stop),
            _ => (self.length() == request.max_tokens).then_some(Finish::Length),
        };
        Ok(review)
    }

    /// Later steps overwrite the keys of what it takes back, as they do a rejected draft's.
    fn rewind(&mut self, length: usize, request: &Request, tokens: &Tokens) {
        self.scores.truncate(length);
        self.tokens.truncate(length);
        // The last token is an input again.
        self.drafted = self.drafted.min(length.saturating_sub(1));
        self.text.rewind(self.tokens.iter().map(|&token| tokens.text_of(token, request)));
        self.rewinds += 1;
    }

    /// What has become sure to stay, if anything.
    pub fn delta(&mut self, candidate: usize, request: &Request, review: Review) -> Option<Delta> {
        let (length, bytes) = match review {
            Review::Rewind(_) => return None,
            Review::Hold { tokens, bytes } if self.is_live() => (tokens, bytes),
            _ => (self.length(), usize::MAX),
        };
        if length == self.released && self.is_live() {
            return None;
        }
        let text = self.text.release(bytes, if self.is_live() { &request.stop.words } else { &[] }).into();
        let scores = self.scores.part(mem::replace(&mut self.released, length)..length);
        Some(Delta { candidate, text, scores, finish: self.finish })
    }

    pub fn into_reply(self) -> Reply {
        Reply {
            text: self.text.into_string(),
            scores: self.scores,
            finish: self.finish.unwrap_or(Finish::Length),
            time: self.time,
        }
    }
}
