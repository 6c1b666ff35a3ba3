//! The engine without weights: a stand-in model whose next token is a hash of what its block tables lead to.

mod cache;

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytemuck::Zeroable;
use mkml_model::{
    Adapter, AdapterSlots, BLOCK_TOKENS, BlockCopy, BlockId, Error, HostKv, ModelRunner, Noise, Result, Row, Sample,
    SampleParams, Span, Step, StepQueue, TokenLogprob,
};
use proptest::prelude::*;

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

fn next_token(history: impl Iterator<Item = u32>, noise: Noise) -> u32 {
    (history.fold(noise.uniform(0).to_bits(), |hash, token| hash.wrapping_mul(31).wrapping_add(token)) >> 3)
        % VOCABULARY
}

#[derive(Default)]
struct Hasher {
    slots: Vec<u32>,
    samples: Vec<Sample>,
    /// If set, each step waits for word from here, and fails on `false`.
    gate: Option<(mpsc::Sender<()>, mpsc::Receiver<bool>)>,
    adapters: SlowSlots,
    host_slots: Vec<[u32; BLOCK_TOKENS]>,
    /// They happen at the third poll, so a step that does not wait for them sees the wrong keys.
    copies: Vec<BlockCopy>,
    polls: usize,
    rows: usize,
}

impl HostKv for Hasher {
    fn begin(&mut self, copies: Vec<BlockCopy>) -> Result<()> {
        assert!(self.copies.is_empty() && !self.adapters.is_mid_step);
        (self.copies, self.polls) = (copies, 0);
        Ok(())
    }

    fn is_done(&mut self) -> Result<bool> {
        self.polls += 1;
        if self.polls == 3 {
            self.wait()?;
        }
        Ok(self.copies.is_empty())
    }

    fn wait(&mut self) -> Result<()> {
        let pool = self.slots.as_chunks_mut().0;
        for copy in self.copies.drain(..) {
            match copy {
                BlockCopy::ToHost { block: BlockId(block), slot } => self.host_slots[slot] = pool[block as usize],
                BlockCopy::ToDevice { slot, block: BlockId(block) } => pool[block as usize] = self.host_slots[slot],
            }
        }
        Ok(())
    }
}

/// A load takes three polls. An adapter stands for its rank, which salts the keys that its rows store.
#[derive(Default)]
struct SlowSlots {
    /// Each slot's salt, and the polls until it is loaded.
    slots: Vec<(u32, usize)>,
    loads: Vec<u32>,
    is_mid_step: bool,
}

impl SlowSlots {
    fn salted(&self, step: &Step, row: usize, token: u32) -> u32 {
        assert!(step.adapters.is_sorted_by(|a, b| a.rows.end <= b.rows.start));
        let run = step.adapters.iter().find(|run| run.rows.range().contains(&row));
        let (salt, polls) = run.map_or((0, 0), |run| self.slots[run.slot as usize]);
        assert_eq!(polls, 0, "the slot is still loading");
        token + VOCABULARY * salt
    }
}

impl AdapterSlots for SlowSlots {
    fn count(&self) -> usize {
        self.slots.len()
    }

    fn begin_load(&mut self, slot: usize, adapter: &Arc<Adapter>) -> Result<()> {
        assert!(!self.is_mid_step && self.slots[slot].1 == 0);
        self.slots[slot] = (adapter.max_rank() as u32, 3);
        self.loads.push(adapter.max_rank() as u32);
        Ok(())
    }

    fn is_loaded(&mut self, slot: usize) -> Result<bool> {
        self.slots[slot].1 -= 1;
        Ok(self.slots[slot].1 == 0)
    }
}

/// The base, and then fine-tunes whose salts are their places.
fn models(fine_tunes: usize) -> Vec<Option<Arc<FineTune>>> {
    let mut shape = mkml_model::selftest::adapter_model().shape().clone();
    (shape.layers, shape.hidden, shape.intermediate) = (1, 64, 64);
    let fine_tune = |rank| {
        let lora = mkml_model::random::lora(&mut fastrand::Rng::with_seed(0), &shape, |_| rank, 1.0);
        Some(FineTune::new(Adapter::new(&lora, &shape, |_, _| Ok(vec![1.0; shape.hidden])).unwrap()).into())
    };
    [None].into_iter().chain((1..=fine_tunes).map(fine_tune)).collect()
}

