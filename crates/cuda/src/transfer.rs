//! Uploads through two pinned buffers: the host fills one while the card reads the other.

use bytemuck::Pod;
use mkml_model::Result;
use rayon::prelude::*;

use crate::driver::{Address, Context, Event, Memory, Pinned, Stream};

const BUFFER_BYTES: usize = 16 << 20;
/// One core copies more slowly than the bus does.
const TASK_BYTES: usize = 1 << 20;

pub(crate) struct Uploader {
    /// Each with the event that follows its last copy.
    buffers: [(Pinned, Event); 2],
}

impl Uploader {
    pub fn new(context: Context) -> Result<Self> {
        let buffer = || Ok::<_, mkml_model::Error>((Pinned::new(context, BUFFER_BYTES)?, Event::new(context)?));
        Ok(Self { buffers: [buffer()?, buffer()?] })
    }

    pub fn upload<T: Pod>(&mut self, stream: &Stream, to: Address, values: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.upload_rows(stream, to, bytes.len(), 1, |first, out| out.copy_from_slice(&bytes[first..][..out.len()]))
    }

    /// `fill` is given the number of a row, and room for some rows from that one on.
    pub fn upload_rows(
        &mut self,
        stream: &Stream,
        to: Address,
        rows: usize,
        row_bytes: usize,
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<()> {
        let (buffer_rows, task_rows) = (BUFFER_BYTES / row_bytes, TASK_BYTES.div_ceil(row_bytes));
        for first in (0..rows).step_by(buffer_rows) {
            self.buffers.swap(0, 1);
            let (pinned, copied) = &mut self.buffers[0];
            copied.synchronize()?;
            let staged = &mut pinned.values::<u8>()[..buffer_rows.min(rows - first) * row_bytes];
            staged
                .par_chunks_mut(task_rows * row_bytes)
                .enumerate()
                .for_each(|(task, out)| fill(first + task * task_rows, out));
            // SAFETY: the buffer is next written after the event.
            unsafe { stream.begin_upload(to + (first * row_bytes) as Address, staged) }?;
            copied.record(stream)?;
        }
        Ok(())
    }

    pub fn copy_of<T: Pod>(&mut self, stream: &Stream, values: &[T]) -> Result<Memory> {
        let memory = Memory::of::<T>(stream.context, values.len())?;
        self.upload(stream, memory.address, values).map(|()| memory)
    }
}
