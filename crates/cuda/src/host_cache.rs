//! KV blocks in pinned host memory. Their copies have a thread and a stream of their own, so that no step waits for one.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytesize::ByteSize;
use mkml_flywheel::Shape;
use mkml_model::{BlockCopy, BlockId, Error, HostKv, Result, kv_block_bytes};
use parking_lot::Mutex;

use crate::Gpu;
use crate::driver::{Address, Memory, Pinned, Priority, Rows, Stream};

/// It copies with the card's copy engines alone. A kernel would wait behind any GEMM that fills the multiprocessors.
struct Copier {
    stream: Stream,
    /// The pool's first block, which has a row in each layer.
    first_block: Rows,
    slots: Pinned,
}

impl Copier {
    fn run(&mut self, copies: &[BlockCopy]) -> Result<()> {
        let first = self.first_block;
        let block_bytes = first.count * first.bytes;
        let rows_of = |BlockId(block)| Rows { start: first.start + (block as usize * first.bytes) as Address, ..first };
        for &copy in copies {
            let (BlockCopy::ToHost { slot, .. } | BlockCopy::ToDevice { slot, .. }) = copy;
            let host = &mut self.slots.values()[slot * block_bytes..][..block_bytes];
            // SAFETY: only this stream uses the slots, and the engine names only the pool's blocks.
            unsafe {
                match copy {
                    BlockCopy::ToHost { block, .. } => self.stream.begin_download_rows(host, rows_of(block)),
                    BlockCopy::ToDevice { block, .. } => self.stream.begin_upload_rows(rows_of(block), host),
                }
            }?;
        }
        self.stream.synchronize()
    }
}

/// It must be dropped before its pool.
pub(crate) struct HostCache {
    copier: Arc<Mutex<Copier>>,
    copying: Option<JoinHandle<Result<()>>>,
}

impl HostCache {
    pub fn new(gpu: &Gpu, shape: &Shape, pool: &Memory, slots: usize) -> Result<Self> {
        let context = gpu.card.context;
        let block_bytes = kv_block_bytes(shape);
        let pinned = Pinned::new(context, slots * block_bytes).map_err(|error| {
            let size = ByteSize((slots * block_bytes) as u64).display().si();
            Error::Device(format!("cannot pin {size} of host memory ({error}). Lower --host-cache-size"))
        })?;
        let first_block = Rows {
            start: pool.address,
            count: shape.layers,
            bytes: block_bytes / shape.layers,
            pitch: pool.bytes / shape.layers,
        };
        let copier = Copier { stream: Stream::new(context, Priority::Usual)?, first_block, slots: pinned };
        Ok(Self { copier: Arc::new(copier.into()), copying: None })
    }
}

impl HostKv for HostCache {
    fn begin(&mut self, copies: Vec<BlockCopy>) -> Result<()> {
        assert!(self.copying.is_none(), "the copies before are still running");
        let copier = self.copier.clone();
        let copy = move || copier.lock().run(&copies);
        let thread = thread::Builder::new().name("mkml-host-cache".into()).spawn(copy);
        self.copying = Some(thread.map_err(|e| Error::Device(format!("cannot start a thread: {e}")))?);
        Ok(())
    }

    fn is_done(&mut self) -> Result<bool> {
        if self.copying.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()?;
        }
        Ok(self.copying.is_none())
    }

    fn wait(&mut self) -> Result<()> {
        self.copying.take().map_or(Ok(()), |thread| thread.join().expect("copying does not panic"))
    }
}

impl Drop for HostCache {
    fn drop(&mut self) {
        // Nothing will read what they copied.
        let _ = self.wait();
    }
}
