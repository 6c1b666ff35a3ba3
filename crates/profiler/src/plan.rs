//! What to measure, and how to quote it.

use crate::report::{USUAL_TARGET, next_to_bracket};
use crate::{Level, Replay, Report};

/// The default searches for the numbers of clients on both sides of 3.7 s.
#[derive(Clone, Default)]
pub struct Plan {
    /// Numbers of clients, each of which sends a request when its last has returned. With none, they are searched for.
    pub batch_sizes: Vec<usize>,
    /// In their place, requests a second that arrive at random, whatever has returned.
    pub rates: Vec<f64>,
    /// At each level.
    pub requests: Option<usize>,
    /// The mean latency, in seconds, above which the remaining levels are skipped.
    pub stop_above: Option<f64>,
    /// In place of the workload's made-up prompts.
    pub replay: Option<Replay>,
    /// The mean latency, in seconds, at which throughput is quoted.
    pub latency_target: Option<f64>,
    pub price_per_hour: Option<f64>,
    /// An earlier run of the same workload.
    pub baseline: Option<Report>,
}

#[derive(Clone, Copy)]
pub(crate) enum Load {
    Clients(usize),
    Rate(f64),
}

impl Plan {
    /// Whether its `throughput_3p7s` compares with that of the default.
    pub fn is_usual(&self) -> bool {
        let searches = self.batch_sizes.is_empty() && self.rates.is_empty() && self.latency_target.is_none();
        searches && self.requests.is_none() && self.stop_above.is_none() && self.replay.is_none()
    }

    pub(crate) fn next(&self, levels: &[Level]) -> Option<Load> {
        if levels.last().zip(self.stop_above).is_some_and(|(last, seconds)| last.latency_mean > seconds) {
            None
        } else if !self.rates.is_empty() {
            self.rates.get(levels.len()).copied().map(Load::Rate)
        } else if !self.batch_sizes.is_empty() {
            self.batch_sizes.get(levels.len()).copied().map(Load::Clients)
        } else {
            next_to_bracket(levels, self.latency_target.unwrap_or(USUAL_TARGET)).map(Load::Clients)
        }
    }
}
