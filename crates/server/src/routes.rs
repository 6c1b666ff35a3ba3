//! The router, the probes, and the server's life from loading to draining.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::{ApiError, Service, completions, tokenize};

/// Listens from the start, so that probes get an answer while the model loads.
#[derive(Default)]
pub struct Server {
    service: OnceLock<Arc<Service>>,
    draining: AtomicBool,
}

impl Server {
    /// Ends the loading phase. Only the first service counts.
    pub fn provide(&self, service: Arc<Service>) {
        self.service.get_or_init(|| service);
    }

    /// Serves until `shutdown`, then finishes what it has accepted.
    pub async fn run(
        self: Arc<Self>,
        listener: TcpListener,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let router = Router::new()
            .route("/health", get(async |_: Ready| Json(json!({ "status": "ready" }))))
            .route("/health/live", get(live))
            .route("/v1/models", get(models))
            .route("/v1/completions", post(completions::create))
            .route("/tokenize", post(tokenize::encode))
            .route("/detokenize", post(tokenize::decode))
            .fallback(async |uri: Uri| {
                ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
            })
            .method_not_allowed_fallback(async |method: Method| {
                ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
            })
            .with_state(self.clone());
        let drain = async move {
            shutdown.await;
            self.draining.store(true, Ordering::Relaxed);
        };
        // Failing to turn Nagle's algorithm off costs only latency.
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        axum::serve(listener, router).with_graceful_shutdown(drain).await
    }

    fn is_broken(&self) -> bool {
        self.service.get().is_some_and(|service| !service.engine.is_running())
    }
}

/// The service, if it can take a request.
pub(crate) struct Ready(pub Arc<Service>);

impl FromRequestParts<Arc<Server>> for Ready {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let reason = match server.service.get() {
            None => "the model is loading",
            Some(_) if server.is_broken() => "the engine has stopped",
            Some(_) if server.draining.load(Ordering::Relaxed) => "the server is shutting down",
            Some(service) => return Ok(Self(service.clone())),
        };
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason))
    }
}

async fn live(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    match server.is_broken() {
        true => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has stopped")),
        false => Ok(Json(json!({ "status": "alive" }))),
    }
}

async fn models(Ready(service): Ready) -> Json<Value> {
    let model = json!({
        "id": service.name,
        "object": "model",
        "created": 0,
        "owned_by": "mkml",
        "max_model_len": service.engine.limits().context_tokens,
        "vocab_size": service.engine.vocabulary_size(),
    });
    Json(json!({ "object": "list", "data": [model] }))
}
