//! The server's life, from loading to draining, and the state that its routes share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use mkml_store::Store;
use prometheus_client::metrics::counter::Counter;

use crate::fine_tunes::lora_store::LoraStore;
use crate::fine_tunes::name_store;
use crate::memory::budget::Budget;
use crate::metrics::model::ModelMetrics;
use crate::{ApiError, Arena, Call, Catalog, Service};

pub struct ServerConfig {
    /// The commit that the program was built from.
    pub commit: &'static str,
    pub api_key: Option<String>,
    /// How long a client may idle, take over its headers or its body, or leave its answer unread.
    pub client_timeout: Duration,
    /// Bytes for all requests together, from their bodies to their answers. At least [`Self::MIN_REQUEST_MEMORY`].
    pub request_memory: usize,
    /// The origins whose web pages may call the server (CORS), spelled as browsers send them, or `*`.
    pub allowed_origins: Vec<String>,
    /// Opens the routes that load and unload fine-tunes.
    pub has_lora_routes: bool,
    /// The folder or prefix with the names that `mkml promote` gives.
    pub name_store: Option<Store>,
    /// Where `/battle` and `/vote` keep their votes, or why there are no battles.
    pub arena: Result<Arc<Arena>, String>,
}

impl ServerConfig {
    pub const MIN_REQUEST_MEMORY: usize = Budget::MIN_BYTES;
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            commit: "unknown",
            api_key: None,
            client_timeout: Duration::from_secs(3600),
            request_memory: Budget::DEFAULT_BYTES,
            allowed_origins: Vec::new(),
            has_lora_routes: false,
            name_store: None,
            arena: Err("this server has no fine-tunes to compare".into()),
        }
    }
}

/// Listens from the start, so that probes get an answer while the model loads.
pub struct Server {
    pub(crate) config: ServerConfig,
    catalog: OnceLock<Arc<Catalog>>,
    draining: AtomicBool,
    /// Each call has a copy.
    presence: Arc<()>,
    pub(crate) lora_store: OnceLock<Arc<LoraStore>>,
    /// Over all models.
    pub(crate) metrics: Arc<ModelMetrics>,
    pub(crate) dropped_log_lines: Counter,
    pub(crate) budget: Arc<Budget>,
}

impl Server {
    pub fn new(config: ServerConfig) -> Arc<Self> {
        assert!(config.request_memory >= ServerConfig::MIN_REQUEST_MEMORY, "the request memory must hold one job");
        Arc::new(Self {
            catalog: OnceLock::new(),
            draining: false.into(),
            presence: Arc::default(),
            lora_store: OnceLock::new(),
            metrics: ModelMetrics::new("").into(),
            dropped_log_lines: Counter::default(),
            budget: Budget::new(config.request_memory).into(),
            config,
        })
    }

    /// The function to call for each line that the log had to drop, so that `/metrics` counts it.
    pub fn dropped_log_line_counter(&self) -> impl Fn() + Send + Sync + 'static {
        let counter = self.dropped_log_lines.clone();
        move || _ = counter.inc()
    }

    /// Ends the loading phase, once each entry of the `lora_store` has been tried. The catalog then follows that store.
    pub async fn provide(&self, catalog: Arc<Catalog>, lora_store: Option<Store>) {
        if let Some(store) = lora_store {
            let followed = LoraStore::follow(store, catalog.clone()).await;
            self.lora_store.get_or_init(|| followed);
        }
        if let Some(store) = self.config.name_store.clone() {
            name_store::follow(store, &catalog).await;
        }
        self.catalog.get_or_init(|| catalog);
    }

    /// Refuses new calls, and returns once none is under way.
    pub(crate) async fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
        while Arc::strong_count(&self.presence) > 1 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub(crate) fn catalog(&self) -> Option<&Catalog> {
        self.catalog.get().map(Arc::as_ref)
    }

    /// The base's.
    pub(crate) fn service(&self) -> Option<&Service> {
        self.catalog().map(|catalog| catalog.base().as_ref())
    }

    pub(crate) fn check_alive(&self) -> Result<(), ApiError> {
        match self.service().map(|service| service.model()) {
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
                let mut call = Self::new(catalog.clone(), record, server.budget.clone(), server.presence.clone());
                let header = parts.headers.get("x-conversation-id").filter(|id| !id.is_empty());
                call.conversation_id = header.map(|id| String::from_utf8_lossy(id.as_bytes()).into());
                return Ok(call);
            }
        };
        Err(ApiError::unavailable(reason))
    }
}
