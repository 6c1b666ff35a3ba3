//! A sequence group, which is an admitted request: its prompt, its candidates, and its share of each step.

mod decode;
mod drafts;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use mkml_model::{BLOCK_TOKENS, BlockId, Noise, Sample, SampleParams, Step, TokenId};

use crate::blocks::{BlockPool, Hit};
use crate::candidate::{Candidate, Verdict};
use crate::draws::Draws;
use crate::host_cache::Progress;
use crate::job::Job;
use crate::prefix::{Key, Prefix};
use crate::processors::{Processors, Review};
use crate::tokens::Tokens;
use crate::{Completion, Event, Failure, Logprobs};

/// Prompt tokens that came from each tier of the cache.
#[derive(Clone, Copy)]
pub(crate) struct CacheHits {
    pub device: usize,
    pub host: usize,
}

pub(crate) struct SequenceGroup {
    pub job: Job,
    /// Where the device has its fine-tune's adapter.
    pub slot: Option<usize>,
    table: Vec<BlockId>,
    /// The host cache's copies that must be done before its blocks are used.
    pub awaited_copies: Progress,
    /// Prompt tokens that came from the cache, by tier.
    pub hits: CacheHits,
    /// Prompt tokens that were cached, or have been put in a step.
    prefilled: usize,
    /// How many of its blocks the cache knows, and the prefix that they make.
    published_blocks: usize,
    published_prefix: Prefix,
    /// Whether its candidates get drafts, in a step that has any.
    pub is_drafted: bool,
    /// Prompt tokens that the drafter has the keys of.
    drafted_prompt: usize,
    candidates: Vec<Candidate>,
    draws: Draws,
    prompt_scores: Logprobs,
    /// The draws that score its prompt in the step under way.
    scoring_draws: Range<usize>,
    failure: Option<Failure>,
    admitted: Instant,
    first_token: Option<Instant>,
}

impl SequenceGroup {
    /// Takes every block that the request can need, so it never has to be preempted.
    pub fn new(job: Job, slot: Option<usize>, hit: Hit, blocks: &mut BlockPool, tokens: &Arc<Tokens>) -> Self {
        let hits = CacheHits { device: hit.blocks.len() * BLOCK_TOKENS, host: hit.on_host.len() * BLOCK_TOKENS };
        let request = &job.request;
        let scored_tokens = if request.score_prompt { request.prompt.len() } else { 0 };
        let table = blocks.take_after(&hit, request.prompt_blocks());
        let candidates = {
            let processors = Processors::for_each_candidate(request, tokens);
            (0..request.candidates)
                .map(|_| Candidate::new(request, blocks.take(request.tail_blocks()), processors()))
                .collect()
        };
        Self {
            table,
            hits,
            prefilled: hits.device + hits.host,
            published_blocks: hit.blocks.len(),
            published_prefix: hit.prefix,
            is_drafted: false,
            drafted_prompt: 0,
            candidates,
            // Even another request's: a cancelled one may have left these blocks with copies still to run.
            awaited_copies: blocks.host.queued(),
            draws: Draws::new(request, tokens),
            prompt_scores: Logprobs::with_capacity(scored_tokens, request.top_logprobs),
            scoring_draws: 0..0,
            failure: None,
            admitted: Instant::now(),
            first_token: None,
            slot,
            job,
        }
    }

    /// Its share of [`Limits::candidates`](crate::Limits::candidates).
    pub fn num_seqs(&self) -> usize {
        self.live_candidates().count().max(1)
    }

    pub fn blocks(&self) -> usize {
        self.table.len() + self.candidates.iter().map(|candidate| candidate.tail.len()).sum::<usize>()
    }

