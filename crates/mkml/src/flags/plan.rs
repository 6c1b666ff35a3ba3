//! The flags that `bench` and `profile` share: what to measure, and how to quote it.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use mkml_pipeline::Conversations;
use mkml_profiler::{Plan, Replay, Report};

use crate::submissions::seconds;

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
pub struct PlanArgs {
    /// The numbers of clients to measure [default: 1,2,4 for bench, and --bracket for profile]
    #[arg(long, value_delimiter = ',')]
    batch_sizes: Vec<NonZeroUsize>,
    /// Choose the batch sizes, to land on both sides of --latency-target
    #[arg(long, conflicts_with_all = ["batch_sizes", "stop_above"])]
    bracket: bool,
    /// In place of clients, so many requests a second arrive at random. Each is timed from when it was due
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = positive, conflicts_with_all = ["batch_sizes", "bracket", "think_time"])]
    rate: Vec<f64>,
    /// Skip the remaining batch sizes or rates once the mean latency is above this
    #[arg(long, value_name = "SECONDS")]
    stop_above: Option<f64>,
    /// Requests at each level, and at least one a client [default: 3 a client or live conversation, and 100 at a rate]
    #[arg(long)]
    requests: Option<NonZeroUsize>,
    /// Replay this chat log turn by turn, with the server's submission
    #[arg(long, value_name = "FILE")]
    conversations: Option<PathBuf>,
    /// How many of them take turns, and at least one a client [default: 32]
    #[arg(long, value_name = "N", requires = "conversations")]
    live: Option<NonZeroUsize>,
    /// From a reply to its conversation's next request [default: none]
    #[arg(long, value_name = "SECONDS", value_parser = pause, requires = "conversations")]
    think_time: Option<Duration>,
    /// Quote the throughput at this mean latency [default: 3.7]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    latency_target: Option<Duration>,
    /// Give the cost of a thousand requests, on a machine at this price
    #[arg(long, value_name = "X", value_parser = positive)]
    price_per_hour: Option<f64>,
    /// Give the change from an earlier run's --json
    #[arg(long, value_name = "FILE.json")]
    baseline: Option<PathBuf>,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

fn positive(text: &str) -> Result<f64> {
    text.parse().ok().filter(|number| (1e-6..1e12).contains(number)).context("expected a number above 0")
}

fn pause(text: &str) -> Result<Duration> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { seconds(text) }
}

impl PlanArgs {
    /// Reads its files. With no `usual_batch_sizes`, they are searched for by default.
    pub fn plan(&self, usual_batch_sizes: &[usize]) -> Result<Plan> {
        let mut plan = Plan {
            batch_sizes: self.batch_sizes.iter().map(|size| size.get()).collect(),
            rates: self.rate.clone(),
            requests: self.requests.map(NonZeroUsize::get),
            stop_above: self.stop_above,
            latency_target: self.latency_target.map(|target| target.as_secs_f64()),
            price_per_hour: self.price_per_hour,
            ..Plan::default()
        };
        if plan.batch_sizes.is_empty() && !self.bracket {
            plan.batch_sizes = usual_batch_sizes.into();
        }
        if let Some(path) = &self.conversations {
            let mut replay = Replay::new(Conversations::read(path, usize::MAX)?);
            replay.live = self.live.map_or(replay.live, NonZeroUsize::get);
            replay.think_time = self.think_time.unwrap_or_default();
            plan.replay = Some(replay);
        }
        if let Some(path) = &self.baseline {
            let report = serde_json::from_str(&mkml_loader::read_lines(path)?);
            plan.baseline = Some(report.with_context(|| format!("{} is not the --json of a run", path.display()))?);
        }
        Ok(plan)
    }

    pub fn draw(&self, report: &Report) -> Result<()> {
        let Some(path) = &self.plot else { return Ok(()) };
        fs::write(path, mkml_profiler::plot(report)?).with_context(|| format!("cannot write {}", path.display()))
    }
}
