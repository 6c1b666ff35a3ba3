//! Paged attention. The queries that share a prompt and a KV head meet its keys as one matrix product.

mod amx;
mod heads;
mod kv;
mod products;
mod rope;
mod softmax;
mod tile;

use std::ops::Range;

use bytemuck::Zeroable;
use mkml_flywheel::{Architecture, Shape};
use mkml_model::{AttentionParams, Capacity, Result, Step};

use self::heads::Heads;
use self::kv::KvPool;
use self::products::{MAX_QUERIES, most_queries};
use self::rope::Rope;
use self::tile::{Scratch, Tile};
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

/// A run of one group's queries for a KV head, numbered by row and then by head.
struct Queries {
    group: usize,
    range: Range<usize>,
}

pub(crate) struct Attention {
    isa: Isa,
    shape: Shape,
    kv: KvPool,
    layers: Vec<AttentionParams>,
    /// One for each set of frequencies that the layers have.
    ropes: Vec<Rope>,
    max_rows: usize,
    queries: Vec<Queries>,
    scratch: Vec<Scratch>,
}

impl Attention {
    pub fn new(isa: Isa, architecture: &Architecture, capacity: Capacity, threads: usize) -> Result<Self> {
        let shape = architecture.shape();
        let mut attention = Self {
            isa,
            shape: shape.clone(),
            kv: KvPool::new(shape, 0)?,
            ropes: Vec::new(),
            layers: AttentionParams::of_layers(architecture),
            max_rows: capacity.rows,
            queries: Vec::with_capacity(capacity.rows * shape.heads_per_kv()),
            scratch: vec![Scratch::zeroed(); threads],
        };
        attention.find_ropes();
        Ok(attention)
    }

    pub fn configure(&mut self, layer: usize, params: &AttentionParams) {
        self.layers[layer] = params.clone();
        self.find_ropes();
    }

    fn find_ropes(&mut self) {
        self.ropes.retain(|rope| self.layers.iter().any(|layer| layer.frequencies() == Some(&rope.frequencies)));
        for frequencies in self.layers.iter().filter_map(AttentionParams::frequencies) {
            if !self.ropes.iter().any(|rope| rope.frequencies == frequencies) {
                self.ropes.push(Rope::new(frequencies, self.max_rows));
            }
        }
    }

    pub fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.kv = KvPool::new(&self.shape, blocks)?;
        Ok(())
    }

    /// The work that all layers share.
    pub fn plan(&mut self, step: &Step) {
        self.ropes.iter_mut().for_each(|rope| rope.turn_to(&step.rows));
        let most = if self.isa.amx.attention.is_some() { MAX_QUERIES } else { most_queries(self.isa.lanes()) };
        self.queries.clear();
        for (index, group) in step.groups.iter().enumerate() {
            let [start, end] = [group.rows.start, group.rows.end].map(|row| row as usize * self.shape.heads_per_kv());
            // A short last run would wait on its own sums, so eight queries go as four and four.
            let size = (end - start).div_ceil((end - start).div_ceil(most).max(1)).max(1);
            // Later rows see more keys, so a head ends in its shortest tiles.
            let runs = (start..end).step_by(size).rev().map(|first| first..end.min(first + size));
            self.queries.extend(runs.map(|range| Queries { group: index, range }));
        }
    }

    pub fn attend(&mut self, pool: &mut Pool, step: &Step, layer: usize, qkv: &[f32], out: &mut [f32]) {
        let shape = &self.shape;
        let params = &self.layers[layer];
        let rope = self.ropes.iter().find(|rope| params.frequencies() == Some(&rope.frequencies));
        let heads = Heads { shape, params, rope };
        self.kv.store(self.isa, pool, step, layer, qkv, heads);
        let out = Disjoint::new(out);
        let tiles_per_head = self.queries.len();
        let tile = |index: usize| {
            let kv_head = index / tiles_per_head;
            let Queries { group, range } = &self.queries[index % tiles_per_head];
            let kv = self.kv.head(layer, kv_head);
            let (amx, group) = (self.isa.amx.attention, &step.groups[*group]);
            Tile { amx, shape, heads, step, group, queries: range.clone(), kv_head, kv }
        };
        // A thread's share is a few heads, whose keys then stay in its cache.
        pool.run_ranges(&mut self.scratch, shape.kv_heads * tiles_per_head, 1, |tiles, scratch| {
            for tile in tiles.map(tile) {
                vectorized!(self.isa, |simd| tile.attend(simd, qkv, scratch, &out));
            }
        });
    }
}

/// Equal weights on equal values make the largest sum that a span can have.
#[test]
fn a_span_of_the_largest_values_does_not_overflow() {
    use mkml_flywheel::Role;
    use mkml_model::{BLOCK_TOKENS, BlockId, selftest};

    use crate::simd::AmxUses;
    use crate::simd::amx::Amx;

    let shape = Shape { heads: 1, kv_heads: 1, ..selftest::SHAPE };
    let [width, tokens] = [shape.head_dim, softmax::SPAN_BLOCKS * BLOCK_TOKENS + 1];
    let value = Vec::from_iter((0..width).map(|index| if index % 2 == 0 { 3.0 } else { -3.0 }));
    let qkv = [vec![0.0; shape.rows(Role::Qkv) - width], value.clone()].concat().repeat(tokens);
    let blocks = Vec::from_iter((0..=softmax::SPAN_BLOCKS as u32).map(BlockId));
    let mut step = Step::default();
    step.push_prefill(&vec![0; tokens], 0..tokens, &blocks);
    for isa in Isa::available().flat_map(|isa| [isa, Isa { amx: AmxUses::all(Amx::MODEL), ..isa }]) {
        let mut attention = Attention::new(isa, &selftest::model(shape.clone(), None), selftest::CAPACITY, 1).unwrap();
        let mut out = vec![0.0; tokens * width];
        attention.allocate_kv(blocks.len()).unwrap();
        attention.plan(&step);
        attention.attend(&mut Pool::new(1).unwrap(), &step, 0, &qkv, &mut out);
        assert!(out.iter().zip(value.iter().cycle()).all(|(out, value)| (out - value).abs() < 1e-3), "{}", isa.name());
    }
}
