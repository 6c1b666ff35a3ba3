//! The `mkml` command: arguments in, calls out.

mod backend;
mod cache;
mod commands;
mod limits;
mod memory;
mod model;
mod output;
mod quantization;
mod reward;
mod serving;
mod weights;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

/// Quantizes Mistral and Llama models, and serves best-of-N replies from them.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Turn a Hugging Face checkpoint into a flywheel folder
    Quantize(commands::quantize::Args),
    /// Answer one prompt, and show every candidate
    Generate(commands::generate::Args),
    /// Answer requests over HTTP
    Serve(commands::serve::Args),
    /// Measure latency and throughput, of a model or of any OpenAI-compatible server
    Bench(commands::bench::Args),
    /// Measure how far a quantized model is from its checkpoint
    Eval(commands::eval::Args),
    /// Describe a flywheel folder, and verify its checksums
    Inspect(commands::inspect::Args),
    /// Check every kernel of a device against the scalar reference
    Selftest(commands::selftest::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let filter = EnvFilter::try_from_env("MKML_LOG").unwrap_or_else(|_| "error,mkml=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    let logs = logs.with_writer(io::stderr).with_ansi(io::stderr().is_terminal());
    match &command {
        Command::Serve(args) if args.log_format == "json" => logs.json().flatten_event(true).init(),
        // A line for each request would bury the results.
        Command::Bench(_) => logs.finish().with(filter_fn(|event| event.target() != "mkml_server::record")).init(),
        _ => logs.init(),
    }

    let outcome = match command {
        Command::Quantize(args) => commands::quantize::run(args),
        Command::Generate(args) => commands::generate::run(args),
        Command::Serve(args) => commands::serve::run(args),
        Command::Bench(args) => commands::bench::run(args),
        Command::Eval(args) => commands::eval::run(args),
        Command::Inspect(args) => commands::inspect::run(args),
        Command::Selftest(args) => commands::selftest::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
