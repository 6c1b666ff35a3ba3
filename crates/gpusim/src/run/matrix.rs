//! `mma.m16n8k16` and `mma.m16n8k32`. A group of four lanes holds rows g and g + 8 of A and C, and column g of B.

use std::array;

use half::{bf16, f16};

use crate::ptx::{Mma, MmaKind, Row};

/// 16 rows of 8 columns.
type Sums = [[f32; 8]; 16];

#[inline(never)]
pub(super) fn multiply(mma: &Mma, rows: &mut [Row]) {
    let results = match mma.kind {
        MmaKind::F16 => floats(mma, rows, |bits| f16::from_bits(bits).to_f32()),
        MmaKind::Bf16 => floats(mma, rows, |bits| bf16::from_bits(bits).to_f32()),
        MmaKind::Int8 { a_signed, b_signed, saturates } => {
            // Sums of 32 products of bytes are below 2²⁴, and so are exact in f32.
            let sums = add_product(mma, rows, [[0.0; 8]; 16], bytes(a_signed), bytes(b_signed));
            fragments(&sums, |index, lane, sum| {
                let earlier = rows[mma.c[index]][lane] as i32;
                (if saturates { earlier.saturating_add(sum as i32) } else { earlier.wrapping_add(sum as i32) }) as u32
            })
        }
    };
    mma.d.into_iter().zip(results).for_each(|(out, result)| rows[out] = result);
}

fn bytes(is_signed: bool) -> impl Fn(u32) -> [f32; 4] {
    let offset = if is_signed { 128 } else { 0 };
    move |word| word.to_le_bytes().map(|byte| f32::from(byte ^ offset) - f32::from(offset))
}

fn floats(mma: &Mma, rows: &[Row], widen: impl Fn(u16) -> f32) -> [Row; 4] {
    let pair = |word: u32| [widen(word as u16), widen((word >> 16) as u16)];
    let earlier = |m: usize, n: usize| f32::from_bits(rows[mma.c[m / 8 * 2 + n % 2]][m % 8 * 4 + n / 2] as u32);
    let sums = add_product(mma, rows, array::from_fn(|m| array::from_fn(|n| earlier(m, n))), pair, pair);
    fragments(&sums, |_, _, sum| sum.to_bits())
}

/// Along k, a row or column is eight registers: one from each lane of its group, then a second from each.
#[inline(always)]
fn add_product<const PER_WORD: usize>(
    mma: &Mma,
    rows: &[Row],
    mut sums: Sums,
    unpack_a: impl Fn(u32) -> [f32; PER_WORD],
    unpack_b: impl Fn(u32) -> [f32; PER_WORD],
) -> Sums {
    let a = mma.a.map(|register| rows[register].map(|word| unpack_a(word as u32)));
    let mut b = [[[0.0; 8]; PER_WORD]; 8];
    for (index, register) in mma.b.into_iter().enumerate() {
        for (lane, &word) in rows[register].iter().enumerate() {
            for (by_column, value) in b[index * 4 + lane % 4].iter_mut().zip(unpack_b(word as u32)) {
                by_column[lane / 4] = value;
            }
        }
    }
    // Eight rows at a time, whose sums stay in the processor's registers.
    for (half, sums) in sums.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let mut running = *sums;
        for (word, b) in b.iter().enumerate() {
            let a = &a[word / 4 * 2 + half];
            for (place, b) in b.iter().enumerate() {
                for (group, sums) in running.iter_mut().enumerate() {
                    let a = a[group * 4 + word % 4][place];
                    *sums = array::from_fn(|n| sums[n] + a * b[n]);
                }
            }
        }
        *sums = running;
    }
    sums
}

/// The four registers of D, from `word(register, lane, sum)`.
#[inline(always)]
fn fragments(sums: &Sums, word: impl Fn(usize, usize, f32) -> u32) -> [Row; 4] {
    array::from_fn(|index| {
        array::from_fn(|lane| word(index, lane, sums[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2]).into())
    })
}
