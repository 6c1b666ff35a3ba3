//! A block's shared memory, which remembers who last touched each byte and so finds races.

use std::ops::Range;
use std::slice;

use super::order::{BULK, IN_FLIGHT, Order, Party};
use crate::ptx::SHARED_START;
use crate::{Code, Error, Result};

/// The unit of swizzles, wgmma and bulk copies.
pub(super) const CHUNK: usize = 16;

#[derive(Default)]
pub(super) struct Shared {
    pub order: Order,
    bytes: Vec<u8>,
    written: Vec<u64>,
    read: Vec<u64>,
    /// With vector clocks, "several warps" is not enough to know.
    read_by_warp: ChunkStamps,
    multiplied_by_warp: ChunkStamps,
    copies_in_flight: usize,
}

/// A stamp for each chunk and warp.
#[derive(Default)]
struct ChunkStamps {
    stamps: Vec<u64>,
    warps: usize,
}

impl ChunkStamps {
    fn cover(&mut self, size: usize, warps: usize) {
        self.warps = warps;
        self.stamps.resize(self.stamps.len().max(size.div_ceil(CHUNK) * warps), 0);
    }

    #[inline(always)]
    fn at(&mut self, offset: usize) -> &mut [u64] {
        &mut self.stamps[offset / CHUNK * self.warps..][..self.warps]
    }
}

impl Shared {
    pub fn begin_block(&mut self, size: usize, warps: usize, uses_clocks: bool) {
        self.bytes.clear();
        self.bytes.resize(size, 0xff);
        if std::mem::take(&mut self.copies_in_flight) > 0 {
            self.written.clear();
        }
        for stamps in [&mut self.written, &mut self.read] {
            stamps.resize(size.max(stamps.len()), 0);
        }
        if uses_clocks {
            self.read_by_warp.cover(size, warps);
            self.multiplied_by_warp.cover(size, warps);
        }
        self.order.begin_block(warps, uses_clocks);
    }

    #[inline(always)]
    pub fn read(&mut self, address: u64, out: &mut [u8], reader: Party) -> Result<()> {
        let range = self.locate(address, out.len())?;
        self.check(&self.written, range.clone(), reader, "reads", "wrote")?;
        out.copy_from_slice(&self.bytes[range.clone()]);
        if self.order.uses_clocks
            && let Some(warp) = reader.own_warp()
        {
            let stamp = &mut self.read_by_warp.at(range.start)[warp];
            *stamp = add_reader(&self.order, *stamp, reader);
        }
        let stamps = &mut self.read[range];
        if are_alike(stamps) {
            stamps.fill(add_reader(&self.order, stamps[0], reader));
        } else {
            stamps.iter_mut().for_each(|stamp| *stamp = add_reader(&self.order, *stamp, reader));
        }
        Ok(())
    }

    /// A wgmma's read, which lasts until the warp waits for it.
    #[inline(always)]
    pub fn read_operand(&mut self, address: u64, warp: usize) -> Result<&[u8]> {
        let range = self.locate(address, CHUNK)?;
        let reader = Party::warp(warp);
        let stamps = &self.written[range.clone()];
        for &stamp in histories(stamps) {
            if !self.order.is_ordered(stamp, reader) {
                return Err(race(stamp, range.start, "reads", "wrote"));
            }
            if !self.order.is_fenced(stamp, warp) {
                let writer = Party::of(stamp).describe();
                return Err(Code::LaunchFailed.because(format!(
                    "reads shared memory at {}, which {writer} wrote with no fence.proxy.async between",
                    range.start
                )));
            }
        }
        self.multiplied_by_warp.at(range.start)[warp] = self.order.stamp(reader);
        Ok(&self.bytes[range])
    }

    /// For an mbarrier, whose operations race with its initialization and not with each other.
    pub fn check_visible(&self, address: u64, bytes: usize, party: Party) -> Result<()> {
        self.check(&self.written, self.locate(address, bytes)?, party, "uses", "wrote")
    }

    #[inline(always)]
    pub fn write(&mut self, address: u64, bytes: &[u8], writer: Party) -> Result<()> {
        let range = self.locate(address, bytes.len())?;
        // Threads may all store the same value, as compilers have them do.
        if self.bytes[range.clone()] != *bytes || self.written[range.clone()].iter().any(|&stamp| stamp >= BULK) {
            self.check(&self.written, range.clone(), writer, "writes", "wrote")?;
        }
        self.check_readers(range.clone(), writer, "writes")?;
        self.put(range, bytes, self.order.stamp(writer));
        Ok(())
    }

    /// The copy could land at once, so it races as a write does.
    #[inline(always)]
    pub fn begin_copy(&mut self, address: u64, bytes: usize, writer: Party) -> Result<()> {
        let range = self.locate(address, bytes)?;
        self.check(&self.written, range.clone(), writer, "copies to", "wrote")?;
        self.check_readers(range.clone(), writer, "copies to")?;
        self.written[range].fill(IN_FLIGHT);
        self.copies_in_flight += 1;
        Ok(())
    }

