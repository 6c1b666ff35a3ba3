//! Every route, and the schema that describes them.

mod battle;
mod chat;
mod dialects;
mod generate;
mod health;
mod kserve;
mod lora;
mod metrics;
mod models;
mod openai;
mod playground;
mod score;
mod submission;
mod tokenize;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use axum::{Json, Router};
use tokio::net::TcpListener;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use utoipa::OpenApi;

use crate::metrics::request_log::{REQUEST_ID, SERVER_TIMING};
use crate::middleware::{auth, intake, logging};
use crate::{ApiError, Server};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "mkml",
        description = "Best-of-N replies from a language model. A key that is null takes its default."
    ),
    paths(
        chat::chat,
        chat::named,
        battle::battle,
        battle::vote,
        score::score,
        submission::show,
        submission::amend,
        openai::completions::create,
        openai::chat::create,
        generate::generate,
        models::list,
        models::describe,
        kserve::predict,
        tokenize::encode,
        tokenize::decode,
        lora::load,
        lora::unload,
        lora::status,
        health::ready,
        health::live,
        health::version,
        metrics::scrape,
    )
)]
struct Schema;

impl Server {
    /// Serves until `shutdown`, then finishes what it has accepted. Probes and metrics answer until the end.
    pub async fn run(self: Arc<Self>, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let drain = async {
            shutdown.await;
            self.drain().await;
        };
        crate::middleware::connection::serve(listener, router(self.clone()), self.config.client_timeout, drain).await;
    }
}

fn cors(origins: Vec<String>) -> CorsLayer {
    let is_allowed = move |origin: &HeaderValue, _: &_| origins.iter().any(|known| known == "*" || origin == known);
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(is_allowed))
        .allow_methods([Method::GET, Method::POST])
        // Clients add headers of their own, and a `*` here would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::RETRY_AFTER, REQUEST_ID, SERVER_TIMING])
        .max_age(Duration::from_secs(600))
}

fn router(server: Arc<Server>) -> Router {
    // A model's name may hold a slash, so it is matched as the rest of the path.
    let guarded = Router::new()
        .route("/chat", post(chat::chat))
        .route("/models/{*name}", post(chat::named))
        .route("/battle", post(battle::battle))
        .route("/vote", post(battle::vote))
        .route("/score", post(score::score))
        .route("/v1/submissions/{*name}", get(submission::show).post(submission::amend))
        .route("/v1/completions", post(openai::completions::create))
        .route("/v1/chat/completions", post(openai::chat::create))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::describe).post(kserve::predict))
        .route("/generate", post(generate::generate))
        .route("/tokenize", post(tokenize::encode))
        .route("/detokenize", post(tokenize::decode))
        .route("/v1/load_lora_adapter", post(lora::load))
        .route("/v1/unload_lora_adapter", post(lora::unload))
        .route("/v1/lora_store", get(lora::status))
        .route_layer(from_fn_with_state(server.clone(), intake::read_body))
        .route_layer(from_fn_with_state(server.clone(), auth::require_key));
    let mut routes = guarded
        .route("/health", get(health::ready))
        .route("/health/live", get(health::live))
        .route("/version", get(health::version))
        .route("/metrics", get(metrics::scrape))
        .route("/openapi.json", get(async || Json(Schema::openapi())))
        .merge(playground::routes())
        .fallback(async |uri: Uri| ApiError::not_found(format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        // The intake has a limit of its own.
        .layer(DefaultBodyLimit::disable());
    if !server.config.allowed_origins.is_empty() {
        routes = routes.layer(cors(server.config.allowed_origins.clone()));
    }
    routes.layer(from_fn_with_state(server.clone(), logging::keep)).with_state(server)
}
