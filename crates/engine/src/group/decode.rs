//! A group's decode rows. A row is named by the length of the reply whose last token is its input.

use std::ops::Range;

use mkml_model::{Row, Step, TokenId};

use super::SequenceGroup;
use crate::candidate::Candidate;
use crate::planner::Load;

impl SequenceGroup {
    /// With one row for each candidate. It has none while it prefills.
    pub fn load(&self) -> Load {
        if self.is_prefilling() {
            return Load::default();
        }
        let keys = self.live_candidates().map(|candidate| self.prefilled + candidate.length()).sum();
        Load { requests: 1, rows: self.live_candidates().count(), keys }
    }

    /// Whether its next draws depend on tokens in a way that only the host can work out.
    pub fn has_processors(&self) -> bool {
        self.live_candidates().any(|candidate| !candidate.processors.is_empty())
    }

    /// Works that out for each candidate's next draw, on any thread.
    pub fn prepare_draws(&mut self) {
        for candidate in self.candidates.iter_mut().filter(|candidate| candidate.is_live()) {
            candidate.processors.prepare(&candidate.scores.tokens);
        }
    }

    /// Adds a row for each candidate's last token, and for each token of its draft.
    pub fn schedule_decode(&mut self, step: &mut Step) {
        let lengths = |candidate: &Candidate| candidate.length().max(1)..candidate.tokens.len() + 1;
        self.push_drawing_rows(step, lengths, |candidate| &mut candidate.draws);
        // A candidate that was rewound to its start needs the prompt's last logits again.
        if self.live_candidates().any(|candidate| candidate.tokens.is_empty()) {
            let rows = step.push_prefill(&self.job.request.prompt, self.prefilled - 1..self.prefilled, &self.table);
            self.push_first_draws(step, rows.start);
        }
    }

    /// Draws from the prompt's last row, for the candidates that have no token.
    pub(super) fn push_first_draws(&mut self, step: &mut Step, row: usize) {
        let output = step.push_output(row);
        self.push_draws(step, |candidate| candidate.tokens.len()..1, |_| output, |candidate| &mut candidate.draws);
    }

    /// Adds rows whose tokens the device takes from the step under way, which has no drafts. If one of those turns out
    /// to end its candidate, that row is wasted. It writes only to the candidate's own blocks, before any later step can
    /// reuse them.
    pub fn schedule_ahead(&mut self, step: &mut Step) {
        let max_tokens = self.job.request.max_tokens;
        for candidate in self.candidates.iter_mut().filter(|candidate| candidate.is_live()) {
            candidate.tokens.push(Row::DRAWN | candidate.draws.start as TokenId);
        }
        let lengths = |candidate: &Candidate| candidate.tokens.len()..max_tokens.min(candidate.tokens.len() + 1);
        self.push_drawing_rows(step, lengths, |candidate| &mut candidate.next_draws);
        for candidate in self.candidates.iter_mut().filter(|candidate| candidate.is_live()) {
            candidate.tokens.pop();
        }
    }

    pub(super) fn push_drawing_rows(
        &mut self,
        step: &mut Step,
        lengths: impl Fn(&Candidate) -> Range<usize>,
        place: fn(&mut Candidate) -> &mut Range<usize>,
    ) {
        let mut rows = self.push_rows(step, &lengths);
        self.push_draws(step, lengths, |step| step.push_output(rows.next().expect("a row for each draw")), place);
    }

    pub(super) fn push_rows(&self, step: &mut Step, lengths: impl Fn(&Candidate) -> Range<usize>) -> Range<usize> {
        let inputs = self
            .live_candidates()
            .flat_map(|candidate| lengths(candidate).map(|length| (&candidate.tokens[..length], &candidate.tail[..])));
        step.push_decode(self.prefilled, &self.table, inputs)
    }

    /// Draws the token after each of a candidate's `lengths`, and notes those draws in its `place`.
    fn push_draws(
        &mut self,
        step: &mut Step,
        lengths: impl Fn(&Candidate) -> Range<usize>,
        mut output: impl FnMut(&mut Step) -> u32,
        place: fn(&mut Candidate) -> &mut Range<usize>,
    ) {
        let draws = self.draws.begin(step);
        for (index, candidate) in self.candidates.iter_mut().enumerate().filter(|(_, candidate)| candidate.is_live()) {
            let first = step.draws.len();
            for length in lengths(candidate) {
                let output = output(step);
                draws.push(step, output, index, candidate, length);
                *place(candidate) = first..step.draws.len();
            }
        }
    }
}
