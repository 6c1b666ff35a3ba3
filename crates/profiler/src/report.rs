//! The figures, under the names that Chaiverse published them by.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::client::FineTunes;
use crate::replay::ReplaySummary;
use crate::{Level, Workload};

/// The mean latency, in seconds, at which Chaiverse quotes throughput.
pub(crate) const USUAL_TARGET: f64 = 3.7;
/// The queue of a server with its default limits takes no more.
const MOST_CLIENTS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub(crate) model: String,
    #[serde(flatten)]
    pub(crate) workload: Workload,
    /// Whether the server said that a reward model did the ranking.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) reward_model: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) replay: Option<ReplaySummary>,
    /// `None` if the clients asked the model itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fine_tunes: Option<FineTunes>,
    pub(crate) latencies: Vec<Level>,
    /// `None` unless the measured latencies lie on both sides of 3.7 s.
    pub throughput_3p7s: Option<f64>,
    /// Only with another target or a price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) at_target: Option<AtTarget>,
    /// Its heading.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) baseline: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AtTarget {
    pub latency: f64,
    /// `None` unless the measured latencies lie on both sides of it.
    pub requests_per_second: Option<f64>,
    pub cost_per_thousand: Option<f64>,
}

impl Report {
    pub(crate) fn new(model: String, workload: Workload, mut latencies: Vec<Level>) -> Self {
        latencies.sort_by(|a, b| a.load().total_cmp(&b.load()));
        for level in &mut latencies {
            level.window_fill = level.mean_prompt_tokens / workload.input_tokens as f64;
        }
        Self {
            model,
            workload,
            reward_model: false,
            replay: None,
            fine_tunes: None,
            latencies,
            throughput_3p7s: None,
            at_target: None,
            baseline: None,
        }
    }

    /// Chaiverse's formula assumes clients that are never idle. For others, the measured throughput is interpolated.
    pub(crate) fn throughput_at(&self, latency: f64) -> Option<f64> {
        let throughput = if self.is_open_loop() || self.replay.is_some_and(|replay| replay.think_seconds > 0.0) {
            interpolate(&self.latencies, latency, |level| level.throughput)?
        } else {
            interpolate(&self.latencies, latency, Level::load)? / latency
        };
        Some((throughput * 100.0).round() / 100.0)
    }

    pub(crate) fn is_open_loop(&self) -> bool {
        self.latencies.iter().any(|level| level.rate.is_some())
    }

    /// Notes what the fine-tunes were loaded from.
    pub fn with_fine_tune_sources(mut self, sources: impl IntoIterator<Item = String>) -> Self {
        if let Some(fine_tunes) = &mut self.fine_tunes {
            fine_tunes.sources = BTreeSet::from_iter(sources).into_iter().collect();
        }
        self
    }

    pub fn verdict(&self) -> String {
        format!("throughput_3p7s: {}", quote(self.throughput_3p7s))
    }
}

pub(crate) fn quote(throughput: Option<f64>) -> String {
    throughput.map_or("outside the measured range".into(), |value| format!("{value:.2}"))
}

pub(crate) fn next_to_bracket(levels: &[Level], latency: f64) -> Option<usize> {
    let sizes =
        |slow| levels.iter().filter(move |level| (level.latency_mean > latency) == slow).map(|level| level.batch_size);
    match (sizes(false).max().unwrap_or(0), sizes(true).min()) {
        (below, None) => Some((2 * below).max(1)).filter(|&next| next <= MOST_CLIENTS),
        (below, Some(above)) => (above > below + (below / 4).max(1)).then_some(below.midpoint(above)),
    }
}

