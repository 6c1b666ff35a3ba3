//! Sends a step to the card in one copy, as the `Step` of `step.cuh`, and brings its samples back.
//!
//! The host's side is double-buffered, so that a step can be queued while the one before it runs.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, cast_slice};
use mkml_model::{AdapterRun, Result, Sample, Step};

use crate::driver::{Address, Context, Event, Memory, Pinned, Stream};
use crate::kv_splits::KvSplits;

/// Several times what a full step of chat requests takes.
const INITIAL_BYTES: usize = 2 << 20;
const ALIGNMENT: usize = 16;

/// As in `step.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct List {
    /// From the list itself.
    pub offset: u32,
    pub count: u32,
}

/// `Step` in `step.cuh`. There is one for each plan of KV splits, and they share the other lists. The items follow them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Lists {
    pub rows: List,
    pub blocks: List,
    pub outputs: List,
    pub draws: List,
    pub biases: List,
    pub penalized: List,
    pub masks: List,
    pub adapters: [List; 4],
    pub splits: List,
    pub partials: List,
}

impl Lists {
    const COUNT: usize = size_of::<Self>() / size_of::<List>();

    /// The step at `first`, with the KV splits of one of its plans.
    pub fn address(first: Address, plan: usize) -> Address {
        first + (plan * size_of::<Self>()) as Address
    }

    /// Where the step at `first` lists its adapters' runs, and their pieces.
    pub fn adapter_lists(first: Address, among_outputs: bool) -> [Address; 2] {
        let index = 2 * usize::from(among_outputs);
        [index, index + 1].map(|index| first + (offset_of!(Self, adapters) + index * size_of::<List>()) as Address)
    }
}

/// A list's items, and where they go.
#[derive(Clone, Copy)]
struct Placed<'a> {
    bytes: &'a [u8],
    count: usize,
    start: usize,
}

/// Lays lists end to end.
struct Cursor(usize);

impl Cursor {
    fn place<'a, T: Pod>(&mut self, items: &'a [T]) -> Placed<'a> {
        let start = self.0.next_multiple_of(ALIGNMENT);
        self.0 = start + size_of_val(items);
        Placed { bytes: cast_slice(items), count: items.len(), start }
    }
}

/// The host's memory for one step.
struct Slot {
    staged: Pinned,
    samples: Pinned,
    draws: usize,
    /// Follows the last copy to or from this slot.
    done: Event,
}

impl Slot {
    fn new(context: Context, most_draws: usize) -> Result<Self> {
        Ok(Self {
            staged: Pinned::new(context, INITIAL_BYTES)?,
            samples: Pinned::new(context, most_draws * size_of::<Sample>())?,
            draws: 0,
            done: Event::new(context)?,
        })
    }

    fn samples(&mut self) -> Result<&[Sample]> {
        self.done.synchronize()?;
        Ok(&self.samples.values()[..self.draws])
    }
}

pub(crate) struct Exchange {
    latest: Slot,
    earlier: Slot,
    memory: Memory,
}

impl Exchange {
    pub fn new(context: Context, most_draws: usize) -> Result<Self> {
        Ok(Self {
            latest: Slot::new(context, most_draws)?,
            earlier: Slot::new(context, most_draws)?,
            memory: Memory::new(context, INITIAL_BYTES)?,
        })
    }

    /// Returns where the step will be, which changes when one outgrows the buffer.
    pub fn send(
        &mut self,
        stream: &Stream,
        step: &Step,
        plans: &[KvSplits],
        adapters: [&[AdapterRun]; 4],
    ) -> Result<Address> {
        let mut end = Cursor(plans.len() * size_of::<Lists>());
        let shared = [
            end.place(&step.rows),
            end.place(&step.blocks),
            end.place(&step.outputs),
            end.place(&step.draws),
            end.place(&step.biases),
            end.place(&step.penalized),
            end.place(&step.masks),
            end.place(adapters[0]),
            end.place(adapters[1]),
            end.place(adapters[2]),
            end.place(adapters[3]),
        ];
        let own: Vec<_> = plans.iter().map(|plan| [end.place(&plan.splits), end.place(&plan.partials)]).collect();
        let total = end.0.next_multiple_of(ALIGNMENT);

        std::mem::swap(&mut self.latest, &mut self.earlier);
        let slot = &mut self.latest;
        slot.done.synchronize()?;
        slot.draws = 0;
        if total > slot.staged.bytes {
            slot.staged = Pinned::new(stream.context, total.next_power_of_two())?;
        }
        if total > self.memory.bytes {
            stream.synchronize()?;
            self.memory = Memory::new(stream.context, total.next_power_of_two())?;
        }
        for Placed { bytes, start, .. } in shared.iter().chain(own.as_flattened()) {
            slot.staged.values()[*start..][..bytes.len()].copy_from_slice(bytes);
        }
        for (plan, own) in own.iter().enumerate() {
            for (index, list) in (plan * Lists::COUNT..).zip(shared.iter().chain(own)) {
                let offset = list.start - index * size_of::<List>();
                slot.staged.values()[index] = List { offset: offset as u32, count: list.count as u32 };
            }
        }
        // SAFETY: the slot is next written after its event.
        unsafe { stream.begin_upload::<u8>(self.memory.address, &slot.staged.values()[..total]) }?;
        slot.done.record(stream)?;
        Ok(self.memory.address)
    }

    pub fn fetch_samples(&mut self, stream: &Stream, from: Address, draws: usize) -> Result<()> {
        let slot = &mut self.latest;
        slot.draws = draws;
        if draws > 0 {
            // SAFETY: they are read after the slot's event.
            unsafe { stream.begin_download(&mut slot.samples.values::<Sample>()[..draws], from) }?;
        }
        slot.done.record(stream)
    }

    pub fn samples(&mut self) -> Result<&[Sample]> {
        self.latest.samples()
    }

    pub fn earlier_samples(&mut self) -> Result<&[Sample]> {
        self.earlier.samples()
    }
}
