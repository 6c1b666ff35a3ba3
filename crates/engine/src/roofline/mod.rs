//! Predicts batch latencies, by running the real scheduler against a roofline. Nothing here is a timing.
//!
//! The job is that of `mkml bench`: Mistral-Small-24B, 1,024 tokens in, best of 8, 64 out, in a closed loop.

mod card;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use mkml_model::typical::{CANDIDATES, PROMPT_TOKENS};
use mkml_model::{MAX_TOP_LOGPROBS, ModelRunner, Result, Sample, SampleParams, Step, StepCosts, TokenId, TokenLogprob};
use parking_lot::Mutex;

pub use self::card::Card;
use self::card::Model;
use crate::job::Job;
use crate::scheduler::Scheduler;
use crate::{Drafter, Limits, Request};

/// Measured for SmolLM2-135M under SmolLM2-1.7B, on role-play at temperature 1.
pub const ACCEPTANCE: f32 = 0.52;
const TARGET_SECONDS: f64 = 3.7;
/// A GPU's defaults.
const LIMITS: Limits = Limits {
    candidates: 256,
    step_tokens: 2048,
    queued_requests: 256,
    context_tokens: 2048,
    kv_blocks: 4096,
    caches_prompts: false,
    host_blocks: 0,
    step_timeout: Duration::MAX,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// The scheduler is not told what steps cost.
    WholePrompts,
    Spread,
    /// With a 0.5B drafter too.
    Drafts,
}

/// Which of each client's requests count. All clients start at once.
#[derive(Clone, Copy)]
pub enum Rounds {
    /// As in `mkml bench`.
    FirstThree,
    /// Eight, after three that let the clients drift apart, and before one that keeps the load up.
    Settled,
}

pub struct Prediction {
    pub mean_latency: f64,
    /// The rows that went through the drafter, for each request.
    pub drafter_rows: f64,
}

#[derive(Default)]
struct Meter {
    seconds: f64,
    drafter_rows: usize,
}

/// Takes no time but the meter's, and always draws one token.
struct Runner {
    card: Card,
    model: Model,
    is_drafter: bool,
    costs: StepCosts,
    meter: Arc<Mutex<Meter>>,
    samples: Vec<Sample>,
}

impl Runner {
    fn new(card: Card, is_drafter: bool, meter: &Arc<Mutex<Meter>>) -> Result<Self> {
        let model = if is_drafter { Model::DRAFTER } else { Model::MISTRAL_SMALL };
        // A drafter is in q4, whatever its model is in.
        let card = if is_drafter { card.in_q4() } else { card };
        let costs = StepCosts::measure(LIMITS.capacity(), |step| Ok(model.seconds(&card, step, false) as f32))?;
        Ok(Self { card, model, is_drafter, costs, meter: meter.clone(), samples: Vec::new() })
    }
}

impl ModelRunner for Runner {
    fn allocate_kv(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        let only_decodes = step.groups.iter().all(|group| step.is_decode(group));
        let has_drafts = self.is_drafter || (0..step.rows.len()).any(|row| step.continues_a_candidate(row));
        let mut meter = self.meter.lock();
        meter.seconds += self.model.seconds(&self.card, step, only_decodes && !has_drafts);
        meter.drafter_rows += if self.is_drafter { step.rows.len() } else { 0 };
        let sample = |draw: &SampleParams| {
            let token = if draw.forced == SampleParams::FREE { TokenId::from(self.is_drafter) } else { draw.forced };
            let chosen = TokenLogprob { token, logprob: 0.0 };
            Sample { chosen, top: [chosen; MAX_TOP_LOGPROBS] }
        };
        self.samples = step.draws.iter().map(sample).collect();
        Ok(&self.samples)
    }

    fn logits(&mut self, _: &Step) -> Result<Vec<Vec<f32>>> {
        unreachable!("the engine leaves logits on the device")
    }

    fn step_costs(&self) -> StepCosts {
        self.costs.clone()
    }
}

pub fn predict(card: Card, policy: Policy, rounds: Rounds, clients: usize) -> Result<Prediction> {
    let meter = Arc::default();
    let mut runner = Runner::new(card, false, &meter)?;
    if policy == Policy::WholePrompts {
        runner.costs = StepCosts::default();
    }
    let drafting = Box::new(Runner::new(card, true, &meter)?);
    let drafter = Drafter { runner: drafting, vocabulary_size: 2, depth: None, forced_acceptance: Some(ACCEPTANCE) };
    let drafter = Some(drafter).filter(|_| policy == Policy::Drafts);
    let mut scheduler = Scheduler::new(&mut runner, drafter, vec![Some(Box::default()); 2], LIMITS)?;

    let (counted, requests) = match rounds {
        Rounds::FirstThree => (0..3 * clients, 3 * clients),
        Rounds::Settled => (3 * clients..11 * clients, 12 * clients),
    };
    let (finished, start_times) = mpsc::channel();
    let mut tickets = Vec::new();
    let mut latencies = Vec::new();
    while latencies.len() < counted.end {
        while tickets.len() < requests.min(latencies.len() + clients) {
            let prompt = vec![0; PROMPT_TOKENS];
            let request = Request {
                prompt,
                candidates: CANDIDATES,
                max_tokens: 64,
                seed: tickets.len() as u64,
                ..Request::default()
            };
            let start = meter.lock().seconds;
            let finished = finished.clone();
            let (job, ticket) = Job::new(request, move |_| finished.send(start).expect("the loop listens"));
            scheduler.enqueue(job);
            tickets.push(ticket);
        }
        scheduler.advance(&mut runner)?;
        latencies.extend(start_times.try_iter().map(|start| meter.lock().seconds - start));
    }
    let drafter_rows = meter.lock().drafter_rows as f64 / requests as f64;
    Ok(Prediction { mean_latency: latencies[counted.clone()].iter().sum::<f64>() / counted.len() as f64, drafter_rows })
}

/// Chaiverse's figure: the clients at which the mean latency would be 3.7 s, by linear interpolation, over 3.7.
pub fn throughput_3p7s(card: Card, policy: Policy) -> Result<f64> {
    const STRIDE: usize = 4;
    let mut clients = 0;
    let mut below = 0.0;
    loop {
        let above = predict(card, policy, Rounds::Settled, clients + STRIDE)?.mean_latency;
        if above > TARGET_SECONDS {
            return Ok((clients as f64 + STRIDE as f64 * (TARGET_SECONDS - below) / (above - below)) / TARGET_SECONDS);
        }
        clients += STRIDE;
        below = above;
    }
}

/// What `scripts/gpu-report` sets beside its measurements. `benches/predicted.csv` holds it.
pub fn for_the_report() -> Result<String> {
    let mut csv = String::from("card,stage,clients,seconds\n");
    for card in Card::ALL {
        let stages = [("", Policy::Spread, &[1, 8, 16, 32, 64][..]), ("-drafts", Policy::Drafts, &[1, 3, 8, 32])];
        for (suffix, policy, levels) in stages {
            for &clients in levels {
                let seconds = predict(card, policy, Rounds::FirstThree, clients)?.mean_latency;
                csv += &format!("{},{}{suffix},{clients},{seconds:.3}\n", card.name, card.profile());
            }
        }
    }
    Ok(csv)
}
