//! One of a request's replies, as it grows.

use std::time::Duration;

use mkml_model::{BlockId, Sample};

use crate::job::Job;
use crate::text::Text;
use crate::{Delta, Finish, Logprobs, Reply, Request, Vocabulary};

pub(crate) struct Candidate {
    pub tail: Vec<BlockId>,
    pub scores: Logprobs,
    pub finish: Option<Finish>,
    pub time: Duration,
    /// The index of its draw in the step under way, and in the one queued behind that.
    pub draw: Option<usize>,
    pub next_draw: Option<usize>,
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
            draw: None,
            next_draw: None,
            text: Text::for_tokens(request.max_tokens),
        }
    }

    pub fn is_live(&self) -> bool {
        self.finish.is_none()
    }

    pub fn push(&mut self, sample: &Sample, job: &Job, vocabulary: &Vocabulary) {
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
