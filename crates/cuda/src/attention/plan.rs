//! Cuts a step's attention into stretches. Where a row's keys are cut depends on its own request alone.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::Shape;
use mkml_model::{BLOCK_TOKENS, Group, Span, Step};

const STRETCH_QUERIES: usize = 64;

/// A prompt is cut finely, so that one request alone keeps the card busy, but not so finely that the partial results
/// outweigh its keys. Tails are many already.
const PROMPT: Cutting = Cutting { shortest: 128, most: 16 };
const TAIL: Cutting = Cutting { shortest: 256, most: 4 };
pub(super) const MAX_PARTIALS: usize = PROMPT.most + TAIL.most;

/// As in `step.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Stretch {
    queries: Span,
    keys: Span,
    table: u32,
    first_position: u32,
    partial: u32,
}

impl Stretch {
    const WHOLE: u32 = u32::MAX;
}

struct Cutting {
    shortest: usize,
    most: usize,
}

impl Cutting {
    /// The pieces of a table that hold any of the visible keys, the last of which is its end.
    fn pieces(&self, visible: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = visible.end.div_ceil(self.most).next_multiple_of(BLOCK_TOKENS).max(self.shortest);
        let pieces =
            (0..visible.end).step_by(size).map(move |start| start.max(visible.start)..visible.end.min(start + size));
        pieces.filter(|piece| !piece.is_empty())
    }
}

#[derive(Default)]
pub(crate) struct Plan {
    pub stretches: Vec<Stretch>,
    /// For each row, its partial results.
    pub partials: Vec<Span>,
    pub(super) partial_count: usize,
}

impl Plan {
    pub fn make(&mut self, shape: &Shape, step: &Step) {
        self.stretches.clear();
        self.partials.clear();
        self.partials.resize(step.rows.len(), Span::default());
        self.partial_count = 0;
        for group in &step.groups {
            if step.is_decode(group) {
                self.add_decode(shape, step, group)
            } else {
                self.add_prefill(shape, step, group)
            }
        }
        // The longest start first, and the short ones fill in behind them.
        self.stretches.sort_unstable_by_key(|stretch| std::cmp::Reverse(stretch.keys.range().len()));
    }

    fn add_prefill(&mut self, shape: &Shape, step: &Step, group: &Group) {
        let visible = |query: usize| group.visible(&step.rows[query / shape.heads_per_kv()], shape.sliding_window);
        for queries in query_runs(shape, group.rows.range()) {
            let ([first, _], [last, _]) = (visible(queries.start), visible(queries.end - 1));
            self.add(queries, first.start..last.end, group.prompt, 0, Stretch::WHOLE);
        }
    }

    fn add_decode(&mut self, shape: &Shape, step: &Step, group: &Group) {
        let visible = |row: usize| group.visible(&step.rows[row], shape.sliding_window);
        let first_key = group.rows.range().map(|row| visible(row)[0].start).min().unwrap_or(0);
        let mut shared = 0;
        for keys in PROMPT.pieces(first_key..group.prompt_tokens as usize) {
            query_runs(shape, group.rows.range())
                .for_each(|queries| self.add(queries, keys.clone(), group.prompt, 0, shared));
            shared += 1;
        }
        for row in group.rows.range() {
            let ([_, tail], mut count) = (visible(row), shared);
            for keys in TAIL.pieces(tail) {
                for queries in query_runs(shape, row..row + 1) {
                    self.add(queries, keys.clone(), step.rows[row].tail, group.prompt_tokens, count);
                }
                count += 1;
            }
            self.partials[row] = span(self.partial_count..self.partial_count + count as usize);
            self.partial_count += count as usize;
        }
    }

    fn add(&mut self, queries: Range<usize>, keys: Range<usize>, table: Span, first_position: u32, partial: u32) {
        let keys = span(keys.start - keys.start % BLOCK_TOKENS..keys.end);
        self.stretches.push(Stretch { queries: span(queries), keys, table: table.start, first_position, partial });
    }
}

/// One KV head's queries for some rows, a stretch's worth at a time.
fn query_runs(shape: &Shape, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let (start, end) = (rows.start * shape.heads_per_kv(), rows.end * shape.heads_per_kv());
    (start..end).step_by(STRETCH_QUERIES).map(move |first| first..end.min(first + STRETCH_QUERIES))
}

fn span(range: Range<usize>) -> Span {
    Span { start: range.start as u32, end: range.end as u32 }
}
