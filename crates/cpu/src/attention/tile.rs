//! Attention for a few queries, over one span of keys after another.
//!
//! Spans are aligned to positions, and a masked key or span changes no sum. So a query's result does not depend on which
//! other queries share the tile.

use std::array;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::{Role, Shape};
use mkml_model::{BlockId, Group, Step};

use super::amx::{Digits, FEWEST_QUERIES};
use super::heads::{Heads, MAX_HEAD_DIM};
use super::kv::{KvHead, SIDE, to_pairs};
use super::products::{MAX_DEPTH, MAX_QUERIES, Operand, Squares, Sums, multiply};
use super::softmax::{Line, SPAN_BLOCKS, Softmax};
use crate::memory::{Disjoint, prefetch};
use crate::simd::Simd;
use crate::simd::amx::Amx;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Scratch {
    queries: Left,
    weights: Left,
    products: [Sums; SPAN_BLOCKS],
    softmax: Softmax,
    /// For each 32 dimensions, a line for each query.
    sums: [[Line; MAX_QUERIES]; MAX_DEPTH],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Left {
    integers: Operand,
    /// Only with AMX.
    digits: Digits,
}

pub(super) struct Tile<'a> {
    pub amx: Option<Amx>,
    pub shape: &'a Shape,
    pub heads: Heads<'a>,
    pub step: &'a Step,
    pub group: &'a Group,
    pub queries: Range<usize>,
    pub kv_head: usize,
    pub kv: KvHead<'a>,
}

/// A few blocks that some of the tile's queries attend to: the prompt's, or one candidate's own.
struct KvSpan<'a> {
    queries: Range<usize>,
    blocks: &'a [BlockId],
    is_tail: bool,
    /// Within the prompt, or the tail.
    first_key: usize,
}

impl KvSpan<'_> {
    /// The last block stands in for those that a short span lacks.
    #[inline(always)]
    fn block(&self, index: usize) -> BlockId {
        self.blocks[index.min(self.blocks.len() - 1)]
    }
}

/// The keys that each query sees, in the prompt and in its tail.
type Visible = [[Range<usize>; 2]; MAX_QUERIES];

impl<'a> Tile<'a> {
    #[inline(always)]
    pub fn attend<S: Simd>(&self, simd: S, qkv: &[f32], scratch: &mut Scratch, out: &Disjoint<f32>) {
        let shape = self.shape;
        let count = self.queries.len();
        let dim = shape.head_dim;
        let mut visible = Visible::default();
        for (query, visible) in visible[..count].iter_mut().enumerate() {
            let (row, column) = self.locate(query);
            let start = row * shape.query_width() + column;
            prefetch(&qkv[row * shape.rows(Role::Qkv) + column..][..dim], 0);
            self.heads.rope.inspect(|rope| prefetch(rope.angles(row), 0));
            out.prefetch(start..start + dim);
            *visible = self.group.visible(&self.step.rows[row], self.heads.params.window());
        }
        self.take_queries(simd, qkv, scratch);

        let mut spans = self.spans(&visible).peekable();
        while let Some(span) = spans.next() {
            self.attend_to(simd, &span, spans.peek().unwrap_or(&span), &visible, scratch);
        }

        for query in 0..count {
            let (row, column) = self.locate(query);
            let inverse_total = simd.splat(scratch.softmax.total(simd, query).recip());
            // SAFETY: each head of each row belongs to one tile.
            let out = unsafe { out.part(row * shape.query_width() + column, dim) };
            for (out, sums) in out.as_chunks_mut::<SIDE>().0.iter_mut().zip(&scratch.sums) {
                for lane in (0..SIDE).step_by(S::LANES) {
                    simd.store(simd.mul(simd.load(&sums[query][lane..]), inverse_total), &mut out[lane..]);
                }
            }
        }
    }

    #[inline(always)]
    fn take_queries<S: Simd>(&self, simd: S, qkv: &[f32], scratch: &mut Scratch) {
        let dim = self.shape.head_dim;
        let softmax_scale = LOG2_E / (dim as f32).sqrt();
        scratch.softmax.begin();
        let mut rotated = [0.0; MAX_HEAD_DIM];
        for query in 0..self.queries.len() {
            let (row, column) = self.locate(query);
            self.heads.query(row, &qkv[row * self.shape.rows(Role::Qkv) + column..], &mut rotated);
            let lines = scratch.queries.integers.iter_mut().map(|lines| &mut lines[query]);
            let scale = to_pairs(simd, &rotated[..dim], lines);
            let multiplier = self.heads.params.query_multiplier(self.step.rows[row].position);
            scratch.softmax.query_scales[query] = softmax_scale * multiplier * scale;
            scratch.sums[..dim / SIDE].iter_mut().for_each(|sums| sums[query] = [0.0; SIDE]);
        }
        self.prepare(simd, &mut scratch.queries, dim / SIDE, 0..self.queries.len());
    }

