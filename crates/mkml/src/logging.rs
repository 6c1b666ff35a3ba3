//! The log: stderr, without secrets.

use std::io::{self, IsTerminal, Write};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

const QUEUED_LINES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<Queue> = OnceLock::new();

/// tracing-appender has one too, but prints as it closes, and so hangs the exit on a full pipe.
struct Queue {
    entries: mpsc::SyncSender<Entry>,
    count_dropped: Box<dyn Fn() + Send + Sync>,
}

enum Entry {
    Line(String),
    /// Is dropped once the lines before it are written.
    Mark(#[expect(dead_code)] mpsc::Sender<()>),
}

pub enum Style {
    Text,
    TextWithoutRequests,
    Json,
}

pub fn init(style: Style) {
    let filter = EnvFilter::try_from_env("MKML_LOG").unwrap_or_else(|_| "error,mkml=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    let logs = logs.with_writer(|| Lines).with_ansi(io::stderr().is_terminal());
    match style {
        Style::Text => logs.init(),
        Style::TextWithoutRequests => {
            logs.finish().with(filter_fn(|event| event.target() != "mkml_server::record")).init();
        }
        Style::Json => logs.json().flatten_event(true).init(),
    }
}

/// From now on, logging never waits for a reader. A line that finds the queue full is dropped.
pub fn never_block(count_dropped: impl Fn() + Send + Sync + 'static) {
    QUEUE.get_or_init(|| {
        let (entries, queued) = mpsc::sync_channel(QUEUED_LINES);
        thread::spawn(move || {
            for entry in queued {
                if let Entry::Line(line) = entry {
                    write_now(&line);
                }
            }
        });
        Queue { entries, count_dropped: Box::new(count_dropped) }
    });
}

pub fn write(line: &str) {
    let line = mkml_store::redact(line).to_string();
    let Some(queue) = QUEUE.get() else { return write_now(&line) };
    if queue.entries.try_send(Entry::Line(line)).is_err() {
        (queue.count_dropped)();
    }
}

/// Gives a reader a moment to take the last lines.
pub fn flush() {
    let Some(queue) = QUEUE.get() else { return };
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    let (mark, passed) = mpsc::channel();
    while queue.entries.try_send(Entry::Mark(mark.clone())).is_err() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    drop(mark);
    let _ = passed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
}

/// A reader that has gone is no reason to stop.
fn write_now(line: &str) {
    let _ = io::stderr().write_all(line.as_bytes());
}

/// It is given whole lines.
struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
