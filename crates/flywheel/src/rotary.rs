//! Rotary position embedding (rope): how fast each pair of a head's dimensions turns.

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

/// A layer's rope.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Rotary {
    Default {
        theta: f32,
    },
    Linear {
        theta: f32,
        factor: f32,
    },
    Llama3 {
        theta: f32,
        factor: f32,
        low_turns: f32,
        high_turns: f32,
        original_positions: f32,
    },
    /// Pairs that turn more than `high_turns` times within the original positions keep their frequency, and those that
    /// turn less than `low_turns` times are slowed by `factor`. These are YaRN's `beta_fast` and `beta_slow`.
    Yarn {
        theta: f32,
        factor: f32,
        low_turns: f32,
        high_turns: f32,
        original_positions: f32,
        /// Whether the ramp between the two starts and ends at whole pairs.
        truncate: bool,
        attention_factor: f32,
    },
}

impl Rotary {
    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        (0..head_dim / 2).map(|pair| self.frequency(pair, head_dim)).collect()
    }

    /// Multiplies both queries and keys as they are turned.
    pub fn attention_factor(&self) -> f32 {
        if let Self::Yarn { attention_factor, .. } = *self { attention_factor } else { 1.0 }
    }

    fn frequency(&self, pair: usize, head_dim: usize) -> f32 {
        let unscaled = |theta: f32| 1.0 / theta.powf((2 * pair) as f32 / head_dim as f32);
        let blended = |frequency: f32, factor: f32, kept: f32| (1.0 - kept) * frequency / factor + kept * frequency;
        match *self {
            Self::Default { theta } => unscaled(theta),
            Self::Linear { theta, factor } => unscaled(theta) / factor,
            Self::Llama3 { theta, factor, low_turns, high_turns, original_positions } => {
                let turns = original_positions * unscaled(theta) / TAU;
                let kept = (turns - low_turns) / (high_turns - low_turns);
                blended(unscaled(theta), factor, kept.clamp(0.0, 1.0))
            }
            Self::Yarn { theta, factor, low_turns, high_turns, original_positions, truncate, .. } => {
                let pair_with =
                    |turns: f32| head_dim as f32 * (original_positions / (turns * TAU)).ln() / (2.0 * theta.ln());
                let mut start = pair_with(high_turns);
                let mut end = pair_with(low_turns);
                if truncate {
                    start = start.floor();
                    end = end.ceil();
                }
                // The upper bound is transformers', although there are only half as many pairs.
                let start = start.max(0.0);
                let end = end.min(head_dim as f32 - 1.0);
                let length = if start == end { 0.001 } else { end - start };
                let slowed = (pair as f32 - start) / length;
                blended(unscaled(theta), factor, 1.0 - slowed.clamp(0.0, 1.0))
            }
        }
    }

    pub(crate) fn validate(&self, head_dim: usize) -> Result<(), String> {
        let mut numbers = self.frequencies(head_dim);
        if let Self::Yarn { factor, low_turns, high_turns, original_positions, attention_factor, .. } = *self {
            numbers.extend([
                factor,
                low_turns,
                high_turns,
                original_positions,
                attention_factor.powi(2),
                attention_factor,
            ]);
        }
        if numbers.iter().all(|number| number.is_finite() && *number > 0.0) {
            Ok(())
        } else {
            Err("rope_theta and the rope scaling factors must be positive".into())
        }
    }
}