    fn live_candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.is_live())
    }

    pub fn longest_reply(&self) -> usize {
        self.candidates.iter().map(Candidate::length).fold(0, usize::max)
    }

    /// Prompt tokens that no step has taken yet.
    pub fn unfilled(&self) -> usize {
        self.job.request.prompt.len() - self.prefilled
    }

    pub fn is_prefilling(&self) -> bool {
        self.unfilled() > 0
    }

    pub fn is_over(&self) -> bool {
        self.failure.is_some() || (!self.is_prefilling() && self.live_candidates().next().is_none())
    }

    /// Adds up to `rows` of the prompt. Takes what it needs from `scoring_rows`, the logits to spare for scoring.
    pub fn schedule_prefill(&mut self, step: &mut Step, rows: usize, scoring_rows: &mut usize) {
        let request = &self.job.request;
        let rows = if request.score_prompt { rows.min(*scoring_rows) } else { rows };
        let chunk = self.prefilled..request.prompt.len().min(self.prefilled + rows);
        if chunk.is_empty() {
            return;
        }
        self.prefilled = chunk.end;
        let rows = step.push_prefill(&request.prompt, chunk.clone(), &self.table);
        if request.score_prompt {
            *scoring_rows -= rows.len();
            let first = step.draws.len();
            for (row, &forced) in rows.clone().zip(&request.prompt[chunk.start + 1..]) {
                let draw = SampleParams::unfiltered(step.push_output(row), Noise::default());
                step.draws.push(SampleParams { forced, top_logprobs: request.top_logprobs as u32, ..draw });
            }
            self.scoring_draws = first..step.draws.len();
        }
        if !self.is_prefilling() && self.live_candidates().next().is_some() {
            self.push_first_draws(step, rows.end - 1);
        }
    }

    /// Offers the cache the whole blocks that prefill has filled. Decode rounds differently, so its blocks stay out.
    pub fn publish(&mut self, blocks: &mut BlockPool) {
        if !blocks.host.has_reached(self.awaited_copies) {
            return;
        }
        for &tokens in &self.job.request.prompt[..self.prefilled].as_chunks().0[self.published_blocks..] {
            self.published_prefix = blocks.publish(self.table[self.published_blocks], (self.published_prefix, tokens));
            self.published_blocks += 1;
        }
    }

    /// The tokens after its published blocks that could still come from the cache.
    fn reusable_rest(&self) -> &[TokenId] {
        self.job.request.reusable_prompt().get(self.published_blocks * BLOCK_TOKENS..).unwrap_or_default()
    }

    /// The next block that it has to compute, if it could take that from another request.
    pub fn next_block(&self) -> Option<Key> {
        Some((self.published_prefix, *self.reusable_rest().first_chunk()?))
    }

    /// Takes, in place of its own, the blocks that other requests have computed since it was admitted.
    pub fn catch_up(&mut self, blocks: &mut BlockPool) {
        self.publish(blocks);
        let hit = blocks.find(self.published_prefix, self.reusable_rest());
        if hit.blocks.is_empty() {
            return;
        }
        blocks.share(&hit);
        let places = self.published_blocks..self.published_blocks + hit.blocks.len();
        blocks.release(&mut self.table.splice(places.clone(), hit.blocks).collect());
        self.published_blocks = places.end;
        self.published_prefix = hit.prefix;
        self.hits.device += places.end * BLOCK_TOKENS - self.prefilled;
        self.prefilled = places.end * BLOCK_TOKENS;
    }

    /// Takes in its share of a step's samples. A candidate that finishes gives its blocks back at once.
    pub fn record(&mut self, samples: &[Sample], tokens: &Tokens, blocks: &mut BlockPool) -> Verdict {
        let outcome = self.try_recording(samples, tokens, blocks);
        outcome.map_err(|failure| self.fail(failure)).unwrap_or_default()
    }

    fn try_recording(
        &mut self,
        samples: &[Sample],
        tokens: &Tokens,
        blocks: &mut BlockPool,
    ) -> Result<Verdict, Failure> {
        let scored = &samples[std::mem::take(&mut self.scoring_draws)];
        let first_draws = self.live_candidates().filter_map(|candidate| samples[candidate.draws.clone()].first());
        // Before a stream hears of any, so that a first token that fails is still an error of the whole request.
        if !scored.iter().chain(first_draws).all(|sample| sample.chosen.logprob.is_finite()) {
            return Err(Failure::NotFinite);
        }
        scored.iter().for_each(|sample| self.prompt_scores.push(sample));
        let mut verdict = Verdict::default();
        if self.is_prefilling() {
            return Ok(verdict);
        }
        let job = &self.job;
        let request = &job.request;
        if self.first_token.is_none() {
            self.first_token = Some(Instant::now());
            if request.streams {
                job.tell(Event::Prefilled(self.prompt_scores.clone()));
                let empty = self.candidates.iter_mut().enumerate().filter(|(_, candidate)| !candidate.is_live());
                let deltas = empty.filter_map(|(index, candidate)| candidate.delta(index, request, Review::Keep));
                deltas.for_each(|delta| job.tell(Event::Grew(delta)));
            }
        }
        for (index, candidate) in self.candidates.iter_mut().enumerate().filter(|(_, candidate)| candidate.is_live()) {
            verdict += candidate.record(index, samples, job, tokens)?;
            if !candidate.is_live() {
                candidate.time = job.submitted.elapsed();
                blocks.release(&mut candidate.tail);
            }
        }
        Ok(verdict)
    }

    pub fn fail(&mut self, failure: Failure) {
        self.failure = Some(failure);
    }

    pub fn release(&mut self, blocks: &mut BlockPool) {
        self.candidates.iter_mut().for_each(|candidate| blocks.release(&mut candidate.tail));
        blocks.release(&mut self.table);
    }

    pub fn has_succeeded(&self) -> bool {
        self.failure.is_none() && !self.job.is_cancelled()
    }

    pub fn answer(self) {
        let now = Instant::now();
        let first_token = self.first_token.unwrap_or(now);
        let completion = Completion {
            prompt_tokens: self.job.request.prompt.len(),
            cached_tokens: self.hits.device + self.hits.host,
            prompt_scores: self.prompt_scores,
            replies: self.candidates.into_iter().map(Candidate::into_reply).collect(),
            queue_time: self.admitted - self.job.submitted,
            prefill_time: first_token - self.admitted,
            decode_time: now - first_token,
        };
        self.job.tell(Event::Finished(self.failure.map_or(Ok(completion), Err)));
    }
}
