//! The three ways to run a submission.

mod local;
mod on_base;
mod pods;

pub(crate) use self::local::Local;
pub(crate) use self::pods::{InPods, await_pods};
