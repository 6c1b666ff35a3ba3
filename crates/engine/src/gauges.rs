//! What the engine's thread publishes, so that nobody has to wait for a step.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

#[derive(Default)]
pub(crate) struct Gauges {
    pub running: AtomicUsize,
    pub used_blocks: AtomicUsize,
    /// Prompt tokens of finished requests, by the tier that had them.
    pub device_hits: AtomicUsize,
    pub host_hits: AtomicUsize,
    pub steps: AtomicUsize,
    pub drafts: AtomicUsize,
    pub draft_tokens: AtomicUsize,
    pub accepted_tokens: AtomicUsize,
    pub is_broken: AtomicBool,
    step_start: Mutex<Option<Instant>>,
}

impl Gauges {
    /// `None` between steps.
    pub fn step_start(&self) -> MutexGuard<'_, Option<Instant>> {
        self.step_start.lock()
    }
}
