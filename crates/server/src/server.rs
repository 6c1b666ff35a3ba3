//! The server's life, from loading to draining, and the probes that tell of it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use mkml_store::Store;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::budget::Budget;
use crate::lora_store::LoraStore;
use crate::metrics::Metrics;
use crate::{ApiError, Arena, Call, Catalog, Service};

/// Listens from the start, so that probes get an answer while the model loads.
pub struct Server {
    catalog: OnceLock<Arc<Catalog>>,
    draining: AtomicBool,
    /// Each call has a copy.
    presence: Arc<()>,
    pub(crate) has_lora_routes: AtomicBool,
    pub(crate) lora_store: OnceLock<Arc<LoraStore>>,
    /// Or why there are no battles.
    pub(crate) arena: OnceLock<Result<Arc<Arena>, String>>,
    pub(crate) api_key: Option<String>,
    pub(crate) allowed_origins: OnceLock<Vec<String>>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) patience: Duration,
    pub(crate) budget: Arc<Budget>,
}

impl Server {
    pub const DEFAULT_REQUEST_MEMORY: usize = Budget::DEFAULT_BYTES;
    pub const MIN_REQUEST_MEMORY: usize = Budget::MIN_BYTES;

    /// `patience` is how long a client may idle, take over its headers or its body, or leave its answer unread.
    pub fn new(api_key: Option<String>, patience: Duration) -> Arc<Self> {
        Self::with_request_memory(api_key, patience, Self::DEFAULT_REQUEST_MEMORY)
    }

    /// With this many bytes for all requests together, from their bodies to their answers.
    ///
    /// # Panics
    /// Below [`Self::MIN_REQUEST_MEMORY`].
    pub fn with_request_memory(api_key: Option<String>, patience: Duration, bytes: usize) -> Arc<Self> {
        assert!(bytes >= Self::MIN_REQUEST_MEMORY, "the request memory must hold one job");
        Arc::new(Self {
            catalog: OnceLock::new(),
            draining: false.into(),
            presence: Arc::default(),
            has_lora_routes: false.into(),
            lora_store: OnceLock::new(),
            arena: OnceLock::new(),
            api_key,
            allowed_origins: OnceLock::new(),
            metrics: Arc::default(),
            patience,
            budget: Budget::new(bytes).into(),
        })
    }

    /// The function to call for each line that the log had to drop, so that `/metrics` counts it.
    pub fn dropped_log_line_counter(&self) -> impl Fn() + Send + Sync + 'static {
        let counter = self.metrics.dropped_log_lines.clone();
        move || _ = counter.inc()
    }

    /// Lets web pages from these origins, spelled as browsers send them, or from any with `*`, call the server (CORS).
    /// Only the first list counts.
    pub fn allow_origins(&self, origins: Vec<String>) {
        self.allowed_origins.get_or_init(|| origins);
    }

    /// Opens the routes that load and unload fine-tunes. Whoever may call them can have the server read any adapter
    /// that it can reach.
    pub fn enable_lora_routes(&self) {
        self.has_lora_routes.store(true, Ordering::Relaxed);
    }

    /// Opens `/battle` and `/vote`. Without an arena, they give the reason. Only the first call counts.
    pub fn host_battles(&self, arena: Result<Arena, String>) {
        self.arena.get_or_init(|| arena.map(Arc::new));
    }

    /// Keeps the catalog in step with a store of `NAME.json` files, each a body of `/v1/load_lora_adapter`. It returns
    /// once each has been tried. Only the first store counts.
    pub async fn follow_lora_store(&self, store: Store, catalog: Arc<Catalog>) {
        if self.lora_store.get().is_none() {
            let followed = LoraStore::follow(store, catalog).await;
            self.lora_store.get_or_init(|| followed);
        }
    }

    /// Ends the loading phase. Only the first service counts.
    pub fn provide(&self, service: Service) {
        self.provide_catalog(Catalog::new(service).into());
    }

    /// The same, for a base and its fine-tunes.
    pub fn provide_catalog(&self, catalog: Arc<Catalog>) {
        self.catalog.get_or_init(|| catalog);
    }

    /// Serves until `shutdown`, then finishes what it has accepted.
    pub async fn run(self: Arc<Self>, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let drain = async {
            shutdown.await;
            self.draining.store(true, Ordering::Relaxed);
            // The port stays open, so that probes and metrics answer, while any call is under way.
            while Arc::strong_count(&self.presence) > 1 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        crate::connection::serve(listener, crate::routes::router(self.clone()), self.patience, drain).await;
    }

    pub(crate) fn catalog(&self) -> Option<&Catalog> {
        self.catalog.get().map(Arc::as_ref)
    }

    /// The base's.
    pub(crate) fn service(&self) -> Option<&Service> {
        self.catalog().map(|catalog| catalog.base().as_ref())
    }

    fn check_alive(&self) -> Result<(), ApiError> {
        match self.service().map(|service| &service.model) {
            Some(model) if !model.is_running() => {
                let part = if model.engine().is_running() { "reward model" } else { "engine" };
                Err(ApiError::unavailable(format!("the {part} has stopped")))
            }
            _ => Ok(()),
        }
    }
}

/// Succeeds if the server can take a request.
impl FromRequestParts<Arc<Server>> for Call {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        server.check_alive()?;
        let reason = match server.catalog.get() {
            None => "the model is loading",
            Some(_) if server.draining.load(Ordering::Relaxed) => "the server is shutting down",
            Some(catalog) => {
                let record = parts.extensions.remove();
                return Ok(Self::new(catalog.clone(), record, server.budget.clone(), server.presence.clone()));
            }
        };
        Err(ApiError::unavailable(reason))
    }
}

/// The readiness probe.
#[utoipa::path(get, path = "/health", responses((status = 200, description = "Ready"), (status = 503, description = "Loading, draining or broken")))]
pub(crate) async fn ready(_: Call) -> Json<Value> {
    Json(json!({ "status": "ready" }))
}

/// The liveness probe.
#[utoipa::path(get, path = "/health/live", responses((status = 200, description = "Alive"), (status = 503, description = "Broken")))]
pub(crate) async fn live(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    server.check_alive().map(|()| Json(json!({ "status": "alive" })))
}
