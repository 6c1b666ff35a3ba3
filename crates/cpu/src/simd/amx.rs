//! AMX's eight tile registers, and the instructions on them. Stable Rust has no intrinsics for those.

#[cfg(test)]
mod model;

use std::arch::asm;
use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::cell::Cell;
use std::marker::PhantomData;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// The rows of a tile register.
pub(crate) const ROWS: usize = 16;
const ROW_BYTES: usize = 64;

/// Holding one proves that this process may use the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Amx {
    #[cfg(test)]
    is_model: bool,
}

/// Holding one proves that this thread has configured the tiles. The compiler uses none of them.
#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    #[cfg(test)]
    is_model: bool,
    thread: PhantomData<*const ()>,
}

impl Amx {
    /// For testing the kernels on any processor.
    #[cfg(test)]
    pub const MODEL: Self = Self { is_model: true };

    #[cfg(test)]
    pub fn model_and_own() -> impl Iterator<Item = Self> {
        [Self::MODEL].into_iter().chain(Self::detect())
    }

    /// Asks the kernel for permission, which gVisor and Linux before 5.16 refuse.
    pub fn detect() -> Option<Self> {
        const TILE_INT8_AND_BF16: u32 = 1 << 24 | 1 << 25 | 1 << 22;
        const REQUEST_PERMISSION: libc::c_long = 0x1023;
        const TILE_DATA: libc::c_long = 18;
        let is_present = __cpuid(0).eax >= 7 && __cpuid_count(7, 0).edx & TILE_INT8_AND_BF16 == TILE_INT8_AND_BF16;
        // SAFETY: it takes no pointers.
        let is_allowed =
            is_present && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0;
        is_allowed.then_some(Self {
            #[cfg(test)]
            is_model: false,
        })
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
        #[cfg(test)]
        if self.is_model {
            return Tiles { is_model: true, thread: PhantomData };
        }
        thread_local!(static IS_CONFIGURED: Cell<bool> = const { Cell::new(false) });
        if !IS_CONFIGURED.replace(true) {
            // SAFETY: the process has permission, and the configuration is valid.
            unsafe { asm!("ldtilecfg [{}]", in(reg) &EIGHT_WHOLE_TILES, options(nostack, readonly, preserves_flags)) };
        }
        Tiles {
            #[cfg(test)]
            is_model: false,
            thread: PhantomData,
        }
    }
}

/// Defines `C += A × B`. A row of `B` has four bytes of depth for each of 16 columns.
macro_rules! products {
    ($($(#[$doc:meta])* $name:ident = $instruction:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name<const C: usize, const A: usize, const B: usize>(self) {
            #[cfg(test)]
            if self.is_model {
                return model::$instruction(C, A, B);
            }
            // SAFETY: this thread has configured the tiles.
            unsafe { asm!(concat!(stringify!($instruction), " tmm{}, tmm{}, tmm{}"), const C, const A, const B, options(nostack, nomem)) };
        }
    )*};
}

impl Tiles {
    #[inline(always)]
    pub fn zero<const T: usize>(self) {
        #[cfg(test)]
        if self.is_model {
            return model::tilezero(T);
        }
        // SAFETY: this thread has configured the tiles.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem)) };
    }

    /// Reads the 64 bytes at `offset` of each of the first 16 rows.
    #[inline(always)]
    pub fn load<const T: usize>(self, rows: &[impl Pod], offset: usize) {
        let stride = size_of_val(&rows[0]);
        let bytes: &[u8] = &cast_slice(rows)[offset..][..(ROWS - 1) * stride + ROW_BYTES];
        #[cfg(test)]
        if self.is_model {
            return model::tileloadd(T, bytes, stride);
        }
        // SAFETY: as above, and the slice is cut to the last row's end.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) bytes.as_ptr(), in(reg) stride, options(nostack, readonly))
        };
    }

    /// Writes where [`load`](Self::load) reads.
    #[inline(always)]
    pub fn store<const T: usize>(self, rows: &mut [impl Pod], offset: usize) {
        let stride = size_of_val(&rows[0]);
        let bytes: &mut [u8] = &mut cast_slice_mut(rows)[offset..][..(ROWS - 1) * stride + ROW_BYTES];
        #[cfg(test)]
        if self.is_model {
            return model::tilestored(T, bytes, stride);
        }
        // SAFETY: as above.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) bytes.as_mut_ptr(), in(reg) stride, const T, options(nostack))
        };
    }

    products! {
        /// Signed bytes by unsigned ones, into i32.
        dot_signed_unsigned = tdpbsud;
        /// Signed bytes, into i32.
        dot_signed = tdpbssd;
        /// bf16, into f32.
        dot_bf16 = tdpbf16ps;
    }
}
