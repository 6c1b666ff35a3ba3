//! What to measure, and how to quote it.

use crate::report::{AtTarget, USUAL_TARGET, next_to_bracket};
use crate::{Error, Level, Replay, Report, Workload};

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

    /// Adds the figures that follow from the levels.
    pub(crate) fn quote(&self, mut report: Report) -> Report {
        let cost = |throughput: f64| self.price_per_hour.map(|price| 1000.0 * price / (3600.0 * throughput));
        for level in &mut report.latencies {
            level.cost_per_thousand = cost(level.throughput);
            let mut earlier = self.baseline.iter().flat_map(|baseline| &baseline.latencies);
            if let Some(earlier) = earlier.find(|earlier| earlier.load() == level.load()) {
                level.throughput_ratio = Some(level.throughput / earlier.throughput);
                level.latency_ratio = Some(level.latency_mean / earlier.latency_mean);
            }
        }
        if let Some(baseline) = &self.baseline {
            let work = |report: &Report| (report.workload.best_of, report.reward_model, report.fine_tunes.is_some());
            if work(baseline) != work(&report) {
                tracing::warn!(
                    "the baseline differs in its candidates, reward model or fine-tunes: {}",
                    baseline.heading()
                );
            }
            report.baseline = Some(baseline.heading());
        }
        report.throughput_3p7s = report.throughput_at(USUAL_TARGET);
        if self.latency_target.is_some() || self.price_per_hour.is_some() {
            let latency = self.latency_target.unwrap_or(USUAL_TARGET);
            let requests_per_second = report.throughput_at(latency);
            let cost_per_thousand = requests_per_second.and_then(cost);
            report.at_target = Some(AtTarget { latency, requests_per_second, cost_per_thousand });
        }
        report
    }

    /// Fails unless a run of this workload can be set beside the baseline.
    pub(crate) fn check_comparable(&self, workload: Workload) -> Result<(), Error> {
        let Some(baseline) = &self.baseline else { return Ok(()) };
        let replay = self.replay.as_ref().map(Replay::summary);
        // A replay's sizes are the server's, and may be what is being compared.
        let earlier =
            Workload { ranked: baseline.workload.ranked || baseline.workload.conversation, ..baseline.workload };
        let is_same = baseline.replay == replay && (replay.is_some() || earlier == workload);
        if is_same && baseline.is_open_loop() != self.rates.is_empty() {
            return Ok(());
        }
        Err(Error::OtherWorkload(baseline.heading()))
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
