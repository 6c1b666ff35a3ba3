//! Attention's one matrix product, which is exact in 32-bit integers: queries by keys, or weights by values.

use std::ops::Range;

use super::amx::{FEWEST_QUERIES, from_digits};
use super::kv::{Pairs, SIDE, Square};
use crate::memory::prefetch;
use crate::simd::Simd;

pub(super) const MAX_QUERIES: usize = 16;
/// The most squares in a product: those of a key, or one from each of a span's blocks.
pub(super) const MAX_DEPTH: usize = 4;

/// A product's left side: for each square, 32 integers of each query.
pub(super) type Operand = [[Pairs; MAX_QUERIES]; MAX_DEPTH];
/// For each query, a sum for each column.
pub(super) type Sums = [[i32; SIDE]; MAX_QUERIES];

/// A product's right side.
#[derive(Clone, Copy)]
pub(super) struct Squares<'a> {
    pub depth: usize,
    /// Whether the squares hold [digits](super::amx), in place of 16-bit integers.
    pub are_digits: bool,
    pub squares: [&'a Square; MAX_DEPTH],
    /// Fetched meanwhile.
    pub next: [&'a Square; MAX_DEPTH],
}

/// As many queries as leave registers for two vectors of sums each.
pub(super) const fn most_queries(lanes: usize) -> usize {
    lanes * 3 / 4
}

#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, left: &Operand, queries: Range<usize>, right: &Squares, sums: &mut Sums) {
    macro_rules! with_query_count {
        ($($count:literal)*) => {
            match queries.len() {
                $($count if const { $count < FEWEST_QUERIES } && right.are_digits => {
                    simd.enter(#[inline(always)] || multiply_exactly::<S, $count>(simd, left, queries.start, right, true, sums))
                })*
                $($count if const { $count <= most_queries(S::LANES) } => {
                    simd.enter(#[inline(always)] || multiply_exactly::<S, $count>(simd, left, queries.start, right, false, sums))
                })*
                _ => unreachable!("more queries than registers"),
            }
        };
    }
    with_query_count!(1 2 3 4 5 6 7 8 9 10 11 12)
}

#[inline(always)]
fn multiply_exactly<S: Simd, const N: usize>(
    simd: S,
    left: &Operand,
    first: usize,
    right: &Squares,
    are_digits: bool,
    out: &mut Sums,
) {
    for column in (0..SIDE).step_by(2 * S::LANES) {
        let mut sums = [[simd.splat_i32(0); 2]; N];
        for ((lines, square), next) in left.iter().zip(right.squares).zip(right.next).take(right.depth) {
            let lines = &lines[first..][..N];
            for (index, row) in square.iter().enumerate() {
                prefetch(&next[index][column..][..2 * S::LANES], 0);
                let columns = [simd.load_int(&row[column..]), simd.load_int(&row[column + S::LANES..])];
                let columns =
                    if are_digits { [from_digits(simd, columns[0]), from_digits(simd, columns[1])] } else { columns };
                for (sums, line) in sums.iter_mut().zip(lines) {
                    let pair = simd.splat_i32(line[index]);
                    *sums = [simd.dot_i16(sums[0], pair, columns[0]), simd.dot_i16(sums[1], pair, columns[1])];
                }
            }
        }
        let out = &mut out[first..][..N];
        for query in 0..N {
            simd.store_int(sums[query][0], &mut out[query][column..]);
            simd.store_int(sums[query][1], &mut out[query][column + S::LANES..]);
        }
    }
}
