//! One of a request's replies, as it grows.

use std::mem;
use std::ops::{AddAssign, Range};
use std::time::Duration;

use mkml_model::{BlockId, Sample, TokenId};

use crate::job::Job;
use crate::text::Text;
use crate::{Delta, Event, Failure, Finish, Logprobs, Reply, Request, Vocabulary};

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
    text: Text,
}

impl Candidate {
    /// Reserves all that it can need, so that generating allocates nothing.
    pub fn new(request: &Request, tail: Vec<BlockId>) -> Self {
        Self {
            tail,
            scores: Logprobs::with_capacity(request.max_tokens, request.top_logprobs),
            finish: (request.max_tokens == 0).then_some(Finish::Length),
            time: Duration::ZERO,
            tokens: Vec::with_capacity(request.max_tokens),
            drafted: 0,
            draws: 0..0,
            next_draws: 0..0,
            text: Text::for_tokens(request.max_tokens),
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
    pub fn record(
        &mut self,
        index: usize,
        samples: &[Sample],
        job: &Job,
        vocabulary: &Vocabulary,
    ) -> Result<Verdict, Failure> {
        let tokens = self.tokens.len() - self.length();
        let mut verdict = Verdict { drafts: tokens.min(1), tokens, ..Verdict::default() };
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
            self.push(sample, job, vocabulary);
            if job.request.streams {
                job.tell(Event::Grew(self.delta(index, &job.request)));
            }
            if !is_accepted || !self.is_live() {
                break;
            }
        }
        Ok(verdict)
    }

    fn push(&mut self, sample: &Sample, job: &Job, vocabulary: &Vocabulary) {
        let request = &job.request;
        self.scores.push(sample);
        let (token, length) = (sample.chosen.token, self.scores.tokens.len());
        let words = if length > request.stop.min_tokens { &request.stop.words[..] } else { &[] };
        let spelling =
            job.request.special_token_text.as_ref().and_then(|special_token_text| special_token_text.get(&token));
        let piece = spelling.map(String::as_bytes).or(vocabulary[token as usize].as_deref()).unwrap_or_default();
        if request.stop.tokens.contains(&token) || self.text.push(piece, words) {
            self.finish = Some(Finish::Stop);
        } else if length == request.max_tokens {
            self.finish = Some(Finish::Length);
        }
    }

    /// What its newest token has added.
    pub fn delta(&mut self, candidate: usize, request: &Request) -> Delta {
        let text = self.text.release(if self.is_live() { &request.stop.words } else { &[] }).into();
        Delta { candidate, text, scores: self.scores.last(), finish: self.finish }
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
