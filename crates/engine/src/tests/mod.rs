//! The engine without weights.

mod cache;
mod drafts;
mod predictions;
mod property;
mod stand_in;

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytemuck::Zeroable;
use mkml_model::{
    Adapter, AdapterSlots, BLOCK_TOKENS, BlockCopy, BlockId, Error, HostKv, ModelRunner, Noise, Result, Row, Sample,
    SampleParams, Span, Step, StepCosts, StepQueue, TokenLogprob,
};

use self::stand_in::*;
use crate::job::Job;
use crate::scheduler::Scheduler;
use crate::*;

const LIMITS: Limits = Limits {
    candidates: 6,
    step_tokens: 40,
    queued_requests: 2,
    context_tokens: 200,
    kv_blocks: 16,
    caches_prompts: true,
    host_blocks: 0,
    step_timeout: std::time::Duration::MAX,
};
const VOCABULARY: u32 = 26;

fn letters() -> Vocabulary {
    (b'a'..=b'z').map(|letter| Some([letter].into())).collect()
}

fn scheduler(model: &mut dyn ModelRunner, limits: Limits) -> Scheduler {
    Scheduler::new(model, None, letters(), limits).unwrap()
}

fn request(prompt: Vec<u32>, candidates: usize, max_tokens: usize) -> Request {
    let stop = Stop { tokens: vec![0], ..Stop::default() };
    Request {
        prompt,
        candidates,
        max_tokens,
        sampling: Sampling::default(),
        stop,
        seed: 5,
        top_logprobs: 0,
        score_prompt: false,
        streams: false,
        ..Request::default()
    }
}

fn answer_to(sender: mpsc::Sender<std::result::Result<Completion, Failure>>) -> impl Fn(Event) + Send {
    move |event| {
        let Event::Finished(outcome) = event else { panic!("{event:?} outside a stream") };
        sender.send(outcome).unwrap();
    }
}

fn expected_reply(request: &Request, candidate: usize) -> Vec<u32> {
    salted_reply(request, 0, candidate)
}

fn salted_reply(request: &Request, salt: usize, candidate: usize) -> Vec<u32> {
    let mut reply = Vec::new();
    while reply.len() < request.max_tokens && reply.last() != Some(&0) {
        let history = request.prompt.iter().chain(&reply).map(|token| token + VOCABULARY * salt as u32);
        reply.push(next_token(history, Noise::new(request.seed, candidate, reply.len())));
    }
    reply
}

/// A scheduler with two slots, and clients that each send one short request.
struct TwoSlots {
    scheduler: Scheduler,
    device: Hasher,
    models: Vec<Option<Arc<FineTune>>>,
    tickets: Vec<Ticket>,
}

impl TwoSlots {
    fn new() -> Self {
        let mut device = Hasher::with_slots(2);
        Self { scheduler: scheduler(&mut device, LIMITS), device, models: models(3), tickets: Vec::new() }
    }

    fn submit(&mut self, model: usize) -> mpsc::Receiver<std::result::Result<Completion, Failure>> {
        self.submit_for(model, 8)
    }

    fn submit_for(&mut self, model: usize, tokens: usize) -> mpsc::Receiver<std::result::Result<Completion, Failure>> {
        let (sender, answer) = mpsc::channel();
        let fine_tune = self.models[model].clone();
        let (job, ticket) =
            Job::new(Request { fine_tune, stop: Stop::default(), ..request(vec![7], 1, tokens) }, answer_to(sender));
        self.scheduler.enqueue(job);
        self.tickets.push(ticket);
        answer
    }

    fn advance(&mut self, steps: usize) {
        (0..steps).for_each(|_| self.scheduler.advance(&mut self.device).unwrap());
    }
}

#[test]
fn the_least_recently_used_fine_tune_gives_up_its_slot_and_a_load_holds_nobody_up() {
    let mut engine = TwoSlots::new();
    for model in [1, 2, 1, 3, 1, 2] {
        let (own, base) = (engine.submit(model), engine.submit(0));
        engine.advance(8);
        assert!(base.try_recv().is_ok(), "the base's eight tokens take eight steps");
        engine.advance(2);
        assert!(own.try_recv().is_ok());
    }
    assert_eq!(engine.device.adapters.loads, [1, 2, 3, 2]);
}

