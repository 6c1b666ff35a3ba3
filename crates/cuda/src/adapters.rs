//! The adapters on the card: their slots, the lists that say which rows have which, and what the kernels are told.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytemuck::{Pod, Zeroable};
use bytesize::ByteSize;
use mkml_flywheel::{Role, Shape};
use mkml_model::{Adapter, AdapterRun, AdapterSlots, Capacity, Error, Pairs, Result, Step};
use parking_lot::Mutex;

use crate::driver::{Address, Memory, Priority, Stream};
use crate::exchange::Lists;
use crate::frame::Frame;
use crate::transfer::Uploader;
use crate::variant::Variant;

/// As in `shrink.cuh`.
pub(crate) const PIECE_TOKENS: usize = 16;
/// A graph has the blocks to shrink pieces of so many rows at once.
const USUAL_CANDIDATES: usize = 8;

/// `Adapters` in `adapter.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Operands {
    pub slots: Address,
    pub slot_pairs: u64,
    pub runs: Address,
    pub shrunk: Address,
    pub stride: u32,
    pub matrix: u32,
}

/// As in `shrink.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Shrink {
    pub adapters: Operands,
    pub partial_sums: Address,
    pub arrivals: Address,
    pub first_block: u32,
    pub blocks: u32,
}

/// As in `expand.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Expand {
    pub adapters: Operands,
    pub later_rows: [u32; 2],
}

/// The adapters of some rows: whole runs for a GEMM, and pieces for the blocks that shrink.
#[derive(Default)]
struct Assignment {
    runs: Vec<AdapterRun>,
    pieces: Vec<AdapterRun>,
}

impl Assignment {
    fn replace(&mut self, runs: impl Iterator<Item = AdapterRun>) {
        self.runs.clear();
        self.runs.extend(runs.filter(|run| !run.rows.range().is_empty()));
        self.pieces.clear();
        self.pieces.extend(self.runs.iter().flat_map(|run| run.pieces(PIECE_TOKENS)));
    }
}

/// What the loading threads share. Their copies have a stream of their own, so that no step waits for one.
struct Pool {
    memory: Memory,
    stream: Stream,
    uploader: Mutex<Uploader>,
}

pub(crate) struct Adapters {
    shape: Shape,
    pool: Arc<Pool>,
    slot_bytes: usize,
    loads: Vec<Option<JoinHandle<Result<()>>>>,
    stride: usize,
    shrunk: Memory,
    partial_sums: Memory,
    arrivals: Memory,
    /// Of the step's rows, and then of its outputs.
    assignments: [Assignment; 2],
    has_kept_outputs: bool,
}

impl Adapters {
    pub fn new(shape: &Shape, capacity: Capacity, stream: &Stream, slots: usize, max_rank: usize) -> Result<Self> {
        let context = stream.context;
        let slot_bytes = Adapter::most_bytes(shape, max_rank).next_multiple_of(256);
        let free = context.free_and_total_bytes()?.0;
        if slots * slot_bytes > free {
            let [needed, free] = [slots * slot_bytes, free].map(|bytes| ByteSize(bytes as u64).display().si());
            return Err(Error::Device(format!(
                "{slots} fine-tunes of rank {max_rank} need {needed} on the GPU, which has {free} free. Lower \
                 --max-loras or --max-lora-rank"
            )));
        }
        let pool = Pool {
            memory: Memory::new(context, slots * slot_bytes)?,
            stream: Stream::new(context, Priority::Usual)?,
            uploader: Uploader::new(context)?.into(),
        };
        let stride = Adapter::most_shrunk(max_rank);
        let most_splits = Role::LAYER.iter().map(|&role| Variant::shrink_splits(shape, role)).fold(0, usize::max);
        let arrivals = Memory::of::<u32>(context, capacity.rows)?;
        stream.clear(&arrivals)?;
        Ok(Self {
            shape: shape.clone(),
            pool: pool.into(),
            slot_bytes,
            loads: (0..slots).map(|_| None).collect(),
            stride,
            shrunk: Memory::of::<half::bf16>(context, capacity.rows * stride)?,
            partial_sums: Memory::of::<f32>(context, capacity.rows * most_splits * (stride + 2))?,
            arrivals,
            assignments: Default::default(),
            has_kept_outputs: false,
        })
    }

    pub fn begin_step(&mut self, step: &Step) {
        let [rows, outputs] = &mut self.assignments;
        rows.replace(step.adapters.iter().copied());
        outputs.replace(rows.runs.iter().map(|run| run.among_outputs(step)));
        self.has_kept_outputs = false;
    }

    /// For [`Lists::adapters`].
    pub fn lists(&self) -> [&[AdapterRun]; 4] {
        let [rows, outputs] = &self.assignments;
        [&rows.runs, &rows.pieces, &outputs.runs, &outputs.pieces]
    }

    pub fn keep_outputs(&mut self) {
        self.has_kept_outputs = true;
    }

    /// Whether any of the frame's rows has an adapter.
    pub fn are_in_use(&self) -> bool {
        !self.assignment().runs.is_empty()
    }

    fn assignment(&self) -> &Assignment {
        &self.assignments[usize::from(self.has_kept_outputs)]
    }

    pub fn arguments(&self, frame: &Frame, layer: usize, role: Role) -> (Shrink, Expand) {
        let [runs, pieces] = Lists::adapter_lists(frame.step, self.has_kept_outputs);
        let adapters = Operands {
            slots: self.pool.memory.address,
            slot_pairs: (self.slot_bytes / size_of::<Pairs>()) as u64,
            runs,
            shrunk: self.shrunk.address,
            stride: self.stride as u32,
            matrix: Adapter::index(layer, role) as u32,
        };
        let at_once = if frame.is_captured { frame.rows / USUAL_CANDIDATES } else { self.assignment().pieces.len() };
        let shrink = Shrink {
            adapters: Operands { runs: pieces, ..adapters },
            partial_sums: self.partial_sums.address,
            arrivals: self.arrivals.address,
            first_block: frame.rows as u32,
            blocks: (at_once * Variant::shrink_splits(&self.shape, role)) as u32,
        };
        let keys = self.shape.query_width() as u32;
        let later_rows = if role == Role::Qkv { [keys, keys + self.shape.kv_width() as u32] } else { [u32::MAX; 2] };
        (shrink, Expand { adapters, later_rows })
    }
}

impl AdapterSlots for Adapters {
    fn count(&self) -> usize {
        self.loads.len()
    }

    fn begin_load(&mut self, slot: usize, adapter: &Arc<Adapter>) -> Result<()> {
        let fits = Adapter::most_shrunk(adapter.max_rank()) <= self.stride && adapter.bytes().len() <= self.slot_bytes;
        assert!(fits && self.loads[slot].is_none(), "the slot cannot take it");
        let pool = self.pool.clone();
        let adapter = adapter.clone();
        let to = pool.memory.address + (slot * self.slot_bytes) as Address;
        let load = move || {
            let mut uploader = pool.uploader.lock();
            uploader.upload(&pool.stream, to, adapter.bytes())?;
            pool.stream.synchronize()
        };
        let thread = thread::Builder::new().name("mkml-adapter".into()).spawn(load);
        self.loads[slot] = Some(thread.map_err(|e| Error::Device(format!("cannot start a thread: {e}")))?);
        Ok(())
    }

    fn is_loaded(&mut self, slot: usize) -> Result<bool> {
        if let Some(thread) = self.loads[slot].take_if(|thread| thread.is_finished()) {
            thread.join().expect("loading does not panic")?;
        }
        Ok(self.loads[slot].is_none())
    }
}
