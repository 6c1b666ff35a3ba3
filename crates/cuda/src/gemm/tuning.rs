//! Picks each GEMM's plan: by rule at first, then by timing the candidates on the card.

use std::time::{Duration, Instant};

use mkml_flywheel::Role;
use mkml_model::Result;

use super::plan::{BUCKETS, Partition, Plan, bucket};
use super::{Multiplier, Plans};
use crate::Gpu;
use crate::driver::Graph;
use crate::frame::Frame;
use crate::prefetch::Prefetch;
use crate::tiling::Tiling;
use crate::weights::Weights;

const WIDEST_TOKENS: usize = 128;
/// A candidate's graph runs about this long, with this many GEMMs at most.
const BURST: Duration = Duration::from_millis(1);
const MOST_TURNS: u32 = 16;
/// Under load a card falls from its boost clock. So the best few are timed again, in turn, for this long by the wall.
const FINAL: Duration = Duration::from_millis(40);
const FINALISTS: usize = 3;

/// The index of the narrowest tiling that takes all the tokens. The baseline comes first, so the rest are left to timing.
pub(crate) fn by_rule(tilings: &[Tiling], tokens: usize) -> usize {
    tilings.iter().position(|tiling| tiling.tokens() >= tokens.min(WIDEST_TOKENS)).unwrap_or(0)
}

impl Multiplier {
    /// `matrices` are a role's in every layer. The role's input must hold noise: zeros draw less power than real data,
    /// and so run at other clocks.
    pub fn tune(
        &mut self,
        gpu: &Gpu,
        frame: &mut Frame,
        role: Role,
        matrices: &[&Weights],
        most_tokens: usize,
    ) -> Result<()> {
        let Some(&&Weights { rows, four_bit_rows, columns, .. }) = matrices.get(matrices.len() / 2) else {
            return Ok(());
        };
        let matrix = format!("{role} {rows} {four_bit_rows} {columns};");
        let variants = Vec::from_iter(self.kernels.all.iter().map(|kernel| kernel.tiling.variant().to_string()));
        let sources = [mkml_kernels::MULTIPLY.text, mkml_kernels::MULTIPLY_WGMMA.text];
        let overlaps = frame.stream.overlaps_kernels();
        let key = format!("{matrix} {most_tokens} {overlaps} {BUCKETS:?} {variants:?} {sources:?}");
        // The scratch space is sized for these waves.
        let fits = |plan: &Plan| self.kernels.all.get(plan.tiling).is_some_and(|it| (1..=it.wave).contains(&plan.wave));
        self.plans[role as usize] = gpu.remembered(
            &key,
            |plans: &Plans| plans.iter().all(fits),
            || {
                let mut plans = self.kernels.plans_by_rule();
                // The widest first, which warm the card up.
                for index in (0..=bucket(most_tokens)).rev() {
                    frame.rows = BUCKETS[index].min(most_tokens);
                    plans[index] = Contest { multiplier: self, frame, role, matrices }.winner(gpu)?;
                }
                Ok(plans)
            },
        )?;
        self.tuned_for += &matrix;
        Ok(())
    }

    fn candidates(&self, gpu: &Gpu, weights: &Weights, tokens: usize) -> Vec<Plan> {
        let suitable = tokens.min(WIDEST_TOKENS) / 2..=tokens.next_power_of_two();
        let multiprocessors = gpu.card.multiprocessors;
        let mut plans = Vec::new();
        for (index, kernel) in self.kernels.all.iter().enumerate() {
            if suitable.contains(&kernel.tiling.tokens()) {
                let mut waves = vec![1, multiprocessors.div_ceil(2)];
                waves.extend((multiprocessors..=kernel.wave).step_by(multiprocessors));
                waves.dedup_by_key(|wave| Partition::new(kernel.tiling, *wave, weights, tokens));
                plans.extend(waves.into_iter().map(|wave| Plan { tiling: index, wave }));
            }
        }
        plans
    }
}

/// The candidates for one role, at the frame's number of rows.
struct Contest<'a> {
    multiplier: &'a Multiplier,
    frame: &'a Frame,
    role: Role,
    matrices: &'a [&'a Weights],
}

struct Entrant {
    plan: Plan,
    graph: Graph,
    time: Duration,
}

impl Contest<'_> {
    fn winner(&self, gpu: &Gpu) -> Result<Plan> {
        let stream = &self.frame.stream;
        let plans = self.multiplier.candidates(gpu, self.matrices[0], self.frame.rows);
        let once = stream.time(|| self.take_turn(plans[0], 0))?;
        let turns = (BURST.div_duration_f32(once) as u32).clamp(1, MOST_TURNS);
        // SAFETY: the weights and buffers outlive the contest.
        let run = |entrant: &Entrant| stream.time(|| unsafe { entrant.graph.launch(stream) }).map(|time| time / turns);

        let mut entrants = Vec::new();
        for (index, plan) in (0..).zip(plans) {
            let graph =
                stream.capture(|| (1..=turns).try_for_each(|turn| self.take_turn(plan, index * turns + turn)))?;
            entrants.push(Entrant { plan, graph, time: Duration::ZERO });
        }
        for entrant in &mut entrants {
            entrant.time = run(entrant)?;
            tracing::trace!("{}", self.describe(entrant.plan, entrant.time));
        }
        entrants.sort_by_key(|entrant| entrant.time);
        entrants.truncate(FINALISTS);

        let start = Instant::now();
        let mut rounds = 1;
        while entrants.len() > 1 && start.elapsed() < FINAL {
            for entrant in &mut entrants {
                entrant.time += run(entrant)?;
            }
            rounds += 1;
        }
        let best = entrants.iter().min_by_key(|entrant| entrant.time).expect("the baseline suits any count");
        tracing::debug!("{}", self.describe(best.plan, best.time / rounds));
        Ok(best.plan)
    }

    /// As in a real step, the GEMM follows its quantizing. The layers take turns, which keeps their weights out of L2.
    fn take_turn(&self, plan: Plan, turn: u32) -> Result<()> {
        let weights = self.matrices[turn as usize % self.matrices.len()];
        self.multiplier.quantize(self.frame, self.role, weights, Prefetch::NONE)?;
        self.multiplier.multiply_by(plan, self.frame, self.role, self.multiplier.first_pass(self.role, weights))
    }

    fn describe(&self, plan: Plan, time: Duration) -> String {
        let tiling = self.multiplier.kernels.all[plan.tiling].tiling;
        format!("{}, {} tokens: {plan:?} ({tiling}) takes {time:.1?}", self.role, self.frame.rows)
    }
}
