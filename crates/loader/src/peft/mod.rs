//! Fine-tunes as PEFT saves them.

pub(crate) mod config;
pub(crate) mod fine_tune;
mod lora;
mod trained_tokens;
