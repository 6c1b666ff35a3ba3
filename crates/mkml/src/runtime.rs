//! The async runtime, and the signals that end a command.

use std::io;
use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};

/// The engine and the device have threads of their own, so HTTP and transfers need few.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
    Builder::new_multi_thread().worker_threads(threads).enable_all().build().expect("a few threads can be started")
});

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
