//! What is counted of requests: for the whole server, and for each model. A model's series leave with the model.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use mkml_engine::{Completion, Finish};
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

const BUCKETS: [f64; 18] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 3.7, 5.0, 10.0, 20.0, 60.0];

#[derive(Debug)]
pub(crate) struct ModelMetrics {
    pub name: String,
    /// By route and status.
    requests: Mutex<BTreeMap<(String, u16), Counter>>,
    last_request: Mutex<Option<Instant>>,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub queue_time: Histogram,
    pub first_token_time: Histogram,
    pub request_time: Histogram,
    pub ranking_time: Histogram,
    /// A sum, and a gauge since rewards can be negative.
    pub winners_reward: Gauge<f64, AtomicU64>,
    pub prefill_time: Histogram,
    pub decode_time: Histogram,
    pub time_per_token: Histogram,
    pub prompt_lengths: Histogram,
    pub reply_lengths: Histogram,
    pub stopped: Counter,
    pub cut: Counter,
}

impl ModelMetrics {
    pub fn new(name: &str) -> Self {
        let times = || Histogram::new(BUCKETS);
        let lengths = || Histogram::new(exponential_buckets(1.0, 2.0, 18));
        Self {
            name: name.into(),
            requests: Mutex::default(),
            last_request: Mutex::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            queue_time: times(),
            first_token_time: times(),
            request_time: times(),
            ranking_time: times(),
            winners_reward: Gauge::default(),
            prefill_time: times(),
            decode_time: times(),
            time_per_token: times(),
            prompt_lengths: lengths(),
            reply_lengths: lengths(),
            stopped: Counter::default(),
            cut: Counter::default(),
        }
    }

    pub fn add_completion(&self, completion: &Completion) {
        self.prompt_tokens.inc_by(completion.prompt_tokens as u64);
        self.cached_tokens.inc_by(completion.cached_tokens as u64);
        self.generated_tokens.inc_by(completion.generated_tokens() as u64);
        self.queue_time.observe(completion.queue_time.as_secs_f64());
        self.first_token_time.observe((completion.queue_time + completion.prefill_time).as_secs_f64());
        self.prefill_time.observe(completion.prefill_time.as_secs_f64());
        self.decode_time.observe(completion.decode_time.as_secs_f64());
        self.prompt_lengths.observe(completion.prompt_tokens as f64);
        let mut longest = 0;
        for reply in &completion.replies {
            longest = reply.scores.tokens.len().max(longest);
            self.reply_lengths.observe(reply.scores.tokens.len() as f64);
            if matches!(reply.finish, Finish::Length) { &self.cut } else { &self.stopped }.inc();
        }
        if longest > 1 {
            self.time_per_token.observe(completion.decode_time.as_secs_f64() / (longest - 1) as f64);
        }
    }

    /// For a ranking that a reward model made.
    pub fn add_ranking(&self, best_score: f32, time: Duration) {
        self.ranking_time.observe(time.as_secs_f64());
        self.winners_reward.inc_by(best_score.into());
    }

    pub fn add_request(&self, route: &str, status: u16, time: Option<Duration>) {
        self.requests().entry((route.into(), status)).or_default().inc();
        *self.last_request.lock() = Some(Instant::now());
        time.inspect(|time| self.request_time.observe(time.as_secs_f64()));
    }

    pub fn requests(&self) -> MutexGuard<'_, BTreeMap<(String, u16), Counter>> {
        self.requests.lock()
    }

    pub fn idle_time(&self) -> Duration {
        self.last_request.lock().map_or(Duration::MAX, |at| at.elapsed())
    }
}
