//! Measures any OpenAI-compatible server's latency under closed-loop load.

mod client;
mod conversation;
mod plot;
mod report;

pub use client::{Client, Workload};
pub use plot::plot;
pub use report::{Level, Report};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request failed. Check that the server is up, and --url")]
    Http(#[from] reqwest::Error),
    #[error("{url} answered {status}: {body}")]
    Refused { url: String, status: reqwest::StatusCode, body: String },
    #[error(
        "the server's usage shows {reported} {kind} tokens where {asked} were asked for, so its timings would mislead"
    )]
    Shortfall { kind: &'static str, asked: usize, reported: usize },
    #[error("the server lists no model")]
    NoModel,
    #[error("cannot draw the plot: {0}")]
    Plot(String),
}
