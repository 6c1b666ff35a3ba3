//! `mma.m16n8k16` and `mma.m16n8k32`. A group of four lanes holds rows g and g + 8 of A and C, and column g of B.

use half::{bf16, f16};

use crate::ptx::{Mma, MmaKind, Row};

pub(super) fn multiply(mma: &Mma, rows: &mut [Row]) {
    match mma.kind {
        MmaKind::F16 => floats(mma, rows, |bits| f16::from_bits(bits).to_f32()),
        MmaKind::Bf16 => floats(mma, rows, |bits| bf16::from_bits(bits).to_f32()),
        MmaKind::Int8 { a_signed, b_signed, saturates } => {
            let widened = |signed: bool| {
                move |word: u32| {
                    word.to_le_bytes().map(|byte| if signed { (byte as i8).into() } else { i16::from(byte) })
                }
            };
            accumulate(mma, rows, widened(a_signed), widened(b_signed), |a, b, c| {
                let sum: i32 = a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
                (if saturates { sum.saturating_add(c as i32) } else { sum.wrapping_add(c as i32) }) as u32
            });
        }
    }
}

fn floats(mma: &Mma, rows: &mut [Row], widen: impl Fn(u16) -> f32) {
    let pair = |word: u32| [widen(word as u16), widen((word >> 16) as u16)];
    accumulate(mma, rows, pair, pair, |a, b, c| {
        a.iter().zip(b).fold(f32::from_bits(c), |sum, (a, b)| sum + a * b).to_bits()
    });
}

/// Along k, a row or column is eight registers: one from each lane of its group, then a second from each.
#[inline(always)]
fn accumulate<T: Copy + Default, const PER_WORD: usize>(
    mma: &Mma,
    rows: &mut [Row],
    unpack_a: impl Fn(u32) -> [T; PER_WORD],
    unpack_b: impl Fn(u32) -> [T; PER_WORD],
    dot_plus: impl Fn(&[T], &[T], u32) -> u32,
) {
    let empty = [[T::default(); PER_WORD]; 8];
    let (mut a, mut b, mut sums) = ([empty; 16], [empty; 8], mma.c.map(|register| rows[register]));
    for (index, register) in mma.a.into_iter().enumerate() {
        for (lane, &word) in rows[register].iter().enumerate() {
            a[lane / 4 + index % 2 * 8][lane % 4 + index / 2 * 4] = unpack_a(word as u32);
        }
    }
    for (index, register) in mma.b.into_iter().enumerate() {
        for (lane, &word) in rows[register].iter().enumerate() {
            b[lane / 4][lane % 4 + index * 4] = unpack_b(word as u32);
        }
    }
    for (index, sums) in sums.iter_mut().enumerate() {
        for (lane, sum) in sums.iter_mut().enumerate() {
            let (m, n) = (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2);
            *sum = dot_plus(a[m].as_flattened(), b[n].as_flattened(), *sum as u32).into();
        }
    }
    mma.d.into_iter().zip(sums).for_each(|(out, sums)| rows[out] = sums);
}
