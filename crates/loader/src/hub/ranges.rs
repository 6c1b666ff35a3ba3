//! Fetches a file's ranges on many connections at once, and hands their bytes on in order.
//!
//! The file on disk is then always a prefix of the whole, which any later run or `huggingface_hub` can go on from.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc;
use std::thread;

use parking_lot::Mutex;
use reqwest::blocking::Client;

use super::failure::Failure;
use super::remote::{Body, Remote};

/// For one file. The CDN limits each connection, and not the client.
const CONNECTIONS: usize = 16;
/// Ranges that are under way or wait for an earlier one, in memory.
const WINDOW: usize = 24;
const LEAST_RANGE_BYTES: u64 = 1 << 20;
const MOST_RANGE_BYTES: u64 = 16 << 20;

/// What came of a range: all of its bytes, or those before a failure.
struct Arrival {
    bytes: Vec<u8>,
    outcome: Result<(), Failure>,
}

struct Task {
    range: Range<u64>,
    /// The answer to the range's request, if that has been sent.
    body: Option<Body>,
    arrival: mpsc::SyncSender<Arrival>,
}

/// Ranges that keep every connection busy.
pub(super) fn split(Range { start, end }: Range<u64>) -> Vec<Range<u64>> {
    let bytes = (end - start).div_ceil(CONNECTIONS as u64).clamp(LEAST_RANGE_BYTES, MOST_RANGE_BYTES);
    (start..end).step_by(bytes as usize).map(|first| first..end.min(first + bytes)).collect()
}

/// `first` is the answer for the first of the ranges. `keep` gets every byte that came before any failure.
pub(super) fn fetch(
    remote: &Remote,
    name: &str,
    ranges: &[Range<u64>],
    first: Body,
    mut keep: impl FnMut(&[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (tasks, queue) = mpsc::channel::<Task>();
    let queue = Mutex::new(queue);
    let next_task = || queue.lock().recv().ok();
    let clients = (1..CONNECTIONS.min(ranges.len())).map(|_| remote.another_client()).collect::<Result<Vec<_>, _>>()?;
    thread::scope(|scope| {
        for http in clients.iter().chain([remote.client()]) {
            scope.spawn(move || {
                while let Some(Task { range, body, arrival }) = next_task() {
                    let mut bytes = Vec::new();
                    let outcome = read_range(remote, http, name, &range, body, &mut bytes);
                    // Nobody waits for the ranges after one that failed.
                    if arrival.send(Arrival { bytes, outcome }).is_err() {
                        return;
                    }
                }
            });
        }
        let mut first = Some(first);
        let mut requested = ranges.iter().map(move |range| {
            let (arrival, awaited) = mpsc::sync_channel(1);
            tasks.send(Task { range: range.clone(), body: first.take(), arrival }).expect("the queue outlives this");
            awaited
        });
        let mut window = VecDeque::from_iter(requested.by_ref().take(WINDOW));
        while let Some(awaited) = window.pop_front() {
            let Arrival { bytes, outcome } = awaited.recv().expect("a worker does not panic");
            keep(&bytes).and(outcome)?;
            window.extend(requested.next());
        }
        Ok(())
    })
}

/// A range may be cut any number of times, so long as it advances.
fn read_range(
    remote: &Remote,
    http: &Client,
    name: &str,
    range: &Range<u64>,
    mut answered: Option<Body>,
    bytes: &mut Vec<u8>,
) -> Result<(), Failure> {
    let length = (range.end - range.start) as usize;
    bytes.reserve_exact(length);
    while bytes.len() < length {
        let before = bytes.len();
        let rest = range.start + before as u64..range.end;
        let mut body = answered.take().map_or_else(|| remote.get(http, Some(&rest)), Ok)?;
        if !body.is_range {
            return Err(Failure::Network("the server has stopped answering with ranges".into()));
        }
        match body.read_into(bytes, length - before) {
            Ok(()) if bytes.len() == before => return Err(Failure::Network("the answer is empty".into())),
            Ok(()) => {}
            Err(failure) if failure.is_outage() && bytes.len() > before => {
                tracing::warn!("resuming {name} at byte {}: {failure}", range.start + bytes.len() as u64);
            }
            Err(failure) => return Err(failure),
        }
    }
    Ok(())
}
