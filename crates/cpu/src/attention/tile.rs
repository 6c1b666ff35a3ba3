//! Attention for a few queries: all their scores, a softmax, then the values.
//!
//! Each query's sums run over its keys in order, and a masked key adds exactly zero.
//! So its result does not depend on which other queries share the tile.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use mkml_flywheel::{Role, Shape};
use mkml_model::{BlockId, Group, Step};

use super::heads::{Heads, MAX_HEAD_DIM};
use super::kv::{KvHead, SIDE, Square};
use crate::memory::{Disjoint, Pages, prefetch};
use crate::simd::Simd;

pub(super) const MAX_QUERIES: usize = 12;

/// 32 values of one query: dimensions, or keys.
type Line = [f32; SIDE];
/// For each 32 dimensions, a line for each query.
type Lines = [[Line; MAX_QUERIES]; MAX_HEAD_DIM / SIDE];

#[repr(C, align(64))]
pub(super) struct Scratch {
    queries: Lines,
    sums: Lines,
    /// For each block of keys, a line for each query. Tails follow the prompt.
    scores: Pages<Line>,
}

impl Scratch {
    pub fn new(scores: Pages<Line>) -> Self {
        Self { queries: Lines::default(), sums: Lines::default(), scores }
    }
}

pub(super) struct Tile<'a> {
    pub shape: &'a Shape,
    pub heads: Heads<'a>,
    pub step: &'a Step,
    pub group: &'a Group,
    pub queries: Range<usize>,
    pub kv_head: usize,
    pub kv: KvHead<'a>,
}

/// Blocks that some of the tile's queries attend to: the prompt's, or one candidate's own.
struct KvSplit<'a> {
    queries: Range<usize>,
    blocks: &'a [BlockId],
    /// Where the first block's scores are, counted in blocks.
    offset: usize,
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub fn attend<S: Simd>(&self, simd: S, qkv: &[f32], scratch: &mut Scratch, out: &Disjoint<f32>) {
        let shape = self.shape;
        let count = self.queries.len();
        let dim = shape.head_dim;
        let depth = dim / SIDE;
        let scores = &mut *scratch.scores;
        let prompt_blocks = self.prompt_blocks();

        for (row, column) in (0..count).map(|query| self.locate(query)) {
            prefetch(&qkv[row * shape.rows(Role::Qkv) + column..][..dim], 0);
            let start = row * shape.query_width() + column;
            out.prefetch(start..start + dim);
        }

        // Scores come out in powers of two.
        let softmax_scale = LOG2_E / (dim as f32).sqrt();
        for query in 0..count {
            let (row, column) = self.locate(query);
            let mut rotated = [[0.0; SIDE]; MAX_HEAD_DIM / SIDE];
            self.heads.query(row, &qkv[row * shape.rows(Role::Qkv) + column..], rotated.as_flattened_mut());
            let scale = softmax_scale * self.heads.params.query_multiplier(self.step.rows[row].position);
            for (square, line) in rotated[..depth].iter_mut().enumerate() {
                line.iter_mut().for_each(|value| *value *= scale);
                scratch.queries[square][query] = *line;
                scratch.sums[square][query] = [0.0; SIDE];
            }
        }

        for KvSplit { queries, blocks, offset } in self.kv_splits(prompt_blocks.clone()) {
            for (index, &block) in blocks.iter().enumerate() {
                let next = blocks.get(index + 1).map_or(self.kv.values(blocks[0]), |&next| self.kv.keys(next));
                let lines = &mut scores[(offset + index) * count..][queries.clone()];
                for (square, keys) in self.kv.keys(block).iter().enumerate() {
                    multiply(simd, &scratch.queries[square][queries.clone()], keys, &next[square], lines, square > 0);
                }
            }
        }

        let mut totals = [0.0; MAX_QUERIES];
        for (query, total) in totals[..count].iter_mut().enumerate() {
            let blocks = self.mask(query, prompt_blocks.clone(), &mut scores[query..]);
            *total = exponentiate(simd, &mut scores[query..], blocks, count);
        }

        for KvSplit { queries, blocks, offset } in self.kv_splits(prompt_blocks.clone()) {
            for (index, &block) in blocks.iter().enumerate() {
                let next = self.kv.values(*blocks.get(index + 1).unwrap_or(&block));
                let weights = &scores[(offset + index) * count..][queries.clone()];
                for (square, values) in self.kv.values(block).iter().enumerate() {
                    multiply(simd, weights, values, &next[square], &mut scratch.sums[square][queries.clone()], true);
                }
            }
        }

        for (query, total) in totals[..count].iter().enumerate() {
            let (row, column) = self.locate(query);
            // SAFETY: each head of each row belongs to one tile.
            let out = unsafe { out.part(row * shape.query_width() + column, dim) };
            for (out, sums) in out.as_chunks_mut::<SIDE>().0.iter_mut().zip(&scratch.sums) {
                for lane in (0..SIDE).step_by(S::LANES) {
                    simd.store(simd.mul(simd.load(&sums[query][lane..]), simd.splat(total.recip())), &mut out[lane..]);
                }
            }
        }
    }

    /// A query's row, and its first column.
    fn locate(&self, query: usize) -> (usize, usize) {
        let index = self.queries.start + query;
        let sharing = self.shape.heads_per_kv();
        (index / sharing, (self.kv_head * sharing + index % sharing) * self.shape.head_dim)
    }

    fn visible(&self, row: usize) -> [Range<usize>; 2] {
        self.group.visible(&self.step.rows[row], self.heads.params.window())
    }

    fn rows(&self) -> Range<usize> {
        self.locate(0).0..self.locate(self.queries.len() - 1).0 + 1
    }

    /// The blocks of the prompt that any query sees.
    fn prompt_blocks(&self) -> Range<usize> {
        let keys = self.rows().map(|row| self.visible(row)[0].clone());
        blocks_of(keys.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default())
    }

    fn kv_splits(&self, prompt_blocks: Range<usize>) -> impl Iterator<Item = KvSplit<'a>> {
        let blocks = &self.step.blocks[self.group.prompt.range()][prompt_blocks];
        let tails = self.rows().map(|row| {
            let edge = |row: usize| {
                (row * self.shape.heads_per_kv()).clamp(self.queries.start, self.queries.end) - self.queries.start
            };
            let own = &self.step.blocks[self.step.rows[row].tail.range()][blocks_of(self.visible(row)[1].clone())];
            KvSplit { queries: edge(row)..edge(row + 1), blocks: own, offset: blocks.len() }
        });
        [KvSplit { queries: 0..self.queries.len(), blocks, offset: 0 }].into_iter().chain(tails)
    }

    /// Hides the keys that a query must not see. Returns how many blocks of scores it has.
    fn mask(&self, query: usize, prompt_blocks: Range<usize>, scores: &mut [Line]) -> usize {
        let [prompt, tail] = self.visible(self.locate(query).0);
        let mut offset = 0;
        for (blocks, keys) in [(prompt_blocks, prompt), (blocks_of(tail.clone()), tail)] {
            let edges = (blocks.start..keys.start.div_ceil(SIDE)).chain(keys.end / SIDE..blocks.end);
            for block in edges.filter(|block| blocks.contains(block)) {
                let line = &mut scores[(offset + block - blocks.start) * self.queries.len()];
                let within = |key: usize| key.saturating_sub(block * SIDE).min(SIDE);
                line[..within(keys.start)].fill(f32::NEG_INFINITY);
                line[within(keys.end)..].fill(f32::NEG_INFINITY);
            }
            offset += blocks.len();
        }
        offset
    }
}

