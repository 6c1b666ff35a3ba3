//! A fine-tune's factors as every device reads them, and the slots in which a device holds them.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use half::bf16;
use mkml_flywheel::layout::TILE_ROWS;
use mkml_flywheel::{Lora, LowRank, Projection, Role, Shape};

use crate::{AdapterRun, Error, Result, Step};

/// Two neighbouring columns of a tile's rows. That is one vector of pairs, and four make half of an `mma`'s A operand.
pub type Pairs = [[bf16; 2]; TILE_ROWS];

/// Where an adapter has the factors of one of the base's matrices, in [`Pairs`] from its start. As in `adapter.cuh`.
///
/// A *band* is a tile of A's rows, so ranks are rounded up to 16.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Update {
    /// The bands of every projection, one after another.
    a: u32,
    /// Each projection's tiles of B.
    b: [u32; 3],
    /// Where each projection's bands start, and where the last end.
    bands: [u32; 4],
}

/// A directory of an [`Update`] for each matrix, then the factors. It holds no pointers, so a copy of it serves too.
pub struct Adapter {
    content: Vec<CacheLine>,
    max_rank: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine(Pairs);

impl Adapter {
    /// `norm` gives the weights of the norm before a layer's matrix. They are folded into A, as the base's are into its
    /// gains.
    pub fn new(lora: &Lora, shape: &Shape, norm: impl Fn(usize, Role) -> Result<Vec<f32>>) -> Result<Self> {
        lora.validate(shape).map_err(Error::Device)?;
        let mut content = vec![CacheLine::zeroed(); directory_len(shape)];
        let mut directory = Vec::new();
        for layer in 0..shape.layers {
            for role in Role::LAYER {
                let columns = shape.columns(role);
                let norm = if role.is_normed() { norm(layer, role)? } else { vec![1.0; columns] };
                let factors = Vec::from_iter(Projection::of(role).iter().map(|&part| lora.get(layer, part)));
                let mut update = Update { a: content.len() as u32, ..Update::default() };
                for (index, factors) in factors.iter().enumerate() {
                    let bands = factors.map_or(0, |factors| push_a(&mut content, factors, &norm));
                    let end = update.bands[index] + bands as u32;
                    update.bands[index + 1..].fill(end);
                }
                for (index, factors) in factors.iter().enumerate() {
                    update.b[index] = content.len() as u32;
                    factors.iter().for_each(|factors| push_b(&mut content, factors));
                }
                directory.push(update);
            }
        }
        let directory: &[u8] = cast_slice(&directory);
        cast_slice_mut(&mut content)[..directory.len()].copy_from_slice(directory);
        content.shrink_to_fit();
        Ok(Self { content, max_rank: lora.max_rank() })
    }

    /// A matrix's place in the directory.
    #[inline]
    pub fn index(layer: usize, role: Role) -> usize {
        layer * Role::LAYER.len() + role as usize
    }

    /// The size of one with this rank in every projection.
    pub fn most_bytes(shape: &Shape, rank: usize) -> usize {
        let sides: usize = Projection::all().map(|part| part.rows(shape) + part.columns(shape)).sum();
        let factors = shape.layers * sides * rank.next_multiple_of(TILE_ROWS);
        directory_len(shape) * size_of::<Pairs>() + factors * size_of::<bf16>()
    }

    /// The most values that A gives for a token, at this rank.
    pub fn most_shrunk(rank: usize) -> usize {
        Projection::of(Role::Qkv).len() * rank.next_multiple_of(TILE_ROWS)
    }

    pub fn max_rank(&self) -> usize {
        self.max_rank
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        cast_slice(&self.content)
    }

