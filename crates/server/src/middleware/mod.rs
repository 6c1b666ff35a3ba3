//! What every request passes through before its route.

pub(crate) mod auth;
pub(crate) mod connection;
pub(crate) mod intake;
pub(crate) mod logging;
