//! The process's async runtime. Transfers are async, and loading is not.

use std::sync::LazyLock;
use std::{panic, thread};

use tokio::runtime::{Builder, Runtime};

/// The engine and the device have threads of their own, so HTTP and transfers need few.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let threads = thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
    Builder::new_multi_thread().worker_threads(threads).enable_all().build().expect("a few threads can be started")
});

/// On a thread of its own, since the caller's may be driving a runtime.
pub(crate) fn block_on<T: Send, F: Future<Output = T>>(work: impl FnOnce() -> F + Send) -> T {
    thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(work())).join()).unwrap_or_else(|e| panic::resume_unwind(e))
}
