//! The driver's calls, in safe Rust. Work waits in its stream until something needs it done.

mod functions;
mod streams;
mod transfers;

use std::collections::HashMap;
use std::ops::Range;

use memmap2::MmapMut;

use self::functions::Function;
use self::streams::{Event, Graph, Stream};
use crate::injection::Injection;
use crate::queue::Executor;
use crate::settings::{Environment, Mishap};
use crate::{Code, Error, Profile, Result, Settings};

/// Names a stream, event, module, function or graph. Zero is the default stream.
pub type Handle = usize;

pub struct Driver {
    settings: Settings,
    executor: Executor,
    /// After a kernel's fault, every call fails.
    fault: Option<Code>,
    pub(crate) cuda_version: i32,
    mishap: Option<Mishap>,
    injection: Option<Injection>,
    /// The fault is to be reported with a code that has no name.
    pub(crate) fault_is_unknown: bool,
    /// The call that has just failed waited for work that will never finish.
    pub(crate) caller_hangs: bool,
    allocations: u64,
    pinned: Vec<Range<usize>>,
    /// Kept for good, so that a stale graph cannot touch unmapped memory.
    pinned_maps: Vec<MmapMut>,
    last_handle: Handle,
    modules: Table<Vec<Handle>>,
    functions: Table<Function>,
    streams: Table<Stream>,
    events: Table<Event>,
    graphs: Table<Graph>,
}

impl Driver {
    pub fn new(settings: Settings) -> Result<Self> {
        Ok(Self {
            executor: Executor::new(&settings)?,
            settings,
            fault: None,
            cuda_version: Environment::DEFAULT_CUDA_VERSION,
            mishap: None,
            injection: None,
            fault_is_unknown: false,
            caller_hangs: false,
            allocations: 0,
            pinned: Vec::new(),
            pinned_maps: Vec::new(),
            last_handle: 0,
            modules: Table(HashMap::new()),
            functions: Table(HashMap::new()),
            streams: Table(HashMap::from([(0, Stream::default())])),
            events: Table(HashMap::new()),
            graphs: Table(HashMap::new()),
        })
    }

    pub(crate) fn from_environment() -> Result<Self> {
        let Environment { settings, cuda_version, mishap, injection } = Environment::read()?;
        Ok(Self { cuda_version, mishap, injection, ..Self::new(settings)? })
    }

    pub(crate) fn profile(&self) -> Profile {
        self.settings.profile
    }

    pub(crate) fn check_healthy(&self) -> Result<()> {
        self.fault.map_or(Ok(()), |code| Err(code.into()))
    }

    fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }
}

struct Table<T>(HashMap<Handle, T>);

impl<T> Table<T> {
    fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(unknown_handle)
    }

    fn insert(&mut self, handle: Handle, value: T) -> Handle {
        self.0.insert(handle, value);
        handle
    }

    fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or_else(unknown_handle)
    }
}

fn unknown_handle() -> Error {
    Code::InvalidHandle.because("the handle is of another kind, or was destroyed")
}
