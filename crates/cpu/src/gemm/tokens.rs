//! A group of quantized tokens, as the inner loops read it.

use bytemuck::{Pod, Zeroable};
use mkml_flywheel::layout::TILE_ROWS;

/// 64 columns of one token: two blocks of eight quads, each four int8 values.
pub(super) type Strip = [[i32; 8]; 2];
pub(super) const STRIP_QUADS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TokenHeader {
    pub scale: f32,
    /// Of RMSNorm, or one. The scale includes it already.
    pub inverse_norm: f32,
    pub sum: i32,
    pub large_quads: u32,
}

/// A group of tokens. Strips are stored by column, then by token.
pub(super) struct Tokens<'a> {
    pub first: usize,
    /// For AMX, with a tile's worth to spare at the end.
    pub strips: &'a [Strip],
    /// For each strip, the sums of its two blocks as a pair of i16.
    pub block_sums: &'a [i32],
    pub summaries: &'a [TokenHeader],
    /// Each token has room for all of its quads.
    pub large_quads: &'a [u16],
    pub quads_per_token: usize,
}

impl Tokens<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.summaries.len()
    }

    /// The quads of a token on which `pmaddubsw` may saturate. They are listed only for the kernel that needs them.
    #[inline(always)]
    pub fn large_quads(&self, token: usize) -> &[u16] {
        &self.large_quads[token * self.quads_per_token..][..self.summaries[token].large_quads as usize]
    }
}

/// One token's biased sums, for each tile of a pair.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Sums(pub [[i32; TILE_ROWS]; 2]);
