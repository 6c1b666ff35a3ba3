//! Cuts a step's attention into KV splits. Where a row's keys are cut depends on its own request alone.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::Shape;
use mkml_model::{BLOCK_TOKENS, Group, Span, Step};

const SPLIT_QUERIES: usize = 64;

/// A prompt is cut finely, so that one request alone keeps the card busy, but not so finely that the partial results
/// outweigh its keys. Tails are many already.
const PROMPT: Cutting = Cutting { shortest: 128, most: 16 };
const TAIL: Cutting = Cutting { shortest: 256, most: 4 };
pub(crate) const MAX_PARTIALS: usize = PROMPT.most + TAIL.most;

/// As in `step.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct KvSplit {
    pub queries: Span,
    pub keys: Span,
    pub table: u32,
    pub first_position: u32,
    pub partial: u32,
    pub new_row: u32,
}

impl KvSplit {
    pub const NONE: u32 = u32::MAX;

    /// One that gives its queries' whole results, from a table that starts at position 0.
    fn new(queries: Range<usize>, keys: Range<usize>, table: Span) -> Self {
        Self {
            queries: span(queries),
            keys: span(keys.start - keys.start % BLOCK_TOKENS..keys.end),
            table: table.start,
            first_position: 0,
            partial: Self::NONE,
            new_row: Self::NONE,
        }
    }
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

/// For the layers that have one window.
#[derive(Default)]
pub(crate) struct KvSplits {
    pub window: Option<usize>,
    pub splits: Vec<KvSplit>,
    /// For each row, its partial results.
    pub partials: Vec<Span>,
    pub partial_count: usize,
    /// Whether rows need each other's keys, which a launch of their own then stores.
    pub stores_first: bool,
}

impl KvSplits {
    pub fn new(window: Option<usize>) -> Self {
        Self { window, ..Self::default() }
    }

    pub fn make(&mut self, shape: &Shape, step: &Step) {
        self.splits.clear();
        self.partials.clear();
        self.partials.resize(step.rows.len(), Span::default());
        self.partial_count = 0;
        let has_prefill = step.groups.iter().any(|group| !step.is_decode(group));
        self.stores_first = has_prefill || (0..step.rows.len()).any(|row| step.continues_a_candidate(row));
        for group in &step.groups {
            if step.is_decode(group) {
                self.add_decode(shape, step, group)
            } else {
                self.add_prefill(shape, step, group)
            }
        }
        // The longest start first, and the short ones fill in behind them.
        self.splits.sort_unstable_by_key(|split| std::cmp::Reverse(split.keys.range().len()));
    }

    fn add_prefill(&mut self, shape: &Shape, step: &Step, group: &Group) {
        let window = self.window;
        let visible = |query: usize| group.visible(&step.rows[query / shape.heads_per_kv()], window);
        for queries in query_runs(shape, group.rows.range()) {
            let [first, _] = visible(queries.start);
            let [last, _] = visible(queries.end - 1);
            self.splits.push(KvSplit::new(queries, first.start..last.end, group.prompt));
        }
    }

    fn add_decode(&mut self, shape: &Shape, step: &Step, group: &Group) {
        let window = self.window;
        let visible = |row: usize| group.visible(&step.rows[row], window);
        let first_key = group.rows.range().map(|row| visible(row)[0].start).min().unwrap_or(0);
        let mut shared = 0;
        for keys in PROMPT.pieces(first_key..group.prompt_tokens as usize) {
            for queries in query_runs(shape, group.rows.range()) {
                self.splits.push(KvSplit { partial: shared, ..KvSplit::new(queries, keys.clone(), group.prompt) });
            }
            shared += 1;
        }
        for row in group.rows.range() {
            let [_, tail] = visible(row);
            let mut count = shared;
            for keys in TAIL.pieces(tail.clone()) {
                for queries in query_runs(shape, row..row + 1) {
                    self.splits.push(KvSplit {
                        first_position: group.prompt_tokens,
                        partial: count,
                        new_row: if keys.end == tail.end && !self.stores_first { row as u32 } else { KvSplit::NONE },
                        ..KvSplit::new(queries, keys.clone(), step.rows[row].tail)
                    });
                }
                count += 1;
            }
            self.partials[row] = span(self.partial_count..self.partial_count + count as usize);
            self.partial_count += count as usize;
        }
    }
}

/// One KV head's queries for some rows, a split's worth at a time.
fn query_runs(shape: &Shape, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let start = rows.start * shape.heads_per_kv();
    let end = rows.end * shape.heads_per_kv();
    (start..end).step_by(SPLIT_QUERIES).map(move |first| first..end.min(first + SPLIT_QUERIES))
}

fn span(range: Range<usize>) -> Span {
    Span { start: range.start as u32, end: range.end as u32 }
}
