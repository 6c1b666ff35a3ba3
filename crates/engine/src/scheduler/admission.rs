//! Which waiting requests start to run.

use std::collections::HashSet;

use super::Scheduler;
use crate::blocks::Hit;
use crate::group::SequenceGroup;
use crate::job::Job;
use crate::prefix::Prefix;

impl Scheduler {
    /// In order of arrival. Behind a request that has to wait, short ones may use the room meanwhile (backfilling).
    pub(super) fn admit(&mut self) {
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

    pub(super) fn free_seqs(&self) -> usize {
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
        let group = SequenceGroup::new(job, slot, hit, &mut self.blocks, &self.tokens);
        self.usual.observe_prompt(group.unfilled());
        self.running.push(group);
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
}
