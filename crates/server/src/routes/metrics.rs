//! `/metrics`, for Prometheus.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use mkml_core::Model;
use mkml_model::BLOCK_TOKENS;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::metrics::series::Snapshot;
use crate::{ApiError, Catalog, Server};

/// The load now. Autoscalers and the Kubernetes inference gateway know it by vLLM's names.
fn registry(server: &Server) -> Registry {
    let mut registry = Registry::default();
    let mut add = |names: &[&str], help: &str, value: f64| {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        names.iter().for_each(|&name| registry.register(name, help, gauge.clone()));
    };
    let load = server.service().map(|service| service.model().engine().stats()).unwrap_or_default();
    add(&["mkml_requests_waiting", "vllm:num_requests_waiting"], "Requests in the queue", load.waiting as f64);
    add(&["mkml_requests_running", "vllm:num_requests_running"], "Requests being answered", load.running as f64);
    let kv_help = "The share of the KV cache that requests hold";
    add(&["mkml_kv_cache_usage", "vllm:kv_cache_usage_perc"], kv_help, load.kv_usage);
    add(&["mkml_request_memory_bytes"], "The part of --request-memory in use", server.budget.used_bytes() as f64);
    let backlog = server.service().and_then(|service| Some(service.model().scorer()?.backlog())).unwrap_or(0);
    add(&["mkml_ranking_backlog"], "Requests that wait for the reward model", backlog as f64);
    let alive_help = "0 once the device or the reward model has failed, or while a step is past its timeout";
    add(&["mkml_alive"], alive_help, server.check_alive().is_ok().into());
    let build = vec![("version", env!("CARGO_PKG_VERSION").into()), ("commit", server.config.commit.into())];
    registry.register("mkml_build_info", "The release and its commit", info(build, 1.0));
    let totals = [
        ("mkml_steps", "Passes of the model", load.steps),
        ("vllm:spec_decode_num_drafts", "Proposals, each for one candidate in one step", load.drafts),
        ("vllm:spec_decode_num_draft_tokens", "Tokens in those proposals", load.draft_tokens),
        ("vllm:spec_decode_num_accepted_tokens", "Those of them that the model drew too", load.accepted_tokens),
    ];
    for (name, help, total) in totals {
        let counter = Counter::<u64>::default();
        counter.inc_by(total as u64);
        registry.register(name, help, counter);
    }
    registry.register(
        "mkml_dropped_log_lines",
        "Lines dropped because nothing read the log",
        server.dropped_log_lines.clone(),
    );
    registry.register_collector(Box::new(Snapshot::of(server.metrics.clone(), server.catalog())));
    let Some(catalog) = server.catalog() else { return registry };
    registry.register("mkml_cache_hit_tokens", "Cached prompt tokens, by tier", cache_hits(catalog.base().model()));
    registry.register("vllm:cache_config_info", "The KV cache's blocks", cache_config(catalog.base().model()));
    if catalog.takes_fine_tunes() {
        registry.register("vllm:lora_requests_info", "The fine-tunes that have requests", lora_requests(catalog));
    }
    registry
}

fn cache_hits(model: &Model) -> Family<[(&'static str, &'static str); 1], Counter> {
    let hits = model.engine().stats();
    let counters = Family::<_, Counter>::default();
    for (tier, tokens) in [("device", hits.device_hits), ("host", hits.host_hits)] {
        counters.get_or_create(&[("tier", tier)]).inc_by(tokens as u64);
    }
    counters
}

/// A gauge of one series, whose labels are what it has to say.
type Info = Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>;

fn info(labels: Vec<(&'static str, String)>, value: f64) -> Info {
    let info = Info::default();
    info.get_or_create(&labels).set(value);
    info
}

fn cache_config(model: &Model) -> Info {
    let limits = model.engine().limits();
    let mut labels = vec![
        ("block_size", BLOCK_TOKENS.to_string()),
        // As Python spells it, since vLLM does.
        ("enable_prefix_caching", if limits.caches_prompts { "True" } else { "False" }.into()),
        ("num_gpu_blocks", limits.kv_blocks.to_string()),
    ];
    let host_blocks = limits.host_blocks;
    labels.extend((host_blocks > 0).then(|| ("num_cpu_blocks", host_blocks.to_string())));
    info(labels, 1.0)
}

/// Its value is the time, by which the gateway finds the latest series.
fn lora_requests(catalog: &Catalog) -> Info {
    let fine_tunes = catalog.fine_tunes();
    let names = |requests: fn(&Model) -> usize| {
        let models = fine_tunes.iter().map(|service| service.model());
        models.filter(|model| requests(model) > 0).map(Model::name).collect::<Vec<_>>().join(",")
    };
    let labels = vec![
        ("max_lora", catalog.base().model().max_loras().to_string()),
        ("running_lora_adapters", names(Model::running_requests)),
        ("waiting_lora_adapters", names(Model::waiting_requests)),
    ];
    info(labels, crate::now())
}

/// Queue, cache, token and latency metrics, in the OpenMetrics text format.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "The metrics", content_type = "application/openmetrics-text")))]
pub(crate) async fn scrape(State(server): State<Arc<Server>>) -> Result<impl IntoResponse, ApiError> {
    let mut text = String::new();
    encode(&mut text, &registry(&server)).map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
