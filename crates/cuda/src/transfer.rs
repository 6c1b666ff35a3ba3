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
        for (chunk, to) in bytemuck::cast_slice::<T, u8>(values).chunks(BUFFER_BYTES).zip((to..).step_by(BUFFER_BYTES))
        {
            self.buffers.swap(0, 1);
            let (pinned, copied) = &mut self.buffers[0];
            copied.synchronize()?;
            let staged = &mut pinned.values::<u8>()[..chunk.len()];
            staged
                .par_chunks_mut(TASK_BYTES)
                .zip(chunk.par_chunks(TASK_BYTES))
                .for_each(|(to, from)| to.copy_from_slice(from));
            // SAFETY: the buffer is next written after the event.
            unsafe { stream.begin_upload(to, staged) }?;
            copied.record(stream)?;
        }
        Ok(())
    }

    pub fn copy_of<T: Pod>(&mut self, stream: &Stream, values: &[T]) -> Result<Memory> {
        let memory = Memory::of::<T>(stream.context, values.len())?;
        self.upload(stream, memory.address, values).map(|()| memory)
    }
}
