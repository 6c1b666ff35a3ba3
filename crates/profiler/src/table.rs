//! A report as text.

use std::fmt;

use crate::client::FineTunes;
use crate::replay::ReplaySummary;
use crate::report::{AtTarget, quote};
use crate::{Level, Report, Workload};

/// A title, and a level's cell. A column with no cell is left out.
type Column = (&'static str, fn(&Level) -> Option<String>);

fn figure(value: Option<f64>) -> Option<String> {
    value.map(|value| format!("{value:.3}"))
}

const COLUMNS: [Column; 16] = [
    ("clients", |level| level.rate.is_none().then(|| level.batch_size.to_string())),
    ("arrivals/s", |level| figure(level.rate)),
    ("requests/s", |level| figure(Some(level.throughput))),
    (" mean s", |level| figure(Some(level.latency_mean))),
    ("  p50 s", |level| figure(Some(level.latency_p50))),
    ("  p90 s", |level| figure(Some(level.latency_p90))),
    ("cached", |level| Some(format!("{:.1}%", 100.0 * level.cached_share))),
    ("window", |level| Some(format!("{:.1}%", 100.0 * level.window_fill))),
    ("fine-tunes", |level| level.fine_tunes.map(|count| count.to_string())),
    ("  p99 s", |level| figure(level.latency_p99)),
    ("live", |level| level.live.map(|count| count.to_string())),
    ("first token s", |level| figure(level.first_token_mean)),
    ("refused", |level| level.refused.map(|count| count.to_string())),
    ("cost/1,000", |level| level.cost_per_thousand.map(|cost| format!("{cost:.4}"))),
    ("× baseline's requests/s", |level| figure(level.throughput_ratio)),
    ("× its mean", |level| figure(level.latency_ratio)),
];
/// These say nothing of made-up prompts.
const CONVERSATION_COLUMNS: [&str; 2] = ["cached", "window"];

impl Report {
    pub(crate) fn heading(&self) -> String {
        let Workload { input_tokens, output_tokens, best_of, ranked, .. } = self.workload;
        let bound = if self.replay.is_some() { "up to " } else { "" };
        let ranking = match (self.reward_model, ranked) {
            (true, _) => "ranked by the reward model",
            (false, true) => "ranked",
            (false, false) => "not ranked",
        };
        let mut heading = format!(
            "{}: {bound}{input_tokens} tokens in, best of {best_of}, {output_tokens} out, {ranking}",
            self.model
        );
        if let Some(FineTunes { loaded, .. }) = &self.fine_tunes {
            heading += &format!(", on fine-tunes ({loaded} loaded)");
        }
        if let Some(ReplaySummary { conversations, think_seconds, .. }) = self.replay {
            heading += &format!(", replaying {conversations} conversations ({think_seconds} s to think)");
        }
        if self.is_open_loop() {
            heading += ", open loop";
        }
        heading
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.heading())?;
        if let Some(fine_tunes) = self.fine_tunes.as_ref().filter(|fine_tunes| !fine_tunes.sources.is_empty()) {
            writeln!(f, "loaded from {}", fine_tunes.sources.join(", "))?;
        }
        if let Some(baseline) = &self.baseline {
            writeln!(f, "the baseline was {baseline}")?;
        }
        let mut columns = COLUMNS.to_vec();
        columns.retain(|(title, _)| self.workload.conversation || !CONVERSATION_COLUMNS.contains(title));
        columns.retain(|(_, cell)| self.latencies.iter().any(|level| cell(level).is_some()));
        writeln!(f, "\n{}", Vec::from_iter(columns.iter().map(|(title, _)| *title)).join("  "))?;
        for level in &self.latencies {
            let padded =
                |(title, cell): &Column| format!("{:>1$}", cell(level).unwrap_or_default(), title.chars().count());
            writeln!(f, "{}", Vec::from_iter(columns.iter().map(padded)).join("  "))?;
        }
        write!(f, "\n{}", self.verdict())?;
        if let Some(AtTarget { latency, requests_per_second, cost_per_thousand }) = self.at_target {
            write!(f, "\nrequests a second at a mean of {latency} s: {}", quote(requests_per_second))?;
            if let Some(cost) = cost_per_thousand {
                write!(f, ", at {cost:.4} a thousand")?;
            }
        }
        Ok(())
    }
}
