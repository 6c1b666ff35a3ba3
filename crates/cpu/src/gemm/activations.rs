//! Smooths, rotates and quantizes a GEMM's input, and lays it out in the order that kernels read it.

use bytemuck::cast_slice_mut;
use mkml_flywheel::layout::{BLOCK_COLUMNS, HADAMARD};
use mkml_flywheel::second_pass::{FIRST_SHARE, HEADROOM, OVERSHOOT};
use mkml_model::Result;

use super::kernel::Kernel;
use super::tokens::{STRIP_QUADS, Strip, TokenHeader, Tokens};
use super::weights::Pass;
use super::{CpuMatrix, amx};
use crate::memory::{Disjoint, Pages, prefetch};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

/// Fewer values than this are not worth sharing out.
const TASK_VALUES: usize = 4096;

pub(super) struct Activations {
    kernel: Kernel,
    group_tokens: usize,
    tokens: usize,
    strips_per_token: usize,
    strips: Pages<Strip>,
    block_sums: Pages<i32>,
    pub summaries: Pages<TokenHeader>,
    pub large_quads: Pages<u16>,
    /// For each thread, one rotated token.
    rotated: Vec<Pages<f32>>,
}

impl Activations {
    pub fn new(kernel: Kernel, threads: usize, max_tokens: usize, max_columns: usize) -> Result<Self> {
        Ok(Self {
            kernel,
            group_tokens: 1,
            tokens: 0,
            strips_per_token: 0,
            strips: Pages::zeroed(max_tokens * max_columns / HADAMARD + amx::GROUP_TOKENS)?,
            block_sums: Pages::zeroed(max_tokens * max_columns / HADAMARD)?,
            summaries: Pages::zeroed(max_tokens)?,
            large_quads: Pages::zeroed(max_tokens * max_columns / 4)?,
            rotated: (0..threads).map(|_| Pages::zeroed(max_columns)).collect::<Result<_>>()?,
        })
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn groups(&self) -> usize {
        self.tokens.div_ceil(self.group_tokens)
    }

    #[inline(always)]
    pub fn group(&self, index: usize) -> Tokens<'_> {
        let first = index * self.group_tokens;
        let end = self.tokens.min((index + 1) * self.group_tokens);
        let strips = first * self.strips_per_token..end * self.strips_per_token;
        let quads_per_token = self.strips_per_token * STRIP_QUADS;
        let spare = if self.kernel.has_tiles() { amx::GROUP_TOKENS } else { 0 };
        Tokens {
            first,
            strips: &self.strips[strips.start..strips.end + spare],
            block_sums: &self.block_sums[strips],
            summaries: &self.summaries[first..end],
            large_quads: &self.large_quads[first * quads_per_token..],
            quads_per_token,
        }
    }

    pub fn quantize(&mut self, isa: Isa, pool: &mut Pool, input: &[f32], weights: &CpuMatrix, epsilon: Option<f32>) {
        let gains = &weights.gains[..];
        let may_saturate = self.kernel == Kernel::Pmadd && weights.has_eight_bit_rows();
        let columns = gains.len();
        let tokens = input.len() / columns;
        let group_tokens = self.kernel.for_tokens(tokens).group_tokens(tokens);
        let strips_per_token = columns / HADAMARD;
        self.tokens = tokens;
        self.group_tokens = group_tokens;
        self.strips_per_token = strips_per_token;
        let task_tokens = if tokens > 4 * group_tokens { group_tokens } else { TASK_VALUES.div_ceil(columns) };
        let strips = Disjoint::new(&mut self.strips);
        let block_sums = Disjoint::new(&mut self.block_sums);
        let summaries = Disjoint::new(&mut self.summaries);
        let large_quads = Disjoint::new(&mut self.large_quads);

        pool.run_with(&mut self.rotated, tokens.div_ceil(task_tokens), |task, rotated| {
            let rotated = &mut rotated[..columns];
            vectorized!(isa, |simd| for token in task * task_tokens..tokens.min((task + 1) * task_tokens) {
                let (largest, squares) = rotate(simd, &input[token * columns..][..columns], gains, rotated);
                let scale = if largest < 1e-30 { 1.0 } else { largest / 127.0 };
                let (factor, share) = match weights.pass {
                    Pass::Only => (1.0 / scale, 1.0),
                    Pass::First { .. } => (1.0 / scale, FIRST_SHARE),
                    Pass::Second => {
                        overshoot(simd, rotated, 1.0 / scale);
                        (HEADROOM, 1.0)
                    }
                };
                let first = token - token % group_tokens;
                let mut sum = 0;
                // SAFETY: each token belongs to one task, and this list to the token.
                let large = unsafe { large_quads.part(token * columns / 4, columns / 4) };
                let mut listed = 0;
                for (index, values) in rotated.as_chunks().0.iter().enumerate() {
                    let at = first * strips_per_token + index * group_tokens.min(tokens - first) + token - first;
                    // SAFETY: each token belongs to one task, and these places to the token.
                    let (strip, pair) = unsafe { (&mut strips.part(at, 1)[0], &mut block_sums.part(at, 1)[0]) };
                    let [low, high] = round_strip(simd, values, factor, strip);
                    *pair = (low & 0xffff) | high << 16;
                    sum += low + high;
                    let mut quads = if may_saturate { large_quads_of(simd, strip) } else { 0 };
                    while quads != 0 {
                        large[listed] = (index * STRIP_QUADS) as u16 + quads.trailing_zeros() as u16;
                        listed += 1;
                        quads &= quads - 1;
                    }
                }
                let norm = epsilon.map_or(1.0, |epsilon| (squares / columns as f32 + epsilon).sqrt());
                // SAFETY: as above.
                let summary = unsafe { summaries.part(token, 1) };
                summary[0] = TokenHeader {
                    scale: scale / norm * share,
                    inverse_norm: norm.recip(),
                    sum,
                    large_quads: listed as u32,
                };
            });
        });
    }
}

