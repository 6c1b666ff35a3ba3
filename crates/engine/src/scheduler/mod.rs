//! Continuous batching: schedule a step, run it, record its tokens.
//!
//! Where the device allows it, a decode step is queued before the one under way has given its tokens, so that the device
//! does not wait for the host.

mod admission;

use std::collections::{HashSet, VecDeque};
use std::ops::Add;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use mkml_model::{ModelRunner, Sample, Step, StepCosts, StepQueue};
use rayon::prelude::*;

use crate::blocks::BlockPool;
use crate::candidate::Verdict;
use crate::drafter::Drafting;
use crate::fine_tune::Slots;
use crate::gauges::Gauges;
use crate::group::SequenceGroup;
use crate::host_cache::HostCache;
use crate::job::Job;
use crate::planner::{Load, Plan, Planner, Usual};
use crate::tokens::Tokens;
use crate::{Drafter, Event, Failure, Limits, Vocabulary};

/// How soon it looks again, when all that it has is waiting for an adapter to load.
const LOAD_POLL: Duration = Duration::from_micros(200);

/// From so many requests with processors on, their masks are worth waking other threads for.
const PARALLEL_GROUPS: usize = 4;

pub(crate) struct Scheduler {
    limits: Limits,
    costs: StepCosts,
    usual: Usual,
    drafting: Option<Drafting>,
    tokens: Arc<Tokens>,
    pub blocks: BlockPool,
    pub gauges: Arc<Gauges>,
    slots: Slots,
    waiting: VecDeque<Job>,
    running: Vec<SequenceGroup>,
    /// Places in `running`. It is only kept so that a step allocates nothing.
    decoding: Vec<usize>,
    step: Step,
    /// Whether the device has a step that was queued ahead.
    is_ahead: bool,
}

impl Scheduler {
    /// Gives the models their KV pools.
    pub fn new(
        runner: &mut dyn ModelRunner,
        mut drafter: Option<Drafter>,
        vocabulary: Vocabulary,
        limits: Limits,
    ) -> mkml_model::Result<Self> {
        runner.allocate_kv(limits.kv_blocks)?;
        if limits.host_blocks > 0 {
            runner.allocate_host_kv(limits.host_blocks)?;
        }
        drafter.iter_mut().try_for_each(|drafter| drafter.runner.allocate_kv(limits.kv_blocks))?;
        let tokens = Arc::new(Tokens::new(vocabulary));
        let mut blocks = BlockPool::new(limits.kv_blocks);
        blocks.host = HostCache::new(limits.host_blocks);
        Ok(Self {
            limits,
            costs: runner.step_costs(),
            usual: Usual::default(),
            drafting: drafter.map(|drafter| Drafting::new(drafter, tokens.count())),
            tokens,
            blocks,
            gauges: Arc::default(),
            slots: Slots::new(runner.adapter_slots().map_or(0, |slots| slots.count())),
            waiting: VecDeque::new(),
            running: Vec::new(),
            decoding: Vec::new(),
            step: Step::default(),
            is_ahead: false,
        })
    }

    pub fn enqueue(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && !self.is_ahead
    }

    /// An error is the device's, and is for good.
    pub fn advance(&mut self, runner: &mut dyn ModelRunner) -> mkml_model::Result<()> {
        self.waiting.retain(|job| !job.is_cancelled());
        self.retire(|group| group.job.is_cancelled());
        self.admit();
        if let Some(device) = runner.adapter_slots() {
            self.slots.load(device, self.is_ahead)?;
        }
        if let Some(device) = runner.host_kv() {
            self.blocks.host.copy(device, self.is_ahead)?;
        }
        let mut has_drafts = false;
        if !self.is_ahead {
            has_drafts = self.schedule()?.depth > 0;
            if self.step.rows.is_empty() {
                return self.pause(runner);
            }
        }
        let samples =
            if runner.queue().is_some() { self.run_ahead(runner, has_drafts)? } else { runner.run(&self.step)? };
        self.record(samples);
        Ok(())
    }

