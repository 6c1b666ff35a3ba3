//! Measures any OpenAI-compatible server's latency under load.

mod client;
mod comparison;
mod conversation;
mod endpoint;
mod error;
mod level;
mod load;
mod plan;
mod plot;
mod replay;
mod report;
mod stress;
mod table;

pub use client::{Client, Workload};
pub use comparison::{Arm, Comparison, Turn};
pub use endpoint::{BestReply, Endpoint};
pub use error::Error;
pub use level::Level;
pub use plan::Plan;
pub use plot::plot;
pub use replay::{Recording, Replay};
pub use report::Report;
pub use stress::{Stress, StressOptions};
