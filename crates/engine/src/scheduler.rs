//! Continuous batching: schedule a step, run it, record its tokens.

use std::collections::VecDeque;

use mkml_model::{Runner, Step, TokenId};

use crate::blocks::BlockPool;
use crate::engine::Job;
use crate::sequence::Sequence;
use crate::{Failure, Limits, Vocabulary};

pub(crate) struct Scheduler {
    limits: Limits,
    vocabulary: Vocabulary,
    /// Ids that the model has and the tokenizer lacks.
    unknown: Vec<TokenId>,
    pub blocks: BlockPool,
    waiting: VecDeque<Job>,
    running: Vec<Sequence>,
    step: Step,
}

impl Scheduler {
    pub fn new(limits: Limits, vocabulary: Vocabulary) -> Self {
        let unknown = (0..).zip(&vocabulary).filter(|(_, piece)| piece.is_none()).map(|(id, _)| id).collect();
        let blocks = BlockPool::new(limits.kv_blocks);
        Self {
            limits,
            vocabulary,
            unknown,
            blocks,
            waiting: VecDeque::new(),
            running: Vec::new(),
            step: Step::default(),
        }
    }

    pub fn enqueue(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// An error is the device's, and has been passed on to every request.
    pub fn advance(&mut self, runner: &mut dyn Runner) -> mkml_model::Result<()> {
        self.waiting.retain(|job| !job.is_cancelled());
        self.retire(|sequence| sequence.job.is_cancelled());
        self.admit();
        self.schedule();
        if self.step.rows.is_empty() {
            return Ok(());
        }
        let outcome = runner.run(&self.step).map(|samples| {
            self.running.iter_mut().for_each(|sequence| sequence.record(samples, &self.vocabulary, &mut self.blocks));
        });
        if let Err(error) = &outcome {
            let failure = Failure::Device(error.to_string());
            self.running.iter_mut().for_each(|sequence| sequence.fail(failure.clone()));
            self.waiting.drain(..).for_each(|job| job.answer(Err(failure.clone())));
        }
        self.retire(Sequence::is_over);
        outcome
    }

    fn retire(&mut self, is_due: impl Fn(&Sequence) -> bool) {
        for sequence in self.running.extract_if(.., |sequence| is_due(sequence)) {
            sequence.retire(&mut self.blocks);
        }
    }

    /// Strictly in order of arrival, so that small requests cannot starve a large one.
    fn admit(&mut self) {
        let mut seats = self.limits.candidates - self.running.iter().map(|s| s.live_candidates().max(1)).sum::<usize>();
        let fits = |job: &Job, seats, blocks| job.request.candidates <= seats && job.request.blocks() <= blocks;
        while let Some(mut job) = self.waiting.pop_front_if(|job| fits(job, seats, self.blocks.free())) {
            seats -= job.request.candidates;
            job.leave_queue();
            self.running.push(Sequence::new(job, &mut self.blocks));
        }
    }

    /// Every live candidate gets a row, and prompts share what is left of the budget, oldest first.
    fn schedule(&mut self) {
        self.step.clear();
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.is_prefilling()) {
            sequence.schedule_decode(&mut self.step, &self.unknown);
        }
        let mut scoring_rows = Limits::SCORING_ROWS;
        for sequence in self.running.iter_mut().filter(|sequence| sequence.is_prefilling()) {
            let rows = self.limits.step_tokens - self.step.rows.len();
            sequence.schedule_prefill(&mut self.step, rows, &mut scoring_rows, &self.unknown);
        }
    }
}
