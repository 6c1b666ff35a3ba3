//! The sampler's frequencies, through the engine and a real device, against distributions worked out by hand.

use std::collections::BTreeMap;
use std::sync::mpsc;

use mkml_engine::{Engine, Event, Finish, Limits, Reply, Request, Sampling, Stop};
use mkml_flywheel::Shape;
use mkml_model::{Buffer, Device, ModelRunner, Noise, Result, Sample, Scalar, Step, selftest};

pub const LIMITS: Limits = Limits {
    candidates: 500,
    step_tokens: 500,
    queued_requests: 1,
    context_tokens: 8,
    kv_blocks: 512,
    caches_prompts: true,
    host_blocks: 0,
    step_timeout: std::time::Duration::MAX,
};
const ROUNDS: u64 = 12;
/// The model's logits are the logarithms of these, whatever the input. They add up to 16.
const WEIGHTS: [f32; 5] = [2.0, 8.0, 0.5, 4.0, 1.5];

/// A device, and its row of logits for any input.
struct Constant<D>(D, Vec<f32>);

impl<D: Device> ModelRunner for Constant<D> {
    fn allocate_kv(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        self.0.write(Buffer::Logits, &self.1.repeat(step.outputs.len()))?;
        self.0.execute(step, false, |device| device.sample(step))?;
        self.0.samples()
    }

    fn logits(&mut self, _: &Step) -> Result<Vec<Vec<f32>>> {
        unreachable!("the engine leaves logits on the device")
    }
}

pub fn runners(logits: &[f32]) -> Vec<Box<dyn ModelRunner>> {
    let shape = Shape { vocabulary: logits.len(), ..selftest::SHAPE };
    let mut row = logits.to_vec();
    row.resize(Buffer::Logits.width(&shape), 0.0);
    let model = selftest::model(shape, None);
    let mut runners: Vec<Box<dyn ModelRunner>> =
        vec![Box::new(Constant(Scalar::new(&model, LIMITS.capacity()), row.clone()))];
    #[cfg(target_arch = "x86_64")]
    for isa in mkml_cpu::Isa::available() {
        runners.push(Box::new(Constant(mkml_cpu::Cpu::new(&model, LIMITS.capacity(), isa, 1).unwrap(), row.clone())));
    }
    runners
}

/// The tokens are letters from `a` on.
pub fn engines_with(logits: &[f32]) -> Vec<Engine> {
    let letters = || (b'a'..).take(logits.len()).map(|letter| Some([letter].into())).collect();
    runners(logits).into_iter().map(|runner| Engine::start(runner, None, letters(), LIMITS).unwrap()).collect()
}

fn engines() -> Vec<Engine> {
    engines_with(&WEIGHTS.map(f32::ln))
}

pub fn replies(engine: &Engine, prompt: &[u32], sampling: &Sampling, stop: &Stop, max_tokens: usize) -> Vec<Reply> {
    let round = |seed| {
        let (prompt, sampling, stop, candidates) = (prompt.into(), sampling.clone(), stop.clone(), LIMITS.candidates);
        let request = Request {
            prompt,
            candidates,
            max_tokens,
            sampling,
            stop,
            seed,
            top_logprobs: 0,
            score_prompt: false,
            streams: false,
            ..Request::default()
        };
        let (sender, answer) = mpsc::channel();
        let _ticket = engine.submit(request, move |answer| sender.send(answer).unwrap()).unwrap();
        let Ok(Event::Finished(outcome)) = answer.recv() else { panic!("no answer") };
        outcome.unwrap().replies
    };
    (0..ROUNDS).flat_map(round).collect()
}

/// Holds the tokens that follow `before` to within four standard deviations of `weights`.
#[track_caller]
fn assert_distribution(replies: &[Reply], before: &[u32], weights: [f32; 5]) {
    let next: Vec<u32> =
        replies.iter().filter_map(|reply| reply.scores.tokens.strip_prefix(before)?.first().copied()).collect();
    assert!(next.len() > 300);
    for (token, weight) in (0..).zip(weights) {
        let (share, draws) = (weight / weights.iter().sum::<f32>(), next.len() as f32);
        let count = next.iter().filter(|&&drawn| drawn == token).count() as f32;
        assert!(
            (count - share * draws).abs() <= 4.0 * (draws * share * (1.0 - share)).sqrt(),
            "token {token}: {count} of {draws}"
        );
    }
}