impl Hasher {
    fn with_slots(count: usize) -> Self {
        Self { adapters: SlowSlots { slots: vec![(0, 0); count], ..SlowSlots::default() }, ..Self::default() }
    }
}

impl ModelRunner for Hasher {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.slots = vec![0; blocks * BLOCK_TOKENS];
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        if let Some((entered, verdicts)) = &self.gate
            && (entered.send(()).is_err() || verdicts.recv() != Ok(true))
        {
            return Err(Error::Device("on fire".into()));
        }
        self.rows += step.rows.len();
        let capacity = LIMITS.capacity();
        assert!(step.rows.len() <= capacity.rows && step.outputs.len().max(step.draws.len()) <= capacity.outputs);
        assert!(step.outputs.is_sorted_by(|a, b| a < b));
        for (index, row) in step.rows.iter().enumerate() {
            self.slots[row.slot as usize] = self.adapters.salted(step, index, row.token);
        }
        let stored = |table: Span, at: usize| {
            self.slots[step.blocks[table.range()][at / BLOCK_TOKENS].0 as usize * BLOCK_TOKENS + at % BLOCK_TOKENS]
        };
        let sample = |draw: &SampleParams| {
            let index = step.outputs[draw.output as usize] as usize;
            let group = step.groups.iter().find(|group| group.rows.range().contains(&index)).unwrap();
            let [prompt, tail] = group.visible(&step.rows[index], None);
            let history =
                prompt.map(|at| stored(group.prompt, at)).chain(tail.map(|at| stored(step.rows[index].tail, at)));
            let token = if draw.forced == SampleParams::FREE { next_token(history, draw.noise) } else { draw.forced };
            Sample { chosen: TokenLogprob { token, logprob: -1.0 }, ..Sample::zeroed() }
        };
        self.samples = step.draws.iter().map(sample).collect();
        Ok(&self.samples)
    }

    fn logits(&mut self, _: &Step) -> Result<Vec<Vec<f32>>> {
        unreachable!("the engine leaves logits on the device")
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        Some(&mut self.adapters)
    }

    fn allocate_host_kv(&mut self, slots: usize) -> Result<()> {
        self.host_slots = vec![[0; BLOCK_TOKENS]; slots];
        Ok(())
    }

    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        Some(self)
    }
}

/// A device that runs ahead.
#[derive(Default)]
struct Queueing {
    model: Hasher,
    uncollected: VecDeque<Vec<Sample>>,
    collected: Vec<Sample>,
    steps_ahead: usize,
}

impl ModelRunner for Queueing {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.model.allocate_kv(blocks)
    }

    fn run(&mut self, _: &Step) -> Result<&[Sample]> {
        unreachable!("the engine uses the queue")
    }

    fn logits(&mut self, step: &Step) -> Result<Vec<Vec<f32>>> {
        self.model.logits(step)
    }

    fn queue(&mut self) -> Option<&mut dyn StepQueue> {
        Some(self)
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        self.model.adapters.is_mid_step = !self.uncollected.is_empty();
        self.model.adapter_slots()
    }

    fn allocate_host_kv(&mut self, slots: usize) -> Result<()> {
        self.model.allocate_host_kv(slots)
    }

    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        self.model.host_kv()
    }
}

impl StepQueue for Queueing {
    fn submit(&mut self, step: &Step) -> Result<()> {
        assert!(self.uncollected.len() < 2);
        self.steps_ahead += self.uncollected.len();
        let mut step = step.clone();
        for row in step.rows.iter_mut().filter(|row| row.token & Row::DRAWN != 0) {
            row.token = self.uncollected[0][(row.token ^ Row::DRAWN) as usize].chosen.token;
        }
        self.uncollected.push_back(self.model.run(&step)?.into());
        Ok(())
    }

