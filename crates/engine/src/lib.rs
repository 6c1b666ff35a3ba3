//! The scheduler. It owns one thread, hands a [`ModelRunner`](mkml_model::ModelRunner) plain steps, and gets tokens back.

mod blocks;
mod candidate;
mod completion;
mod constraint;
mod drafter;
mod draws;
mod engine;
mod fine_tune;
mod gauges;
mod grammar;
mod group;
mod host_cache;
mod job;
mod planner;
mod prefix;
mod processors;
mod rejection;
mod request;
pub mod roofline;
mod sampling;
mod scheduler;
#[cfg(test)]
mod tests;
mod text;
mod tokens;

pub use completion::{Completion, Delta, Event, Failure, Finish, Logprobs, Reply};
pub use constraint::Constraint;
pub use drafter::Drafter;
pub use engine::{Engine, Stats};
pub use fine_tune::FineTune;
pub use grammar::{Grammar, GrammarCompiler};
pub use job::Ticket;
pub use prefix::CacheSalt;
pub use rejection::Rejection;
pub use request::{Limits, Request, SpecialTokenText, Stop, Vocabulary};
pub use sampling::Sampling;
