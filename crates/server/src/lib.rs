//! The HTTP routes, over [`mkml_core`].

mod auth;
mod battle;
mod blend;
mod budget;
mod call;
mod catalog;
mod chat;
mod connection;
mod cors;
mod dialects;
mod error;
mod fine_tune;
mod footprint;
mod generate;
mod intake;
mod json;
mod kserve;
mod lora_store;
mod metrics;
mod model_metrics;
mod openai;
mod params;
mod playground;
mod record;
mod routes;
mod server;
mod service;
mod submission;
mod tokenize;
mod truncation;
mod vllm_metrics;

pub use battle::Arena;
pub use blend::Blend;
pub use call::Call;
pub use catalog::Catalog;
pub use error::ApiError;
pub use fine_tune::FineTune;
pub use mkml_core::{Options, Ranked, Ranking};
pub use openai::OpenAiOptions;
pub use params::check_params;
pub use server::Server;
pub use service::Service;

fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// Seconds since 1970.
fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
