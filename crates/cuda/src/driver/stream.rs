//! A stream, with its copies, events and graphs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
use mkml_model::Result;

use super::{Address, Context, Memory, Raw};

/// Whose blocks a multiprocessor takes first, when several streams have some waiting.
#[derive(Clone, Copy)]
pub(crate) enum Priority {
    Usual,
    Highest,
}

pub(crate) struct Stream {
    pub context: Context,
    pub(super) raw: Raw<sys::CUstream_st>,
    overlaps_kernels: AtomicBool,
}

impl Stream {
    pub fn new(context: Context, priority: Priority) -> Result<Self> {
        let mut raw = Raw::null();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let (mut lowest, mut highest) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(context, cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            let priority = match priority {
                Priority::Usual => lowest,
                Priority::Highest => highest,
            };
            call!(context, cuStreamCreateWithPriority(&mut raw.0, flags, priority))?;
        }
        Ok(Self { context, raw, overlaps_kernels: AtomicBool::new(false) })
    }

    /// Whether the kernels that allow it start by programmatic dependent launch.
    pub fn overlaps_kernels(&self) -> bool {
        self.overlaps_kernels.load(Relaxed)
    }

    pub fn set_overlap(&self, overlaps_kernels: bool) {
        self.overlaps_kernels.store(overlaps_kernels, Relaxed);
    }

    pub fn synchronize(&self) -> Result<()> {
        let context = self.context;
        // SAFETY: the stream is alive.
        unsafe {
            context.wait(
                || call!(context, cuStreamSynchronize(self.raw.0)),
                || is_done!(context, cuStreamQuery(self.raw.0)),
            )
        }
    }

    pub fn clear(&self, memory: &Memory) -> Result<()> {
        self.clear_start(memory, memory.bytes)
    }

    pub fn clear_start(&self, memory: &Memory, bytes: usize) -> Result<()> {
        // SAFETY: the range is within the allocation.
        unsafe { call!(self.context, cuMemsetD8Async(memory.address, 0, bytes.min(memory.bytes), self.raw.0)) }
    }

    /// # Safety
    /// If `values` are pinned, they must not change until the stream has got this far.
    pub unsafe fn begin_upload<T: Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        // SAFETY: the driver checks the card's side.
        unsafe {
            call!(self.context, cuMemcpyHtoDAsync_v2(to, values.as_ptr().cast(), size_of_val(values), self.raw.0))
        }
    }

    /// # Safety
    /// `out` must not be used until the stream has got this far.
    pub unsafe fn begin_download<T: Pod>(&self, out: &mut [T], from: Address) -> Result<()> {
        // SAFETY: the driver checks the card's side.
        unsafe {
            call!(self.context, cuMemcpyDtoHAsync_v2(out.as_mut_ptr().cast(), from, size_of_val(out), self.raw.0))
        }
    }

    pub fn download<T: Pod>(&self, from: Address, count: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(count);
        // A copy to memory that is not pinned would spin while it waited.
        self.synchronize()?;
        if count > 0 {
            // SAFETY: the wait follows.
            unsafe { self.begin_download(&mut values, from) }?;
        }
        self.synchronize().map(|()| values)
    }

    /// By the card's own clock.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let (start, end, mut milliseconds) = (Event::new(self.context)?, Event::new(self.context)?, 0.0);
        start.record(self)?;
        work()?;
        end.record(self)?;
        end.synchronize()?;
        // SAFETY: the events are alive, and the pointer is to a local.
        unsafe { call!(self.context, cuEventElapsedTime(&mut milliseconds, start.raw.0, end.raw.0)) }?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }

    /// Records what `work` puts in the stream, and runs none of it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (context, mut template, mut raw) = (self.context, Raw::null(), Raw::null());
        // SAFETY: the stream is alive.
        unsafe { call!(context, cuStreamBeginCapture_v2(self.raw.0, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)) }?;
        let recorded = work();
        // SAFETY: the pointers are to locals. The template is not needed once it is instantiated.
        unsafe {
            recorded.and(call!(context, cuStreamEndCapture(self.raw.0, &mut template.0)))?;
            let instantiated = call!(context, cuGraphInstantiateWithFlags(&mut raw.0, template.0, 0));
            instantiated.and(call!(context, cuGraphDestroy(template.0)))?;
            let graph = Graph { context, raw };
            // Otherwise its first launch would be slower than the rest.
            call!(context, cuGraphUpload(graph.raw.0, self.raw.0)).map(|()| graph)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the driver lets the work in it finish.
        let _ = unsafe { call!(self.context, cuStreamDestroy_v2(self.raw.0)) };
    }
}

pub(crate) struct Event {
    context: Context,
    raw: Raw<sys::CUevent_st>,
}

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        let mut raw = Raw::null();
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        // SAFETY: the pointer is to a local.
        unsafe { call!(context, cuEventCreate(&mut raw.0, flags)) }.map(|()| Self { context, raw })
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(self.context, cuEventRecord(self.raw.0, stream.raw.0)) }
    }

    /// Returns at once if it was never recorded.
    pub fn synchronize(&self) -> Result<()> {
        let context = self.context;
        // SAFETY: the event is alive.
        unsafe {
            context
                .wait(|| call!(context, cuEventSynchronize(self.raw.0)), || is_done!(context, cuEventQuery(self.raw.0)))
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver keeps it until its stream has passed it.
        let _ = unsafe { call!(self.context, cuEventDestroy_v2(self.raw.0)) };
    }
}

pub(crate) struct Graph {
    context: Context,
    raw: Raw<sys::CUgraphExec_st>,
}

impl Graph {
    /// # Safety
    /// Every buffer that the captured work used must still be alive.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context, cuGraphLaunch(self.raw.0, stream.raw.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver lets a launch in flight finish.
        let _ = unsafe { call!(self.context, cuGraphExecDestroy(self.raw.0)) };
    }
}