    /// With no step to run. Waiting for copies counts as a step, so that a card that hangs in one is noticed.
    fn pause(&self, runner: &mut dyn ModelRunner) -> mkml_model::Result<()> {
        match runner.host_kv() {
            Some(device) if self.blocks.host.is_copying() => device.wait()?,
            _ if self.is_idle() => {}
            _ => thread::sleep(LOAD_POLL),
        }
        Ok(())
    }

    /// Returns the samples of the step under way, having queued the next if that only decodes. A prompt is never queued,
    /// since a request that arrived meanwhile would wait for it too. Drafts and processors need the tokens before them.
    fn run_ahead<'a>(&mut self, runner: &'a mut dyn ModelRunner, has_drafts: bool) -> mkml_model::Result<&'a [Sample]> {
        fn queue(runner: &mut dyn ModelRunner) -> &mut dyn StepQueue {
            runner.queue().expect("the device runs ahead")
        }
        if !self.is_ahead {
            queue(runner).submit(&self.step)?;
        }
        self.step.clear();
        let needs_the_host = |group: &SequenceGroup| group.is_prefilling() || group.has_processors();
        if !has_drafts && !self.running.iter().any(needs_the_host) && self.plan().depth == 0 {
            self.schedule_candidates(SequenceGroup::schedule_ahead);
        }
        self.is_ahead = !self.step.rows.is_empty();
        if self.is_ahead {
            queue(runner).submit(&self.step)?;
        }
        queue(runner).collect()
    }

    fn record(&mut self, samples: &[Sample]) {
        let mut verdict = Verdict::default();
        for group in &mut self.running {
            verdict += group.record(samples, &self.tokens, &mut self.blocks);
            if self.limits.caches_prompts {
                group.publish(&mut self.blocks);
            }
        }
        self.gauges.steps.fetch_add(1, Relaxed);
        if let Some(drafting) = &mut self.drafting {
            drafting.observe(verdict);
            self.gauges.drafts.fetch_add(verdict.drafts, Relaxed);
            self.gauges.draft_tokens.fetch_add(verdict.tokens, Relaxed);
            self.gauges.accepted_tokens.fetch_add(verdict.accepted, Relaxed);
        }
        self.retire(SequenceGroup::is_over);
    }

    pub fn fail_all(&mut self, failure: &Failure) {
        self.running.iter_mut().for_each(|group| group.fail(failure.clone()));
        self.retire(SequenceGroup::is_over);
        self.waiting.drain(..).for_each(|job| job.tell(Event::Finished(Err(failure.clone()))));
    }

    /// The gauges change first, so that a client who has its answer sees them without it.
    fn retire(&mut self, is_due: impl Fn(&SequenceGroup) -> bool) {
        let mut retired: Vec<_> = self.running.extract_if(.., |group| is_due(group)).collect();
        for group in &mut retired {
            group.release(&mut self.blocks);
            if group.has_succeeded() {
                self.usual.observe_reply(group.longest_reply());
                self.gauges.device_hits.fetch_add(group.hits.device, Relaxed);
                self.gauges.host_hits.fetch_add(group.hits.host, Relaxed);
            }
            if let Some((slot, fine_tune)) = group.slot.zip(group.job.fine_tune.as_deref()) {
                self.slots.release(slot, fine_tune);
            }
        }
        self.update_gauges();
        retired.into_iter().for_each(SequenceGroup::answer);
    }

    fn update_gauges(&self) {
        self.gauges.running.store(self.running.len(), Relaxed);
        self.gauges.used_blocks.store(self.limits.kv_blocks - self.blocks.available(), Relaxed);
    }

    /// Every live candidate gets a row. Prompts and drafts get what the planner gives them.
    fn schedule(&mut self) -> mkml_model::Result<Plan> {
        if self.running.iter().filter(|group| group.has_processors()).count() >= PARALLEL_GROUPS {
            self.running.par_iter_mut().for_each(SequenceGroup::prepare_draws);
        }
        let plan = self.plan();
        let drafting = self.drafting.as_mut().filter(|_| plan.depth > 0);
        drafting.map_or(Ok(()), |it| it.draft(&mut self.running, &mut self.blocks, &self.limits, plan.depth))?;
        self.step.clear();
        self.schedule_candidates(SequenceGroup::schedule_decode);
        self.drafting.iter().for_each(|drafting| drafting.force_acceptance(&mut self.step));
        self.schedule_prompts(plan.rows);
        Ok(plan)
    }

    fn plan(&mut self) -> Plan {
        let Limits { step_tokens, .. } = self.limits;
        let decoding = self.running.iter().map(SequenceGroup::load).fold(Load::default(), Add::add);
        if decoding.requests == 0 {
            return Plan { rows: step_tokens, depth: 0 };
        }
        let prompts = self.running.iter().filter(|group| is_ready_to_prefill(group, &self.slots, &self.blocks));
        let prompt_tokens: usize = prompts.map(SequenceGroup::unfilled).sum();
        // Drafts leave half of the rows to prompts, and a row of logits to each candidate whose prompt may end.
        let free_rows = step_tokens - decoding.rows;
        let free_outputs = self.limits.decode_rows() - (self.limits.candidates - self.free_seqs());
        let draft_rows = free_outputs.min(free_rows - prompt_tokens.min(free_rows.div_ceil(2)));

        let planner = Planner {
            costs: &self.costs,
            step_tokens,
            usual: self.usual,
            running: self.running.len(),
            decoding,
            offer: None,
        };
        let offer =
            self.drafting.as_ref().and_then(|it| it.offer(&planner, &mut self.running, &self.blocks, draft_rows));
        Planner { offer, ..planner }.plan(prompt_tokens > 0)
    }

    /// A fine-tune's requests go side by side, so that they share one read of its adapter.
    fn schedule_candidates(&mut self, schedule: fn(&mut SequenceGroup, &mut Step)) {
        self.decoding.clear();
        self.decoding.extend((0..self.running.len()).filter(|&index| !self.running[index].is_prefilling()));
        self.decoding.sort_unstable_by_key(|&index| (self.running[index].slot, index));
        for &index in &self.decoding {
            let group = &mut self.running[index];
            let first = self.step.rows.len();
            schedule(group, &mut self.step);
            if let Some(slot) = group.slot {
                self.step.push_adapter(first..self.step.rows.len(), slot);
            }
        }
    }

    /// The prompt nearest its end goes first, so that a long one does not hold up short ones. Half of the budget is
    /// kept for the oldest, so that they cannot starve it either. Of prompts that start alike, one computes the start.
    fn schedule_prompts(&mut self, step_rows: usize) {
        let ready = self.running.iter_mut().filter(|group| is_ready_to_prefill(group, &self.slots, &self.blocks));
        let mut prompts: Vec<_> = ready.enumerate().collect();
        if self.limits.caches_prompts {
            prompts.iter_mut().for_each(|(_, group)| group.catch_up(&mut self.blocks));
        }
        let mut being_computed = HashSet::new();
        let Some((_, oldest)) = prompts.first() else { return };
        let mut kept_rows = oldest.unfilled().min((step_rows - self.step.rows.len()).div_ceil(2));
        let mut scoring_rows = Limits::SCORING_ROWS / 2;
        prompts.sort_by_key(|(_, group)| group.unfilled());
        for (arrival, group) in prompts {
            if arrival == 0 {
                kept_rows = 0;
                scoring_rows += Limits::SCORING_ROWS / 2;
            }
            let next_block = group.next_block().filter(|_| self.limits.caches_prompts);
            if next_block.is_some_and(|key| being_computed.contains(&key)) {
                continue;
            }
            let first = self.step.rows.len();
            let rows = step_rows - first - kept_rows;
            group.schedule_prefill(&mut self.step, rows, &mut scoring_rows);
            being_computed.extend(next_block.filter(|_| rows > 0));
            if let Some(slot) = group.slot {
                self.step.push_adapter(first..self.step.rows.len(), slot);
            }
        }
    }
}

fn is_ready_to_prefill(group: &SequenceGroup, slots: &Slots, blocks: &BlockPool) -> bool {
    let has_adapter = group.slot.is_none_or(|slot| slots.is_loaded(slot));
    group.is_prefilling() && has_adapter && blocks.host.has_reached(group.awaited_copies)
}
