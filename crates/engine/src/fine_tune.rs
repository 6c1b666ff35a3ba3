//! Fine-tunes, and their turns in the device's adapter slots.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mkml_model::{Adapter, AdapterSlots, Result};

use crate::prefix::Prefix;

/// An adapter that requests can name. Each has a prompt cache of its own, even if another has the same adapter.
pub struct FineTune {
    adapter: Arc<Adapter>,
    pub(crate) root: Prefix,
    pub(crate) requests: AtomicUsize,
    running: AtomicUsize,
}

impl FineTune {
    /// The adapter must fit the slots of the engine that is to run it.
    pub fn new(adapter: Adapter) -> Self {
        Self { adapter: adapter.into(), root: Prefix::unique(), requests: 0.into(), running: 0.into() }
    }

    pub fn running_requests(&self) -> usize {
        self.running.load(Relaxed)
    }

    pub fn waiting_requests(&self) -> usize {
        self.requests.load(Relaxed).saturating_sub(self.running_requests())
    }
}

impl fmt::Debug for FineTune {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a fine-tune of rank {}", self.adapter.max_rank())
    }
}

#[derive(Default)]
enum Content {
    #[default]
    Loaded,
    Wanted(Arc<Adapter>),
    Loading,
}

#[derive(Default)]
struct Slot {
    /// The root of the fine-tune that has it.
    holder: Option<Prefix>,
    content: Content,
    users: usize,
    released: u64,
}

/// A running request keeps its fine-tune's slot. Of the others, the least recently used goes to the next newcomer.
#[derive(Default)]
pub(crate) struct Slots {
    slots: Vec<Slot>,
    clock: u64,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { slots: (0..count).map(|_| Slot::default()).collect(), clock: 0 }
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// The slot that it has, or could take.
    pub fn find(&self, fine_tune: &FineTune) -> Option<usize> {
        let own = self.slots.iter().position(|slot| slot.holder == Some(fine_tune.root));
        let idle = (0..self.count())
            .filter(|&index| self.slots[index].users == 0 && !matches!(self.slots[index].content, Content::Loading));
        own.or_else(|| idle.min_by_key(|&index| self.slots[index].released))
    }

    /// `index` is what [`find`](Self::find) gave.
    pub fn take(&mut self, index: usize, fine_tune: &FineTune) {
        let slot = &mut self.slots[index];
        if slot.holder.replace(fine_tune.root) != Some(fine_tune.root) {
            slot.content = Content::Wanted(fine_tune.adapter.clone());
        }
        slot.users += 1;
        fine_tune.running.fetch_add(1, Relaxed);
    }

    pub fn release(&mut self, index: usize, fine_tune: &FineTune) {
        self.clock += 1;
        self.slots[index].users -= 1;
        self.slots[index].released = self.clock;
        fine_tune.running.fetch_sub(1, Relaxed);
    }

    pub fn is_loaded(&self, index: usize) -> bool {
        matches!(self.slots[index].content, Content::Loaded)
    }

    /// Notes the loads that have finished. Starts those that are wanted, unless a step may still read what they replace.
    pub fn load(&mut self, device: &mut dyn AdapterSlots, is_mid_step: bool) -> Result<()> {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            match &slot.content {
                Content::Loaded => continue,
                Content::Wanted(_) if is_mid_step => continue,
                Content::Wanted(adapter) => device.begin_load(index, adapter)?,
                Content::Loading => {}
            }
            slot.content = if device.is_loaded(index)? { Content::Loaded } else { Content::Loading };
        }
        Ok(())
    }
}
