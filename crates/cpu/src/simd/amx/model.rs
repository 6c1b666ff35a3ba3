//! The tile instructions as Intel's manual defines them, in scalar code.

use std::array;
use std::cell::RefCell;

use super::{ROW_BYTES, ROWS};

type Lane = [u8; 4];
type Tile = [[Lane; ROW_BYTES / 4]; ROWS];

// A kernel must not count on zeros at the start.
thread_local!(static TILES: RefCell<[Tile; 8]> = const { RefCell::new([[[[0x55; 4]; 16]; ROWS]; 8]) });

pub fn tilezero(tile: usize) {
    TILES.with_borrow_mut(|tiles| tiles[tile] = Tile::default());
}

pub fn tileloadd(tile: usize, bytes: &[u8], stride: usize) {
    let row = |row: usize| bytemuck::pod_read_unaligned(&bytes[row * stride..][..ROW_BYTES]);
    TILES.with_borrow_mut(|tiles| tiles[tile] = array::from_fn(row));
}

pub fn tilestored(tile: usize, bytes: &mut [u8], stride: usize) {
    for (index, row) in TILES.with_borrow(|tiles| tiles[tile]).iter().enumerate() {
        bytes[index * stride..][..ROW_BYTES].copy_from_slice(row.as_flattened());
    }
}

pub fn tdpbsud(c: usize, a: usize, b: usize) {
    dot_bytes([c, a, b], i32::from);
}

pub fn tdpbssd(c: usize, a: usize, b: usize) {
    dot_bytes([c, a, b], |byte| byte.cast_signed().into());
}

/// Even and odd products have sums of their own. The processor also flushes subnormals to zero.
pub fn tdpbf16ps(c: usize, a: usize, b: usize) {
    dot([c, a, b], |sum, lanes| {
        let float = |lane: Lane, at: usize| f32::from_le_bytes([0, 0, lane[at], lane[at + 1]]);
        let [even, odd] = [0, 2].map(|at| lanes.iter().fold(0.0, |sum, &[a, b]| sum + float(a, at) * float(b, at)));
        (f32::from_le_bytes(sum) + (even + odd)).to_le_bytes()
    });
}

fn dot_bytes(tiles: [usize; 3], widen_b: impl Fn(u8) -> i32) {
    dot(tiles, |sum, lanes| {
        let bytes = lanes.into_iter().flat_map(|[a, b]| a.into_iter().zip(b));
        let products = bytes.map(|(a, b)| i32::from(a.cast_signed()) * widen_b(b));
        products.fold(i32::from_le_bytes(sum), i32::wrapping_add).to_le_bytes()
    });
}

/// `add` takes a lane of C, and the lanes of its row of A beside those of its column of B.
fn dot(numbers: [usize; 3], add: impl Fn(Lane, [[Lane; 2]; ROWS]) -> Lane) {
    TILES.with_borrow_mut(|tiles| {
        let [c, a, b] = tiles.get_disjoint_mut(numbers).expect("the three tiles must differ");
        for (sums, row) in c.iter_mut().zip(a) {
            for (column, sum) in sums.iter_mut().enumerate() {
                *sum = add(*sum, array::from_fn(|depth| [row[depth], b[depth][column]]));
            }
        }
    });
}