#[test]
fn first_tokens_follow_each_rule_in_vllms_order() {
    let plain = Sampling::default;
    let bias = |token: u32, factor: f32| BTreeMap::from([(token, factor.ln())]);
    let cases = [
        (plain(), WEIGHTS),
        (Sampling { temperature: 0.5, ..plain() }, [4.0, 64.0, 0.25, 16.0, 2.25]),
        (Sampling { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampling { temperature: 1e-40, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampling { temperature: f32::INFINITY, ..plain() }, [1.0; 5]),
        (Sampling { top_k: 3, ..plain() }, [2.0, 8.0, 0.0, 4.0, 0.0]),
        (Sampling { top_k: 99, ..plain() }, WEIGHTS),
        // 8 + 4 is 0.75 of the mass, so the third token crosses 0.8 and stays.
        (Sampling { top_p: 0.8, ..plain() }, [2.0, 8.0, 0.0, 4.0, 0.0]),
        // Of the top three, 8 + 4 is 0.86.
        (Sampling { top_p: 0.8, top_k: 3, ..plain() }, [0.0, 8.0, 0.0, 4.0, 0.0]),
        (Sampling { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampling { min_p: 0.1, ..plain() }, [2.0, 8.0, 0.0, 4.0, 1.5]),
        // After the temperature, the floor is 6.4.
        (Sampling { min_p: 0.1, temperature: 0.5, ..plain() }, [0.0, 64.0, 0.0, 16.0, 0.0]),
        (Sampling { min_p: 1.0, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampling { logit_bias: bias(2, 20.0), top_k: 2, ..plain() }, [0.0, 8.0, 10.0, 0.0, 0.0]),
        // The prompt has token 3 twice and token 2: a positive logit is halved once, and a negative one doubled.
        (Sampling { repetition_penalty: 2.0, ..plain() }, [2.0, 8.0, 0.25, 2.0, 1.5]),
        (Sampling { repetition_penalty: 2.0, logit_bias: bias(3, 9.0), ..plain() }, [2.0, 8.0, 0.25, 6.0, 1.5]),
        (Sampling { repetition_penalty: 1e-45, ..plain() }, [0.0, 0.0, 0.0, 1.0, 0.0]),
        (Sampling { frequency_penalty: 2.0, presence_penalty: 2.0, ..plain() }, WEIGHTS),
    ];
    for engine in engines() {
        for (sampling, weights) in &cases {
            println!("{sampling:?}");
            let replies = replies(&engine, &[3, 2, 3], sampling, &Stop::default(), 1);
            assert_distribution(&replies, &[], *weights);
            let raw = |reply: &Reply| (WEIGHTS[reply.scores.tokens[0] as usize] / 16.0).ln();
            assert!(replies.iter().all(|reply| (reply.scores.logprobs[0] - raw(reply)).abs() < 1e-5));
        }
    }
}

#[test]
fn penalties_count_the_reply_so_far() {
    let halving = 2.0f32.ln();
    for engine in engines() {
        let counted = Sampling { frequency_penalty: halving, presence_penalty: halving, ..Sampling::default() };
        let drawn = replies(&engine, &[0], &counted, &Stop::default(), 3);
        assert_distribution(&drawn, &[1], [2.0, 2.0, 0.5, 4.0, 1.5]);
        assert_distribution(&drawn, &[1, 1], [2.0, 1.0, 0.5, 4.0, 1.5]);
        assert_distribution(&drawn, &[1, 3], [2.0, 2.0, 0.5, 1.0, 1.5]);

        // Token 1 is in the prompt and the reply, and is still penalized once.
        let drawn =
            replies(&engine, &[1], &Sampling { repetition_penalty: 3.0, ..Sampling::default() }, &Stop::default(), 2);
        assert_distribution(&drawn, &[1], [2.0, 2.0, 0.5, 4.0, 1.5]);
        assert_distribution(&drawn, &[3], [2.0, 2.0, 0.5, 4.0f32.cbrt(), 1.5]);
    }
}

#[test]
fn min_tokens_bans_the_ending_token_until_then() {
    for engine in engines() {
        let drawn =
            replies(&engine, &[0], &Sampling::default(), &Stop { tokens: vec![1], words: vec![], min_tokens: 1 }, 3);
        assert_distribution(&drawn, &[], [2.0, 0.0, 0.5, 4.0, 1.5]);
        assert_distribution(&drawn, &[3], WEIGHTS);
        assert!(drawn.iter().filter(|reply| reply.scores.tokens.starts_with(&[3, 1])).all(|reply| reply.text == "d"));
    }
}

#[test]
fn xtc_acts_on_its_share_of_the_draws_and_spares_a_stop_token() {
    let xtc = |xtc_probability| Sampling { xtc_probability, xtc_threshold: 0.12, ..Sampling::default() };
    for engine in engines() {
        let drawn = |sampling, stop| replies(&engine, &[0], &sampling, &stop, 1);
        assert_distribution(&drawn(xtc(1.0), Stop::default()), &[], [2.0, 0.0, 0.5, 0.0, 1.5]);
        // Half of the draws are from a mass of 16, and half from one of 4.
        assert_distribution(&drawn(xtc(0.5), Stop::default()), &[], [10.0, 8.0, 2.5, 4.0, 7.5]);
        assert_distribution(
            &drawn(xtc(1.0), Stop { tokens: vec![3], ..Stop::default() }),
            &[],
            [2.0, 0.0, 0.5, 4.0, 1.5],
        );
    }
}

#[test]
fn a_banned_string_is_drawn_again_from_its_start_without_its_first_token() {
    let banning = |phrases: &[&str]| Sampling {
        banned_strings: phrases.iter().map(|&phrase| phrase.into()).collect(),
        ..Sampling::default()
    };
    for engine in engines() {
        let drawn = replies(&engine, &[0], &banning(&["BD"]), &Stop::default(), 2);
        assert!(drawn.iter().all(|reply| reply.text.len() == 2 && reply.text != "bd"));
        // A quarter of the replies that begin with b go back, and then take another letter, whose weights add up to 8.
        let others = |weight: f32| weight + 2.0 * weight / 8.0;
        assert_distribution(&drawn, &[], [others(2.0), 6.0, others(0.5), others(4.0), others(1.5)]);
        assert_distribution(&drawn, &[1], [2.0, 8.0, 0.5, 0.0, 1.5]);

        let drawn = replies(&engine, &[0], &banning(&["a", "b", "c", "d", "e"]), &Stop::default(), 2);
        assert!(drawn.iter().all(|reply| reply.text.is_empty() && reply.finish == Finish::Length));
    }
}

/// Pearson's test, which a flaw in the hash would fail: among neighbouring ids, or in the tail.
#[test]
fn the_noise_draws_every_token_of_a_long_tail_at_its_exact_probability() {
    const DRAWS: usize = 40_000;
    let weights = Vec::from_iter((0..256).map(|id| 1.0 / (1 + id * 77 % 256) as f32));
    let mut counts = [0.0; 256];
    for draw in 0..DRAWS {
        let noise = Noise::new(draw as u64 / 64, draw / 8 % 8, draw % 8);
        let arrivals = (0..).zip(&weights).map(|(id, weight)| (noise.delay(id) / weight, id));
        counts[arrivals.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1 as usize] += 1.0;
    }
    let expected = |weight: &f32| DRAWS as f32 * weight / weights.iter().sum::<f32>();
    let deviations = counts.iter().zip(weights.iter().map(expected)).map(|(count, mean)| (count - mean).powi(2) / mean);
    // With 255 degrees of freedom, its standard deviation is 22.6.
    let chi_squared: f32 = deviations.sum();
    assert!((chi_squared - 255.0).abs() < 4.0 * 22.6, "{chi_squared}");
}
