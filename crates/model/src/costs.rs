//! What a model's steps cost on its device. Up to some number of rows, a step only waits for the weights.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{BLOCK_TOKENS, BlockId, Capacity, ModelRunner, Noise, Result, SampleParams, Step, typical};

/// Timing stops once half the rows take at most this share of the time. Larger steps lie on that line.
const LINEAR: f32 = 0.55;
/// A step is timed so often, or for so long, and its best time counts. The first run of a size also prepares it.
const ENOUGH_RUNS: usize = 5;
const ENOUGH_TIME: Duration = Duration::from_millis(150);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepCosts {
    /// For each of the first few [`SIZES`](Self::SIZES), with hardly any keys.
    seconds: Vec<f32>,
    /// For each row beyond those.
    per_row: f32,
    /// For each key that a row sees.
    per_key: f32,
}

/// A device with no rows to spare.
impl Default for StepCosts {
    fn default() -> Self {
        Self { seconds: vec![1.0], per_row: 1.0, per_key: 0.0 }
    }
}

impl StepCosts {
    /// The numbers of rows that are timed. From 16 on, each is twice the one that is two places before it.
    pub const SIZES: [usize; 20] =
        [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048];
    /// What the steps of [`measure`](Self::measure) need: a few tails, and a prompt.
    pub const KV_BLOCKS: usize = typical::CANDIDATES + 2048 / BLOCK_TOKENS;

    /// For a GPU that is not to be timed: 2 TB/s, 30 µs for a layer's small kernels, and 64 rows at no further cost.
    pub fn by_rule(weight_bytes: u64, layers: usize) -> Self {
        let reading = weight_bytes as f32 / 2e12;
        let flat = Self::SIZES.partition_point(|&rows| rows <= 64);
        Self { seconds: vec![reading + 30e-6 * layers as f32; flat], per_row: reading / 100.0, per_key: 0.0 }
    }

    /// By the wall clock. The runner must have [`KV_BLOCKS`](Self::KV_BLOCKS).
    pub fn time(runner: &mut dyn ModelRunner, capacity: Capacity) -> Result<Self> {
        Self::measure(capacity, |step| {
            let start = Instant::now();
            let mut best = Duration::MAX;
            for runs in 1..=ENOUGH_RUNS {
                let begun = Instant::now();
                runner.run(step)?;
                best = best.min(begun.elapsed());
                if runs > 1 && start.elapsed() > ENOUGH_TIME {
                    break;
                }
            }
            Ok(best.as_secs_f32())
        })
    }

    /// What the measurement depends on in a capacity.
    pub fn bounds(capacity: Capacity) -> [usize; 3] {
        [capacity.rows, capacity.outputs, capacity.context.min(capacity.rows.max(typical::PROMPT_TOKENS + 1))]
    }

    /// `seconds_of` gives a step's time.
    pub fn measure(capacity: Capacity, mut seconds_of: impl FnMut(&Step) -> Result<f32>) -> Result<Self> {
        let most_decoded = capacity.outputs.min(capacity.rows);
        let mut costs = Self { seconds: Vec::new(), per_row: 0.0, per_key: 0.0 };
        for (index, rows) in Self::SIZES.into_iter().enumerate() {
            if rows > capacity.rows || (rows > most_decoded && rows > capacity.context) {
                break;
            }
            let step = if rows <= most_decoded { decode(rows, 1) } else { prefill(rows) };
            let half = index.saturating_sub(2);
            let is_linear = |costs: &Self, seconds: f32| rows >= 16 && costs.seconds[half] <= LINEAR * seconds;
            let mut seconds = seconds_of(&step)?;
            // A busy moment would end the table early, and overprice every larger step. So the last size is timed again.
            if is_linear(&costs, seconds) {
                seconds = seconds.min(seconds_of(&step)?);
            }
            // Only noise makes fewer rows slower.
            costs.seconds.iter_mut().for_each(|fewer| *fewer = fewer.min(seconds));
            costs.seconds.push(seconds);
            costs.per_row = (seconds - costs.seconds[half]) / (rows - Self::SIZES[half]).max(1) as f32;
            if is_linear(&costs, seconds) {
                break;
            }
        }
        let rows = Self::SIZES[costs.seconds.len() - 1].min(most_decoded).min(64);
        let keys = typical::PROMPT_TOKENS.min(capacity.context.saturating_sub(1)).max(1);
        let attending = seconds_of(&decode(rows, keys))? - costs.seconds(rows, 0);
        Ok(Self { per_key: attending.max(0.0) / (rows * keys) as f32, ..costs })
    }

    /// Costs may come from a file of the user's.
    pub fn is_valid(&self) -> bool {
        let mut numbers = self.seconds.iter().chain([&self.per_row, &self.per_key]);
        (1..=Self::SIZES.len()).contains(&self.seconds.len()) && numbers.all(|number| (0.0..1e9).contains(number))
    }

    /// For a step of so many rows, which together see so many keys.
    pub fn seconds(&self, rows: usize, keys: usize) -> f32 {
        let timed = &Self::SIZES[..self.seconds.len()];
        let below = timed.partition_point(|&size| size <= rows).saturating_sub(1);
        let per_row = match self.seconds.get(below + 1) {
            Some(above) => (above - self.seconds[below]) / (timed[below + 1] - timed[below]) as f32,
            None => self.per_row,
        };
        self.seconds[below] + rows.saturating_sub(timed[below]) as f32 * per_row + keys as f32 * self.per_key
    }
}

fn blocks() -> [BlockId; StepCosts::KV_BLOCKS] {
    std::array::from_fn(|block| BlockId(block as u32))
}

/// Requests of the usual size. They overwrite each other's keys, which changes no time.
fn decode(rows: usize, prompt_tokens: usize) -> Step {
    let blocks = blocks();
    let (tails, table) = blocks.split_at(typical::CANDIDATES);
    let mut step = Step::default();
    for first in (0..rows).step_by(tails.len()) {
        let candidates = tails.chunks(1).take(rows - first).map(|tail| (&[0][..], tail));
        for row in step.push_decode(prompt_tokens, &table[..prompt_tokens.div_ceil(BLOCK_TOKENS)], candidates) {
            let output = step.push_output(row);
            step.draws.push(SampleParams { top_k: 40, ..SampleParams::unfiltered(output, Noise::default()) });
        }
    }
    step
}

fn prefill(rows: usize) -> Step {
    let mut step = Step::default();
    step.push_prefill(&vec![0; rows], 0..rows, &blocks()[..rows.div_ceil(BLOCK_TOKENS)]);
    step.push_output(rows - 1);
    step
}

#[test]
fn one_slow_timing_does_not_change_the_price_of_a_row() {
    let capacity = Capacity { rows: 2048, outputs: 256, context: 4096 };
    let quiet = |step: &Step| 6e-3 + 5e-4 * step.rows.len() as f32;
    let mut is_first = true;
    let disturbed = StepCosts::measure(capacity, |step| {
        let is_slow = step.rows.len() == 24 && std::mem::take(&mut is_first);
        Ok(quiet(step) * if is_slow { 1.5 } else { 1.0 })
    });
    assert!(!is_first);
    assert_eq!(disturbed.unwrap(), StepCosts::measure(capacity, |step| Ok(quiet(step))).unwrap());
}
