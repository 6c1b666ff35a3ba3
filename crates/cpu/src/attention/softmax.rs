//! A running softmax, over one span of keys after another.
//!
//! Each span's weights are integers with a scale of their own, so a long context's many small weights do not round to
//! zero. Each stage has a loop of its own, since together they make a chain too long to overlap with the next query's.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::kv::{LARGEST_VALUE, SIDE, Scales};
use super::products::{MAX_DEPTH, MAX_QUERIES, Operand, Sums};
use crate::simd::Simd;

pub(super) const SPAN_BLOCKS: usize = MAX_DEPTH;
const SPAN_KEYS: usize = SPAN_BLOCKS * SIDE;
const LARGEST_WEIGHT: f32 = 32_000.0;
/// The most that a span's weights add up to before rounding, so that their product with the values fits in 32 bits.
const LARGEST_SUM: f32 = i32::MAX as f32 / LARGEST_VALUE - SPAN_KEYS as f32;
/// Stands for the largest of no scores. Unlike infinity, it can be subtracted from itself.
const NO_SCORE: f32 = -1e30;

/// 32 values of one query: dimensions, or keys.
pub(super) type Line = [f32; SIDE];
type ByQuery = [f32; MAX_QUERIES];
/// Room for a vector.
type Lanes = [f32; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Softmax {
    /// Turns a query's product with a key into a score, in powers of two.
    pub query_scales: ByQuery,
    /// The span's scores, and then their powers.
    lines: [[Line; SPAN_BLOCKS]; MAX_QUERIES],
    span_largest: ByQuery,
    /// Each query's largest score or its sum, before the lanes are reduced to one.
    unreduced: [Lanes; MAX_QUERIES],
    /// The sum of the span's powers, which include their values' scales.
    span_sums: ByQuery,
    /// The span's part of the softmax's denominator, which leaves those scales out.
    span_totals: [Lanes; MAX_QUERIES],
    largest: ByQuery,
    totals: [Lanes; MAX_QUERIES],
    /// The factors of what was summed before this span, and of this span's integers.
    earlier_factors: ByQuery,
    span_factors: ByQuery,
}

impl Softmax {
    #[inline(always)]
    pub fn begin(&mut self) {
        self.largest = [NO_SCORE; MAX_QUERIES];
        self.totals = Zeroable::zeroed();
    }

    /// Turns the queries' products with each block's keys into weights. `visible` counts from the span's first key.
    #[inline(always)]
    pub fn weigh<S: Simd>(
        &mut self,
        simd: S,
        queries: Range<usize>,
        products: &[Sums],
        scales: &[&Scales],
        visible: impl Fn(usize) -> Range<usize>,
        weights: &mut Operand,
    ) {
        self.span_largest = [NO_SCORE; MAX_QUERIES];
        for query in queries.clone() {
            self.score(simd, query, products, scales, visible(query));
        }
        for query in queries.clone() {
            self.span_largest[query] = simd.max_lane(simd.load(&self.unreduced[query]));
        }
        for query in queries.clone() {
            self.exponentiate(simd, query, scales);
        }
        for query in queries.clone() {
            self.span_sums[query] = simd.sum_lanes(simd.load(&self.unreduced[query]));
        }
        let [shares, steps] = self.merge(simd);
        for query in queries {
            let earlier = simd.mul(simd.load(&self.totals[query]), simd.splat(self.earlier_factors[query]));
            let total = simd.fma(simd.load(&self.span_totals[query]), simd.splat(shares[query]), earlier);
            simd.store(total, &mut self.totals[query]);
            for (line, weights) in self.lines[query].iter().zip(weights.iter_mut()).take(scales.len()) {
                for lane in (0..SIDE).step_by(S::LANES) {
                    let rounded = simd.round(simd.mul(simd.load(&line[lane..]), simd.splat(steps[query])));
                    simd.store_i16(rounded, &mut cast_slice_mut(&mut weights[query])[lane..]);
                }
            }
        }
    }

    /// Each score includes its value's scale.
    #[inline(always)]
    fn score<S: Simd>(&mut self, simd: S, query: usize, products: &[Sums], scales: &[&Scales], visible: Range<usize>) {
        let query_scale = simd.splat(self.query_scales[query]);
        let mut largest = simd.splat(NO_SCORE);
        for ((line, products), scales) in self.lines[query].iter_mut().zip(products).zip(scales) {
            for lane in (0..SIDE).step_by(S::LANES) {
                let product = simd.mul(simd.to_float(simd.load_int(&products[query][lane..])), query_scale);
                let [scale, term] = [simd.load(&scales.keys[lane..]), simd.load(&scales.log2_of_values[lane..])];
                let scores = simd.fma(product, scale, term);
                largest = simd.max(largest, scores);
                simd.store(scores, &mut line[lane..]);
            }
        }
        let scores = self.lines[query][..scales.len()].as_flattened_mut();
        if visible.len() < scores.len() {
            largest = mask(simd, scores, visible);
        }
        simd.store(largest, &mut self.unreduced[query]);
    }

    #[inline(always)]
    fn exponentiate<S: Simd>(&mut self, simd: S, query: usize, scales: &[&Scales]) {
        let largest = simd.splat(self.span_largest[query]);
        let [mut sum, mut total] = [simd.splat(0.0); 2];
        for (line, scales) in self.lines[query].iter_mut().zip(scales) {
            for lane in (0..SIDE).step_by(S::LANES) {
                let powers = simd.exp2_to_degree(simd.sub(simd.load(&line[lane..]), largest), 4);
                simd.store(powers, &mut line[lane..]);
                sum = simd.add(sum, powers);
                total = simd.fma(powers, simd.load(&scales.inverse_of_values[lane..]), total);
            }
        }
        simd.store(sum, &mut self.unreduced[query]);
        simd.store(total, &mut self.span_totals[query]);
    }

    /// Updates the running maxima, with a query in each lane. Returns each query's share, which is the span's largest
    /// weight relative to the largest so far, and its step, which is the integer that stands for that weight.
    #[inline(always)]
    fn merge<S: Simd>(&mut self, simd: S) -> [ByQuery; 2] {
        let [mut shares, mut steps] = [ByQuery::default(); 2];
        for lane in (0..MAX_QUERIES).step_by(S::LANES) {
            let [earlier, span] = [simd.load(&self.largest[lane..]), simd.load(&self.span_largest[lane..])];
            let largest = simd.max(earlier, span);
            let share = simd.exp2(simd.sub(span, largest));
            let step = simd.div(simd.splat(LARGEST_SUM), simd.load(&self.span_sums[lane..]));
            // Rounded down to a whole number, so that the largest weights are exact.
            let step = simd.to_float(simd.round(simd.sub(simd.min(step, simd.splat(LARGEST_WEIGHT)), simd.splat(0.5))));
            simd.store(largest, &mut self.largest[lane..]);
            simd.store(simd.exp2(simd.sub(earlier, largest)), &mut self.earlier_factors[lane..]);
            simd.store(simd.div(share, step), &mut self.span_factors[lane..]);
            simd.store(share, &mut shares[lane..]);
            simd.store(step, &mut steps[lane..]);
        }
        [shares, steps]
    }

    /// Adds the product of the span's weights with a square of each block's values.
    #[inline(always)]
    pub fn add_values<S: Simd>(&self, simd: S, queries: Range<usize>, products: &Sums, out: &mut [Line; MAX_QUERIES]) {
        for query in queries {
            let [earlier, span] = [simd.splat(self.earlier_factors[query]), simd.splat(self.span_factors[query])];
            for lane in (0..SIDE).step_by(S::LANES) {
                let out = &mut out[query][lane..];
                let product = simd.to_float(simd.load_int(&products[query][lane..]));
                simd.store(simd.fma(product, span, simd.mul(simd.load(out), earlier)), out);
            }
        }
    }

    /// What divides a query's sums, after the last span.
    #[inline(always)]
    pub fn total<S: Simd>(&self, simd: S, query: usize) -> f32 {
        simd.sum_lanes(simd.load(&self.totals[query]))
    }
}

/// Hides the keys that a query must not see. Returns each lane's largest score among the rest.
#[inline(always)]
fn mask<S: Simd>(simd: S, scores: &mut [f32], visible: Range<usize>) -> S::F {
    /// Upper bounds for scores. A key is visible where both of its bounds are positive.
    static BOUNDS: [[f32; SPAN_KEYS]; 3] =
        [[f32::NEG_INFINITY; SPAN_KEYS], [f32::INFINITY; SPAN_KEYS], [f32::NEG_INFINITY; SPAN_KEYS]];
    let from_start = &BOUNDS.as_flattened()[SPAN_KEYS - visible.start..];
    let to_end = &BOUNDS.as_flattened()[2 * SPAN_KEYS - visible.end..];
    let mut largest = simd.splat(NO_SCORE);
    for key in (0..scores.len()).step_by(S::LANES) {
        let bound = simd.min(simd.load(&from_start[key..]), simd.load(&to_end[key..]));
        let kept = simd.min(bound, simd.load(&scores[key..]));
        largest = simd.max(largest, kept);
        simd.store(kept, &mut scores[key..]);
    }
    largest
}
