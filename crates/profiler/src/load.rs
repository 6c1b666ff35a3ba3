//! Puts a server under load, one level at a time.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use reqwest::StatusCode;

use crate::conversation::Conversation;
use crate::level::Sample;
use crate::plan::Load;
use crate::replay::Live;
use crate::{Client, Error, Level, Plan, Report, Workload};

/// By default a client or a live conversation has so many requests at each level.
const USUAL_TURNS: usize = 3;
/// By default, so many arrive at each rate. A p99 needs as many.
const USUAL_ARRIVALS: usize = 100;

struct Measurement<'a> {
    client: &'a Client,
    workload: Workload,
    requests: Option<usize>,
    /// They go on from one level to the next.
    live: Option<Live<'a>>,
}

impl Client {
    /// With a replay, the workload's sizes are those that the server gave.
    pub async fn run(&self, workload: Workload, plan: &Plan) -> Result<Report, Error> {
        plan.check_comparable(workload)?;
        let live = plan.replay.as_ref().map(|replay| Live::new(self, replay));
        let run = Measurement { client: self, workload, requests: plan.requests, live };
        Ok(plan.quote(run.levels(plan).await?))
    }
}

impl Measurement<'_> {
    async fn levels(&self, plan: &Plan) -> Result<Report, Error> {
        tracing::info!("warming up");
        if self.live.is_none() {
            let short = Workload { output_tokens: self.workload.output_tokens.min(4), ..self.workload };
            self.client.complete(short, 0, Instant::now()).await?;
        }
        let mut levels = Vec::new();
        let mut samples = Vec::new();
        while let Some(load) = plan.next(&levels) {
            let (mut level, more) = match load {
                Load::Clients(clients) => self.closed_loop(clients).await?,
                Load::Rate(rate) => self.open_loop(rate).await?,
            };
            tracing::info!("{}: {:.3} s, {:.3} requests/s", level.name(), level.latency_mean, level.throughput);
            level.live = self.live.as_ref().map(Live::count);
            levels.push(level);
            samples.extend(more);
        }
        let workload = if self.live.is_some() { observed(&samples) } else { self.workload };
        let mut report = Report::new(self.client.model().into(), workload, levels);
        report.fine_tunes = self.client.fine_tunes();
        report.reward_model = samples.iter().any(|sample| sample.has_reward_model);
        report.replay = self.live.as_ref().map(Live::summary);
        Ok(report)
    }

    /// Puts the fine-tunes on the device and begins the conversations, unmeasured. Returns how many senders there are.
    async fn prepare(&self, clients: usize) -> Result<usize, Error> {
        if let Some(live) = &self.live {
            return live.begin(clients).await;
        }
        let smallest = Workload { input_tokens: 1, output_tokens: 1, best_of: 1, ranked: false, conversation: false };
        for index in 0..clients.min(self.client.spread) {
            self.client.complete(smallest, index, Instant::now()).await?;
        }
        Ok(clients)
    }

    /// Each client sends its next request when the last returns.
    async fn closed_loop(&self, clients: usize) -> Result<(Level, Vec<Sample>), Error> {
        let senders = self.prepare(clients).await?;
        let requests = self.requests.unwrap_or(USUAL_TURNS * senders).max(clients);
        let begin = async |index| match self.workload.conversation && self.live.is_none() {
            true => Conversation::begin(self.client, self.workload, index).await.map(Some),
            false => Ok(None),
        };
        let conversations = try_join_all((0..clients).map(begin)).await?;
        // Each client's first request is set aside, or a quick client could take them all.
        let sent = AtomicUsize::new(clients);
        let start = Instant::now();
        let client = async |(index, mut conversation): (usize, Option<Conversation>)| {
            let mut samples = Vec::new();
            while samples.is_empty() || sent.fetch_add(1, Relaxed) < requests {
                samples.push(match (&self.live, &mut conversation) {
                    (Some(live), _) => live.turn(None).await?,
                    (None, Some(conversation)) => conversation.turn(self.client).await?,
                    (None, None) => self.client.complete(self.workload, index, Instant::now()).await?,
                });
            }
            Ok::<_, Error>(samples)
        };
        let samples = try_join_all(conversations.into_iter().enumerate().map(client)).await?;
        let samples: Vec<_> = samples.into_iter().flatten().collect();
        let fine_tunes = (self.client.spread > 0).then_some(senders.min(self.client.spread));
        Ok((Level { fine_tunes, ..Level::of(clients, &samples, start.elapsed()) }, samples))
    }

    /// Requests arrive as a Poisson process. One that finds the server's queue full is counted, and not sent again.
    async fn open_loop(&self, rate: f64) -> Result<(Level, Vec<Sample>), Error> {
        let senders = self.prepare(self.client.spread.max(1)).await?;
        let requests = self.requests.unwrap_or(USUAL_ARRIVALS.max(USUAL_TURNS * senders));
        let start = Instant::now();
        let request = async |(index, after): (usize, Duration)| {
            let due = start + after;
            tokio::time::sleep_until(due.into()).await;
            let outcome = match &self.live {
                Some(live) => live.turn(Some(due)).await,
                None => self.client.complete(self.workload, index, due).await,
            };
            match outcome {
                Err(Error::Refused { status: StatusCode::TOO_MANY_REQUESTS, .. }) => Ok(None),
                outcome => outcome.map(|sample| Some((sample, Instant::now()))),
            }
        };
        let outcomes = try_join_all(arrivals(rate, requests).into_iter().enumerate().map(request)).await?;
        let (samples, ends): (Vec<_>, Vec<_>) = outcomes.into_iter().flatten().unzip();
        let (first, last) = ends.iter().min().zip(ends.iter().max()).ok_or(Error::AllRefused(rate))?;
        // Answers trail arrivals by the latency. Only a server that falls behind spreads them over a longer time.
        let elapsed = Duration::from_secs_f64(requests as f64 / rate).max(*last - *first);
        let mut level = Level::of(0, &samples, elapsed);
        // Little's law.
        level.batch_size = (level.throughput * level.latency_mean).ceil() as usize;
        level.rate = Some(rate);
        level.refused = Some(requests - samples.len());
        level.fine_tunes = (self.client.spread > 0).then_some(self.client.spread);
        Ok((level, samples))
    }
}

