//! Picks each product's plan: by rule at first, then by timing the candidates on the card.

use std::time::Duration;

use mkml_flywheel::Role;
use mkml_model::{Error, Result};
use serde::Deserialize;

use super::tiling::{BUCKETS, Plan, TILINGS, bucket};
use super::{Multiplier, Plans};
use crate::Gpu;
use crate::device::Frame;
use crate::weights::Weights;

const WIDEST_TOKENS: usize = 128;
/// A candidate is timed until it has run this long, or this often.
const ENOUGH_TIME: Duration = Duration::from_millis(2);
const ENOUGH_LAUNCHES: u32 = 16;

/// The narrowest tiling that takes all the tokens, at full occupancy.
pub(super) fn by_rule(waves: &[usize]) -> Plans {
    BUCKETS.map(|tokens| {
        let tiling =
            TILINGS.iter().position(|tiling| tiling.tokens() >= tokens.min(WIDEST_TOKENS)).expect("the widest does");
        Plan { tiling, wave: waves[tiling] }
    })
}

impl Multiplier {
    /// `matrices` are a role's in every layer. Taking them in turn keeps the weights out of L2, as in a real step.
    pub fn tune(
        &mut self,
        gpu: &Gpu,
        frame: &Frame,
        role: Role,
        matrices: &[&Weights],
        most_tokens: usize,
    ) -> Result<()> {
        let Some(&&Weights { rows, four_bit_rows, columns, .. }) = matrices.get(matrices.len() / 2) else {
            return Ok(());
        };
        let variants = TILINGS.map(|tiling| tiling.variant().to_string());
        let source = mkml_kernels::MULTIPLY.text;
        let key = format!("{role} {rows} {four_bit_rows} {columns} {most_tokens} {BUCKETS:?} {variants:?} {source}");
        let name = gpu.cache.name(&key);
        // They come from a file of the user's, and the scratch space is sized for these waves.
        let fits = |plan: &Plan| self.waves.get(plan.tiling).is_some_and(|most| (1..=*most).contains(&plan.wave));
        let adopted = gpu.tilings().get(&name).and_then(|plans| Plans::deserialize(plans).ok());
        if let Some(plans) = adopted.filter(|plans| plans.iter().all(fits)) {
            self.plans[role as usize] = plans;
            return Ok(());
        }
        let plans = gpu.cache.get_or_make("tilings", &key, || {
            let (mut plans, mut matrices) = (by_rule(&self.waves), matrices.iter().copied().cycle());
            for (plan, tokens) in plans.iter_mut().zip(BUCKETS).take(bucket(most_tokens) + 1) {
                let (tokens, mut shortest) = (tokens.min(most_tokens), Duration::MAX);
                for candidate in self.candidates(gpu, tokens) {
                    let time = self.time(frame, candidate, role, &mut matrices, tokens)?;
                    tracing::trace!("{role}, {tokens} tokens: {candidate:?} takes {time:.1?}");
                    if time < shortest {
                        (*plan, shortest) = (candidate, time);
                    }
                }
                tracing::debug!("{role}, {tokens} tokens: {plan:?} takes {shortest:.1?}");
            }
            Ok(serde_json::to_vec(&plans).expect("plain data"))
        })?;
        self.plans[role as usize] =
            serde_json::from_slice(&plans).map_err(|e| Error::Device(format!("cached tilings: {e}")))?;
        gpu.tilings().insert(name, serde_json::json!(self.plans[role as usize]));
        Ok(())
    }

    fn candidates(&self, gpu: &Gpu, tokens: usize) -> Vec<Plan> {
        let suitable = tokens.min(WIDEST_TOKENS) / 2..=tokens.next_power_of_two();
        let tilings = (0..TILINGS.len()).filter(|&tiling| suitable.contains(&TILINGS[tiling].tokens()));
        let waves = |tiling: usize| (0..=self.waves[tiling]).step_by(gpu.card.multiprocessors).map(|wave| wave.max(1));
        tilings.flat_map(|tiling| waves(tiling).map(move |wave| Plan { tiling, wave })).collect()
    }

    fn time<'a>(
        &self,
        frame: &Frame,
        plan: Plan,
        role: Role,
        matrices: &mut impl Iterator<Item = &'a Weights>,
        tokens: usize,
    ) -> Result<Duration> {
        let mut mean_of = |launches: u32| {
            let mut next = matrices.by_ref().take(launches as usize);
            let total =
                frame.stream.time(|| next.try_for_each(|matrix| self.multiply_by(plan, frame, role, matrix, tokens)));
            total.map(|total| total / launches)
        };
        let first = mean_of(1)?;
        mean_of((ENOUGH_TIME.div_duration_f32(first) as u32).clamp(1, ENOUGH_LAUNCHES))
    }
}
