//! The instructions that touch memory.

use std::array;
use std::collections::VecDeque;

use super::Context;
use super::order::Party;
use super::warp::{Outcome, Warp};
use crate::counters::{Counters, Traffic};
use crate::ptx::{Access, Address, Register, Row, Space, Update, WARP, lanes};
use crate::{Code, Result};

/// A thread's cp.async copies. Each lands at the wait that covers it, and no sooner.
#[derive(Default)]
pub(super) struct Copies {
    pending: VecDeque<PendingCopy>,
    committed_groups: u64,
}

struct PendingCopy {
    group: u64,
    to: u64,
    data: [u8; 16],
    bytes: usize,
}

impl Copies {
    pub fn clear(&mut self) {
        self.pending.clear();
    }

    pub fn commit(&mut self) {
        self.committed_groups += 1;
    }
}

/// Evaluates `$body` with `$length` as a constant if it is a usual one, so that the loops over its bytes are unrolled.
macro_rules! by_length {
    ($bytes:expr, |$length:ident| $body:expr) => {
        by_length!($bytes, |$length| $body; 16, 8, 4)
    };
    ($bytes:expr, |$length:ident| $body:expr; $($usual:literal),*) => {
        match $bytes {
            $($usual => {
                let $length: usize = $usual;
                $body
            })*
            $length => $body,
        }
    };
}