/// Given their number, a Poisson process's arrivals are uniform. So even a short run has the rate that was asked for.
fn arrivals(rate: f64, count: usize) -> Vec<Duration> {
    // Every run has the same bursts, so that two compare.
    let mut rng = fastrand::Rng::with_seed(1);
    let mut times = Vec::from_iter((0..count).map(|_| Duration::from_secs_f64(rng.f64() * count as f64 / rate)));
    times.sort();
    times
}

/// The largest sizes among a replay's requests.
fn observed(samples: &[Sample]) -> Workload {
    let most = |size: fn(&Sample) -> usize| samples.iter().map(size).fold(0, usize::max);
    Workload {
        input_tokens: most(|sample| sample.usage.prompt_tokens),
        output_tokens: most(|sample| sample.usage.completion_tokens.div_ceil(sample.candidates.max(1))),
        best_of: most(|sample| sample.candidates),
        ranked: true,
        conversation: true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gaps_between_arrivals_are_exponential() {
        let gaps = Vec::from_iter(arrivals(4.0, 10_000).array_windows().map(|[a, b]| (*b - *a).as_secs_f64()));
        for seconds in [0.05, 0.25, 1.0] {
            let longer = gaps.iter().filter(|&&gap| gap > seconds).count() as f64 / gaps.len() as f64;
            assert!((longer - (-4.0 * seconds).exp()).abs() < 0.015, "{longer} are longer than {seconds} s");
        }
    }
}
