//! The models of one server: its base, its fine-tunes and their blends.

pub(crate) mod blend;
pub(crate) mod catalog;
pub(crate) mod lora_store;
pub(crate) mod name_store;
pub(crate) mod spec;
