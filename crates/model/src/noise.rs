//! The randomness of a draw.
//!
//! The kept tokens race. Each arrives after an exponential time over its weight, and the first is drawn, which is the
//! Gumbel-max trick. A token's time depends on no other token, so two models that nearly agree mostly draw the same.

use bytemuck::{Pod, Zeroable};

use crate::TokenId;

/// As in `sample.cu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Noise([u32; 2]);

impl Noise {
    /// It depends on these three alone. Each is hashed in turn, so no two seeds share a stream.
    pub fn new(seed: u64, candidate: usize, position: usize) -> Self {
        // SplitMix64's output function.
        let mix = |state: u64, input: u64| {
            let mut bits = (state ^ input).wrapping_add(0x9e37_79b9_7f4a_7c15);
            bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            bits ^ bits >> 31
        };
        let key = [seed, candidate as u64, position as u64].into_iter().fold(0, mix);
        Self([key as u32, (key >> 32) as u32])
    }

    /// Between 0 and 1, and finest near 0, where an unlikely token has its chance. It is never above the token's delay.
    #[inline(always)]
    pub fn uniform(self, token: TokenId) -> f32 {
        // MurmurHash3's finalizer, for each half of the key.
        let mix = |state: u32, key: u32| {
            let mut bits = state ^ key;
            bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
            bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
            bits ^ bits >> 16
        };
        let bits = mix(mix(token, self.0[0]), self.0[1]);
        (((bits >> 1) as i32 as f32 + 0.5) / 2_147_483_648.0).min(1.0f32.next_down())
    }

    /// When a token of weight 1 arrives.
    pub fn delay(self, token: TokenId) -> f32 {
        -(-self.uniform(token)).ln_1p()
    }
}
