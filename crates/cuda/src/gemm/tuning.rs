//! Picks each GEMM's plan: by rule at first, then by timing the candidates on the card. Each winner must give the
//! baseline's bits.

use std::time::{Duration, Instant};

use mkml_flywheel::Role;
use mkml_model::{Buffer, Error, Result};

use super::Gemm;
use super::plan::{BUCKETS, GemmPlan, GemmPlans, Partition, WIDEST_TOKENS, bucket};
use crate::driver::Graph;
use crate::frame::Frame;
use crate::optimization::Optimizations;
use crate::prefetch::Prefetch;
use crate::weights::GpuMatrix;
use crate::{Gpu, Optimization};

/// A candidate's graph runs about this long, with this many GEMMs at most.
const BURST: Duration = Duration::from_millis(1);
const MOST_TURNS: u32 = 16;
/// Under load a card falls from its boost clock. So the best few are timed again, in turn, for this long by the wall.
const FINAL: Duration = Duration::from_millis(40);
const FINALISTS: usize = 3;

impl Gemm {
    /// `matrices` are a role's in every layer. The role's input must hold noise: zeros draw less power than real data,
    /// and so run at other clocks.
    pub fn tune(
        &mut self,
        gpu: &Gpu,
        frame: &mut Frame,
        role: Role,
        matrices: &[&GpuMatrix],
        most_tokens: usize,
    ) -> Result<()> {
        let Some(&&GpuMatrix { rows, four_bit_rows, columns, .. }) = matrices.get(matrices.len() / 2) else {
            return Ok(());
        };
        // A few layers' weights stay in L2, and so want other plans than many layers' do.
        let matrix = format!("{role} {} × {rows} {four_bit_rows} {columns};", matrices.len());
        let variants = Vec::from_iter(self.kernels.all.iter().map(|kernel| kernel.tiling.variant().to_string()));
        let sources = [mkml_kernels::MULTIPLY.text, mkml_kernels::MULTIPLY_WGMMA.text];
        let key = format!("{matrix} {most_tokens} {:?} {BUCKETS:?} {variants:?} {sources:?}", in_a_gemm(frame));
        // The widest first, which warm the card up.
        let sizes = (0..=bucket(most_tokens)).rev().map(|index| (index, BUCKETS[index].min(most_tokens)));
        // The scratch space is sized for these waves.
        let fits =
            |plan: &GemmPlan| self.kernels.all.get(plan.tiling).is_some_and(|it| (1..=it.wave).contains(&plan.wave));
        let plans = gpu.remembered(
            &key,
            |plans: &GemmPlans| plans.iter().all(fits),
            || {
                let mut plans = self.kernels.plans_by_rule();
                for (index, tokens) in sizes.clone() {
                    frame.rows = tokens;
                    plans[index] = Contest { gpu, gemm: self, frame, role, matrices }.winner()?;
                }
                Ok(plans)
            },
        )?;
        // Apart from the timing, since plans may come with the weights, from a machine with another driver.
        gpu.trials.check_once(&format!("{key} {plans:?}"), || {
            sizes.clone().try_for_each(|(index, tokens)| {
                frame.rows = tokens;
                Contest { gpu, gemm: self, frame, role, matrices }.hold_against_baseline(plans[index])
            })
        })?;
        self.plans[role as usize] = plans;
        self.tuned_for += &matrix;
        Ok(())
    }

    fn candidates(&self, gpu: &Gpu, weights: &GpuMatrix, tokens: usize) -> Vec<GemmPlan> {
        let suitable = tokens.min(WIDEST_TOKENS) / 2..=tokens.next_power_of_two();
        let multiprocessors = gpu.card.multiprocessors;
        let mut plans = Vec::new();
        for (index, kernel) in self.kernels.all.iter().enumerate() {
            if suitable.contains(&kernel.tiling.tokens()) {
                let mut waves = vec![1, multiprocessors.div_ceil(2)];
                waves.extend((multiprocessors..=kernel.wave).step_by(multiprocessors));
                waves.dedup_by_key(|wave| Partition::new(kernel.tiling, *wave, weights, tokens));
                plans.extend(waves.into_iter().map(|wave| GemmPlan { tiling: index, wave }));
            }
        }
        plans
    }
}

/// Those of a frame's optimizations that change how a GEMM runs.
fn in_a_gemm(frame: &Frame) -> Optimizations {
    frame.optimizations().without(Optimization::Prefetch).without(Optimization::RunAhead)
}

/// The candidates for one role, at the frame's number of rows.
struct Contest<'a> {
    gpu: &'a Gpu,
    gemm: &'a Gemm,
    frame: &'a mut Frame,
    role: Role,
    matrices: &'a [&'a GpuMatrix],
}

struct Entrant {
    plan: GemmPlan,
    graph: Graph,
    time: Duration,
}

