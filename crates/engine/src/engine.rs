//! The engine's thread, and the handle by which others reach it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use mkml_model::{Error, Runner};

use crate::scheduler::Scheduler;
use crate::{Completion, Failure, Limits, Rejection, Request, Vocabulary};

/// Dropping it finishes what was submitted, then ends the thread.
pub struct Engine {
    limits: Limits,
    vocabulary_size: usize,
    queued: Arc<AtomicUsize>,
    /// `None` only while being dropped.
    worker: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl Engine {
    /// The runner's device must have been built for `limits.capacity()`.
    pub fn start(mut runner: Box<dyn Runner>, vocabulary: Vocabulary, limits: Limits) -> Result<Self, Error> {
        assert!(limits.step_tokens >= limits.candidates, "a step must hold every candidate");
        runner.allocate_kv(limits.kv_blocks)?;
        let (vocabulary_size, (jobs, inbox)) = (vocabulary.len(), mpsc::channel());
        let work = move || {
            if let Err(error) = serve(&mut *runner, Scheduler::new(limits, vocabulary), &inbox) {
                tracing::error!("the engine has stopped: {error}");
            }
        };
        let thread = thread::Builder::new().name("mkml-engine".into()).spawn(work);
        let thread = thread.map_err(|e| Error::Device(format!("cannot start the engine's thread: {e}")))?;
        Ok(Self { limits, vocabulary_size, queued: Arc::default(), worker: Some((jobs, thread)) })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    /// False after a device error. Never waits for a step.
    pub fn is_running(&self) -> bool {
        self.worker.as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }

    /// `on_answer` runs on the engine's thread. It is dropped unused if the request is cancelled, or the engine dies.
    pub fn submit(
        &self,
        mut request: Request,
        on_answer: impl FnOnce(Result<Completion, Failure>) + Send + 'static,
    ) -> Result<Ticket, Rejection> {
        request.validate(&self.limits, self.vocabulary_size)?;
        request.stop.tokens.retain(|&token| (token as usize) < self.vocabulary_size);
        let place = QueuePlace::take(&self.queued, self.limits.queued_requests).ok_or(Rejection::Busy)?;
        let (mut job, ticket) = Job::new(request, on_answer);
        job.place = Some(place);
        self.worker.as_ref().and_then(|(jobs, _)| jobs.send(job).ok()).map(|()| ticket).ok_or(Rejection::Stopped)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

fn serve(runner: &mut dyn Runner, mut scheduler: Scheduler, inbox: &mpsc::Receiver<Job>) -> Result<(), Error> {
    loop {
        if scheduler.is_idle() {
            let Ok(job) = inbox.recv() else { return Ok(()) };
            scheduler.enqueue(job);
        }
        inbox.try_iter().for_each(|job| scheduler.enqueue(job));
        scheduler.advance(runner)?;
    }
}

/// Dropping it cancels the request, wherever that has got to.
#[must_use]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// A request, with the ties to its client.
pub(crate) struct Job {
    pub request: Request,
    pub submitted: Instant,
    cancelled: Arc<AtomicBool>,
    place: Option<QueuePlace>,
    on_answer: Box<dyn FnOnce(Result<Completion, Failure>) + Send>,
}

impl Job {
    pub fn new(
        request: Request,
        on_answer: impl FnOnce(Result<Completion, Failure>) + Send + 'static,
    ) -> (Self, Ticket) {
        let cancelled = Arc::<AtomicBool>::default();
        let ticket = Ticket(cancelled.clone());
        (Self { request, submitted: Instant::now(), cancelled, place: None, on_answer: Box::new(on_answer) }, ticket)
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    pub fn leave_queue(&mut self) {
        self.place = None;
    }

    pub fn answer(self, answer: Result<Completion, Failure>) {
        if !self.is_cancelled() {
            (self.on_answer)(answer);
        }
    }
}

/// Counts towards the queue's length until dropped.
struct QueuePlace(Arc<AtomicUsize>);

impl QueuePlace {
    fn take(queued: &Arc<AtomicUsize>, most: usize) -> Option<Self> {
        queued
            .fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1))
            .ok()
            .map(|_| Self(queued.clone()))
    }
}

impl Drop for QueuePlace {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
