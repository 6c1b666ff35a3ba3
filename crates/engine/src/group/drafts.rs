//! A group's share of the drafter's steps.

use std::ops::Range;

use mkml_model::{BLOCK_TOKENS, Sample, Step, TokenId};

use super::SequenceGroup;
use crate::Limits;
use crate::blocks::BlockPool;
use crate::candidate::Candidate;
use crate::planner::Load;

/// A candidate whose whole draft was accepted has so many tokens that the drafter has not read. The first pass of the
/// next draft takes them along, and only earlier ones are a backlog.
const USUAL_LAG: usize = 2;

/// The lengths of a candidate's backlog.
fn backlog(candidate: &Candidate) -> Range<usize> {
    candidate.drafted + 1..(candidate.length() + 1).saturating_sub(USUAL_LAG)
}

impl SequenceGroup {
    /// How many more tokens its slowest candidate is likely to draw, if replies have about `usual`.
    pub fn expected_tokens(&self, usual: usize) -> usize {
        let length = self.live_candidates().map(Candidate::length).min().unwrap_or(0);
        usual.saturating_sub(length).max(length).min(self.job.request.max_tokens - length)
    }

    /// What the drafter must read before it can draft for this group.
    pub fn drafter_backlog(&self, blocks: &BlockPool) -> Load {
        let prompt = self.undrafted_prompt(blocks);
        let tails: usize = self.live_candidates().map(|candidate| backlog(candidate).len()).sum();
        let keys = prompt.len() * (prompt.start + prompt.end) / 2 + tails * prompt.end;
        Load { requests: 1, rows: prompt.len() + tails, keys }
    }

    /// Cached blocks may have the drafter's keys from an earlier request.
    fn undrafted_prompt(&self, blocks: &BlockPool) -> Range<usize> {
        let first = self.drafted_prompt / BLOCK_TOKENS;
        let known = self.table[first..].iter().take_while(|block| blocks.is_drafted[block.0 as usize]).count();
        self.drafted_prompt.max((first + known) * BLOCK_TOKENS)..self.prefilled
    }

    /// Adds as much of that backlog as fits: the prompt, or else the replies.
    pub fn schedule_drafter_backlog(&mut self, step: &mut Step, blocks: &mut BlockPool, limits: &Limits) {
        let prompt = self.undrafted_prompt(blocks);
        if !prompt.is_empty() {
            self.drafted_prompt = prompt.end.min(prompt.start + limits.step_tokens - step.rows.len());
            step.push_prefill(&self.job.request.prompt, prompt.start..self.drafted_prompt, &self.table);
            let whole_blocks = &self.table[..self.drafted_prompt / BLOCK_TOKENS];
            whole_blocks.iter().for_each(|block| blocks.is_drafted[block.0 as usize] = true);
            return;
        }
        let share = limits.decode_rows().saturating_sub(step.rows.len()) / self.num_seqs();
        let lengths = |candidate: &Candidate| {
            let all = backlog(candidate);
            all.start..all.end.min(all.start + share)
        };
        self.push_rows(step, lengths);
        self.candidates.iter_mut().for_each(|candidate| candidate.drafted += lengths(candidate).len());
    }

    /// Draws one more token of each draft, unless the model's token after it would be past the reply's end.
    pub fn schedule_drafter(&mut self, step: &mut Step) {
        let max_tokens = self.job.request.max_tokens;
        let lengths = |candidate: &Candidate| match candidate.tokens.len() + 1 {
            end if end < max_tokens => candidate.drafted + 1..end,
            _ => 0..0,
        };
        self.push_drawing_rows(step, lengths, |candidate| &mut candidate.draws);
    }

    /// The drafter may have ids that the model lacks. Any token serves in place of those.
    pub fn take_drafts(&mut self, samples: &[Sample], shared_ids: TokenId) {
        for candidate in self.candidates.iter_mut().filter(|candidate| candidate.is_live()) {
            if let Some(sample) = samples[std::mem::take(&mut candidate.draws)].last() {
                candidate.drafted = candidate.tokens.len();
                candidate.tokens.push(sample.chosen.token.min(shared_ids - 1));
            }
        }
    }
}