#[test]
fn a_fine_tune_that_waits_for_a_slot_holds_no_request_for_the_base_up() {
    let mut engine = TwoSlots::new();
    let _holders = [engine.submit(1), engine.submit(2)];
    let [_slotless, base] = [engine.submit(3), engine.submit_for(0, 9)];
    engine.advance(9);
    assert!(base.try_recv().is_ok());
}

#[test]
fn busy_fine_tunes_cannot_starve_one_that_has_no_slot() {
    let mut engine = TwoSlots::new();
    let mut answers = vec![engine.submit(1), engine.submit(2)];
    engine.advance(3);
    let third = engine.submit(3);
    engine.advance(1);
    assert_eq!(
        engine.models[3].as_ref().map(|model| (model.waiting_requests(), model.running_requests())),
        Some((1, 0))
    );
    // Each of the two always has a request running, unless the scheduler holds new ones back.
    for _ in 0..7 {
        answers.extend([engine.submit(1), engine.submit(2)]);
        engine.advance(4);
    }
    assert!(third.try_recv().is_ok());
}

#[test]
fn a_prompt_is_computed_once_and_a_finished_candidate_leaves_at_once() {
    let mut model = Hasher::default();
    let mut scheduler = scheduler(&mut model, LIMITS);
    let request = request(vec![7; 100], 5, 60);
    let lengths: Vec<_> = (0..5).map(|index| expected_reply(&request, index).len()).collect();
    let (job, _ticket) = Job::new(request, drop);
    scheduler.enqueue(job);
    while !scheduler.is_idle() {
        scheduler.advance(&mut model).unwrap();
    }
    assert_ne!(lengths.iter().min(), lengths.iter().max());
    assert_eq!(model.rows, 100 + lengths.iter().map(|length| length - 1).sum::<usize>());
}

#[test]
fn decode_runs_ahead_with_penalties_too_and_wastes_a_row_only_on_a_stop() {
    let run = |request: Request| {
        let mut model = Queueing::default();
        let mut scheduler = scheduler(&mut model, LIMITS);
        let (job, _ticket) = Job::new(request, drop);
        scheduler.enqueue(job);
        while !scheduler.is_idle() {
            scheduler.advance(&mut model).unwrap();
        }
        assert!(model.uncollected.is_empty());
        model
    };
    let to_the_end = Request { stop: Stop::default(), ..request(vec![7; 10], 3, 20) };
    let model = run(to_the_end.clone());
    assert_eq!((model.steps_ahead, model.model.rows), (19, 10 + 3 * 19));
    let sampling = Sampling { presence_penalty: 0.1, ..Sampling::default() };
    assert_eq!(run(Request { sampling, ..to_the_end }).steps_ahead, 19);

    let stopping = request(vec![7; 100], 5, 60);
    let lengths = (0..5).map(|index| expected_reply(&stopping, index).len());
    assert_eq!(run(stopping.clone()).model.rows, 100 + lengths.map(|length| length.min(59)).sum::<usize>());
}

#[test]
fn a_step_past_its_timeout_stops_the_engine_until_it_ends() {
    let (entered, in_step) = mpsc::channel();
    let (verdict, verdicts) = mpsc::channel();
    let (sender, answer) = mpsc::channel();
    let model = Hasher { gate: Some((entered, verdicts)), ..Hasher::default() };
    let engine =
        Engine::start(Box::new(model), None, letters(), Limits { step_timeout: Duration::ZERO, ..LIMITS }).unwrap();
    assert!(engine.is_running());
    let _ticket = engine.submit(request(vec![1], 1, 1), answer_to(sender)).unwrap();
    in_step.recv().unwrap();
    assert!(engine.is_stuck() && !engine.is_running());
    assert_eq!(engine.submit(request(vec![1], 1, 1), drop).err(), Some(Rejection::Stopped));
    verdict.send(true).unwrap();
    assert!(answer.recv().unwrap().is_ok());
    while !engine.is_running() {
        std::thread::yield_now();
    }
}

