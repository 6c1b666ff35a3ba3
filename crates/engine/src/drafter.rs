//! A small model that guesses the candidates' next tokens, for the model to check in rows that it has to spare.
//!
//! Both models draw with the same noise, and a draft counts only while it equals the model's own token. So no reply
//! depends on the drafter. Its KV pool has the same block ids as the model's, and is filled only where drafts pay.

use std::num::NonZeroU8;

use mkml_model::{ModelRunner, Result, Step, StepCosts, TokenId};

use crate::Limits;
use crate::blocks::BlockPool;
use crate::candidate::Verdict;
use crate::group::SequenceGroup;
use crate::planner::{Load, Offer, Planner};

/// The most that the planner considers. Further tokens are hardly ever accepted.
const MOST_DEPTH: usize = 8;

pub struct Drafter {
    /// Its device must have been built for the engine's capacity.
    pub runner: Box<dyn ModelRunner>,
    pub vocabulary_size: usize,
    /// Always so many tokens, while rows allow.
    pub depth: Option<NonZeroU8>,
    /// For timing random weights, which accept nothing: the model is made to draw this share of the drafted tokens.
    pub forced_acceptance: Option<f32>,
}

pub(crate) struct Drafting {
    drafter: Drafter,
    costs: StepCosts,
    /// The ids that both models have are below this.
    shared_ids: TokenId,
    step: Step,
    acceptance: Acceptance,
}

impl Drafting {
    pub fn new(drafter: Drafter, model_ids: usize) -> Self {
        Self {
            costs: drafter.runner.step_costs(),
            shared_ids: drafter.vocabulary_size.min(model_ids) as TokenId,
            drafter,
            step: Step::default(),
            acceptance: Acceptance::default(),
        }
    }

    /// Marks the groups whose drafts would be worth the drafter's catching up with them. `rows` are free for drafts.
    pub fn offer(
        &self,
        planner: &Planner,
        groups: &mut [SequenceGroup],
        blocks: &BlockPool,
        rows: usize,
    ) -> Option<Offer<'_>> {
        let offer = |load: Load| {
            let most = rows.checked_div(load.rows).filter(|&most| most > 0)?;
            let fixed = self.drafter.depth.map(|depth| usize::from(depth.get()).min(most));
            let depths = fixed.unwrap_or(0)..=fixed.unwrap_or(MOST_DEPTH.min(most));
            Some(Offer { costs: &self.costs, load, depths, acceptance: self.acceptance.estimate() })
        };
        let saving = Planner { offer: offer(planner.decoding), ..*planner }.saving();
        // Every request waits while the drafter catches up with one.
        let is_worthwhile = |group: &SequenceGroup| {
            let backlog = group.drafter_backlog(blocks);
            let catching_up = if backlog.rows > 0 { self.costs.seconds(backlog.rows, backlog.keys) } else { 0.0 };
            saving * group.expected_tokens(planner.usual.reply_tokens as usize) as f32
                > planner.running as f32 * catching_up
        };
        let mut load = Load::default();
        for group in groups {
            group.is_drafted =
                !group.is_prefilling() && (self.drafter.depth.is_some() || saving > 0.0 && is_worthwhile(group));
            if group.is_drafted {
                load = load + group.load();
            }
        }
        offer(load)
    }

    /// Gives the candidates of the marked groups up to `depth` drafted tokens each.
    pub fn draft(
        &mut self,
        groups: &mut [SequenceGroup],
        blocks: &mut BlockPool,
        limits: &Limits,
        depth: usize,
    ) -> Result<()> {
        // One pass, so that a long backlog holds up the other requests no longer than a prompt does.
        if self.schedule(groups, |group, step| group.schedule_drafter_backlog(step, blocks, limits)) {
            self.drafter.runner.run(&self.step)?;
            groups
                .iter_mut()
                .filter(|it| it.is_drafted)
                .for_each(|it| it.is_drafted = it.drafter_backlog(blocks).rows == 0);
        }
        for _ in 0..depth {
            if !self.schedule(groups, SequenceGroup::schedule_drafter) {
                break;
            }
            let samples = self.drafter.runner.run(&self.step)?;
            groups
                .iter_mut()
                .filter(|group| group.is_drafted)
                .for_each(|group| group.take_drafts(samples, self.shared_ids));
        }
        Ok(())
    }

    /// Returns whether the drafter's step has any rows.
    fn schedule(&mut self, groups: &mut [SequenceGroup], mut add: impl FnMut(&mut SequenceGroup, &mut Step)) -> bool {
        self.step.clear();
        groups.iter_mut().filter(|group| group.is_drafted).for_each(|group| add(group, &mut self.step));
        self.step.confine_to(self.shared_ids);
        !self.step.rows.is_empty()
    }

    /// Changes the model's step as [`Drafter::forced_acceptance`] says.
    pub fn force_acceptance(&self, step: &mut Step) {
        let Some(share) = self.drafter.forced_acceptance else { return };
        for index in 0..step.draws.len() {
            let next_row = step.outputs[step.draws[index].output as usize] as usize + 1;
            if step.continues_a_candidate(next_row) && step.draws[index].noise.uniform(TokenId::MAX) < share {
                step.draws[index].forced = step.rows[next_row].token;
            }
        }
    }

    /// Takes in what became of a step's drafts, if it had any.
    pub fn observe(&mut self, verdict: Verdict) {
        self.acceptance.observe(verdict);
    }
}

/// Recent evidence of how often the model draws the drafted token.
#[derive(Default)]
struct Acceptance {
    accepted: f32,
    compared: f32,
}

impl Acceptance {
    /// What a small model of the same family achieves at temperature 1, and how many comparisons that counts for.
    const PRIOR: f32 = 0.55;
    const PRIOR_WEIGHT: f32 = 16.0;
    /// Evidence fades over so many comparisons or steps. So a drafter that did badly is tried again now and then.
    const MEMORY: f32 = 1000.0;

    fn estimate(&self) -> f32 {
        (self.accepted + Self::PRIOR * Self::PRIOR_WEIGHT) / (self.compared + Self::PRIOR_WEIGHT)
    }

    fn observe(&mut self, verdict: Verdict) {
        let kept = (-(verdict.compared.max(1) as f32) / Self::MEMORY).exp();
        self.accepted = kept * self.accepted + verdict.accepted as f32;
        self.compared = kept * self.compared + verdict.compared as f32;
    }
}
