//! The `mkml` command: arguments in, calls out.

mod commands;
mod flags;
mod logging;
mod output;
mod restart;
mod runtime;
mod submissions;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;

fn main() -> ExitCode {
    let command = Command::parse();
    if std::env::var_os("MKML_END_WITH_STDIN").is_some() {
        // The `submit` that started this process holds the other end of the pipe.
        std::thread::spawn(|| {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            std::process::exit(1)
        });
    }
    logging::init(command.log_style());
    let outcome = command.run();
    if let Err(error) = &outcome {
        if let Some(lost) = error.downcast_ref() {
            tracing::warn!("starting again, since only a new process can use the GPU after that fault");
            logging::flush();
            tracing::error!("cannot start again: {}", restart::exec(lost));
        }
        logging::write(&format!("error: {error:#}\n"));
    }
    logging::flush();
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
