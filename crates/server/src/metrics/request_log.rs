//! One log line for each request, and its share of the metrics. Users' text is in neither.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, HeaderName};
use axum::response::Response;
use mkml_engine::Completion;
use parking_lot::Mutex;

use super::model::ModelMetrics;
use super::usage::Usage;

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub(crate) const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");
const MAX_ID_BYTES: usize = 256;
/// As nginx logs a client that left before its answer.
pub(crate) const CLIENT_LEFT: u16 = 499;
/// Machines ask for these every few seconds.
const QUIET_ROUTES: [&str; 3] = ["/health", "/health/live", "/metrics"];

/// Is written when it is dropped, which for a stream is when the stream ends.
pub(crate) struct RequestLog {
    pub request_id: String,
    trace_id: Option<String>,
    metrics: Arc<ModelMetrics>,
    /// Only on a server that takes fine-tunes, and once the request has chosen.
    model: OnceLock<Arc<ModelMetrics>>,
    /// On any server, the models of its completions. A battle has two.
    generators: Mutex<Vec<Arc<ModelMetrics>>>,
    /// From its arrival.
    first_token: OnceLock<Duration>,
    reward_time: OnceLock<Duration>,
    route: String,
    start: Instant,
    /// Zero until it is known.
    status: AtomicU16,
    usage: Mutex<Usage>,
}

impl RequestLog {
    pub fn new(route: &str, headers: &HeaderMap, metrics: Arc<ModelMetrics>) -> Self {
        Self {
            request_id: callers_id(headers).map_or_else(crate::random_id, Into::into),
            trace_id: trace_id(headers).map(Into::into),
            metrics,
            model: OnceLock::new(),
            generators: Mutex::default(),
            first_token: OnceLock::new(),
            reward_time: OnceLock::new(),
            route: route.into(),
            start: Instant::now(),
            status: 0.into(),
            usage: Mutex::default(),
        }
    }

    /// Takes the response's status, and gives the response the request's id and timings.
    pub fn stamp(&self, response: &mut Response) {
        response.headers_mut().insert(REQUEST_ID, self.request_id.parse().expect("it is printable ASCII"));
        for (name, time) in [("first_token", &self.first_token), ("reward", &self.reward_time)] {
            let Some(time) = time.get() else { continue };
            let timing = format!("{name};dur={:.3}", time.as_secs_f64() * 1e3);
            response.headers_mut().append(SERVER_TIMING, timing.parse().expect("it is ASCII"));
        }
        // A stream keeps its own status, since its headers go out before its fate is known.
        let _ = self.status.compare_exchange(0, response.status().as_u16(), Relaxed, Relaxed);
    }

    pub fn set_status(&self, status: u16) {
        self.status.store(status, Relaxed);
    }

    pub fn set_model(&self, metrics: Arc<ModelMetrics>) {
        self.model.get_or_init(|| metrics);
    }

    /// A battle's completions are of two models, so each comes with its own.
    pub fn add(&self, completion: &Completion, model: &Arc<ModelMetrics>) {
        self.metrics.add_completion(completion);
        model.add_completion(completion);
        self.usage.lock().add(completion);
        let mut generators = self.generators.lock();
        if !generators.iter().any(|known| Arc::ptr_eq(known, model)) {
            generators.push(model.clone());
        }
        self.first_token.get_or_init(|| self.start.elapsed().saturating_sub(completion.decode_time));
    }

    /// One that a reward model made.
    pub fn add_ranking(&self, best_score: f32, time: Duration, model: &ModelMetrics) {
        self.metrics.add_ranking(best_score, time);
        model.add_ranking(best_score, time);
        self.reward_time.get_or_init(|| time);
    }
}

fn callers_id(headers: &HeaderMap) -> Option<&str> {
    headers.get(REQUEST_ID)?.to_str().ok().filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()))
}

/// The second field of W3C's `traceparent`, in which zero means none.
fn trace_id(headers: &HeaderMap) -> Option<&str> {
    let id = headers.get("traceparent")?.to_str().ok()?.split('-').nth(1)?;
    let is_hexadecimal = id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    (is_hexadecimal && id.bytes().any(|digit| digit != b'0')).then_some(id)
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let (route, status, elapsed) = (&*self.route, *self.status.get_mut(), self.start.elapsed());
        let status = if status == 0 { CLIENT_LEFT } else { status };
        let usage = self.usage.get_mut();
        if QUIET_ROUTES.contains(&route) {
            return tracing::debug!(route, status, "request");
        }
        let time = (usage.prompt_tokens > 0).then_some(elapsed);
        self.metrics.add_request(route, status, time);
        let generators = self.generators.lock();
        for model in self.model.get().map_or(&generators[..], std::slice::from_ref) {
            model.add_request(route, status, time);
        }
        let model = self.model.get().map(|model| model.name.as_str());
        let (Usage { prompt_tokens, completion_tokens, .. }, cached_tokens) =
            (*usage, usage.prompt_tokens_details.cached_tokens);
        let milliseconds = elapsed.as_millis() as u64;
        let request_id = self.request_id.as_str();
        tracing::info!(
            route,
            status,
            milliseconds,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            model,
            request_id,
            trace_id = self.trace_id.as_deref(),
            "request"
        );
    }
}
