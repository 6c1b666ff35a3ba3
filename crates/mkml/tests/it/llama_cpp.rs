//! DRY, XTC and top-n-sigma against what llama.cpp's own samplers gave. tests/oracle/make.py wrote the cases.

use std::collections::BTreeMap;
use std::sync::mpsc;

use mkml_engine::{Engine, Event, Request, Sampling, Stop};
use mkml_model::{LogitBias, ModelRunner, Result, Sample, Step};
use serde::Deserialize;

use crate::sampling::{LIMITS, engines_with, replies, runners};

#[derive(Deserialize)]
struct Oracle {
    pieces: Vec<String>,
    dry: Vec<DryCase>,
    filters: Vec<FilterCase>,
}

#[derive(Deserialize)]
struct DryCase {
    context: Vec<u32>,
    multiplier: f32,
    base: f32,
    allowed_length: u32,
    last_n: i64,
    breakers: Vec<String>,
    penalties: BTreeMap<u32, f32>,
}

#[derive(Deserialize)]
struct FilterCase {
    logits: Vec<f32>,
    top_n_sigma: f32,
    temperature: f32,
    min_p: f32,
    top_k: i64,
    top_p: f32,
    xtc_threshold: Option<f32>,
    probabilities: BTreeMap<u32, f32>,
}

fn oracle() -> Oracle {
    serde_json::from_str(include_str!("../oracle/llama_cpp.json")).unwrap()
}

/// Draws the tokens that it is told to, and reports each draw's edits.
struct Scripted {
    device: Box<dyn ModelRunner>,
    script: mpsc::Receiver<u32>,
    edits: mpsc::Sender<Vec<LogitBias>>,
}

impl ModelRunner for Scripted {
    fn allocate_kv(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        let mut step = step.clone();
        for draw in &mut step.draws {
            self.edits.send(step.biases[draw.edits.range()].into()).unwrap();
            draw.forced = self.script.recv().unwrap();
        }
        self.device.run(&step)
    }

    fn logits(&mut self, _: &Step) -> Result<Vec<Vec<f32>>> {
        unreachable!("the engine leaves logits on the device")
    }
}

#[test]
fn dry_gives_the_same_penalties_wherever_the_prompt_ends_and_the_reply_begins() {
    let Oracle { pieces, dry, .. } = oracle();
    let (script, told) = mpsc::channel();
    let (reported, edits) = mpsc::channel();
    let runner = Scripted { device: runners(&vec![0.0; pieces.len()]).remove(0), script: told, edits: reported };
    let vocabulary = pieces.iter().map(|piece| Some(piece.as_bytes().into())).collect();
    let limits = mkml_engine::Limits { context_tokens: 128, ..LIMITS };
    let engine = Engine::start(Box::new(runner), None, vocabulary, limits).unwrap();
    for (number, case) in dry.iter().enumerate() {
        let length = case.context.len();
        for prompt_tokens in [1, length / 2, length - 1, length] {
            let (prompt, reply) = case.context.split_at(prompt_tokens);
            let sampling = Sampling {
                dry_multiplier: case.multiplier,
                dry_base: case.base,
                dry_allowed_length: case.allowed_length,
                dry_penalty_last_n: case.last_n,
                dry_sequence_breakers: case.breakers.clone(),
                ..Sampling::default()
            };
            reply.iter().chain([&0]).for_each(|&token| script.send(token).unwrap());
            let max_tokens = reply.len() + 1;
            let request = Request { prompt: prompt.into(), candidates: 1, max_tokens, sampling, ..Request::default() };
            let (sender, answer) = mpsc::channel();
            let _ticket = engine.submit(request, move |event| sender.send(event).unwrap()).unwrap();
            assert!(matches!(answer.recv(), Ok(Event::Finished(Ok(_)))));

            let ours = BTreeMap::from_iter(edits.try_iter().last().unwrap().iter().map(|it| (it.token, -it.bias)));
            let is_near = |(ours, theirs): (&f32, &f32)| (ours / theirs - 1.0).abs() < 1e-4;
            assert!(
                ours.keys().eq(case.penalties.keys()) && ours.values().zip(case.penalties.values()).all(is_near),
                "case {number} after a prompt of {prompt_tokens}: {ours:?} {:?}",
                case.penalties
            );
        }
    }
}

#[test]
fn top_n_sigma_and_xtc_keep_the_same_tokens_at_the_same_probabilities() {
    for (number, case) in oracle().filters.into_iter().enumerate() {
        let FilterCase { top_n_sigma, temperature, min_p, top_k, top_p, .. } = case;
        let sampling = Sampling {
            top_n_sigma,
            temperature,
            min_p,
            top_k,
            top_p,
            xtc_probability: if case.xtc_threshold.is_some() { 1.0 } else { 0.0 },
            xtc_threshold: case.xtc_threshold.unwrap_or(0.1),
            ..Sampling::default()
        };
        for engine in engines_with(&case.logits) {
            let drawn = replies(&engine, &[0], &sampling, &Stop::default(), 1);
            for token in 0..case.logits.len() as u32 {
                let share = case.probabilities.get(&token).copied().unwrap_or(0.0);
                let mean = share * drawn.len() as f32;
                let count = drawn.iter().filter(|reply| reply.scores.tokens == [token]).count() as f32;
                // The constant is for rare tokens, whose counts are far from normal.
                let allowed = if share == 0.0 { 0.0 } else { 4.5 * (mean * (1.0 - share)).sqrt() + 2.0 };
                assert!((count - mean).abs() <= allowed, "case {number}, token {token}: {count} for {mean}");
            }
        }
    }
}
