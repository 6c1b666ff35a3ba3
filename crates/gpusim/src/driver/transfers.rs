//! Allocations and copies.

use memmap2::MmapMut;

use super::{Driver, Handle};
use crate::queue::Action;
use crate::{Code, Failure, Result};

impl Driver {
    pub fn free_bytes(&self) -> usize {
        self.executor.machine.memory.free_bytes
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        self.forbid_capture()?;
        self.allocations += 1;
        if self.settings.failure == Some(Failure::Allocation(self.allocations)) {
            return Err(Code::OutOfMemory.because("an injected failure"));
        }
        self.executor.machine.memory.allocate(bytes)
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        self.synchronize()?;
        self.executor.machine.memory.free(address)
    }

    pub fn allocate_pinned(&mut self, bytes: usize) -> Result<*mut u8> {
        self.forbid_capture()?;
        let mut map = MmapMut::map_anon(bytes).map_err(|cause| Code::OutOfMemory.because(cause.to_string()))?;
        let start = map.as_mut_ptr();
        self.pinned.push(start as usize..start as usize + bytes);
        self.pinned_maps.push(map);
        Ok(start)
    }

    pub(crate) fn free_pinned(&mut self, start: usize) -> Result<()> {
        self.synchronize()?;
        let index = self.pinned.iter().position(|range| range.start == start);
        self.pinned.swap_remove(index.ok_or_else(|| Code::InvalidValue.because("no pinned allocation starts there"))?);
        Ok(())
    }

    pub fn upload(&mut self, to: u64, bytes: &[u8], stream: Handle) -> Result<()> {
        self.check_range(to, bytes.len())?;
        if self.is_pinned(bytes) {
            return self.enqueue(stream, Action::Upload { to, pinned: bytes.as_ptr() as usize, bytes: bytes.len() });
        }
        self.forbid_capture()?;
        self.enqueue(stream, Action::Write { to, bytes: bytes.into() })
    }

    /// A copy to memory that is not pinned waits for its stream, as a card's does.
    pub fn download(&mut self, out: &mut [u8], from: u64, stream: Handle) -> Result<()> {
        self.check_range(from, out.len())?;
        if self.is_pinned(out) {
            return self
                .enqueue(stream, Action::Download { pinned: out.as_mut_ptr() as usize, from, bytes: out.len() });
        }
        self.synchronize_stream(stream)?;
        self.executor.machine.memory.read(from, out)
    }

    pub(crate) fn fill(&mut self, to: u64, bytes: usize, value: u8, stream: Handle) -> Result<()> {
        self.check_range(to, bytes)?;
        self.enqueue(stream, Action::Fill { to, bytes, value })
    }

    fn is_pinned(&self, bytes: &[u8]) -> bool {
        let start = bytes.as_ptr() as usize;
        self.pinned.iter().any(|range| range.start <= start && start + bytes.len() <= range.end)
    }

    fn check_range(&mut self, address: u64, bytes: usize) -> Result<()> {
        let stored = self.executor.machine.memory.stored(address, bytes);
        stored.map(drop).map_err(|error| Code::InvalidValue.because(error.message))
    }
}
