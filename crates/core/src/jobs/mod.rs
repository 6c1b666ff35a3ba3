//! The jobs that run to an end and serve nothing: quantizing, evaluating and the self-test.

pub(crate) mod adapter;
pub(crate) mod evaluation;
pub(crate) mod lineage;
pub(crate) mod quantization;
pub(crate) mod selftest;
