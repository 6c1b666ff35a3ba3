//! Global memory. Allocations lie a terabyte apart and are never reused, so a stray address hits nothing.

use memmap2::{MmapMut, MmapOptions};

use crate::{Code, Result};

const OFFSET_BITS: u32 = 40;

/// Bytes are stored inverted. An untouched page then costs the host nothing and reads as 0xff: NaN, or -1.
pub(crate) struct Memory {
    allocations: Vec<Option<MmapMut>>,
    /// One for each allocation.
    writers: Vec<Writers>,
    pub free_bytes: usize,
    /// Whether a launch's vector stores each get a wrong bit. Narrower ones hold counters, which must stay right.
    pub corrupts_stores: bool,
}

/// The numbers of the launches that wrote to an allocation. Launches count from 1.
#[derive(Clone, Default)]
struct Writers {
    last: u64,
    before_last: u64,
}

impl Memory {
    pub fn new(free_bytes: usize) -> Self {
        Self { allocations: vec![None], writers: vec![Writers::default()], free_bytes, corrupts_stores: false }
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return Err(Code::InvalidValue.because("an allocation cannot be empty"));
        }
        let exhausted = || Code::OutOfMemory.because(format!("{bytes} bytes asked for, {} free", self.free_bytes));
        let left = self.free_bytes.checked_sub(bytes).ok_or_else(exhausted)?;
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().map_err(|_| exhausted())?;
        self.free_bytes = left;
        self.allocations.push(Some(map));
        self.writers.push(Writers::default());
        Ok((self.allocations.len() as u64 - 1) << OFFSET_BITS)
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        let (index, offset) = split(address);
        let map = self.allocations.get_mut(index).filter(|_| offset == 0).and_then(Option::take);
        self.free_bytes += map.ok_or_else(|| Code::InvalidValue.because("no allocation starts there"))?.len();
        Ok(())
    }

    #[inline(always)]
    pub fn read(&mut self, address: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(self.stored(address, out.len())?);
        out.iter_mut().for_each(|byte| *byte = !*byte);
        Ok(())
    }

    #[inline(always)]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.stored(address, bytes.len())?.iter_mut().zip(bytes).for_each(|(stored, byte)| *stored = !byte);
        Ok(())
    }

    #[inline(always)]
    pub fn write_in_launch(&mut self, address: u64, bytes: &[u8], launch: u64) -> Result<()> {
        self.write(address, bytes)?;
        if self.corrupts_stores && bytes.len() >= 8 {
            self.stored(address, bytes.len())?[2] ^= 0x10;
        }
        let writers = &mut self.writers[split(address).0];
        if writers.last != launch {
            *writers = Writers { last: launch, before_last: writers.last };
        }
        Ok(())
    }

    pub fn last_writer_before(&self, address: u64, launch: u64) -> u64 {
        let Some(writers) = self.writers.get(split(address).0) else { return 0 };
        if writers.last == launch { writers.before_last } else { writers.last }
    }

    pub fn fill(&mut self, address: u64, bytes: usize, value: u8) -> Result<()> {
        self.stored(address, bytes).map(|stored| stored.fill(!value))
    }

    #[inline(always)]
    pub fn stored(&mut self, address: u64, bytes: usize) -> Result<&mut [u8]> {
        let (index, offset) = split(address);
        let Some(Some(map)) = self.allocations.get_mut(index) else {
            return Err(Code::IllegalAddress.because(format!("out of bounds: {address:#x} is in no allocation")));
        };
        let size = map.len();
        map.get_mut(offset..offset.saturating_add(bytes)).ok_or_else(|| {
            Code::IllegalAddress
                .because(format!("out of bounds: {bytes} bytes at {offset}, in an allocation of {size}"))
        })
    }
}

fn split(address: u64) -> (usize, usize) {
    ((address >> OFFSET_BITS) as usize, (address % (1 << OFFSET_BITS)) as usize)
}