    #[inline(always)]
    pub fn finish_copy(&mut self, address: u64, bytes: &[u8], writer: Party) {
        let start = address as usize - SHARED_START;
        self.put(start..start + bytes.len(), bytes, self.order.stamp(writer));
        self.copies_in_flight -= 1;
    }

    /// A bulk copy lands at once. Its stamp keeps out whoever has not waited for it.
    #[inline(always)]
    pub fn copy_chunk(&mut self, address: u64, chunk: &[u8; CHUNK], issuer: Party, stamp: u64) -> Result<()> {
        let range = self.locate(address, CHUNK)?;
        self.check(&self.written, range.clone(), issuer, "copies to", "wrote")?;
        self.check_readers(range.clone(), issuer, "copies to")?;
        self.put(range, chunk, stamp);
        Ok(())
    }

    #[inline(always)]
    fn put(&mut self, range: Range<usize>, bytes: &[u8], stamp: u64) {
        self.bytes[range.clone()].copy_from_slice(bytes);
        self.written[range].fill(stamp);
    }

    #[inline(always)]
    fn locate(&self, address: u64, bytes: usize) -> Result<Range<usize>> {
        let start = address as i64 - SHARED_START as i64;
        if start < 0 || start as usize + bytes > self.bytes.len() {
            return Err(out_of_bounds(start, bytes, self.bytes.len()));
        }
        Ok(start as usize..start as usize + bytes)
    }

    #[inline(always)]
    fn check(&self, stamps: &[u64], range: Range<usize>, party: Party, does: &str, did: &str) -> Result<()> {
        let start = range.start;
        let unordered = histories(&stamps[range]).iter().find(|&&stamp| !self.order.is_ordered(stamp, party));
        unordered.map_or(Ok(()), |&stamp| Err(race(stamp, start, does, did)))
    }

    #[inline(always)]
    fn check_readers(&mut self, range: Range<usize>, writer: Party, does: &str) -> Result<()> {
        if self.order.uses_clocks {
            return self.check_readers_by_warp(range, writer, does);
        }
        self.check(&self.read, range, writer, does, "read")
    }

    fn check_readers_by_warp(&mut self, range: Range<usize>, writer: Party, does: &str) -> Result<()> {
        let start = range.start;
        if let Some(warp) = self.order.unretired(self.multiplied_by_warp.at(start), writer) {
            let message =
                format!("race: {does} shared memory at {start}, which a wgmma of warp {warp} may still be reading");
            return Err(Code::LaunchFailed.because(message));
        }
        let stamps = &mut self.read[range];
        for stamp in histories(stamps) {
            let is_several = Party::of(*stamp) == Party::SEVERAL_WARPS;
            let readers = if is_several { self.read_by_warp.at(start) } else { slice::from_ref(stamp) };
            if let Some(&reader) = readers.iter().find(|&&reader| !self.order.is_ordered(reader, writer)) {
                return Err(race(reader, start, does, "read"));
            }
        }
        // Whoever comes after this write comes after those reads too.
        stamps.fill(0);
        Ok(())
    }
}

/// The stamp that stands for a read, and for the `earlier` ones that do not happen before it.
#[inline(always)]
fn add_reader(order: &Order, earlier: u64, reader: Party) -> u64 {
    order.stamp(match reader.own_warp() {
        _ if order.is_ordered(earlier, reader) => reader,
        Some(warp) if Party::of(earlier).own_warp() == Some(warp) => Party::warp(warp),
        _ => Party::SEVERAL_WARPS,
    })
}

#[cold]
fn out_of_bounds(start: i64, bytes: usize, size: usize) -> Error {
    Code::IllegalAddress.because(format!("out of bounds: {bytes} bytes at {start}, in {size} of shared memory"))
}

#[cold]
fn race(stamp: u64, start: usize, does: &str, did: &str) -> Error {
    Code::LaunchFailed.because(match stamp {
        IN_FLIGHT => format!("{does} shared memory at {start}, the target of a cp.async, before its wait"),
        BULK.. => {
            format!("{does} shared memory at {start}, the target of a bulk copy, without waiting for its mbarrier")
        }
        _ => {
            let other = Party::of(stamp).describe();
            format!("race: {does} shared memory at {start}, which {other} {did} with no barrier between")
        }
    })
}

/// An access's bytes nearly always have one history, which then needs judging only once.
#[inline(always)]
fn histories(stamps: &[u64]) -> &[u64] {
    if are_alike(stamps) { &stamps[..1] } else { stamps }
}

#[inline(always)]
fn are_alike(stamps: &[u64]) -> bool {
    stamps.iter().fold(0, |differences, stamp| differences | (stamp ^ stamps[0])) == 0
}
