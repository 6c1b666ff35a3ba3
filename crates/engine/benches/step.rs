//! The host's share of a decode step: scheduling, detokenizing and stop words, around a model that takes no time.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use criterion::{Criterion, criterion_group, criterion_main};
use mkml_engine::{Engine, Limits, Request, Sampling, Stop};
use mkml_model::{ModelRunner, Result, Sample, Step, TokenLogprob};

const VOCABULARY: usize = 131_072;
const REQUESTS: usize = 16;
const CANDIDATES: usize = 8;
const LIMITS: Limits = Limits {
    candidates: REQUESTS * CANDIDATES,
    step_tokens: REQUESTS * 2048,
    queued_requests: REQUESTS,
    context_tokens: 2048,
    kv_blocks: 4096,
    caches_prompts: true,
    host_blocks: 0,
    step_timeout: std::time::Duration::MAX,
};

/// Reports the time between each full decode step and the step before it.
struct Stopwatch {
    samples: Vec<Sample>,
    returned: Instant,
    gaps: mpsc::Sender<Duration>,
}

impl ModelRunner for Stopwatch {
    fn allocate_kv(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        if step.rows.len() == LIMITS.candidates && step.groups.iter().all(|group| step.is_decode(group)) {
            self.gaps.send(self.returned.elapsed()).expect("the benchmark listens");
        }
        let chosen = |uniform: f32| TokenLogprob { token: (uniform * VOCABULARY as f32) as u32, logprob: -1.0 };
        self.samples.clear();
        self.samples
            .extend(step.draws.iter().map(|draw| Sample { chosen: chosen(draw.noise.uniform(0)), ..Sample::zeroed() }));
        self.returned = Instant::now();
        Ok(&self.samples)
    }

    fn logits(&mut self, _: &Step) -> Result<Vec<Vec<f32>>> {
        unreachable!("the engine leaves logits on the device")
    }
}

fn request(seed: u64, sampling: &Sampling) -> Request {
    Request {
        prompt: (0..1024).map(|index| (seed as u32 * 7919 + index * 31) % VOCABULARY as u32).collect(),
        candidates: CANDIDATES,
        max_tokens: 64,
        sampling: sampling.clone(),
        stop: Stop { words: ["\n", "</s>", "You:", "####"].map(String::from).into(), ..Stop::default() },
        seed,
        top_logprobs: 0,
        score_prompt: false,
        streams: false,
        ..Request::default()
    }
}

fn step(criterion: &mut Criterion) {
    let plain = Sampling { top_k: 40, ..Sampling::default() };
    let penalized = Sampling { repetition_penalty: 1.1, frequency_penalty: 0.3, ..plain.clone() };
    for (name, sampling) in [("128 rows", plain), ("128 rows with penalties", penalized)] {
        let ((gaps, measured), (finished, answers)) = (mpsc::channel(), mpsc::channel());
        let runner = Stopwatch { samples: Vec::new(), returned: Instant::now(), gaps };
        let vocabulary = (0..VOCABULARY).map(|id| Some(format!(" w{id:x}").into_bytes().into())).collect();
        let engine = Engine::start(Box::new(runner), None, vocabulary, LIMITS).expect("a thread");
        let next_gap = || loop {
            if let Ok(gap) = measured.try_recv() {
                return gap;
            }
            let requests: Vec<_> =
                (0..REQUESTS as u64).map(|seed| (request(seed, &sampling), finished.clone())).collect();
            let submit = |(request, finished): (_, mpsc::Sender<_>)| {
                engine.submit(request, move |event| drop(finished.send(event)))
            };
            let tickets: Vec<_> = requests.into_iter().map(submit).map(|ticket| ticket.expect("room")).collect();
            answers.iter().take(tickets.len()).for_each(drop);
        };
        criterion.bench_function(name, |bencher| bencher.iter_custom(|steps| (0..steps).map(|_| next_gap()).sum()));
    }
}

criterion_group!(benches, step);
criterion_main!(benches);
