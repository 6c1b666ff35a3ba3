//! A block's shared memory, which remembers who last touched each byte and so finds races.

use std::ops::Range;

use crate::ptx::{SHARED_START, WARP};
use crate::{Code, Result};

/// Who made an access. Threads have their own numbers, and groups of them come after.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Party(u64);

impl Party {
    const BITS: u32 = 11;
    const FIRST_WARP: u64 = 1024;
    const SEVERAL_WARPS: Self = Self(2046);
    /// Atomics do not race with each other.
    pub const ATOMICS: Self = Self(2047);

    pub fn thread(thread: usize) -> Self {
        Self(thread as u64)
    }

    pub fn warp(warp: usize) -> Self {
        Self(Self::FIRST_WARP + warp as u64)
    }

    fn of(stamp: u64) -> Self {
        Self(stamp % (1 << Self::BITS))
    }

    fn own_warp(self) -> Option<usize> {
        match self.0.checked_sub(Self::FIRST_WARP) {
            None => Some(self.0 as usize / WARP),
            Some(warp) => (warp < 32).then_some(warp as usize),
        }
    }

    fn describe(self) -> String {
        match self.own_warp() {
            _ if self.0 < Self::FIRST_WARP => format!("thread {}", self.0),
            Some(warp) => format!("warp {warp}"),
            None => "other threads".into(),
        }
    }
}

/// The stamp of a byte that a cp.async has yet to fill.
const IN_FLIGHT: u64 = u64::MAX;

/// A stamp is a time, with a [`Party`] in its low bits. Time moves on at each barrier.
#[derive(Default)]
pub(super) struct Shared {
    bytes: Vec<u8>,
    written: Vec<u64>,
    read: Vec<u64>,
    copies_in_flight: usize,
    now: u64,
    block_synchronized: u64,
    warp_synchronized: [u64; 32],
}

impl Shared {
    pub fn begin_block(&mut self, size: usize) {
        self.bytes.clear();
        self.bytes.resize(size, 0xff);
        if std::mem::take(&mut self.copies_in_flight) > 0 {
            self.written.clear();
        }
        for stamps in [&mut self.written, &mut self.read] {
            stamps.resize(size.max(stamps.len()), 0);
        }
        self.synchronize_block();
    }

    pub fn synchronize_block(&mut self) {
        self.now += 1 << Party::BITS;
        self.block_synchronized = self.now;
    }

    pub fn synchronize_warp(&mut self, warp: usize) {
        self.now += 1 << Party::BITS;
        self.warp_synchronized[warp] = self.now;
    }

    #[inline]
    pub fn read(&mut self, address: u64, out: &mut [u8], reader: Party) -> Result<()> {
        let range = self.locate(address, out.len())?;
        self.check(&self.written, range.clone(), reader, "reads", "wrote")?;
        out.copy_from_slice(&self.bytes[range.clone()]);
        let run = run_length(&self.read[range.clone()]);
        for start in range.step_by(run) {
            let earlier = self.read[start];
            let readers = match reader.own_warp() {
                _ if self.is_ordered(earlier, reader) => reader,
                Some(warp) if Party::of(earlier).own_warp() == Some(warp) => Party::warp(warp),
                _ => Party::SEVERAL_WARPS,
            };
            self.read[start..][..run].fill(self.now | readers.0);
        }
        Ok(())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8], writer: Party) -> Result<()> {
        let range = self.locate(address, bytes.len())?;
        // Threads may all store the same value, as compilers have them do.
        if self.bytes[range.clone()] != *bytes || self.written[range.clone()].contains(&IN_FLIGHT) {
            self.check(&self.written, range.clone(), writer, "writes", "wrote")?;
        }
        self.check(&self.read, range.clone(), writer, "writes", "read")?;
        self.put(range, bytes, writer);
        Ok(())
    }

    /// The copy could land at once, so it races as a write does.
    #[inline]
    pub fn begin_copy(&mut self, address: u64, bytes: usize, writer: Party) -> Result<()> {
        let range = self.locate(address, bytes)?;
        self.check(&self.written, range.clone(), writer, "copies to", "wrote")?;
        self.check(&self.read, range.clone(), writer, "copies to", "read")?;
        self.written[range].fill(IN_FLIGHT);
        self.copies_in_flight += 1;
        Ok(())
    }

    #[inline]
    pub fn finish_copy(&mut self, address: u64, bytes: &[u8], writer: Party) {
        let start = address as usize - SHARED_START;
        self.put(start..start + bytes.len(), bytes, writer);
        self.copies_in_flight -= 1;
    }

    #[inline]
    fn put(&mut self, range: Range<usize>, bytes: &[u8], writer: Party) {
        self.bytes[range.clone()].copy_from_slice(bytes);
        self.written[range].fill(self.now | writer.0);
    }

    #[inline]
    fn locate(&self, address: u64, bytes: usize) -> Result<Range<usize>> {
        let (start, size) = (address as i64 - SHARED_START as i64, self.bytes.len());
        if start < 0 || start as usize + bytes > size {
            let message = format!("out of bounds: {bytes} bytes at {start}, in {size} of shared memory");
            return Err(Code::IllegalAddress.because(message));
        }
        Ok(start as usize..start as usize + bytes)
    }

    #[inline]
    fn is_ordered(&self, stamp: u64, party: Party) -> bool {
        let earlier = Party::of(stamp);
        let warp_met = |warp: usize| earlier.own_warp() == Some(warp) && stamp < self.warp_synchronized[warp];
        stamp < self.block_synchronized
            || stamp != IN_FLIGHT && (earlier == party || party.own_warp().is_some_and(warp_met))
    }

    #[inline]
    fn check(&self, stamps: &[u64], range: Range<usize>, party: Party, does: &str, did: &str) -> Result<()> {
        let (start, stamps) = (range.start, &stamps[range]);
        let mut distinct = stamps.iter().step_by(run_length(stamps));
        let Some(&stamp) = distinct.find(|&&stamp| !self.is_ordered(stamp, party)) else { return Ok(()) };
        Err(Code::LaunchFailed.because(match stamp {
            IN_FLIGHT => format!("{does} shared memory at {start}, the target of a cp.async, before its wait"),
            _ => {
                let other = Party::of(stamp).describe();
                format!("race: {does} shared memory at {start}, which {other} {did} with no barrier between")
            }
        }))
    }
}

/// An access's bytes nearly always have one history, which then needs judging only once.
#[inline]
fn run_length(stamps: &[u64]) -> usize {
    if stamps.iter().fold(0, |differences, stamp| differences | (stamp ^ stamps[0])) == 0 { stamps.len() } else { 1 }
}