fn blocks_of(keys: Range<usize>) -> Range<usize> {
    if keys.is_empty() { 0..0 } else { keys.start / SIDE..keys.end.div_ceil(SIDE) }
}

/// Turns every `stride`th line into unnormalized probabilities, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, lines: &mut [Line], count: usize, stride: usize) -> f32 {
    // Each part of a line has a maximum and a sum of its own, so that neither waits on the last.
    let mut largest = [simd.splat(f32::NEG_INFINITY); 4];
    let mut totals = [simd.splat(0.0); 4];
    let parts = SIDE / S::LANES;
    for line in lines.iter().step_by(stride).take(count) {
        for (part, largest) in largest[..parts].iter_mut().enumerate() {
            *largest = simd.max(*largest, simd.load(&line[part * S::LANES..]));
        }
    }
    let largest =
        simd.splat(simd.max_lane(simd.max(simd.max(largest[0], largest[1]), simd.max(largest[2], largest[3]))));
    for line in lines.iter_mut().step_by(stride).take(count) {
        for (part, total) in totals[..parts].iter_mut().enumerate() {
            let values = &mut line[part * S::LANES..];
            let weights = simd.exp2(simd.sub(simd.load(values), largest));
            *total = simd.add(*total, weights);
            simd.store(weights, values);
        }
    }
    simd.sum_lanes(simd.add(simd.add(totals[0], totals[1]), simd.add(totals[2], totals[3])))
}

/// `out = lines × square`, or with `add`, `out += lines × square`. Meanwhile fetches `next`.
#[inline(always)]
fn multiply<S: Simd>(simd: S, lines: &[Line], square: &Square, next: &Square, out: &mut [Line], add: bool) {
    macro_rules! with_line_count {
        ($($count:literal)*) => {
            match lines.len() {
                $($count => simd.enter(#[inline(always)] || multiply_lines::<S, $count>(simd, lines, square, next, out, add)),)*
                _ => unreachable!("a tile has at most {MAX_QUERIES} queries"),
            }
        };
    }
    with_line_count!(1 2 3 4 5 6 7 8 9 10 11 12)
}

#[inline(always)]
fn multiply_lines<S: Simd, const N: usize>(
    simd: S,
    lines: &[Line],
    square: &Square,
    next: &Square,
    out: &mut [Line],
    add: bool,
) {
    let lines = &lines[..N];
    let out = &mut out[..N];
    // A few lines go across the whole square, to have enough independent sums.
    let vectors = if N <= 2 { SIDE / S::LANES } else { 2 };
    for left in (0..SIDE).step_by(vectors * S::LANES) {
        let column = |vector: usize| left + vector * S::LANES;
        let mut sums = [[simd.splat(0.0); 4]; N];
        if add {
            for (sums, out) in sums.iter_mut().zip(&*out) {
                for (vector, sum) in sums[..vectors].iter_mut().enumerate() {
                    *sum = simd.load(&out[column(vector)..]);
                }
            }
        }
        for (index, row) in square.iter().enumerate() {
            prefetch(&next[index], 0);
            let mut values = [simd.splat(0.0); 4];
            for (vector, value) in values[..vectors].iter_mut().enumerate() {
                *value = simd.load_f16(&row[column(vector)..]);
            }
            for (sums, line) in sums.iter_mut().zip(lines) {
                let factor = simd.splat(line[index]);
                for (sum, &value) in sums[..vectors].iter_mut().zip(&values) {
                    *sum = simd.fma(factor, value, *sum);
                }
            }
        }
        for (sums, out) in sums.iter().zip(&mut *out) {
            for (vector, &sum) in sums[..vectors].iter().enumerate() {
                simd.store(sum, &mut out[column(vector)..]);
            }
        }
    }
}
