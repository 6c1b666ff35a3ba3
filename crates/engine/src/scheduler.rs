//! Continuous batching: schedule a step, run it, record its tokens.
//!
//! Where the device allows it, a decode step is queued before the one under way has given its tokens, so that the device
//! does not wait for the host.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use mkml_model::{ModelRunner, Sample, Step, StepQueue, TokenId};

use crate::blocks::{BlockPool, Hit};
use crate::fine_tune::Slots;
use crate::gauges::Gauges;
use crate::group::SequenceGroup;
use crate::host_cache::HostCache;
use crate::job::Job;
use crate::prefix::Prefix;
use crate::{Event, Failure, Limits, Vocabulary};

/// How soon it looks again, when all that it has is waiting for an adapter to load.
const LOAD_POLL: Duration = Duration::from_micros(200);

pub(crate) struct Scheduler {
    limits: Limits,
    vocabulary: Vocabulary,
    /// Ids that the model has and the tokenizer lacks.
    unknown: Vec<TokenId>,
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
    pub fn new(limits: Limits, vocabulary: Vocabulary, adapter_slots: usize) -> Self {
        let unknown = (0..).zip(&vocabulary).filter(|(_, piece)| piece.is_none()).map(|(id, _)| id).collect();
        let mut blocks = BlockPool::new(limits.kv_blocks);
        blocks.host = HostCache::new(limits.host_blocks);
        Self {
            limits,
            vocabulary,
            unknown,
            blocks,
            gauges: Arc::default(),
            slots: Slots::new(adapter_slots),
            waiting: VecDeque::new(),
            running: Vec::new(),
            decoding: Vec::new(),
            step: Step::default(),
            is_ahead: false,
        }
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
        if !self.is_ahead {
            self.schedule();
            if self.step.rows.is_empty() {
                return self.pause(runner);
            }
        }
        let samples = if runner.queue().is_some() { self.run_ahead(runner)? } else { runner.run(&self.step)? };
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
    /// since a request that arrived meanwhile would wait for it too.
    fn run_ahead<'a>(&mut self, runner: &'a mut dyn ModelRunner) -> mkml_model::Result<&'a [Sample]> {
        fn queue(runner: &mut dyn ModelRunner) -> &mut dyn StepQueue {
            runner.queue().expect("the device runs ahead")
        }
        if !self.is_ahead {
            queue(runner).submit(&self.step)?;
        }
        self.clear_step();
        if !self.running.iter().any(SequenceGroup::is_prefilling) {
            self.schedule_candidates(SequenceGroup::schedule_ahead);
        }
        self.is_ahead = !self.step.rows.is_empty();
        if self.is_ahead {
            queue(runner).submit(&self.step)?;
        }
        queue(runner).collect()
    }

    fn record(&mut self, samples: &[Sample]) {
        for group in &mut self.running {
            group.record(samples, &self.vocabulary, &mut self.blocks);
            if self.limits.caches_prompts {
                group.publish(&mut self.blocks);
            }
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

    /// In order of arrival. Behind a request that has to wait, short ones may use the room meanwhile (backfilling).
    fn admit(&mut self) {
        while !self.waiting.is_empty() && self.try_admit(0) {}
        self.admit_beside_slotless();
        let mut index = 1;
        while let Some(max_tokens) = self.backfill_limit() {
            let num_seqs = self.free_seqs();
            let blocks = self.blocks.available();
            // It spares the cache a lookup for each request in a long queue.
            let may_fit = |job: &Job| {
                let request = &job.request;
                request.max_tokens <= max_tokens
                    && request.candidates <= num_seqs
                    && request.candidates * request.tail_blocks() < blocks
            };
            let passed = (index..self.waiting.len()).find(|&at| may_fit(&self.waiting[at]) && self.try_admit(at));
            let Some(at) = passed else { return };
            index = at;
        }
    }

    /// While the first in the queue waits for a slot, the base's requests may have all but its sequences and blocks.
    fn admit_beside_slotless(&mut self) {
        let is_slotless = |job: &&Job| job.fine_tune.as_deref().is_some_and(|own| self.slots.find(own).is_none());
        let Some(first) = self.waiting.front().filter(is_slotless) else { return };
        let kept_seqs = first.request.candidates;
        let kept_blocks = first.request.blocks();
        let mut index = 1;
        while let Some(Job { request, fine_tune, .. }) = self.waiting.get(index) {
            let may_pass = fine_tune.is_none()
                && kept_seqs + request.candidates <= self.free_seqs()
                && kept_blocks + request.blocks() <= self.blocks.available();
            if !(may_pass && self.try_admit(index)) {
                index += 1;
            }
        }
    }

    fn free_seqs(&self) -> usize {
        self.limits.candidates - self.running.iter().map(SequenceGroup::num_seqs).sum::<usize>()
    }

    fn try_admit(&mut self, index: usize) -> bool {
        let job = &self.waiting[index];
        let slot = job.fine_tune.as_deref().and_then(|fine_tune| self.slots.find(fine_tune));
        if job.request.candidates > self.free_seqs() || (job.fine_tune.is_some() && slot.is_none()) {
            return false;
        }
        let hit = self.cached_start(job);
        if !self.blocks.can_provide(job.request.blocks(), &hit) {
            return false;
        }
        let mut job = self.waiting.remove(index).expect("it was just read");
        // It counts as running before it stops counting as queued.
        let _place = job.place.take();
        if let Some((slot, fine_tune)) = slot.zip(job.fine_tune.as_deref()) {
            self.slots.take(slot, fine_tune);
        }
        self.running.push(SequenceGroup::new(job, slot, hit, &mut self.blocks, &self.unknown));
        self.update_gauges();
        true
    }

    fn cached_start(&self, job: &Job) -> Hit {
        let root = job.fine_tune.as_deref().map_or(Prefix::default(), |fine_tune| fine_tune.root);
        self.blocks.find(root.salted(job.request.cache_salt), job.request.reusable_prompt())
    }

    /// The `max_tokens` up to which a request may pass the first in the queue: the most among the older ones that it
    /// waits for. `None` once only those that passed are in the way, so the first cannot starve.
    fn backfill_limit(&self) -> Option<usize> {
        let first = self.waiting.front().filter(|_| self.waiting.len() > 1)?;
        let older = || self.running.iter().filter(|group| group.job.submitted <= first.submitted);
        let passed = self.running.iter().filter(|group| group.job.submitted > first.submitted);
        let has_seqs =
            older().map(SequenceGroup::num_seqs).sum::<usize>() + first.request.candidates <= self.limits.candidates;
        let lacking_blocks = first.request.blocks().saturating_sub(passed.map(SequenceGroup::blocks).sum());
        let has_slot = first.fine_tune.as_deref().is_none_or(|fine_tune| {
            let own = self.slots.find(fine_tune);
            let taken: HashSet<_> = older().filter_map(|group| group.slot).filter(|&slot| Some(slot) != own).collect();
            taken.len() < self.slots.count()
        });
        if has_seqs && has_slot && self.blocks.can_provide(lacking_blocks, &self.cached_start(first)) {
            return None;
        }
        older().map(|group| group.job.request.max_tokens).max()
    }

    fn update_gauges(&self) {
        self.gauges.running.store(self.running.len(), Relaxed);
        self.gauges.used_blocks.store(self.limits.kv_blocks - self.blocks.available(), Relaxed);
    }

    /// Every live candidate gets a row, and prompts share what is left of the budget.
    fn schedule(&mut self) {
        self.clear_step();
        self.schedule_candidates(SequenceGroup::schedule_decode);
        self.schedule_prompts();
    }

    fn clear_step(&mut self) {
        self.step.clear();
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
    fn schedule_prompts(&mut self) {
        let has_adapter = |group: &SequenceGroup| group.slot.is_none_or(|slot| self.slots.is_loaded(slot));
        let has_blocks = |group: &SequenceGroup| self.blocks.host.has_reached(group.awaited_copies);
        let ready =
            self.running.iter_mut().filter(|group| group.is_prefilling() && has_adapter(group) && has_blocks(group));
        let mut prompts: Vec<_> = ready.enumerate().collect();
        if self.limits.caches_prompts {
            prompts.iter_mut().for_each(|(_, group)| group.catch_up(&mut self.blocks));
        }
        let mut being_computed = HashSet::new();
        let Some((_, oldest)) = prompts.first() else { return };
        let mut kept_rows = oldest.unfilled().min((self.limits.step_tokens - self.step.rows.len()).div_ceil(2));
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
            let rows = self.limits.step_tokens - first - kept_rows;
            group.schedule_prefill(&mut self.step, rows, &mut scoring_rows);
            being_computed.extend(next_block.filter(|_| rows > 0));
            if let Some(slot) = group.slot {
                self.step.push_adapter(first..self.step.rows.len(), slot);
            }
        }
    }
}
