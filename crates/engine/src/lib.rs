//! The scheduler. It owns one thread, hands a [`ModelRunner`](mkml_model::ModelRunner) plain steps, and gets tokens back.

mod blocks;
mod candidate;
mod completion;
mod drafter;
mod draws;
mod engine;
mod fine_tune;
mod gauges;
mod group;
mod host_cache;
mod job;
mod planner;
mod prefix;
mod rejection;
mod request;
pub mod roofline;
mod sampling;
mod scheduler;
#[cfg(test)]
mod tests;
mod text;

pub use completion::{Completion, Delta, Event, Failure, Finish, Logprobs, Reply};
pub use drafter::Drafter;
pub use engine::{Engine, Stats};
pub use fine_tune::FineTune;
pub use job::Ticket;
pub use prefix::CacheSalt;
pub use rejection::Rejection;
pub use request::{Limits, Request, SpecialTokenText, Stop, Vocabulary};
pub use sampling::Sampling;
