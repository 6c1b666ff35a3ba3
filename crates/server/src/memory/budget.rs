//! The memory budget of the request path.
//!
//! A request draws on its shares in turn: for its body, for the work of parsing and tokenizing, and for what it holds
//! until its answer is sent. Only work waits for memory, and work never waits for anything else, so nothing deadlocks.

use std::sync::{Arc, LazyLock};

use axum::http::StatusCode;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::error::ApiError;

pub(crate) const MIB: usize = 1 << 20;
/// What any job may need, whatever its body's size: a tokenizer's window, and a prompt as long as templates can make.
const WORKSPACE_BYTES: usize = 31 * MIB;
/// A chat request is far below this, in each share.
pub(crate) const LARGE_BYTES: usize = MIB;
const LARGE_JOBS: usize = 2;

/// The allocator keeps freed memory for each thread, so large jobs stay on a few. A panic fails only its own job.
static LARGE_JOB_THREADS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let pool = ThreadPoolBuilder::new().num_threads(LARGE_JOBS).panic_handler(drop);
    pool.thread_name(|_| "mkml-large-job".into()).build().expect("a few threads can be started")
});

pub(crate) struct Budget {
    pub bodies: Share,
    pub answers: Share,
    small_work: Share,
    /// Apart, so that no small job waits behind a large one.
    large_work: Share,
    large_jobs: Arc<Semaphore>,
}

impl Budget {
    pub const DEFAULT_BYTES: usize = 768 * MIB;
    /// It takes one job with a body of the largest size.
    pub const MIN_BYTES: usize = 240 * MIB;

    pub fn new(bytes: usize) -> Self {
        let sixth = bytes / 6;
        Self {
            bodies: Share::new("the bodies in flight", sixth, 0),
            answers: Share::new("the requests and answers in flight", 2 * sixth, sixth / 4),
            small_work: Share::new("small jobs", sixth, 0),
            large_work: Share::new("large jobs", 2 * sixth, 0),
            large_jobs: Semaphore::new(LARGE_JOBS).into(),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.bodies.used_bytes()
            + self.small_work.used_bytes()
            + self.large_work.used_bytes()
            + self.answers.used_bytes()
    }

    /// The most that one job can be given.
    pub fn largest_job(&self) -> usize {
        self.large_work.bytes - WORKSPACE_BYTES
    }

    /// Runs a job once there is memory for it, on a thread where it holds up no probe.
    pub async fn work<T: Send + 'static>(
        &self,
        bytes: usize,
        job: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let is_large = bytes > LARGE_BYTES;
        let turn = self.large_jobs.clone().acquire_many_owned(is_large.into()).await;
        let kibibytes = (WORKSPACE_BYTES + bytes.min(self.largest_job())) / 1024;
        let share = if is_large { &self.large_work } else { &self.small_work };
        let memory = share.kibibytes.clone().acquire_many_owned(kibibytes as u32).await;
        let (sender, outcome) = oneshot::channel();
        // The job keeps the permits, since it goes on if its client leaves.
        let job = move || {
            let outcome = job();
            if is_large {
                return_freed_memory();
            }
            drop((turn, memory));
            drop(sender.send(outcome));
        };
        if is_large {
            LARGE_JOB_THREADS.spawn(job);
        } else {
            tokio::task::spawn_blocking(job);
        }
        outcome.await.map_err(|_| ApiError::internal("the request's work panicked"))?
    }
}

/// glibc would keep it, and the next job may run on another thread.
fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[derive(Clone)]
pub(crate) struct Share {
    holders: &'static str,
    bytes: usize,
    /// Only small reservations may use this much of it, so that ordinary requests go on during a burst of large ones.
    headroom: usize,
    kibibytes: Arc<Semaphore>,
}

impl Share {
    fn new(holders: &'static str, bytes: usize, headroom: usize) -> Self {
        Self { holders, bytes, headroom, kibibytes: Semaphore::new(bytes / 1024).into() }
    }

    /// An empty one.
    pub fn reserve(&self) -> Reservation {
        let permit = self.kibibytes.clone().try_acquire_many_owned(0).expect("it is never closed");
        Reservation { share: self.clone(), bytes: 0, permit }
    }

    fn used_bytes(&self) -> usize {
        (self.bytes / 1024 - self.kibibytes.available_permits()) * 1024
    }
}

/// Part of a share, until it is dropped.
pub(crate) struct Reservation {
    share: Share,
    bytes: usize,
    permit: OwnedSemaphorePermit,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// 429 if there is no room now, and 400 if there never will be.
    pub fn resize(&mut self, bytes: usize) -> Result<(), ApiError> {
        let share = &self.share;
        let wanted = bytes.div_ceil(1024);
        let held = self.permit.num_permits();
        if wanted <= held {
            drop(self.permit.split(held - wanted));
            self.bytes = bytes;
            return Ok(());
        }
        let limit = if bytes > LARGE_BYTES { share.bytes - share.headroom } else { share.bytes };
        if bytes > limit {
            return Err(answer_too_large(bytes, limit));
        }
        let has_room = share.used_bytes() + (wanted - held) * 1024 <= limit;
        let more = has_room.then(|| share.kibibytes.clone().try_acquire_many_owned((wanted - held) as u32));
        let Some(Ok(more)) = more else {
            let message = format!("{} are at their {} MiB of --request-memory", share.holders, share.bytes / MIB);
            return Err(ApiError::busy(message));
        };
        self.permit.merge(more);
        self.bytes = bytes;
        Ok(())
    }
}

pub(crate) fn answer_too_large(bytes: usize, limit: usize) -> ApiError {
    let message = format!(
        "the answer needs {} MiB or more, and the server's --request-memory allows {} MiB. Ask for fewer tokens, \
         replies or log-probabilities, or for a stream",
        bytes.div_ceil(MIB),
        limit / MIB
    );
    ApiError::new(StatusCode::BAD_REQUEST, message)
}

/// Bytes that keep their reservation for as long as anything refers to them.
pub(crate) struct Reserved<L> {
    pub bytes: Vec<u8>,
    pub reservation: L,
}

impl<L> AsRef<[u8]> for Reserved<L> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
