//! A spin-then-park thread pool.
//!
//! A decode step is some 250 parallel regions of tens of microseconds each, about as long as it takes to wake
//! a sleeping thread. So workers spin through the gaps within a step, and sleep between requests.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use mkml_model::{Error, Result};

use crate::memory::Disjoint;

const SPIN: Duration = Duration::from_millis(1);

pub(crate) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// One for each thread.
    cursors: Arc<[Cursor]>,
}

/// The next index of a share. It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

struct Job<'a> {
    tasks: usize,
    /// Takes a task's index and the thread's.
    run: &'a (dyn Fn(usize, usize) + Sync),
}

#[derive(Default)]
struct Board {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Pool {
    /// The calling thread counts as one.
    pub fn new(threads: usize) -> Result<Self> {
        let cursors = (0..threads.max(1)).map(|_| Cursor::default()).collect();
        let mut pool = Self { board: Arc::default(), workers: Vec::new(), cursors };
        for thread in 1..threads {
            let board = Arc::clone(&pool.board);
            let worker = thread::Builder::new().name(format!("mkml-cpu-{thread}")).spawn(move || board.serve(thread));
            pool.workers.push(worker.map_err(|e| Error::Device(format!("cannot start {threads} threads: {e}")))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` with each index below `tasks`, in rising order, and waits for all.
    pub fn run(&mut self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.post(&Job { tasks, run: &|index, _| task(index) });
    }

    /// Also lends each task the scratch space of the thread that it runs on.
    pub fn run_with<S: Send>(&mut self, scratch: &mut [S], tasks: usize, task: impl Fn(usize, &mut S) + Sync) {
        let scratch = Disjoint::new(scratch);
        // SAFETY: a thread runs one task at a time, and no two threads have the same index.
        self.post(&Job { tasks, run: &|index, thread| task(index, &mut unsafe { scratch.part(thread, 1) }[0]) });
    }

    /// Shares out `0..len`. Each thread goes through a share of its own, so that it streams through memory, and then
    /// helps with the others'. A share's last ranges are short, so that the threads finish together.
    pub fn run_ranges<S: Send>(
        &mut self,
        scratch: &mut [S],
        len: usize,
        longest: usize,
        task: impl Fn(Range<usize>, &mut S) + Sync,
    ) {
        let cursors = Arc::clone(&self.cursors);
        let shares = cursors.len().min(len);
        let start_of = |share: usize| len * share / shares;
        cursors[..shares].iter().enumerate().for_each(|(share, cursor)| cursor.0.store(start_of(share), Relaxed));
        self.run_with(scratch, shares, |own, scratch| {
            for share in (own..shares).chain(0..own) {
                let end = start_of(share + 1);
                let after = |start: usize| start + ((end - start) / 2).clamp(1, longest);
                let claim =
                    || cursors[share].0.fetch_update(Relaxed, Relaxed, |start| (start < end).then(|| after(start)));
                while let Ok(start) = claim() {
                    task(start..after(start), scratch);
                }
            }
        });
    }

    fn post(&mut self, job: &Job) {
        if job.tasks <= 1 {
            return (0..job.tasks).for_each(|index| (job.run)(index, 0));
        }
        let board = &*self.board;
        board.job.store(ptr::from_ref(job).cast_mut().cast(), Relaxed);
        board.unfinished.store(job.tasks, Relaxed);
        board.unclaimed.store(job.tasks, Release);
        self.workers.iter().take(job.tasks - 1).for_each(|worker| worker.thread().unpark());
        board.drain(0);
        // Waiting for tasks, not for workers, means that a descheduled idle worker delays nobody.
        while !spin_until(|| board.unfinished.load(Acquire) == 0) {}
        assert!(!board.panicked.swap(false, Relaxed), "a kernel panicked");
    }
}

impl Board {
    fn serve(&self, thread: usize) {
        while !self.closed.load(Acquire) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) { self.drain(thread) } else { thread::park() }
        }
    }

    fn drain(&self, thread: usize) {
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: `post` keeps the job alive until every claimed task has finished, and this one has not.
            let job = unsafe { &*self.job.load(Relaxed) };
            if panic::catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - left, thread))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }
}

/// Gives up after [`SPIN`]. Yields now and then, in case the awaited thread needs this core.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..256 {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
        thread::yield_now();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_and_a_panic_reaches_the_caller() {
        let mut pool = Pool::new(4).unwrap();
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, 5)))).is_err());
        for tasks in 0..300 {
            let mut seen = vec![Vec::new(); 4];
            pool.run_with(&mut seen, tasks, |task, seen| seen.push(task));
            let mut seen = seen.concat();
            seen.sort_unstable();
            assert_eq!(seen, (0..tasks).collect::<Vec<_>>());
        }
    }

    #[test]
    fn ranges_cover_every_index_once_and_shrink_to_one() {
        let mut pool = Pool::new(3).unwrap();
        for len in 0..200 {
            let mut ranges = vec![Vec::new(); 3];
            pool.run_ranges(&mut ranges, len, 7, |range, ranges| ranges.push(range));
            let mut ranges = ranges.concat();
            ranges.sort_by_key(|range| range.start);
            let lengths = Vec::from_iter(ranges.iter().map(Range::len));
            // Only the start of a share follows a shorter range, which ends the share before.
            let rises = Vec::from_iter(lengths.windows(2).filter(|pair| pair[0] < pair[1]));
            assert!(rises.len() < 3 && rises.iter().all(|pair| pair[0] == 1), "{lengths:?}");
            assert!(lengths.last().is_none_or(|&last| last == 1));
            assert!(len < 42 || lengths[0] == 7, "{lengths:?}");
            assert!(ranges.into_iter().flatten().eq(0..len));
        }
    }
}
