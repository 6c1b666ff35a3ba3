//! The engine's thread, and the handle by which others reach it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use mkml_model::{Error, ModelRunner};

use crate::gauges::Gauges;
use crate::job::{Job, QueuePlace, Ticket};
use crate::rejection::require;
use crate::scheduler::Scheduler;
use crate::{Drafter, Event, Failure, Limits, Rejection, Request, Vocabulary};

/// Dropping it finishes what was submitted, then ends the thread.
pub struct Engine {
    limits: Limits,
    vocabulary_size: usize,
    adapter_slots: usize,
    queued: Arc<AtomicUsize>,
    gauges: Arc<Gauges>,
    /// `None` only while being dropped.
    worker: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

#[derive(Default)]
pub struct Stats {
    pub waiting: usize,
    pub running: usize,
    /// The share of the KV cache that requests hold. What is only cached counts as free.
    pub kv_usage: f64,
    /// Prompt tokens of finished requests that came from each tier of the cache.
    pub device_hits: usize,
    pub host_hits: usize,
    /// Passes of the model.
    pub steps: usize,
    /// A draft is one candidate's drafted tokens in one step.
    pub drafts: usize,
    pub draft_tokens: usize,
    pub accepted_tokens: usize,
}

impl Engine {
    /// The runner's device must have been built for `limits.capacity()`.
    pub fn start(
        mut runner: Box<dyn ModelRunner>,
        drafter: Option<Drafter>,
        vocabulary: Vocabulary,
        limits: Limits,
    ) -> Result<Self, Error> {
        assert!(limits.step_tokens >= limits.candidates, "a step must hold every candidate");
        let vocabulary_size = vocabulary.len();
        let (jobs, inbox) = mpsc::channel();
        let adapter_slots = runner.adapter_slots().map_or(0, |slots| slots.count());
        let mut scheduler = Scheduler::new(&mut *runner, drafter, vocabulary, limits)?;
        let gauges = scheduler.gauges.clone();
        let work = move || {
            let Err(error) = serve(&mut *runner, &mut scheduler, &inbox) else { return };
            tracing::error!("the engine has stopped: {error}");
            // Before any client hears of it, so that the probes already agree.
            scheduler.gauges.is_broken.store(true, Relaxed);
            let failure = Failure::Device(error.to_string());
            scheduler.fail_all(&failure);
            inbox.iter().for_each(|job| job.tell(Event::Finished(Err(failure.clone()))));
        };
        let thread = thread::Builder::new().name("mkml-engine".into()).spawn(work);
        let thread = thread.map_err(|e| Error::Device(format!("cannot start the engine's thread: {e}")))?;
        Ok(Self {
            limits,
            vocabulary_size,
            adapter_slots,
            queued: Arc::default(),
            gauges,
            worker: Some((jobs, thread)),
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    /// How many fine-tunes can run at once.
    pub fn adapter_slots(&self) -> usize {
        self.adapter_slots
    }

    /// False after a device error, and while it is stuck.
    pub fn is_running(&self) -> bool {
        let has_thread = self.worker.as_ref().is_some_and(|(_, thread)| !thread.is_finished());
        has_thread && !self.gauges.is_broken.load(Relaxed) && !self.is_stuck()
    }

    /// Whether the step under way is past its timeout. Its requests then hear nothing, so their owners must ask.
    pub fn is_stuck(&self) -> bool {
        self.gauges.step_start().is_some_and(|start| start.elapsed() > self.limits.step_timeout)
    }

    pub fn stats(&self) -> Stats {
        Stats {
            waiting: self.queued.load(Relaxed),
            running: self.gauges.running.load(Relaxed),
            kv_usage: self.gauges.used_blocks.load(Relaxed) as f64 / self.limits.kv_blocks as f64,
            device_hits: self.gauges.device_hits.load(Relaxed),
            host_hits: self.gauges.host_hits.load(Relaxed),
            steps: self.gauges.steps.load(Relaxed),
            drafts: self.gauges.drafts.load(Relaxed),
            draft_tokens: self.gauges.draft_tokens.load(Relaxed),
            accepted_tokens: self.gauges.accepted_tokens.load(Relaxed),
        }
    }

    /// Whether a request would get [`Rejection::Busy`] now.
    pub fn is_full(&self) -> bool {
        !self.has_room(self.queued.load(Acquire))
    }

    /// An idle engine is about to take the first in its queue, so that one does not count.
    fn has_room(&self, queued: usize) -> bool {
        let is_idle = self.gauges.running.load(Relaxed) == 0;
        queued.saturating_sub(is_idle.into()) < self.limits.queued_requests
    }

    /// Refuses what is malformed, or could not run even alone.
    pub fn check(&self, request: &Request) -> Result<(), Rejection> {
        request.validate(&self.limits, self.vocabulary_size)
    }

    /// `listener` runs on the engine's thread, so it must not block. It hears nothing once the request is cancelled.
    pub fn submit(&self, mut request: Request, listener: impl Fn(Event) + Send + 'static) -> Result<Ticket, Rejection> {
        self.check(&request)?;
        require(request.fine_tune.is_none() || self.adapter_slots > 0, "model", || {
            "is a fine-tune, and there is no room for one".into()
        })?;
        request.stop.tokens.retain(|&token| (token as usize) < self.vocabulary_size);
        let (jobs, _) = self.worker.as_ref().filter(|_| self.is_running()).ok_or(Rejection::Stopped)?;
        let (mut job, ticket) = Job::new(request, listener);
        job.place = Some(QueuePlace::take(&self.queued, |queued| self.has_room(queued)).ok_or(Rejection::Busy)?);
        jobs.send(job).map(|()| ticket).map_err(|_| Rejection::Stopped)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            if !self.is_stuck() {
                // A panic there has been printed already.
                let _ = thread.join();
            }
        }
    }
}

fn serve(runner: &mut dyn ModelRunner, scheduler: &mut Scheduler, inbox: &mpsc::Receiver<Job>) -> Result<(), Error> {
    loop {
        if scheduler.is_idle() {
            let Ok(job) = inbox.recv() else { return Ok(()) };
            scheduler.enqueue(job);
        }
        inbox.try_iter().for_each(|job| scheduler.enqueue(job));
        *scheduler.gauges.step_start() = Some(Instant::now());
        let outcome = scheduler.advance(runner);
        *scheduler.gauges.step_start() = None;
        outcome?;
    }
}
