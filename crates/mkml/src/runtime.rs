//! Runs a command, and the signals that end one.

use std::io;

use mkml_core::RUNTIME;
use tokio::signal::unix::{SignalKind, signal};

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    RUNTIME.block_on(work)
}

/// Ends at SIGTERM or Ctrl-C.
pub fn interruption() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// An interruption drops the work, and with it any child process.
pub fn interruptibly<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    block_on(async {
        tokio::select! {
            biased;
            () = interruption()? => anyhow::bail!("interrupted. Run it again to go on"),
            outcome = work => outcome,
        }
    })
}
