//! The HTTP routes, over [`mkml_core`].

mod auth;
mod battle;
mod blend;
mod budget;
mod call;
mod catalog;
mod chat;
mod connection;
mod dialects;
mod error;
mod fine_tune;
mod footprint;
mod generate;
mod health;
mod intake;
mod json;
mod kserve;
mod logging;
mod lora_store;
mod metrics;
mod model_defaults;
mod model_metrics;
mod openai;
mod playground;
mod record;
mod routes;
mod series;
mod server;
mod service;
mod submission;
mod tokenize;
mod usage;

pub use battle::Arena;
pub use blend::Blend;
use call::Call;
pub use catalog::Catalog;
pub use error::ApiError;
pub use fine_tune::FineTune;
pub use model_defaults::OpenAiOptions;
pub use server::{Server, ServerConfig};
pub use service::{Service, ServiceConfig};

fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// Seconds since 1970.
fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
