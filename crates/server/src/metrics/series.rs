//! The names under which requests' counts are exported.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use super::model::ModelMetrics;
use crate::fine_tunes::catalog::Catalog;

/// As vLLM has it.
const LABEL: &str = "model_name";
/// A model's series take about 25 kB. So beyond this many fine-tunes, those that have been idle this long are left out.
const ALWAYS_SHOWN: usize = 32;
const IDLE: Duration = Duration::from_secs(600);

type Field = fn(&ModelMetrics) -> &dyn EncodeMetric;

/// By model, under vLLM's names, so that its dashboards work.
const VLLM_SERIES: [(&str, &str, Field); 13] = [
    ("prompt_tokens", "Tokens in prompts", |model| &model.prompt_tokens),
    ("generation_tokens", "Tokens generated, over all candidates", |model| &model.generated_tokens),
    ("prefix_cache_queries", "Prompt tokens", |model| &model.prompt_tokens),
    ("prefix_cache_hits", "Prompt tokens from either tier of the cache", |model| &model.cached_tokens),
    ("e2e_request_latency_seconds", "From arrival to the last byte", |model| &model.request_time),
    ("time_to_first_token_seconds", "From reaching the engine to the first token", |model| &model.first_token_time),
    ("request_queue_time_seconds", "From reaching the engine to being admitted", |model| &model.queue_time),
    ("request_prefill_time_seconds", "From being admitted to the first token", |model| &model.prefill_time),
    ("request_decode_time_seconds", "From the first token to the last", |model| &model.decode_time),
    ("request_time_per_output_token_seconds", "A request's mean step", |model| &model.time_per_token),
    ("inter_token_latency_seconds", "A request's mean step", |model| &model.time_per_token),
    ("request_prompt_tokens", "Tokens in a prompt", |model| &model.prompt_lengths),
    ("request_generation_tokens", "Tokens in a candidate", |model| &model.reply_lengths),
];

/// Each is `mkml_NAME` for the whole server, and `mkml_model_NAME` by model.
const OWN_SERIES: [(&str, &str, Field); 8] = [
    ("prompt_tokens", "Tokens in the prompts of finished requests", |model| &model.prompt_tokens),
    ("cached_prompt_tokens", "Those of them that came from the cache", |model| &model.cached_tokens),
    ("generated_tokens", "Tokens generated, over all candidates", |model| &model.generated_tokens),
    ("queue_seconds", "From reaching the engine to being admitted", |model| &model.queue_time),
    ("first_token_seconds", "From reaching the engine to the first token", |model| &model.first_token_time),
    ("request_seconds", "From a request's arrival to its last byte, for those that generate", |model| {
        &model.request_time
    }),
    ("ranking_seconds", "Waiting for the reward model, and being scored", |model| &model.ranking_time),
    ("winner_reward_sum", "The best candidates' scores", |model| &model.winners_reward),
];

/// The counts at the moment of a scrape.
#[derive(Debug)]
pub(crate) struct Snapshot {
    total: Arc<ModelMetrics>,
    /// The base is first. Empty while the base loads.
    models: Vec<Arc<ModelMetrics>>,
    /// Each fine-tune's running and waiting requests. Absent on a server that takes no fine-tunes.
    loads: Option<Vec<[usize; 2]>>,
}

impl Snapshot {
    pub fn of(total: Arc<ModelMetrics>, catalog: Option<&Catalog>) -> Self {
        let Some(catalog) = catalog else { return Self { total, models: Vec::new(), loads: None } };
        let mut fine_tunes = Vec::from_iter(catalog.fine_tunes().iter().map(|service| {
            let load = [service.model().running_requests(), service.model().waiting_requests()];
            let idle_time = if load == [0, 0] { service.metrics.idle_time() } else { Duration::ZERO };
            (idle_time, service.metrics.clone(), load)
        }));
        fine_tunes.sort_by_key(|&(idle_time, ..)| idle_time);
        fine_tunes.truncate(fine_tunes.partition_point(|&(idle_time, ..)| idle_time < IDLE).max(ALWAYS_SHOWN));
        let loads = catalog.takes_fine_tunes().then(|| fine_tunes.iter().map(|&(.., load)| load).collect());
        let models = [catalog.base().metrics.clone()].into_iter().chain(fine_tunes.into_iter().map(|(_, own, _)| own));
        Self { total, models: models.collect(), loads }
    }

    fn by_model(&self, out: &mut DescriptorEncoder, name: &str, help: &str, field: Field) -> fmt::Result {
        let mut family = out.encode_descriptor(name, help, None, field(&self.total).metric_type())?;
        self.models.iter().try_for_each(|model| field(model).encode(family.encode_family(&[(LABEL, &*model.name)])?))
    }

    fn totals(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let mut family =
            out.encode_descriptor("mkml_requests", "Requests, by route and status", None, MetricType::Counter)?;
        for ((route, status), count) in self.total.requests().iter() {
            count.encode(family.encode_family(&[("route", route.as_str()), ("status", &status.to_string())])?)?;
        }
        OWN_SERIES.into_iter().try_for_each(|(name, help, field)| {
            let metric = field(&self.total);
            metric.encode(out.encode_descriptor(&format!("mkml_{name}"), help, None, metric.metric_type())?)
        })
    }

    fn vllm(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        for (name, help, field) in VLLM_SERIES {
            self.by_model(out, &format!("vllm:{name}"), help, field)?;
        }
        let mut family = out.encode_descriptor("vllm:request_success", "Candidates", None, MetricType::Counter)?;
        for model in &self.models {
            for (reason, count) in [("stop", &model.stopped), ("length", &model.cut)] {
                count.encode(family.encode_family(&[("finished_reason", reason), (LABEL, &model.name)])?)?;
            }
        }
        Ok(())
    }

    fn fine_tunes(&self, out: &mut DescriptorEncoder, loads: &[[usize; 2]]) -> fmt::Result {
        for (index, name) in ["mkml_model_requests_running", "mkml_model_requests_waiting"].into_iter().enumerate() {
            let mut family = out.encode_descriptor(name, "Requests, by fine-tune", None, MetricType::Gauge)?;
            for (model, load) in self.models[1..].iter().zip(loads) {
                ConstGauge::new(load[index] as i64).encode(family.encode_family(&[(LABEL, &*model.name)])?)?;
            }
        }
        let mut family =
            out.encode_descriptor("mkml_model_requests", "Requests, by model", None, MetricType::Counter)?;
        for model in &self.models {
            for ((route, status), count) in model.requests().iter() {
                let labels = [(LABEL, &model.name), ("route", route), ("status", &status.to_string())];
                count.encode(family.encode_family(&labels.map(|(key, value)| (key, value.as_str())))?)?;
            }
        }
        OWN_SERIES
            .into_iter()
            .try_for_each(|(name, help, field)| self.by_model(out, &format!("mkml_model_{name}"), help, field))
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.totals(&mut out)?;
        if !self.models.is_empty() {
            self.vllm(&mut out)?;
        }
        self.loads.iter().try_for_each(|loads| self.fine_tunes(&mut out, loads))
    }
}