    /// The span's values are fetched during its scores, and the next span's keys during its values.
    #[inline(always)]
    fn attend_to<S: Simd>(&self, simd: S, span: &KvSpan, next: &KvSpan, visible: &Visible, scratch: &mut Scratch) {
        let Scratch { queries, weights, products, softmax, sums } = scratch;
        let depth = self.shape.head_dim / SIDE;
        let are_digits = self.amx.is_some();
        let values: [_; SPAN_BLOCKS] = array::from_fn(|index| self.kv.values(span.block(index)));
        for ((&block, values), products) in span.blocks.iter().zip(values).zip(products.iter_mut()) {
            prefetch(self.kv.scales(block), 0);
            let [squares, next] = [self.kv.keys(block), values].map(|of| array::from_fn(|at| &of[at.min(depth - 1)]));
            self.multiply(simd, queries, span.queries.clone(), &Squares { depth, are_digits, squares, next }, products);
        }

        let scales: [_; SPAN_BLOCKS] = array::from_fn(|index| self.kv.scales(span.block(index)));
        let within = |key: usize| key.saturating_sub(span.first_key).min(span.blocks.len() * SIDE);
        let visible = |query: usize| {
            let keys = &visible[query][usize::from(span.is_tail)];
            within(keys.start)..within(keys.end)
        };
        let scales = &scales[..span.blocks.len()];
        softmax.weigh(simd, span.queries.clone(), products, scales, visible, &mut weights.integers);
        self.prepare(simd, weights, span.blocks.len(), span.queries.clone());

        let next_keys = array::from_fn(|index| self.kv.keys(next.block(index)));
        for (square, sums) in sums[..depth].iter_mut().enumerate() {
            let [squares, next] = [values, next_keys].map(|blocks| blocks.map(|block| &block[square]));
            let right = Squares { depth: span.blocks.len(), are_digits, squares, next };
            self.multiply(simd, weights, span.queries.clone(), &right, &mut products[0]);
            softmax.add_values(simd, span.queries.clone(), &products[0], sums);
        }
    }

    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, left: &mut Left, depth: usize, queries: Range<usize>) {
        if self.amx.is_some() && queries.len() >= FEWEST_QUERIES {
            left.digits.split(simd, &left.integers, depth, queries);
        }
    }

    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, left: &mut Left, queries: Range<usize>, right: &Squares, sums: &mut Sums) {
        match self.amx.filter(|_| queries.len() >= FEWEST_QUERIES) {
            Some(amx) => left.digits.multiply(simd, amx.tiles(), queries, right, sums),
            None => multiply(simd, &left.integers, queries, right, sums),
        }
    }

    /// A query's row, and its first column.
    #[inline(always)]
    fn locate(&self, query: usize) -> (usize, usize) {
        let index = self.queries.start + query;
        let sharing = self.shape.heads_per_kv();
        (index / sharing, (self.kv_head * sharing + index % sharing) * self.shape.head_dim)
    }

    /// Those of the prompt that any query sees, and then those of each row's tail.
    fn spans(&self, visible: &Visible) -> impl Iterator<Item = KvSpan<'a>> {
        let count = self.queries.len();
        let in_prompt = visible[..count].iter().map(|[keys, _]| keys.clone());
        let keys = in_prompt.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        let prompt = spans_of(&self.step.blocks[self.group.prompt.range()], keys, 0..count, false);
        let tails = (self.locate(0).0..=self.locate(count - 1).0).flat_map(|row| {
            let edge = |row: usize| {
                (row * self.shape.heads_per_kv()).clamp(self.queries.start, self.queries.end) - self.queries.start
            };
            let table = &self.step.blocks[self.step.rows[row].tail.range()];
            spans_of(table, visible[edge(row)][1].clone(), edge(row)..edge(row + 1), true)
        });
        prompt.chain(tails)
    }
}

fn spans_of(
    table: &[BlockId],
    keys: Range<usize>,
    queries: Range<usize>,
    is_tail: bool,
) -> impl Iterator<Item = KvSpan<'_>> {
    let blocks = if keys.is_empty() { 0..0 } else { keys.start / SIDE..keys.end.div_ceil(SIDE) };
    (blocks.start / SPAN_BLOCKS..blocks.end.div_ceil(SPAN_BLOCKS)).map(move |span| {
        let [start, end] = [span, span + 1].map(|span| (span * SPAN_BLOCKS).clamp(blocks.start, blocks.end));
        KvSpan { queries: queries.clone(), blocks: &table[start..end], is_tail, first_key: start * SIDE }
    })
}
