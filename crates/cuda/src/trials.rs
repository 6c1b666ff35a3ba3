//! Lets a start go on when an optimization fails, and remembers what passed and what did not.
//!
//! The start runs all of an optimization's first uses as trials. A failed trial drops the optimization and ends the
//! attempt, and [`Gpu::falling_back`](crate::Gpu::falling_back) makes another. Each failure leaves fewer optimizations,
//! so the attempts end on the baseline at the latest.

use std::collections::HashSet;
use std::{env, fmt, mem};

use mkml_model::{Cache, Error, Result};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::Optimization;
use crate::optimization::Optimizations;

/// An optimization that failed on this kind of card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dropped {
    pub optimization: Optimization,
    pub reason: String,
}

/// A trial has trapped or hung, and only a new process can use the card.
#[derive(Debug, thiserror::Error)]
#[error("trying an optimization has cost this process the GPU. Start again, which goes on without the fault")]
pub struct LostContext {
    /// The value of [`VARIABLE`](Self::VARIABLE) for the new process.
    pub handover: String,
}

impl LostContext {
    /// Tells a new process what was dropped, which a cache that cannot be written would not.
    pub const VARIABLE: &str = "MKML_RESTART_DROPPED";
}

pub(crate) struct Trials {
    /// Salted with all that a result depends on: the card, the driver, NVRTC and the kernels' source.
    cache: Cache,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    dropped: Vec<Dropped>,
    /// The keys of the checks that this process has run.
    passed: HashSet<String>,
    /// Whether a check has been skipped because an earlier process passed it.
    has_skipped: bool,
    /// Whether an earlier process's checks no longer count.
    repeats_checks: bool,
    /// Whether the last failure is one that another attempt gets around.
    can_go_on: bool,
}

impl Trials {
    pub fn new(cache: Cache) -> Self {
        let handover = env::var(LostContext::VARIABLE).ok().and_then(|json| serde_json::from_str(&json).ok());
        let mut state = State { repeats_checks: handover.is_some(), ..State::default() };
        state.dropped = handover.unwrap_or_else(|| remembered_drops(&cache));
        Self { cache, state: state.into() }
    }

    pub fn dropped(&self) -> Vec<Dropped> {
        self.state().dropped.clone()
    }

    /// Runs work that uses the `suspects`, and that ends by waiting for the card. A failure drops the least valuable.
    pub fn run<T>(
        &self,
        suspects: Optimizations,
        what: impl fmt::Display,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        work().map_err(|error| match (error, suspects.iter().last()) {
            // A full card says nothing against an optimization.
            (Error::Device(cause), Some(optimization)) => self.drop(optimization, &what, &cause),
            (error, _) => error,
        })
    }

    /// Runs a check, unless it has passed before.
    pub fn check_once(&self, key: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
        {
            let mut state = self.state();
            if state.passed.contains(key) {
                return Ok(());
            }
            if !state.repeats_checks && self.cache.get("passed", key).is_some() {
                state.has_skipped = true;
                return Ok(());
            }
        }
        check()?;
        self.cache.put("passed", key, &[]);
        self.state().passed.insert(key.into());
        Ok(())
    }

    /// Runs the check that stands in for the skipped ones. A failure has them repeated, since they can name its cause.
    pub fn spot_check(&self, suspects: Optimizations, what: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.state().has_skipped {
            // Each suspect has just passed by itself, so the fault comes and goes, and any of them may be its cause.
            return check().map_err(|error| match error {
                Error::Device(cause) => {
                    suspects.iter().for_each(|suspect| _ = self.drop(suspect, &what, &cause));
                    Error::Device(format!("{what}: {cause}"))
                }
                error => error,
            });
        }
        check().inspect_err(|error| {
            tracing::warn!("checking every kernel again, since {what} failed: {error}");
            let mut state = self.state();
            state.has_skipped = false;
            state.repeats_checks = true;
            state.can_go_on = true;
        })
    }

    /// Whether another attempt gets around the last failure. Asking resets the answer.
    pub fn can_go_on(&self) -> bool {
        mem::take(&mut self.state().can_go_on)
    }

    pub fn lost_context(&self) -> LostContext {
        LostContext { handover: serde_json::to_string(&self.state().dropped).expect("plain data") }
    }

    fn drop(&self, optimization: Optimization, what: &dyn fmt::Display, cause: &str) -> Error {
        // A compiler's log follows the first line.
        tracing::debug!("{cause}");
        let reason = format!("{what}: {}", cause.lines().next().unwrap_or_default());
        self.cache.put("dropped", optimization.name(), reason.as_bytes());
        warn(&self.cache, optimization, &reason);
        let mut state = self.state();
        state.dropped.push(Dropped { optimization, reason: reason.clone() });
        state.can_go_on = true;
        Error::Device(reason)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

fn remembered_drops(cache: &Cache) -> Vec<Dropped> {
    let remembered = |&optimization: &Optimization| {
        let reason = String::from_utf8(cache.get("dropped", optimization.name())?).ok()?;
        warn(cache, optimization, &reason);
        Some(Dropped { optimization, reason })
    };
    Optimization::ALL.iter().filter_map(remembered).collect()
}

fn warn(cache: &Cache, optimization: Optimization, reason: &str) {
    let entry = cache.path("dropped", optimization.name()).filter(|path| path.exists());
    let remedy = entry.map(|path| format!(". To try it again, delete {}", path.display())).unwrap_or_default();
    tracing::warn!("doing without {}, which failed in {reason}{remedy}", optimization.name());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_that_shows_only_with_every_optimization_drops_them_all() {
        let trials = Trials::new(Cache::new(None, String::new()));
        let suspects = Optimizations::NONE.with(Optimization::Wgmma).with(Optimization::RunAhead);
        assert!(trials.spot_check(suspects, "a step", || Err(Error::Device("wrong sums".into()))).is_err());
        assert!(trials.dropped().iter().map(|dropped| dropped.optimization).eq(suspects.iter()) && trials.can_go_on());
    }
}
