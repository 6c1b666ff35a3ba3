//! The prompt cache, in both of its tiers.

use super::*;

type Answer = mpsc::Receiver<std::result::Result<Completion, Failure>>;

struct Cache {
    scheduler: Scheduler,
    device: Hasher,
}

/// It needs 7 of the 16 blocks, and leaves 6 cached.
fn six_blocks(token: u32) -> Request {
    request(vec![token; 6 * BLOCK_TOKENS + 1], 1, 1)
}

impl Cache {
    fn new(host_slots: usize) -> Self {
        let mut device = Hasher::default();
        Self { scheduler: scheduler(&mut device, Limits { host_blocks: host_slots, ..LIMITS }), device }
    }

    fn submit(&mut self, request: Request) -> (Ticket, Answer) {
        let (sender, answer) = mpsc::channel();
        let (job, ticket) = Job::new(request, answer_to(sender));
        self.scheduler.enqueue(job);
        (ticket, answer)
    }

    fn advance(&mut self, steps: usize) {
        (0..steps).for_each(|_| self.scheduler.advance(&mut self.device).unwrap());
    }

    /// Runs them together, checks their replies, and returns how many blocks of each were cached.
    fn run<const N: usize>(&mut self, requests: [Request; N]) -> [usize; N] {
        let clients = requests.map(|request| (expected_reply(&request, 0), self.submit(request)));
        while !self.scheduler.is_idle() {
            self.advance(1);
        }
        clients.map(|(expected, (_ticket, answer))| {
            let completion = answer.try_recv().unwrap().unwrap();
            assert_eq!(completion.replies[0].scores.tokens, expected);
            completion.cached_tokens / BLOCK_TOKENS
        })
    }

    fn in_turn<const N: usize>(&mut self, tokens: [u32; N]) -> [usize; N] {
        tokens.map(|token| self.run([six_blocks(token)])[0])
    }
}

#[test]
fn the_least_recently_used_prompt_is_evicted_from_its_end() {
    let mut cache = Cache::new(0);
    assert_eq!(cache.in_turn([1, 2, 1, 3, 1, 2]), [0, 0, 6, 0, 6, 3]);
    assert_eq!(cache.run([Request { score_prompt: true, ..six_blocks(2) }]), [0]);
}

#[test]
fn the_host_cache_adds_its_room_to_the_devices() {
    // Five prompts are 30 blocks, and the device keeps 15. The six that are coming back need their slots meanwhile.
    for (host_slots, cached) in [(0, 0), (21, 6)] {
        let mut cache = Cache::new(host_slots);
        cache.in_turn([1, 2, 3, 4, 5]);
        (0..3).for_each(|_| assert_eq!(cache.in_turn([1, 2, 3, 4, 5]), [cached; 5]));
    }
}

#[test]
fn copies_hold_no_other_request_up_and_a_cancelled_one_loses_no_block() {
    let mut cache = Cache::new(40);
    cache.in_turn([1, 2, 3, 4]);
    let (_ticket, decoding) = cache.submit(Request { stop: Stop::default(), ..request(vec![7], 1, 4) });
    while cache.device.rows == 4 * (6 * BLOCK_TOKENS + 1) {
        cache.advance(1);
    }
    let restoring = cache.submit(six_blocks(1));
    cache.advance(3);
    assert!(decoding.try_recv().is_ok() && restoring.1.try_recv().is_err());
    drop(restoring);
    assert_eq!(cache.in_turn([5, 1, 2, 3, 4]), [0, 6, 6, 6, 6]);
}

#[test]
fn prompts_that_arrive_together_compute_their_common_start_once() {
    let ending = |token, length| request([vec![1; 3 * BLOCK_TOKENS], vec![token; length]].concat(), 1, 1);
    let mut cache = Cache::new(0);
    assert_eq!(cache.run([ending(2, 5), ending(3, 40), ending(3, 40)]), [0, 3, 4]);
    assert_eq!(cache.device.rows, 3 * BLOCK_TOKENS + 5 + 40 + 8);

    // If the one that computes it is cancelled, the next goes on from its last whole block.
    let mut cache = Cache::new(0);
    let [first, (_ticket, second)] = [ending(2, 5), ending(3, 5)].map(|request| cache.submit(request));
    cache.advance(1);
    drop(first);
    cache.advance(2);
    assert_eq!(second.try_recv().unwrap().unwrap().cached_tokens, BLOCK_TOKENS);
}
