//! Tests of the whole program. They share one binary, to keep builds quick.

mod accuracy;
mod assembly;
mod chat;
mod checkpoint;
mod checkpoints;
mod cli;
mod cuda;
mod determinism;
mod http;
mod hub;
mod interruption;
mod process;
mod real_model;
mod reward;
mod sampling;
