//! The GEMM kernels' arguments.

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::layout::{BLOCK_COLUMNS, TILE_ROWS};
use mkml_model::Result;

use crate::adapters::Expand;
use crate::driver::{Address, Context, Dimension, TensorMap};
use crate::tiling::Tiling;

/// The columns of one of `multiply_wgmma.cu`'s stages.
pub(crate) const STEP_COLUMNS: usize = 128;
/// A swizzled box can be no wider, so a tile of weights is described as lines of this length.
const LINE_BYTES: usize = 128;

/// As in `gemm.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GemmArguments {
    pub nibbles: Address,
    pub headers: Address,
    pub bytes: Address,
    pub row_scales: Address,
    pub biases: Address,
    pub activations: Address,
    pub summaries: Address,
    pub out: Address,
    pub partial_sums: Address,
    pub arrivals: Address,
    pub rows: u32,
    pub four_bit_rows: u32,
    pub columns: u32,
    pub tokens: u32,
    pub epilogue: u32,
    pub whole_tiles: u32,
    pub split_tiles: u32,
    pub splits: u32,
    pub evicts_first: u32,
    pub padding: u32,
    pub expand: Expand,
}

/// As in `multiply_wgmma.cu`. A precision that the matrix lacks has no maps.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TensorMaps {
    pub nibbles: TensorMap,
    pub headers: TensorMap,
    pub bytes: TensorMap,
    pub activations: TensorMap,
}

impl TensorMaps {
    pub fn new(context: Context, gemm: &GemmArguments, tiling: Tiling) -> Result<Self> {
        let columns = gemm.columns as usize;
        let line = Dimension { size: LINE_BYTES, box_size: LINE_BYTES };
        let tiles = |rows: u32| Dimension { size: rows as usize / TILE_ROWS, box_size: tiling.rows() / TILE_ROWS };
        // For the parts of a tile that each cover some columns.
        let along_k = |part_columns: usize, part_size: usize| Dimension {
            size: columns / part_columns * part_size,
            box_size: STEP_COLUMNS / part_columns * part_size,
        };
        let lines = |bits: usize| along_k(LINE_BYTES * 8 / bits / TILE_ROWS, 1);

        let mut maps = Self::zeroed();
        if gemm.four_bit_rows > 0 {
            let tiles = tiles(gemm.four_bit_rows);
            maps.nibbles = TensorMap::new(context, gemm.nibbles, [line, lines(4), tiles])?;
            maps.headers = TensorMap::new(context, gemm.headers, [along_k(BLOCK_COLUMNS, TILE_ROWS), tiles])?;
        }
        if gemm.four_bit_rows < gemm.rows {
            maps.bytes = TensorMap::new(context, gemm.bytes, [line, lines(8), tiles(gemm.rows - gemm.four_bit_rows)])?;
        }
        let tokens = Dimension { size: gemm.tokens as usize, box_size: tiling.tokens() };
        maps.activations = TensorMap::new(context, gemm.activations, [along_k(1, 1), tokens])?;
        Ok(maps)
    }
}
