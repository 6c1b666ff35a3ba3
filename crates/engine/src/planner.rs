//! Decides how many rows of a step go to prompts and to drafts.
//!
//! It supposes that as many requests keep running as run now, all of the usual size, and takes the plan under which they
//! would have the least latency. With that many running, the same plan gives the most throughput.

use std::ops::{Add, RangeInclusive};

use mkml_model::StepCosts;

/// Costs are measured with noise. So a time counts as this much longer with prompts spread, or with drafts.
const SPREAD_MARGIN: f32 = 1.01;
const DRAFT_MARGIN: f32 = 1.04;

/// Requests that decode, their rows, and the keys that those rows see.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub requests: usize,
    pub rows: usize,
    pub keys: usize,
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { requests: self.requests + other.requests, rows: self.rows + other.rows, keys: self.keys + other.keys }
    }
}

/// Running means over recent requests.
#[derive(Clone, Copy)]
pub(crate) struct Usual {
    /// Those that were not cached.
    pub prompt_tokens: f32,
    /// Of the longest candidate.
    pub reply_tokens: f32,
}

impl Default for Usual {
    fn default() -> Self {
        Self { prompt_tokens: 1024.0, reply_tokens: 64.0 }
    }
}

impl Usual {
    pub fn observe_prompt(&mut self, tokens: usize) {
        self.prompt_tokens += (tokens as f32 - self.prompt_tokens) / 4.0;
    }

    pub fn observe_reply(&mut self, tokens: usize) {
        self.reply_tokens += (tokens.max(1) as f32 - self.reply_tokens) / 8.0;
    }
}

/// The drafts that a step could have.
#[derive(Clone)]
pub(crate) struct Offer<'a> {
    /// The drafter's.
    pub costs: &'a StepCosts,
    pub load: Load,
    pub depths: RangeInclusive<usize>,
    /// The chance that a drafted token is accepted, if those before it were.
    pub acceptance: f32,
}

pub(crate) struct Planner<'a> {
    pub costs: &'a StepCosts,
    pub step_tokens: usize,
    pub usual: Usual,
    pub running: usize,
    /// At least one request.
    pub decoding: Load,
    pub offer: Option<Offer<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    /// Prompts take what candidates and drafts leave of these.
    pub rows: usize,
    /// Drafted tokens for each candidate.
    pub depth: usize,
}

impl Planner<'_> {
    pub fn plan(&self, has_prompts: bool) -> Plan {
        if !has_prompts {
            return Plan { rows: self.step_tokens, depth: self.fastest().0 };
        }
        self.best_with_prompts().0
    }

    /// The seconds that the offer would save for each token of a reply.
    pub fn saving(&self) -> f32 {
        let without = Planner { offer: None, ..*self }.best_with_prompts().1;
        (without - self.best_with_prompts().1) / self.usual.reply_tokens
    }

    /// The best depth for a step with no prompts, and the seconds that a token then takes.
    fn fastest(&self) -> (usize, f32) {
        let requests = self.running as f32;
        least(self.depths().map(|depth| {
            let seconds = self.seconds(requests, self.decode_rows(requests, depth), depth);
            (depth, seconds / self.tokens(depth))
        }))
    }

    fn best_with_prompts(&self) -> (Plan, f32) {
        let (_, pace) = self.fastest();
        let sizes = || StepCosts::SIZES.into_iter().filter(|&rows| rows < self.step_tokens).chain([self.step_tokens]);
        let plans = self.depths().flat_map(|depth| sizes().map(move |rows| Plan { rows, depth }));
        let margin = |plan: Plan| if plan.rows < self.step_tokens { SPREAD_MARGIN } else { 1.0 };
        least(plans.map(|plan| (plan, self.latency(plan, pace) * margin(plan))))
    }

    /// If the steps with prompts follow the plan, and the others give a token every `pace` seconds.
    fn latency(&self, Plan { rows, depth }: Plan, pace: f32) -> f32 {
        let Usual { prompt_tokens, reply_tokens } = self.usual;
        let requests = self.running as f32;
        let others = requests - 1.0;
        if rows < self.step_tokens && rows as f32 <= self.decode_rows(self.decoding.requests as f32, depth) {
            return f32::INFINITY;
        }
        let others_rows = self.decode_rows(others, depth);
        let chunk = (rows as f32 - others_rows).clamp(0.0, prompt_tokens);
        let prompt_steps = prompt_tokens / chunk;
        // A request sits through its own prompt's steps and each other's, and decodes during the others'.
        let tokens_left = reply_tokens - others * prompt_steps * self.tokens(depth);
        if tokens_left >= 0.0 {
            return requests * prompt_steps * self.seconds(others, others_rows + chunk, depth) + tokens_left * pace;
        }
        // Prompts queue, so every step is full.
        let decode_steps = reply_tokens / self.tokens(depth);
        let steps = requests * (prompt_tokens + decode_steps * self.decode_rows(1.0, depth)) / rows as f32;
        steps * self.seconds(requests * decode_steps / steps, rows as f32, depth)
    }

    fn depths(&self) -> RangeInclusive<usize> {
        self.offer.as_ref().map_or(0..=0, |offer| offer.depths.clone())
    }

    fn drafting(&self) -> Load {
        self.offer.as_ref().map(|offer| offer.load).unwrap_or_default()
    }

    /// For so many requests like those that decode now.
    fn scaled(&self, requests: f32, amount: usize) -> f32 {
        amount as f32 * requests / self.decoding.requests as f32
    }

    fn decode_rows(&self, requests: f32, depth: usize) -> f32 {
        self.scaled(requests, self.decoding.rows + depth * self.drafting().rows)
    }

    /// Of a step in which so many requests decode, with its drafting.
    fn seconds(&self, requests: f32, rows: f32, depth: usize) -> f32 {
        let scaled = |amount| self.scaled(requests, amount).round() as usize;
        let drafting = self.drafting();
        let pass = self.offer.as_ref().map_or(0.0, |it| it.costs.seconds(scaled(drafting.rows), scaled(drafting.keys)));
        let checking = self.costs.seconds(rows.round() as usize, scaled(self.decoding.keys + depth * drafting.keys));
        if depth == 0 { checking } else { (checking + depth as f32 * pass) * DRAFT_MARGIN }
    }

    /// By how many tokens a step advances a request, on average.
    fn tokens(&self, depth: usize) -> f32 {
        let Some(Offer { load, acceptance, .. }) = self.offer else { return 1.0 };
        let accepted: f32 = (1..=depth as i32).map(|tokens| acceptance.powi(tokens)).sum();
        // A request ends with its slowest candidate. Of eight, over 64 tokens, that one has about three quarters of the mean.
        let slowest = (load.rows as f32 / load.requests as f32).powf(-0.14);
        1.0 + accepted * slowest * load.requests as f32 / self.decoding.requests as f32
    }
}

/// The first of those with the least cost.
fn least<T>(choices: impl Iterator<Item = (T, f32)>) -> (T, f32) {
    choices.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is always a choice")
}
