//! What fills a step's spare rows: prompts, and then drafts.

use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::gauges::Gauges;

struct Bench {
    scheduler: Scheduler,
    model: Hasher,
    tickets: Vec<Ticket>,
}

impl Bench {
    fn new(spare_rows: usize, drafter: Option<Drafter>) -> Self {
        let mut model = Hasher { costs: flat_up_to(spare_rows), ..Hasher::default() };
        let scheduler = Scheduler::new(&mut model, drafter, letters(), Limits { host_blocks: 20, ..LIMITS }).unwrap();
        Self { scheduler, model, tickets: Vec::new() }
    }

    fn submit(&mut self, prompt: Vec<u32>, candidates: usize, max_tokens: usize) {
        let seed = self.tickets.len() as u64;
        let (job, ticket) =
            Job::new(Request { stop: Stop::default(), seed, ..request(prompt, candidates, max_tokens) }, drop);
        self.scheduler.enqueue(job);
        self.tickets.push(ticket);
    }

    fn advance(&mut self) {
        self.scheduler.advance(&mut self.model).unwrap();
    }

    /// Returns the drafted and the accepted tokens.
    fn finish(&mut self) -> [usize; 2] {
        while !self.scheduler.is_idle() {
            self.advance();
        }
        [&self.scheduler.gauges.draft_tokens, &self.scheduler.gauges.accepted_tokens]
            .map(|count| count.swap(0, Relaxed))
    }
}

#[test]
fn a_prompt_takes_the_rows_that_candidates_leave_free_and_whole_steps_when_it_is_alone() {
    for (spare_rows, chunks) in [(16, &[12, 12, 12, 12, 12][..]), (1, &[36, 24])] {
        let mut bench = Bench::new(spare_rows, None);
        bench.submit(vec![1; 50], 1, 60);
        (2..5).for_each(|token| bench.submit(vec![token], 1, 60));
        (0..2).for_each(|_| bench.advance());
        assert_eq!(bench.model.prompt_rows, [40, 13]);
        bench.submit(vec![5; 60], 1, 1);
        bench.finish();
        assert_eq!(bench.model.prompt_rows[2..][..=chunks.len()], [chunks, &[0]].concat());
    }
}

#[test]
fn a_drafter_that_is_the_model_has_every_token_accepted_through_both_cache_tiers() {
    let mut bench = Bench::new(32, Some(drafter(0.0, 3)));
    // The second round finds each prompt in host memory, and the last finds it on the device.
    let counts = [1, 2, 3, 1, 2, 3, 3].map(|token| {
        bench.submit(vec![token; 150], 2, 41);
        bench.finish()
    });
    assert!(counts.iter().all(|&[drafted, accepted]| accepted == drafted && drafted >= 54), "{counts:?}");
    // The drafter reads a new prompt 40 rows at a time, and the candidates go on without drafts meanwhile.
    assert_eq!([counts[0], counts[6]], [[54; 2], [60; 2]]);
    let Gauges { device_hits, host_hits, .. } = &*bench.scheduler.gauges;
    assert!(device_hits.load(Relaxed) > 0 && host_hits.load(Relaxed) > 0);
}

#[test]
fn the_drafter_catches_up_with_replies_that_grew_while_there_were_no_rows_for_drafts() {
    let mut bench = Bench::new(4, Some(drafter(0.0, 0)));
    bench.submit(vec![2], 5, 60);
    bench.advance();
    bench.submit(vec![1; 70], 1, 120);
    (0..50).for_each(|_| bench.advance());
    assert_eq!(bench.scheduler.gauges.drafts.load(Relaxed), 0);
    let [drafted, accepted] = bench.finish();
    assert!(drafted > 30 && accepted == drafted, "{accepted} of {drafted}");
}

#[test]
fn a_drafter_that_is_always_wrong_is_soon_left_out_and_later_tried_again() {
    let mut bench = Bench::new(32, Some(drafter(1.0, 0)));
    let mut drafted = Vec::new();
    for _ in 0..100 {
        bench.submit(vec![1; 20], 4, 60);
        drafted.push(bench.finish()[0]);
    }
    let later: usize = drafted[2..].iter().sum();
    assert!(drafted[0] > 0 && (1..100 * 4 * 60 / 10).contains(&later), "{drafted:?}");
}
