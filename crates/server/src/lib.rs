//! The HTTP routes, and the request path that they share with `mkml generate`.

mod completions;
mod error;
mod json;
mod routes;
mod service;
mod tokenize;

pub use error::ApiError;
pub use routes::Server;
pub use service::{Options, Prompt, Service};
