//! AMX's tile registers. Stable Rust has no intrinsics for them.

use std::arch::asm;
use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::cell::Cell;
use std::marker::PhantomData;

/// 16 rows of 64 bytes: 16 tokens of 64 columns, or 16 quads of weights.
pub(crate) type TileBytes = [[u8; 64]; 16];
/// For 16 tokens, the sums of two tiles of weights.
pub(crate) type TileSums = [[[i32; 16]; 2]; 16];

/// Sums for one or two tiles of tokens by two of weights.
pub(crate) trait TileUnit {
    fn clear(&mut self);
    /// Adds the products of signed tokens and unsigned weights.
    fn multiply<const N: usize>(&mut self, tokens: [&TileBytes; N], weights: [&TileBytes; 2]);
    fn store<const N: usize>(&mut self, sums: &mut [TileSums; N]);
}

/// Holding one proves that this process may use the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Amx(());

/// Holding one proves that this thread has configured them.
pub(crate) struct Tiles(PhantomData<*const ()>);

impl Amx {
    /// Linux before 5.16 refuses, and so does gVisor.
    pub fn detect() -> Option<Self> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        const REQUEST_PERMISSION: libc::c_long = 0x1023;
        const TILE_DATA: libc::c_long = 18;
        let is_present = __cpuid(0).eax >= 7 && __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8;
        // SAFETY: it takes no pointers.
        (is_present && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0)
            .then_some(Self(()))
    }

    #[inline(always)]
    pub fn tiles(self) -> Tiles {
        #[repr(C, align(64))]
        struct Config {
            palette: u8,
            reserved: [u8; 15],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        static EIGHT_WHOLE_TILES: Config = Config {
            palette: 1,
            reserved: [0; 15],
            row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
            rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
        };
        thread_local!(static IS_CONFIGURED: Cell<bool> = const { Cell::new(false) });
        if !IS_CONFIGURED.replace(true) {
            // SAFETY: the process has permission, and the configuration is valid.
            unsafe { asm!("ldtilecfg [{}]", in(reg) &EIGHT_WHOLE_TILES, options(nostack, readonly, preserves_flags)) };
        }
        Tiles(PhantomData)
    }
}

/// Tiles 0 to 3 hold the sums, 4 and 5 the tokens, and 6 and 7 the weights. The compiler uses none of them.
impl TileUnit for Tiles {
    #[inline(always)]
    fn clear(&mut self) {
        // SAFETY: this thread has configured the tiles.
        unsafe { asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack, nomem)) };
    }

    #[inline(always)]
    fn multiply<const N: usize>(&mut self, tokens: [&TileBytes; N], weights: [&TileBytes; 2]) {
        // SAFETY: as above, and each load reads one `TileBytes`.
        unsafe {
            asm!(
                "tileloadd tmm4, [{tokens} + {stride}]",
                "tileloadd tmm6, [{first} + {stride}]",
                "tdpbsud tmm0, tmm4, tmm6",
                "tileloadd tmm7, [{second} + {stride}]",
                "tdpbsud tmm1, tmm4, tmm7",
                tokens = in(reg) tokens[0], first = in(reg) weights[0], second = in(reg) weights[1], stride = in(reg) 64usize,
                options(nostack, readonly),
            );
            if let Some(&tokens) = tokens.get(1) {
                asm!(
                    "tileloadd tmm5, [{tokens} + {stride}]",
                    "tdpbsud tmm2, tmm5, tmm6",
                    "tdpbsud tmm3, tmm5, tmm7",
                    tokens = in(reg) tokens, stride = in(reg) 64usize,
                    options(nostack, readonly),
                );
            }
        }
    }

    #[inline(always)]
    fn store<const N: usize>(&mut self, sums: &mut [TileSums; N]) {
        // SAFETY: as above, and each pair of stores fills one `TileSums`.
        unsafe {
            asm!(
                "tilestored [{sums} + {stride}], tmm0",
                "tilestored [{sums} + {stride} + 64], tmm1",
                sums = in(reg) &raw mut sums[0], stride = in(reg) 128usize,
                options(nostack),
            );
            if let Some(sums) = sums.get_mut(1) {
                asm!(
                    "tilestored [{sums} + {stride}], tmm2",
                    "tilestored [{sums} + {stride} + 64], tmm3",
                    sums = in(reg) sums, stride = in(reg) 128usize,
                    options(nostack),
                );
            }
        }
    }
}

/// `tdpbsud` as Intel's manual defines it, for testing the kernel on any processor.
#[cfg(test)]
#[derive(Default)]
pub(crate) struct ModelTiles([TileSums; 2]);

#[cfg(test)]
impl TileUnit for ModelTiles {
    fn clear(&mut self) {
        *self = Self::default();
    }

    fn multiply<const N: usize>(&mut self, tokens: [&TileBytes; N], weights: [&TileBytes; 2]) {
        for (sums, token) in self.0.as_flattened_mut().iter_mut().zip(tokens.into_iter().flatten()) {
            for (sums, weights) in sums.iter_mut().zip(weights) {
                for (inputs, quad) in token.as_chunks::<4>().0.iter().zip(weights) {
                    for (sum, row) in sums.iter_mut().zip(quad.as_chunks::<4>().0) {
                        *sum += (0..4).map(|at| i32::from(inputs[at].cast_signed()) * i32::from(row[at])).sum::<i32>();
                    }
                }
            }
        }
    }

    fn store<const N: usize>(&mut self, sums: &mut [TileSums; N]) {
        sums.copy_from_slice(&self.0[..N]);
    }
}