/// Returns the largest rotated magnitude, and the input's sum of squares.
#[inline(always)]
fn rotate<S: Simd>(simd: S, input: &[f32], gains: &[f32], rotated: &mut [f32]) -> (f32, f32) {
    /// For each stride within a vector, -1 in the lanes that hold a butterfly's difference.
    const SIGNS: [[f32; 16]; 4] = {
        let mut signs = [[1.0; 16]; 4];
        let mut index = 0;
        while index < 64 {
            if (index % 16) >> (index / 16) & 1 == 1 {
                signs[index / 16][index % 16] = -1.0;
            }
            index += 1;
        }
        signs
    };
    let mut largest = simd.splat(0.0);
    let mut squares = simd.splat(0.0);
    let count = HADAMARD / S::LANES;
    let inputs = input.as_chunks::<HADAMARD>().0.iter().zip(gains.as_chunks::<HADAMARD>().0);
    for ((input, gains), out) in inputs.zip(rotated.as_chunks_mut::<HADAMARD>().0) {
        prefetch(input, 2048);
        let mut vectors = [simd.splat(0.0); 8];
        for (index, vector) in vectors[..count].iter_mut().enumerate() {
            let values = simd.load(&input[index * S::LANES..]);
            squares = simd.fma(values, values, squares);
            *vector = simd.mul(values, simd.load(&gains[index * S::LANES..]));
            for (level, signs) in SIGNS[..S::LANES.ilog2() as usize].iter().enumerate() {
                *vector = simd.fma(*vector, simd.load(signs), simd.swap(*vector, 1 << level));
            }
        }
        for level in 0..count.ilog2() {
            for low in 0..count {
                let high = low | 1 << level;
                if high != low {
                    (vectors[low], vectors[high]) =
                        (simd.add(vectors[low], vectors[high]), simd.sub(vectors[low], vectors[high]));
                }
            }
        }
        for (index, &vector) in vectors[..count].iter().enumerate() {
            largest = simd.max(largest, simd.abs(vector));
            simd.store(vector, &mut out[index * S::LANES..]);
        }
    }
    (simd.max_lane(largest), simd.sum_lanes(squares))
}

/// Scales the values, and moves each away from the integer that the first pass rounds it to.
#[inline(always)]
fn overshoot<S: Simd>(simd: S, values: &mut [f32], inverse_scale: f32) {
    for values in values.chunks_exact_mut(S::LANES) {
        let scaled = simd.mul(simd.load(values), simd.splat(inverse_scale));
        let error = simd.sub(scaled, simd.to_float(simd.round(scaled)));
        simd.store(simd.add(scaled, simd.mul(simd.splat(OVERSHOOT), error)), values);
    }
}

/// Returns the sum of each block.
#[inline(always)]
fn round_strip<S: Simd>(simd: S, values: &[f32; HADAMARD], inverse_scale: f32, strip: &mut Strip) -> [i32; 2] {
    let mut sums = [0; 2];
    for (block, (quads, total)) in strip.iter_mut().zip(&mut sums).enumerate() {
        let mut sum = simd.splat_i32(0);
        for lane in (0..BLOCK_COLUMNS).step_by(S::LANES) {
            let rounded =
                simd.round(simd.mul(simd.load(&values[block * BLOCK_COLUMNS + lane..]), simd.splat(inverse_scale)));
            simd.store_i8(rounded, &mut cast_slice_mut(quads)[lane..]);
            sum = simd.add_i32(sum, rounded);
        }
        // Clamping matters only if the input was not finite.
        *total = (simd.sum_lanes(simd.to_float(sum)) as i32).clamp(-4096, 4096);
    }
    sums
}

/// A bit for each quad with a pair of values whose sum, times a weight of 255, overflows i16.
#[inline(always)]
fn large_quads_of<S: Simd>(simd: S, strip: &Strip) -> u32 {
    let mut large = 0;
    for first in (0..STRIP_QUADS).step_by(S::LANES) {
        let quads = simd.load_int(&strip.as_flattened()[first..]);
        for pair in [0x0000_0101, 0x0101_0000] {
            let sums = simd.saturating_dot(simd.splat_i32(0), simd.splat_i32(pair), quads);
            large |= simd.greater(simd.abs(simd.to_float(sums)), simd.splat(128.0)) << first;
        }
    }
    large
}
