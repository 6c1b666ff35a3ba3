//! Sends a step to the card in one copy, as the `Step` of `step.cuh`.

use bytemuck::{Pod, Zeroable, cast_slice};
use mkml_model::{Result, Step};

use crate::attention::Plan;
use crate::driver::{Address, Context, Memory, Pinned, Stream};

/// Several times what a full step of chat requests takes.
const INITIAL_BYTES: usize = 2 << 20;
const ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct List {
    /// From the list itself.
    offset: u32,
    count: u32,
}

pub(crate) struct PackedStep {
    staged: Pinned,
    memory: Memory,
}

impl PackedStep {
    pub fn new(context: Context) -> Result<Self> {
        Self::with_bytes(context, INITIAL_BYTES)
    }

    fn with_bytes(context: Context, bytes: usize) -> Result<Self> {
        Ok(Self { staged: Pinned::new(context, bytes)?, memory: Memory::new(context, bytes)? })
    }

    /// Changes when a step outgrows the buffer.
    pub fn address(&self) -> Address {
        self.memory.address
    }

    /// # Safety
    /// The stream must have finished with the last step.
    pub unsafe fn upload(&mut self, stream: &Stream, step: &Step, plan: &Plan) -> Result<()> {
        fn list<T: Pod>(items: &[T]) -> (&[u8], usize) {
            (cast_slice(items), items.len())
        }
        let Step { rows, blocks, outputs, draws, edits, .. } = step;
        let lists = [
            list(rows),
            list(blocks),
            list(outputs),
            list(draws),
            list(edits),
            list(&plan.stretches),
            list(&plan.partials),
        ];
        let mut end = (lists.len() * size_of::<List>()).next_multiple_of(ALIGNMENT);
        let total = end + lists.iter().map(|(bytes, _)| bytes.len().next_multiple_of(ALIGNMENT)).sum::<usize>();
        if total > self.memory.bytes {
            *self = Self::with_bytes(stream.context, total.next_power_of_two())?;
        }
        for (index, (bytes, count)) in lists.into_iter().enumerate() {
            self.staged.values()[index] =
                List { offset: (end - index * size_of::<List>()) as u32, count: count as u32 };
            self.staged.values()[end..][..bytes.len()].copy_from_slice(bytes);
            end += bytes.len().next_multiple_of(ALIGNMENT);
        }
        // SAFETY: the caller waits before the next step.
        unsafe { stream.begin_upload::<u8>(self.memory.address, &self.staged.values()[..total]) }
    }
}