#[test]
fn short_prompts_pass_a_long_one_and_cannot_starve_it() {
    let mut model = Hasher::default();
    let mut scheduler = scheduler(&mut model, LIMITS);
    let ((long, long_answer), (short, short_answers)) = (mpsc::channel(), mpsc::channel());
    let mut tickets = Vec::new();
    let mut submit = |scheduler: &mut Scheduler, tokens: usize, sender: &mpsc::Sender<_>| {
        let (job, ticket) = Job::new(request(vec![1; tokens], 1, 1), answer_to(sender.clone()));
        scheduler.enqueue(job);
        tickets.push(ticket);
    };
    submit(&mut scheduler, 180, &long);
    // The short ones alone would fill every step.
    for _ in 0..180 / (LIMITS.step_tokens / 2) {
        assert!(long_answer.try_recv().is_err());
        (0..2).for_each(|_| submit(&mut scheduler, 20, &short));
        scheduler.advance(&mut model).unwrap();
        assert_eq!(short_answers.try_iter().count(), 1);
    }
    assert!(long_answer.try_recv().is_ok());
}

#[test]
fn short_requests_pass_one_that_waits_for_sequences_or_blocks_and_cannot_starve_it() {
    let to_the_end =
        |candidates, max_tokens| Request { stop: Stop::default(), ..request(vec![1], candidates, max_tokens) };
    // It needs every sequence, 13 of the 16 blocks, or only the sequence that the older pair of candidates gives up.
    for (large, steps_blocked) in [(to_the_end(6, 2), 100), (to_the_end(2, 190), 100), (to_the_end(4, 2), 30)] {
        let mut model = Hasher::default();
        let mut scheduler = scheduler(&mut model, LIMITS);
        let mut tickets = Vec::new();
        let mut submit = |scheduler: &mut Scheduler, request: Request| {
            let (sender, answer) = mpsc::channel();
            let (job, ticket) = Job::new(request, move |event| drop(sender.send(event)));
            scheduler.enqueue(job);
            tickets.push(ticket);
            answer
        };
        submit(&mut scheduler, to_the_end(1, 100));
        submit(&mut scheduler, to_the_end(2, 30));
        let large = submit(&mut scheduler, Request { streams: true, ..large });
        let too_long = submit(&mut scheduler, Request { streams: true, ..to_the_end(1, 101) });

        // The short ones alone would keep every sequence taken.
        let mut short = Vec::new();
        let mut steps = 0;
        while large.try_recv().is_err() {
            assert!(too_long.try_recv().is_err() && steps <= steps_blocked + 5, "after {steps} steps");
            short.extend([(); 2].map(|()| submit(&mut scheduler, to_the_end(1, 5))));
            scheduler.advance(&mut model).unwrap();
            steps += 1;
        }
        assert!(steps > steps_blocked);
        assert!(short.iter().filter(|answer| answer.try_recv().is_ok()).count() >= steps_blocked / 2);
    }
}

#[test]
fn a_full_queue_refuses_at_once_and_a_device_error_reaches_every_request() {
    let ((entered, in_step), (verdict, verdicts), (sender, answers)) =
        (mpsc::channel(), mpsc::channel(), mpsc::channel());
    let model = Hasher { gate: Some((entered, verdicts)), ..Hasher::default() };
    let engine = Engine::start(Box::new(model), None, letters(), LIMITS).unwrap();
    let submit = || {
        let sender = sender.clone();
        engine.submit(request(vec![1; 90], 6, 9), answer_to(sender))
    };
    // One is to run, whether or not the engine has taken it yet.
    let _accepted = [submit().unwrap(), submit().unwrap(), submit().unwrap()];
    in_step.recv().unwrap();
    assert_eq!(submit().err(), Some(Rejection::Busy));

    [true, false].into_iter().for_each(|passes| verdict.send(passes).unwrap());
    assert!(answers.iter().take(3).all(|answer| answer.err() == Some(Failure::Device("on fire".into()))));
    assert!(!engine.is_running());
    assert_eq!(submit().err(), Some(Rejection::Stopped));
}

#[test]
fn consecutive_seeds_share_no_random_stream() {
    let stream = |seed, candidate| [0, 1, 2].map(|position| Noise::new(seed, candidate, position));
    let streams: HashSet<_> = (0..64).flat_map(|seed| (0..64).map(move |candidate| stream(seed, candidate))).collect();
    assert_eq!(streams.len(), 64 * 64);
}