    fn collect(&mut self) -> Result<&[Sample]> {
        self.collected = self.uncollected.pop_front().unwrap();
        Ok(&self.collected)
    }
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

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a case has a few dozen")]
enum Incident {
    /// With its place among the [`models`].
    Arrive(Request, usize),
    Cancel(prop::sample::Index),
    Steps(usize),
}

fn events() -> impl Strategy<Value = Vec<Incident>> {
    // Long runs of few tokens, so that prompts often start alike, and part within a block or at its end.
    let prompts = prop::collection::vec((1..3u32, prop::sample::select(&[1, 16, 32, 32][..])), 1..5);
    let arrival = (prompts, 1..=5usize, 0..66usize, prop::bool::weighted(0.2), 0..4usize).prop_map(
        |(runs, candidates, max_tokens, score_prompt, model)| {
            let prompt = runs.into_iter().flat_map(|(token, length)| vec![token; length]).collect();
            Incident::Arrive(Request { score_prompt, ..request(prompt, candidates, max_tokens) }, model)
        },
    );
    let event = prop_oneof![3 => arrival, 1 => any::<prop::sample::Index>().prop_map(Incident::Cancel), 3 => (1..20usize).prop_map(Incident::Steps)];
    prop::collection::vec(event, 1..40)
}

proptest! {
    #[test]
    fn random_arrivals_and_cancellations_leak_no_block_and_mix_no_replies(events in events(), runs_ahead: bool, host_slots in prop::sample::select(&[0, 1, 3, 40][..])) {
        let (model, models) = (Hasher::with_slots(2), models(3));
        let mut model: Box<dyn ModelRunner> = if runs_ahead { Box::new(Queueing { model, ..Queueing::default() }) } else { Box::new(model) };
        let (mut scheduler, mut clients) = (Scheduler::new(Limits { host_blocks: host_slots, ..LIMITS }, letters(), 2), Vec::new());
        model.allocate_kv(LIMITS.kv_blocks).unwrap();
        model.allocate_host_kv(host_slots).unwrap();
        for event in events {
            match event {
                Incident::Arrive(request, salt) => {
                    request.validate(&LIMITS, VOCABULARY as usize).unwrap();
                    let (sender, answer) = mpsc::channel();
                    let (job, ticket) = Job::new(Request { fine_tune: models[salt].clone(), ..request.clone() }, answer_to(sender));
                    scheduler.enqueue(job);
                    clients.push((request, salt, ticket, answer));
                }
                Incident::Cancel(index) if !clients.is_empty() => drop(clients.remove(index.index(clients.len()))),
                Incident::Cancel(_) => {}
                Incident::Steps(count) => (0..count).for_each(|_| scheduler.advance(&mut *model).unwrap()),
            }
        }
        while !scheduler.is_idle() {
            scheduler.advance(&mut *model).unwrap();
        }

        prop_assert_eq!(scheduler.blocks.available(), LIMITS.kv_blocks);
        prop_assert_eq!(HashSet::<_>::from_iter(scheduler.blocks.take(LIMITS.kv_blocks)).len(), LIMITS.kv_blocks);
        prop_assert!(models.iter().flatten().all(|model| model.running_requests() + model.waiting_requests() == 0));
        for (request, salt, _ticket, answer) in clients {
            let completion = answer.try_recv().unwrap().unwrap();
            let replies: Vec<_> = completion.replies.into_iter().map(|reply| reply.scores.tokens).collect();
            prop_assert_eq!(replies, (0..request.candidates).map(|index| salted_reply(&request, salt, index)).collect::<Vec<_>>());
            prop_assert_eq!(&completion.prompt_scores.tokens[..], if request.score_prompt { &request.prompt[1..] } else { &[] });
        }
    }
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
        device.allocate_kv(LIMITS.kv_blocks).unwrap();
        Self { scheduler: Scheduler::new(LIMITS, letters(), 2), device, models: models(3), tickets: Vec::new() }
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
    let (mut scheduler, mut model) = (Scheduler::new(LIMITS, letters(), 0), Hasher::default());
    model.allocate_kv(LIMITS.kv_blocks).unwrap();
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
        model.allocate_kv(LIMITS.kv_blocks).unwrap();
        let mut scheduler = Scheduler::new(LIMITS, letters(), 0);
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
    let engine = Engine::start(Box::new(model), letters(), Limits { step_timeout: Duration::ZERO, ..LIMITS }).unwrap();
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
    let (mut scheduler, mut model) = (Scheduler::new(LIMITS, letters(), 0), Hasher::default());
    model.allocate_kv(LIMITS.kv_blocks).unwrap();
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
        let mut scheduler = Scheduler::new(LIMITS, letters(), 0);
        let mut model = Hasher::default();
        model.allocate_kv(LIMITS.kv_blocks).unwrap();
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
    let engine = Engine::start(Box::new(model), letters(), LIMITS).unwrap();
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
