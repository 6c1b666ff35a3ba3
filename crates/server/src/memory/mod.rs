//! The memory budget of the request path, and what each request takes of it.

pub(crate) mod budget;
pub(crate) mod footprint;
