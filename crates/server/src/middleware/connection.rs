//! Accepts connections, and drops those whose clients stall.

use std::io;
use std::io::IoSlice;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Sleep, sleep};

const MAX_CONNECTIONS: u64 = 10_000;
/// For the model's files, the GPU and the runtime.
const OTHER_FILES: u64 = 128;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// hyper doubles a connection's buffer of 8 KiB whenever a read fills it, and keeps it while the connection idles.
const MAX_READ_BYTES: usize = 8000;

/// After `stop`, finishes the requests under way.
pub(crate) async fn serve(listener: TcpListener, router: Router, timeout: Duration, stop: impl Future<Output = ()>) {
    let limit = connection_limit();
    let connections = GracefulShutdown::new();
    let mut stop = pin!(stop);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(timeout).max_header_size(MAX_HEADER_BYTES);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        match accepted {
            Ok((stream, _)) if connections.count() < limit => {
                // Failing to turn Nagle's algorithm off costs only latency.
                let _ = stream.set_nodelay(true);
                let stream = TokioIo::new(WriteTimeout { stream, timeout, deadline: None });
                tokio::spawn(
                    connections.watch(http.serve_connection(stream, TowerToHyperService::new(router.clone()))),
                );
            }
            Ok(_) => tracing::warn!("refused a connection beyond the limit of {limit}"),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    connections.shutdown().await;
}

/// Also raises the limit on open files, whose usual 1,024 would be reached first.
fn connection_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    files.saturating_sub(OTHER_FILES).max(files / 2).min(MAX_CONNECTIONS) as usize
}

/// Fails a write that the client leaves waiting for too long.
struct WriteTimeout {
    stream: TcpStream,
    timeout: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(MAX_READ_BYTES)));
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut part))?;
        let read = part.filled().len();
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    /// Otherwise hyper would copy each answer into a buffer of its own, which the budget does not see.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { stream, timeout, deadline } = self.get_mut();
        let written = Pin::new(stream).poll_write_vectored(context, parts);
        if written.is_ready() {
            *deadline = None;
            return written;
        }
        ready!(deadline.get_or_insert_with(|| Box::pin(sleep(*timeout))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
