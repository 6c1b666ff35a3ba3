//! A request, with the ties to its client.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use crate::{Event, FineTune, Request};

/// Dropping it cancels the request, wherever that has got to.
#[must_use]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

pub(crate) struct Job {
    pub request: Request,
    pub fine_tune: Option<FineTuneUse>,
    pub submitted: Instant,
    pub place: Option<QueuePlace>,
    cancelled: Arc<AtomicBool>,
    listener: Box<dyn Fn(Event) + Send>,
}

impl Job {
    pub fn new(request: Request, listener: impl Fn(Event) + Send + 'static) -> (Self, Ticket) {
        let cancelled = Arc::<AtomicBool>::default();
        let ticket = Ticket(cancelled.clone());
        let listener = Box::new(listener);
        let fine_tune = request.fine_tune.clone().map(FineTuneUse::new);
        let job = Self { request, fine_tune, submitted: Instant::now(), cancelled, place: None, listener };
        (job, ticket)
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    pub fn tell(&self, event: Event) {
        if !self.is_cancelled() {
            (self.listener)(event);
        }
    }
}

/// Counts among a fine-tune's requests until dropped.
pub(crate) struct FineTuneUse(Arc<FineTune>);

impl FineTuneUse {
    pub fn new(fine_tune: Arc<FineTune>) -> Self {
        fine_tune.requests.fetch_add(1, Relaxed);
        Self(fine_tune)
    }
}

impl Deref for FineTuneUse {
    type Target = FineTune;

    fn deref(&self) -> &FineTune {
        &self.0
    }
}

impl Drop for FineTuneUse {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Relaxed);
    }
}

/// Counts towards the queue's length until dropped.
pub(crate) struct QueuePlace(Arc<AtomicUsize>);

impl QueuePlace {
    pub fn take(queued: &Arc<AtomicUsize>, has_room: impl Fn(usize) -> bool) -> Option<Self> {
        let taken = queued.fetch_update(Acquire, Acquire, |count| has_room(count).then_some(count + 1));
        taken.ok().map(|_| Self(queued.clone()))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}
