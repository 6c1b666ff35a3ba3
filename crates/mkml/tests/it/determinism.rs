//! What a step costs and gives must not depend on what else is going on.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::mpsc;

use mkml_engine::{Engine, Event, Limits, Request, Sampling, Stop};
use mkml_model::{ModelRunner, Result, Sample, Step};
use serde_json::{Value, json};

use crate::checkpoint::{self, Fixture, VOCABULARY, random_tokens};
use crate::process::Served;

pub fn probe() -> Value {
    json!({
        "prompt": random_tokens(150, 1), "n": 3, "max_tokens": 40, "seed": 9, "ignore_eos": true,
        "echo": true, "logprobs": 2, "top_k": 50, "repetition_penalty": 1.1,
    })
}

/// The probe's choices, while four other requests come and go.
pub async fn under_load(server: &Served) -> Value {
    let other = |tokens: usize, n: usize| {
        server.complete(json!({ "prompt": random_tokens(tokens, 2), "n": n, "max_tokens": 7 * n, "ignore_eos": true }))
    };
    let (.., answer, _, _) =
        tokio::join!(other(70, 5), other(1, 7), server.complete(probe()), other(260, 2), other(33, 1));
    answer["choices"].clone()
}

#[tokio::test]
async fn log_probabilities_are_bit_equal_across_chunk_sizes_threads_and_load() {
    for window in [Value::Null, json!(50)] {
        let fixture = Fixture::edited(json!({ "sliding_window": window }), |_, _| {});
        let model = fixture.quantized("q4");
        let alone = Served::start(&model, &["--threads", "1"]).complete(probe()).await["choices"].clone();
        assert_eq!(alone[2]["logprobs"]["token_logprobs"].as_array().unwrap().len(), 190);
        for (step_tokens, threads) in [("7", "1"), ("33", "3"), ("512", "2")] {
            let server = Served::start(&model, &["--max-num-batched-tokens", step_tokens, "--threads", threads]);
            assert_eq!(under_load(&server).await, alone, "with steps of {step_tokens}");
        }
    }
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises pass through.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Notes the engine thread's allocations at each step.
struct Watched(Box<dyn ModelRunner>, mpsc::SyncSender<usize>);

impl ModelRunner for Watched {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.0.allocate_kv(blocks)
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        self.1.try_send(ALLOCATIONS.get()).unwrap();
        self.0.run(step)
    }

    fn logits(&mut self, step: &Step) -> Result<Vec<Vec<f32>>> {
        self.0.logits(step)
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the scalar device allocates")]
fn once_warm_the_engine_allocates_nothing_between_tokens() {
    let limits = Limits {
        candidates: 8,
        step_tokens: 64,
        queued_requests: 1,
        context_tokens: 256,
        kv_blocks: 32,
        caches_prompts: false,
        host_blocks: 0,
        step_timeout: std::time::Duration::MAX,
    };
    let ((sender, counts), fixture) = (mpsc::sync_channel(1000), Fixture::new());
    let runner = Watched(checkpoint::load(&fixture.quantized("q4"), limits.capacity()), sender);
    let engine = Engine::start(Box::new(runner), None, vec![Some(b"ab"[..].into()); VOCABULARY], limits).unwrap();
    let request = Request {
        prompt: random_tokens(50, 1),
        candidates: 8,
        max_tokens: 64,
        sampling: Sampling {
            top_k: 40,
            top_p: 0.9,
            frequency_penalty: 0.3,
            repetition_penalty: 1.1,
            ..Sampling::default()
        },
        stop: Stop { words: vec!["never".into()], ..Stop::default() },
        seed: 1,
        top_logprobs: 3,
        score_prompt: false,
        streams: false,
        ..Request::default()
    };
    let [_, warm] = [(); 2].map(|()| {
        let (sender, answer) = mpsc::channel();
        let _ticket = engine.submit(request.clone(), move |answer| sender.send(answer).unwrap()).unwrap();
        assert!(matches!(answer.recv(), Ok(Event::Finished(Ok(_)))));
        counts.try_iter().collect::<Vec<_>>()
    });
    assert_eq!((warm.len(), warm[0]), (64, warm[63]));
}
