//! Attention for a few queries: all their scores, a softmax, then the values.
//!
//! Each query's sums run over its keys in order, and a masked key adds exactly zero.
//! So its result does not depend on which other queries share the tile.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use mkml_flywheel::{Role, Shape};
use mkml_model::{BlockId, Group, Step};

use super::heads::{Heads, MAX_HEAD_DIM};
use super::kv::{KvHead, SIDE, to_pairs};
use super::products::{BATCH, Line, MAX_QUERIES, Query, add_values, score, weigh};
use crate::memory::{Disjoint, Pages, prefetch};
use crate::simd::Simd;

/// For each 32 dimensions, a line for each query.
type Lines = [[Line; MAX_QUERIES]; MAX_HEAD_DIM / SIDE];

#[repr(C, align(64))]
pub(super) struct Scratch {
    queries: [Query; MAX_QUERIES],
    sums: Lines,
    /// For each block of keys, a line for each query. Tails follow the prompt.
    scores: Pages<Line>,
}

impl Scratch {
    pub fn new(scores: Pages<Line>) -> Self {
        Self { queries: Default::default(), sums: Lines::default(), scores }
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
            let mut rotated = [0.0; MAX_HEAD_DIM];
            self.heads.query(row, &qkv[row * shape.rows(Role::Qkv) + column..], &mut rotated);
            let Query { pairs, scale } = &mut scratch.queries[query];
            *scale = softmax_scale * self.heads.params.query_multiplier(self.step.rows[row].position);
            *scale *= to_pairs(simd, &rotated[..dim], pairs);
            scratch.sums[..depth].iter_mut().for_each(|sums| sums[query] = [0.0; SIDE]);
        }

        for KvSplit { queries, blocks, offset } in self.kv_splits(prompt_blocks.clone()) {
            for (index, &block) in blocks.iter().enumerate() {
                let next = blocks.get(index + 1).map_or(self.kv.values(blocks[0]), |&next| self.kv.keys(next));
                blocks.get(index + 1).into_iter().for_each(|&next| prefetch(self.kv.scales(next), 0));
                let lines = &mut scores[(offset + index) * count..][queries.clone()];
                score(simd, &scratch.queries[queries.clone()], self.kv.keys(block), self.kv.scales(block), next, lines);
            }
        }

        let mut totals = [0.0; MAX_QUERIES];
        for (query, total) in totals[..count].iter_mut().enumerate() {
            let tables = self.mask(query, prompt_blocks.clone(), &mut scores[query..]);
            *total = self.softmax(simd, &mut scores[query..], tables);
        }

        for KvSplit { queries, blocks, offset } in self.kv_splits(prompt_blocks.clone()) {
            for (index, &block) in blocks.iter().enumerate() {
                let next = self.kv.values(*blocks.get(index + 1).unwrap_or(&block));
                let weights = &scores[(offset + index) * count..][queries.clone()];
                for (square, values) in self.kv.values(block).iter().enumerate() {
                    add_values(simd, weights, values, &next[square], &mut scratch.sums[square][queries.clone()]);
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

    /// Hides the keys that a query must not see. Returns the blocks that it has scores for: the prompt's, and its own.
    fn mask(&self, query: usize, prompt_blocks: Range<usize>, scores: &mut [Line]) -> [&'a [BlockId]; 2] {
        let row = self.locate(query).0;
        let [prompt, tail] = self.visible(row);
        let tables = [
            &self.step.blocks[self.group.prompt.range()][prompt_blocks.clone()],
            &self.step.blocks[self.step.rows[row].tail.range()][blocks_of(tail.clone())],
        ];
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
        tables
    }

    /// Turns one query's scores, which begin at the first line, into weights. Returns their sum.
    #[inline(always)]
    fn softmax<S: Simd>(&self, simd: S, lines: &mut [Line], tables: [&[BlockId]; 2]) -> f32 {
        let stride = self.queries.len();
        // Each part of a line has a maximum of its own, so that none waits on the last.
        let mut largest = [simd.splat(f32::NEG_INFINITY); 4];
        for line in lines.iter().step_by(stride).take(tables[0].len() + tables[1].len()) {
            for (part, largest) in largest[..SIDE / S::LANES].iter_mut().enumerate() {
                *largest = simd.max(*largest, simd.load(&line[part * S::LANES..]));
            }
        }
        let largest = simd.max_of_lanes(simd.max(simd.max(largest[0], largest[1]), simd.max(largest[2], largest[3])));
        let mut total = simd.splat(0.0);
        let mut at = 0;
        for table in tables {
            for blocks in table.chunks(BATCH) {
                weigh(simd, &mut lines[at..], stride, blocks, self.kv, largest, &mut total);
                at += blocks.len() * stride;
            }
        }
        simd.sum_lanes(total)
    }
}

fn blocks_of(keys: Range<usize>) -> Range<usize> {
    if keys.is_empty() { 0..0 } else { keys.start / SIDE..keys.end.div_ceil(SIDE) }
}
