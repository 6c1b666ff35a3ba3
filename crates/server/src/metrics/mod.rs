//! What is counted and logged of requests.

pub(crate) mod model;
pub(crate) mod request_log;
pub(crate) mod series;
pub(crate) mod usage;
