//! The HTTP routes, over [`mkml_core`].

mod battles;
mod call;
mod error;
mod fine_tunes;
mod json;
mod memory;
mod metrics;
mod middleware;
mod model_defaults;
mod routes;
mod server;
mod service;

pub use battles::Arena;
use call::Call;
pub use error::ApiError;
pub use fine_tunes::blend::Blend;
pub use fine_tunes::catalog::Catalog;
pub use fine_tunes::spec::FineTuneSpec;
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