impl Context<'_> {
    #[inline(always)]
    pub fn read(&mut self, space: Space, address: u64, out: &mut [u8], reader: Party) -> Result<()> {
        check_alignment(address, out.len())?;
        match space {
            Space::Global => self.memory.read(address, out),
            Space::Shared => self.shared.read(address, out, reader),
            Space::Parameter => {
                let bytes = self.parameters.get(address as usize..).and_then(|rest| rest.get(..out.len()));
                out.copy_from_slice(
                    bytes.ok_or_else(|| Code::IllegalAddress.because("out of bounds of the parameters"))?,
                );
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn write(&mut self, space: Space, address: u64, bytes: &[u8], writer: Party) -> Result<()> {
        check_alignment(address, bytes.len())?;
        match space {
            Space::Global => self.memory.write_in_launch(address, bytes, self.launch),
            Space::Shared => self.shared.write(address, bytes, writer),
            Space::Parameter => Err(Code::IllegalAddress.because("parameters cannot be written")),
        }
    }

    fn count(
        &mut self,
        space: Space,
        addresses: &Row,
        mask: u32,
        bytes: usize,
        kind: fn(&mut Counters) -> &mut Traffic,
    ) {
        match (&mut self.counters, space) {
            (Some(counters), Space::Global) => kind(counters).add(addresses, mask, bytes),
            (Some(counters), Space::Shared) => counters.add_shared(addresses, mask, bytes),
            _ => {}
        }
    }
}

#[inline]
pub(super) fn check_alignment(address: u64, bytes: usize) -> Result<()> {
    if address & (bytes as u64 - 1) == 0 {
        return Ok(());
    }
    Err(Code::MisalignedAddress.because(format!("misaligned: {bytes} bytes at {address:#x}")))
}

pub(super) fn check_bulk(address: u64, bytes: usize) -> Result<()> {
    if address.is_multiple_of(16) && bytes.is_multiple_of(16) {
        return Ok(());
    }
    Err(Code::MisalignedAddress.because(format!("misaligned: {bytes} bytes in bulk at {address:#x}, not in sixteens")))
}

fn address_mask(space: Space) -> u64 {
    if space == Space::Global { u64::MAX } else { u32::MAX.into() }
}

impl Warp {
    pub fn addresses(&self, space: Space, address: Address) -> Row {
        self.rows[address.base].map(|base| base.wrapping_add(address.offset) & address_mask(space))
    }

    pub fn address(&self, space: Space, address: Address, lane: usize) -> u64 {
        self.rows[address.base][lane].wrapping_add(address.offset) & address_mask(space)
    }

    pub fn party(&self, lane: usize) -> Party {
        Party::thread(self.thread(lane))
    }

    #[inline(never)]
    pub fn load(&mut self, access: &Access, mask: u32, context: &mut Context) -> Outcome {
        let (addresses, bytes) = (self.addresses(access.space, access.address), access.bytes());
        self.check_early_reads(access.space, &addresses, mask, context)?;
        context.count(access.space, &addresses, mask, bytes, |counters| &mut counters.global_loads);
        if access.space == Space::Shared {
            self.stragglers.add(mask, &mut context.shared.order);
        }
        let (bits, spare) = (8 * access.element_bytes, 64 - 8 * access.element_bytes);
        for lane in lanes(mask) {
            let mut data = [0; 16];
            by_length!(bytes, |length| context.read(
                access.space,
                addresses[lane],
                &mut data[..length],
                self.party(lane)
            ))
            .map_err(|e| (lane, e))?;
            for (index, &register) in access.registers.iter().enumerate() {
                let word = u64::from_le_bytes(data.as_chunks().0[index * bits / 64]);
                let high = word >> (index * bits % 64) << spare;
                self.rows[register][lane] =
                    if access.is_signed { (high as i64 >> spare) as u64 } else { high >> spare };
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub fn store(&mut self, access: &Access, mask: u32, context: &mut Context) -> Outcome {
        let (addresses, bytes) = (self.addresses(access.space, access.address), access.bytes());
        self.check_early_write(access.space, mask, context)?;
        context.count(access.space, &addresses, mask, bytes, |counters| &mut counters.global_stores);
        if access.space == Space::Shared {
            self.stragglers.add(mask, &mut context.shared.order);
        }
        for lane in lanes(mask) {
            // Each element overwrites the unused high bytes of the one before.
            let mut data = [0; 24];
            for (index, &register) in access.registers.iter().enumerate() {
                data[index * access.element_bytes..][..8].copy_from_slice(&self.rows[register][lane].to_le_bytes());
            }
            by_length!(bytes, |length| context.write(access.space, addresses[lane], &data[..length], self.party(lane)))
                .map_err(|e| (lane, e))?;
        }
        Ok(())
    }

    pub fn atomic(
        &mut self,
        access: &Access,
        update: Update,
        outs: &[Register],
        mask: u32,
        context: &mut Context,
    ) -> Outcome {
        let addresses = self.addresses(access.space, access.address);
        let width = access.element_bytes;
        self.check_early_write(access.space, mask, context)?;
        context.count(access.space, &addresses, mask, access.bytes(), |counters| &mut counters.global_atomics);
        for lane in lanes(mask) {
            check_alignment(addresses[lane], access.bytes()).map_err(|e| (lane, e))?;
            for (index, &operand) in access.registers.iter().enumerate() {
                let address = addresses[lane] + (index * width) as u64;
                let mut old = [0; 8];
                context.read(access.space, address, &mut old[..width], Party::ATOMICS).map_err(|e| (lane, e))?;
                let old = u64::from_le_bytes(old);
                let new = update(old, self.rows[operand][lane]).to_le_bytes();
                context.write(access.space, address, &new[..width], Party::ATOMICS).map_err(|e| (lane, e))?;
                if let Some(&out) = outs.get(index) {
                    self.rows[out][lane] = old;
                }
            }
        }
        Ok(())
    }

    /// A card ignores a stray prefetch, but it is a mistake all the same.
    pub fn prefetch(&self, address: Address, bytes: Option<Register>, mask: u32, context: &mut Context) -> Outcome {
        let addresses = self.addresses(Space::Global, address);
        let Some(bytes) = bytes else {
            for lane in lanes(mask) {
                context.memory.stored(addresses[lane], 1).map_err(|e| (lane, e))?;
            }
            if let Some(counters) = &mut context.counters {
                counters.global_prefetches.add_sectors(&addresses, mask);
            }
            return Ok(());
        };
        for lane in lanes(mask) {
            let bytes = self.rows[bytes][lane] as u32 as usize;
            check_bulk(addresses[lane], bytes).map_err(|e| (lane, e))?;
            context.memory.stored(addresses[lane], bytes).map_err(|e| (lane, e))?;
            if let Some(counters) = &mut context.counters {
                counters.global_prefetches.add_range(addresses[lane], bytes);
            }
        }
        Ok(())
    }

    /// What is not present is filled with zeros, and not read.
    #[inline(never)]
    pub fn copy_async(
        &mut self,
        to: Address,
        from: Address,
        bytes: usize,
        present_bytes: Register,
        mask: u32,
        context: &mut Context,
    ) -> Outcome {
        let (targets, sources) = (self.addresses(Space::Shared, to), self.addresses(Space::Global, from));
        let mut readers = 0;
        for lane in lanes(mask) {
            let (mut data, present) = ([0; 16], self.rows[present_bytes][lane] as u32 as usize);
            let mut begin = || {
                check_alignment(targets[lane], bytes)?;
                if present > bytes {
                    return Err(Code::LaunchFailed.because(format!("reads {present} bytes for a copy of {bytes}")));
                } else if present > 0 {
                    check_alignment(sources[lane], bytes)?;
                    by_length!(present, |length| context.memory.read(sources[lane], &mut data[..length]))?;
                    readers |= 1 << lane;
                }
                by_length!(bytes, |length| context.shared.begin_copy(targets[lane], length, self.party(lane)))
            };
            begin().map_err(|e| (lane, e))?;
            let copies = &mut self.copies[lane];
            copies.pending.push_back(PendingCopy { group: copies.committed_groups, to: targets[lane], data, bytes });
        }
        self.check_early_reads(Space::Global, &sources, readers, context)?;
        context.count(Space::Global, &sources, readers, bytes, |counters| &mut counters.global_copies);
        context.count(Space::Shared, &targets, mask, bytes, |counters| &mut counters.global_copies);
        Ok(())
    }

    #[inline(never)]
    pub fn await_copies(&mut self, still_pending: u64, mask: u32, context: &mut Context) {
        self.stragglers.add(mask, &mut context.shared.order);
        for lane in lanes(mask) {
            let (party, Copies { pending, committed_groups }) = (self.party(lane), &mut self.copies[lane]);
            while let Some(copy) = pending.pop_front_if(|copy| copy.group + still_pending < *committed_groups) {
                by_length!(copy.bytes, |length| context.shared.finish_copy(copy.to, &copy.data[..length], party));
            }
        }
    }

    /// Lanes 8i to 8i + 7 point at the rows of matrix i. A lane gets two neighbours in a row, or in a column.
    #[inline(never)]
    pub fn load_matrices(
        &mut self,
        outs: &[Register],
        address: Address,
        transposed: bool,
        context: &mut Context,
    ) -> Outcome {
        let (addresses, pointers) = (self.addresses(Space::Shared, address), u32::MAX >> (WARP - 8 * outs.len()));
        context.count(Space::Shared, &addresses, pointers, 16, |counters| &mut counters.global_loads);
        let mut rows = [[0; 16]; WARP];
        for lane in lanes(pointers) {
            context
                .read(Space::Shared, addresses[lane], &mut rows[lane], Party::warp(self.index))
                .map_err(|e| (lane, e))?;
        }
        for (&out, matrix) in outs.iter().zip(rows.chunks(8)) {
            let element = |major: usize, minor: usize| {
                let (row, column) = if transposed { (minor, major) } else { (major, minor) };
                u64::from(u16::from_le_bytes([matrix[row][2 * column], matrix[row][2 * column + 1]]))
            };
            self.rows[out] =
                array::from_fn(|lane| element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16);
        }
        Ok(())
    }
}

impl Access {
    fn bytes(&self) -> usize {
        self.element_bytes * self.registers.len()
    }
}