/// A figure's value at a mean latency that lies between two levels'.
fn interpolate(levels: &[Level], latency: f64, figure: fn(&Level) -> f64) -> Option<f64> {
    let [low, high] =
        levels.array_windows().find(|[low, high]| (low.latency_mean..=high.latency_mean).contains(&latency))?;
    let share = (latency - low.latency_mean) / (high.latency_mean - low.latency_mean).max(f64::MIN_POSITIVE);
    Some(figure(low) + share * (figure(high) - figure(low)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Plan;

    fn levels(means: &[(usize, f64)]) -> Vec<Level> {
        means.iter().map(|&(clients, mean)| Level::new(clients, vec![mean], 1.0)).collect()
    }

    fn quoted(levels: Vec<Level>, plan: &Plan) -> Report {
        let workload = Workload { input_tokens: 1, output_tokens: 1, best_of: 1, ranked: false, conversation: false };
        plan.quote(Report::new("m".into(), workload, levels))
    }

    fn throughput_at_target(levels: &[Level]) -> Option<f64> {
        quoted(levels.into(), &Plan::default()).throughput_3p7s
    }

    /// Mean latencies of MKML on a 24B Mistral, as Chaiverse published them, to six places.
    #[test]
    fn throughput_3p7s_reproduces_the_five_published_values() {
        let runs: [(&[(usize, f64)], f64); 5] = [
            (&[(1, 2.350377), (2, 3.210056), (3, 3.889107), (4, 4.563389), (5, 5.401225)], 0.74),
            (&[(1, 1.836353), (3, 2.724361), (5, 3.535773), (6, 3.924442), (8, 4.766178), (10, 5.731051)], 1.47),
            (&[(1, 1.884584), (3, 2.76414), (5, 3.558679), (6, 3.966532), (8, 4.801112), (10, 5.684491)], 1.44),
            (&[(1, 1.869776), (3, 2.716111), (5, 3.510091), (6, 3.89649), (8, 4.705093), (10, 5.549056)], 1.48),
            (&[(1, 1.879724), (3, 2.834731), (5, 3.687942), (6, 4.10055), (8, 4.995966), (10, 5.949337)], 1.36),
        ];
        for (means, published) in runs {
            assert_eq!(throughput_at_target(&levels(means)), Some(published));
        }
    }

    #[test]
    fn throughput_3p7s_is_never_extrapolated() {
        assert_eq!(throughput_at_target(&levels(&[(1, 1.0), (2, 3.6)])), None);
        assert_eq!(throughput_at_target(&levels(&[(1, 3.8), (2, 5.0)])), None);
    }

    #[test]
    fn the_search_ends_on_both_sides_of_3p7_seconds_or_at_an_end_of_its_range() {
        let search = |alone: f64, each_more: f64| {
            let mut found = Vec::new();
            while let Some(clients) = next_to_bracket(&levels(&found), USUAL_TARGET) {
                found.push((clients, alone + each_more * (clients - 1) as f64));
            }
            Vec::from_iter(found.into_iter().map(|(clients, _)| clients))
        };
        assert_eq!(search(1.84, 0.42), [1, 2, 4, 8, 6, 5]);
        assert_eq!(search(0.4, 0.08), [1, 2, 4, 8, 16, 32, 64, 48, 40]);
        assert_eq!((search(4.0, 1.0), search(0.1, 0.0).len()), (vec![1], 9));
    }

    #[test]
    fn rates_are_quoted_at_the_target_with_their_cost_and_the_change_from_the_baseline() {
        let at =
            |rate, throughput, latency_mean| Level { rate: Some(rate), throughput, latency_mean, ..Level::default() };
        let baseline = Some(quoted(vec![at(8.0, 3.0, 6.0)], &Plan::default()));
        let plan = Plan { latency_target: Some(2.0), price_per_hour: Some(1.8), baseline, ..Plan::default() };
        let report = quoted(vec![at(8.0, 6.0, 3.0), at(4.0, 4.0, 1.0)], &plan);
        let AtTarget { requests_per_second, cost_per_thousand, .. } = report.at_target.unwrap();
        assert_eq!([requests_per_second, cost_per_thousand], [Some(5.0), Some(0.1)]);
        let [low, high] = &report.latencies[..] else { panic!() };
        assert_eq!([low.cost_per_thousand, low.throughput_ratio], [Some(0.125), None]);
        assert_eq!([high.throughput_ratio, high.latency_ratio], [Some(2.0), Some(0.5)]);
    }
}
