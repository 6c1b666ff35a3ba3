//! A card's context, and how long a thread waits for its work.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use mkml_model::{Error, Result};

use super::Raw;

/// A limited wait spins for this long, so that it does not blur the tuner's timings, and then sleeps between polls.
const SPIN: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

thread_local!(static WAIT_LIMIT: Cell<Option<Duration>> = const { Cell::new(None) });

/// Runs `work` with a limit on each of this thread's waits for a card. The driver's own waits have none.
pub(crate) fn with_wait_limit<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    let earlier = WAIT_LIMIT.replace(Some(limit));
    let result = work();
    WAIT_LIMIT.set(earlier);
    result
}

/// A card's primary context, which is kept for the life of the process.
#[derive(Clone, Copy)]
pub(crate) struct Context(&'static Primary);

struct Primary {
    raw: Raw<sys::CUctx_st>,
    /// Once a wait has run out, every call fails. Freeing memory, for one, would wait for ever.
    is_hung: AtomicBool,
}

impl Context {
    pub(super) fn new(raw: sys::CUcontext) -> Self {
        Self(Box::leak(Box::new(Primary { raw: Raw(raw), is_hung: AtomicBool::new(false) })))
    }

    pub(super) fn bind(self) -> Result<()> {
        if self.0.is_hung.load(Relaxed) {
            return Err(Error::Device("a kernel has hung".into()));
        }
        // SAFETY: the context is never released.
        unsafe { driver!(cuCtxSetCurrent(self.0.raw.0)) }
    }

    /// Whether a kernel has trapped or hung, after which only a new process can use the card.
    pub fn is_lost(self) -> bool {
        self.free_and_total_bytes().is_err()
    }

    /// Waits by `block`, or by polling `is_done` if this thread has a limit.
    pub(super) fn wait(self, block: impl FnOnce() -> Result<()>, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let Some(limit) = WAIT_LIMIT.get() else { return block() };
        let start = Instant::now();
        while !is_done()? {
            let waited = start.elapsed();
            if waited > limit {
                self.0.is_hung.store(true, Relaxed);
                return Err(Error::Device(format!("a kernel has not finished after {limit:.0?} (--step-timeout)")));
            }
            if waited < SPIN { thread::yield_now() } else { thread::sleep(POLL_INTERVAL) }
        }
        Ok(())
    }
}