    #[inline]
    pub fn factors<'a>(&'a self, shape: &'a Shape, layer: usize, role: Role) -> Factors<'a> {
        let at = Self::index(layer, role) * size_of::<Update>();
        let update = bytemuck::pod_read_unaligned(&self.bytes()[at..][..size_of::<Update>()]);
        Factors { content: cast_slice(&self.content), update, shape, role }
    }
}

fn directory_len(shape: &Shape) -> usize {
    (shape.layers * Role::LAYER.len() * size_of::<Update>()).div_ceil(size_of::<Pairs>())
}

/// Appends a matrix by tiles.
fn push_tiles(content: &mut Vec<CacheLine>, rows: usize, columns: usize, value: impl Fn(usize, usize) -> bf16) {
    for first in (0..rows).step_by(TILE_ROWS) {
        let pairs = |column| std::array::from_fn(|row| [value(first + row, column), value(first + row, column + 1)]);
        content.extend((0..columns).step_by(2).map(pairs).map(CacheLine));
    }
}

/// Returns the number of bands.
fn push_a(content: &mut Vec<CacheLine>, factors: &LowRank, norm: &[f32]) -> usize {
    push_tiles(content, factors.rank(), norm.len(), |row, column| {
        let value = factors.a().get(row * norm.len() + column).map_or(0.0, |value| value.to_f32());
        bf16::from_f32(value * norm[column])
    });
    factors.rank().div_ceil(TILE_ROWS)
}

fn push_b(content: &mut Vec<CacheLine>, factors: &LowRank) {
    let rank = factors.rank();
    push_tiles(content, factors.b().len() / rank, rank.next_multiple_of(TILE_ROWS), |row, column| {
        if column < rank { factors.b()[row * rank + column] } else { bf16::ZERO }
    });
}

/// What an adapter adds to one of the base's matrices: A *shrinks* a token to a few values, and B *expands* those.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    content: &'a [Pairs],
    update: Update,
    shape: &'a Shape,
    role: Role,
}

impl<'a> Factors<'a> {
    /// Zero if the matrix is unchanged.
    #[inline]
    pub fn bands(&self) -> usize {
        self.update.bands[3] as usize
    }

    #[inline]
    pub fn a(&self, band: usize) -> &'a [Pairs] {
        let len = self.shape.columns(self.role) / 2;
        &self.content[self.update.a as usize + band * len..][..len]
    }

    /// The tile of B for one of the base's tiles, and the shrunk values that it multiplies. Both may be empty.
    #[inline]
    pub fn b(&self, tile: usize) -> (&'a [Pairs], Range<usize>) {
        let query_tiles = self.shape.heads * self.shape.head_dim / TILE_ROWS;
        let kv_tiles = self.shape.kv_heads * self.shape.head_dim / TILE_ROWS;
        let (part, tile) = match self.role {
            Role::GateUp => (tile % 2, tile / 2),
            Role::Qkv if tile >= query_tiles + kv_tiles => (2, tile - query_tiles - kv_tiles),
            Role::Qkv if tile >= query_tiles => (1, tile - query_tiles),
            _ => (0, tile),
        };
        let values = self.update.bands[part] as usize * TILE_ROWS..self.update.bands[part + 1] as usize * TILE_ROWS;
        let len = values.len() / 2;
        (&self.content[self.update.b[part] as usize + tile * len..][..len], values)
    }
}

/// The adapters that a device has at hand.
pub trait AdapterSlots {
    fn count(&self) -> usize;

    /// Returns without waiting for the copy. No step may be under way, nor use the slot until it
    /// [is loaded](Self::is_loaded).
    fn begin_load(&mut self, slot: usize, adapter: &Arc<Adapter>) -> Result<()>;

    fn is_loaded(&mut self, slot: usize) -> Result<bool>;
}

/// The slots of a device that reads adapters where they are.
#[derive(Default)]
pub struct HostSlots {
    adapters: Vec<Option<Arc<Adapter>>>,
    /// Those of the rows that the buffers now hold.
    runs: Vec<AdapterRun>,
}

impl HostSlots {
    pub fn new(count: usize) -> Self {
        Self { adapters: vec![None; count], ..Self::default() }
    }

    pub fn begin_step(&mut self, step: &Step) {
        self.runs.clone_from(&step.adapters);
    }

    pub fn keep_outputs(&mut self, step: &Step) {
        self.runs.iter_mut().for_each(|run| *run = run.among_outputs(step));
    }

    #[inline]
    pub fn runs(&self) -> &[AdapterRun] {
        &self.runs
    }

    #[inline]
    pub fn adapter(&self, run: &AdapterRun) -> &Adapter {
        self.adapters[run.slot as usize].as_deref().expect("a slot is loaded before it is used")
    }
}

impl AdapterSlots for HostSlots {
    fn count(&self) -> usize {
        self.adapters.len()
    }

    fn begin_load(&mut self, slot: usize, adapter: &Arc<Adapter>) -> Result<()> {
        self.adapters[slot] = Some(adapter.clone());
        Ok(())
    }

    fn is_loaded(&mut self, _: usize) -> Result<bool> {
        Ok(true)
    }
}