impl Contest<'_> {
    fn winner(mut self) -> Result<GemmPlan> {
        let plans = self.gemm.candidates(self.gpu, self.matrices[0], self.frame.rows);
        // Each tiling runs by itself first, so that a fault of its own is not put down to overlap.
        let mut fastest = Duration::MAX;
        for alike in plans.chunk_by(|a, b| a.tiling == b.tiling) {
            let alone = self.gemm.tiling_of(alike[0]).needs();
            let time = self.trial(alike[0], alone, |this| this.frame.stream.time(|| this.take_turn(alike[0], 0)))?;
            fastest = fastest.min(time);
        }
        let turns = (BURST.div_duration_f32(fastest) as u32).clamp(1, MOST_TURNS);

        let mut entrants = Vec::new();
        for (index, plan) in (0..).zip(plans) {
            let burst = |this: &Self| (1..=turns).try_for_each(|turn| this.take_turn(plan, index * turns + turn));
            let graph = self.trial(plan, self.used_by(plan), |this| this.frame.stream.capture(|| burst(this)))?;
            entrants.push(Entrant { plan, graph, time: Duration::ZERO });
        }
        for entrant in &mut entrants {
            entrant.time = self.time(entrant)? / turns;
            tracing::trace!("{} takes {:.1?}", self.describe(entrant.plan), entrant.time);
        }
        entrants.sort_by_key(|entrant| entrant.time);
        entrants.truncate(FINALISTS);

        let start = Instant::now();
        let mut rounds = 1;
        while entrants.len() > 1 && start.elapsed() < FINAL {
            for entrant in &mut entrants {
                entrant.time += self.time(entrant)? / turns;
            }
            rounds += 1;
        }
        let best = entrants.iter().min_by_key(|entrant| entrant.time).expect("the baseline suits any count");
        tracing::debug!("{} takes {:.1?}", self.describe(best.plan), best.time / rounds);
        Ok(best.plan)
    }

    /// The small checks are too short to show a race. This one has the grid and the K of a real step.
    fn hold_against_baseline(mut self, plan: GemmPlan) -> Result<()> {
        let baseline = self.gemm.kernels.plan_by_rule(bucket(self.frame.rows));
        let mut runs = vec![(baseline, Optimizations::NONE)];
        runs.extend([self.gemm.tiling_of(plan).needs(), self.used_by(plan)].map(|used| (plan, used)));
        runs.dedup();
        let expected = self.trial(baseline, Optimizations::NONE, |this| this.output_of(baseline))?;
        runs[1..].iter().try_for_each(|&(plan, optimizations)| {
            self.trial(plan, optimizations, |this| match this.output_of(plan)? == expected {
                true => Ok(()),
                false => Err(Error::Device(format!("its sums differ from those of {}", this.describe(baseline)))),
            })
        })
    }

    /// Runs `work` with these optimizations alone.
    fn trial<T>(
        &mut self,
        plan: GemmPlan,
        optimizations: Optimizations,
        work: impl Fn(&Self) -> Result<T>,
    ) -> Result<T> {
        let usual = self.frame.optimizations();
        self.frame.optimize(optimizations);
        let outcome = self.gpu.trials.run(optimizations, self.describe(plan), || work(self));
        self.frame.optimize(usual);
        outcome
    }

    /// The optimizations that a step's GEMM has under this plan.
    fn used_by(&self, plan: GemmPlan) -> Optimizations {
        let tiling = self.gemm.tiling_of(plan);
        let policy = tiling.is_wgmma().then_some(Optimization::EvictFirst);
        in_a_gemm(self.frame).intersection(tiling.needs().iter().chain(policy).chain([Optimization::KernelOverlap]))
    }

    fn time(&mut self, entrant: &Entrant) -> Result<Duration> {
        self.trial(entrant.plan, self.used_by(entrant.plan), |this| {
            let stream = &this.frame.stream;
            // SAFETY: the weights and buffers outlive the contest.
            stream.time(|| unsafe { entrant.graph.launch(stream) })
        })
    }

    fn output_of(&self, plan: GemmPlan) -> Result<Vec<u8>> {
        let output = Buffer::output_of(self.role);
        self.frame.output_of(output, self.frame.rows * output.width(&self.gemm.shape), || self.take_turn(plan, 0))
    }

    /// As in a real step, the GEMM follows its quantizing. The layers take turns, which keeps their weights out of L2.
    fn take_turn(&self, plan: GemmPlan, turn: u32) -> Result<()> {
        let weights = self.matrices[turn as usize % self.matrices.len()];
        self.gemm.quantize(self.frame, self.role, weights, Prefetch::NONE)?;
        self.gemm.multiply_by(plan, self.frame, self.gemm.first_pass(self.frame, self.role, weights))
    }

    fn describe(&self, plan: GemmPlan) -> String {
        format!("{}, {} tokens: {plan:?} ({})", self.role, self.frame.rows, self.gemm.tiling_of(plan))
    }
}
