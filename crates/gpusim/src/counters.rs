//! What a launch did. These are counts, and say nothing of time.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::ptx::{Kernel, Row, WARP, lanes};

const SECTOR_BYTES: u64 = 32;
const BANKS: usize = 32;

#[derive(Default, Serialize)]
pub(crate) struct Traffic {
    bytes: u64,
    /// Counted once for each warp's instruction that touches them.
    sectors: u64,
}

impl Traffic {
    pub fn add(&mut self, addresses: &Row, mask: u32, bytes: usize) {
        let mut sectors: Vec<u64> = lanes(mask).map(|lane| addresses[lane] / SECTOR_BYTES).collect();
        self.bytes += (sectors.len() * bytes) as u64;
        sectors.sort_unstable();
        sectors.dedup();
        self.sectors += sectors.len() as u64;
    }

    /// For accesses that have no width of their own.
    pub fn add_sectors(&mut self, addresses: &Row, mask: u32) {
        let before = self.sectors;
        self.add(addresses, mask, 0);
        self.bytes += (self.sectors - before) * SECTOR_BYTES;
    }

    pub fn add_range(&mut self, address: u64, bytes: usize) {
        self.bytes += bytes as u64;
        self.sectors += (address + bytes as u64).div_ceil(SECTOR_BYTES) - address / SECTOR_BYTES;
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Counters {
    pub global_loads: Traffic,
    pub global_stores: Traffic,
    pub global_atomics: Traffic,
    /// cp.async and TMA.
    pub global_copies: Traffic,
    pub global_prefetches: Traffic,
    /// Passes through shared memory beyond those that the accesses' widths need.
    bank_conflicts: u64,
    /// How often a warp ran each of the kernel's instructions.
    #[serde(skip)]
    pub executions: Vec<u64>,
}

impl Counters {
    pub fn new(kernel: &Kernel) -> Self {
        Self { executions: vec![0; kernel.code.len()], ..Self::default() }
    }

    /// A pass serves 128 bytes, so wide accesses go half or a quarter of a warp at a time.
    pub fn add_shared(&mut self, addresses: &Row, mask: u32, bytes: usize) {
        let pass_lanes = WARP / bytes.div_ceil(4);
        for pass in 0..WARP / pass_lanes {
            let in_pass = mask & u32::MAX >> (WARP - pass_lanes) << (pass * pass_lanes);
            let words = || lanes(in_pass).map(|lane| addresses[lane] as usize / 4);
            let banks = words().fold(0u32, |banks, word| banks | 1 << (word % BANKS));
            if banks.count_ones() == in_pass.count_ones() {
                continue;
            }
            let mut words = Vec::from_iter(words());
            words.sort_unstable();
            words.dedup();
            // Aligned accesses of one width collide in all their banks or in none, so first words are enough.
            let mut depths = [0u64; BANKS];
            words.iter().for_each(|word| depths[word % BANKS] += 1);
            self.bank_conflicts += depths.into_iter().fold(1, u64::max) - 1;
        }
    }

    pub fn instructions_by_class(&self, kernel: &Kernel) -> BTreeMap<&'static str, u64> {
        let mut classes = BTreeMap::new();
        for (instruction, count) in kernel.code.iter().zip(&self.executions) {
            *classes.entry(instruction.operation.class()).or_default() += count;
        }
        classes
    }
}
