//! What streams hold, and how it is carried out.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::{fmt, slice};

use serde_json::json;

use crate::counters::Counters;
use crate::injection::Fault;
use crate::ptx::Kernel;
use crate::run::{Machine, Overlap};
use crate::{Code, Failure, Geometry, Result, Settings};

#[derive(Clone)]
pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub geometry: Geometry,
    pub parameters: Vec<u8>,
    pub overlaps: bool,
    pub fault: Option<Fault>,
}

#[derive(Clone)]
pub(crate) enum Action {
    Launch(Launch),
    Write {
        to: u64,
        bytes: Vec<u8>,
    },
    /// Pinned memory is read and written when the copy runs, so a host that does not wait sees the wrong bytes.
    Upload {
        to: u64,
        pinned: usize,
        bytes: usize,
    },
    Download {
        pinned: usize,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        bytes: usize,
        value: u8,
    },
    Replay(Arc<[Action]>),
}

pub(crate) struct Executor {
    pub machine: Machine,
    failure: Option<Failure>,
    counters: Option<File>,
    pub replays: u64,
}

impl Executor {
    pub fn new(settings: &Settings) -> Result<Self> {
        let open = |path| File::options().create(true).append(true).open(path).map_err(unwritable);
        Ok(Self {
            machine: Machine::new(settings.profile.memory_bytes, settings.seed),
            failure: settings.failure,
            counters: settings.counters.as_ref().map(open).transpose()?,
            replays: 0,
        })
    }

    /// `replay` numbers the graph launch that the action belongs to. `oldest_running` is the stream's: the number of
    /// the first launch since its last action that did not overlap began. An action that hangs gives `NotReady`.
    pub fn perform(&mut self, action: &Action, replay: Option<u64>, oldest_running: &mut u64) -> Result<()> {
        if !matches!(action, Action::Launch(Launch { overlaps: true, .. })) || *oldest_running == 0 {
            *oldest_running = self.machine.launches + 1;
        }
        let memory = &mut self.machine.memory;
        match *action {
            Action::Launch(ref launch) => self.launch(launch, replay, *oldest_running),
            Action::Write { to, ref bytes } => memory.write(to, bytes),
            Action::Upload { to, pinned, bytes } => {
                // SAFETY: the driver checked the range, and never unmaps pinned memory.
                memory.write(to, unsafe { slice::from_raw_parts(pinned as *const u8, bytes) })
            }
            Action::Download { pinned, from, bytes } => {
                // SAFETY: as above.
                memory.read(from, unsafe { slice::from_raw_parts_mut(pinned as *mut u8, bytes) })
            }
            Action::Fill { to, bytes, value } => memory.fill(to, bytes, value),
            Action::Replay(ref actions) => {
                self.replays += 1;
                actions.iter().try_for_each(|action| self.perform(action, Some(self.replays), oldest_running))
            }
        }
    }

    fn launch(&mut self, launch: &Launch, replay: Option<u64>, oldest_running: u64) -> Result<()> {
        let Launch { ref kernel, geometry, ref parameters, overlaps, fault } = *launch;
        let overlap = overlaps.then_some(Overlap { oldest_running });
        self.machine.launches += 1;
        self.machine.memory.corrupts_stores = fault == Some(Fault::Wrong);
        if fault == Some(Fault::Hang) {
            return Err(Code::NotReady.into());
        }
        let is_due = |due| due == Failure::Launch(self.machine.launches) || Some(due) == replay.map(Failure::Replay);
        if fault == Some(Fault::Trap) || self.failure.is_some_and(is_due) {
            return Err(Code::LaunchFailed.because(format!("kernel {}: an injected failure", kernel.name)));
        }
        let Some(file) = &mut self.counters else {
            return self.machine.launch(kernel, geometry, parameters, overlap, None);
        };
        let mut counters = Counters::new(kernel);
        self.machine.launch(kernel, geometry, parameters, overlap, Some(&mut counters))?;
        let mut record = json!(counters);
        record["kernel"] = json!(kernel.name);
        record["blocks"] = json!(geometry.blocks());
        record["replay"] = json!(replay);
        record["instructions"] = json!(counters.instructions_by_class(kernel));
        file.write_all(format!("{record}\n").as_bytes()).map_err(unwritable)
    }
}

fn unwritable(cause: impl fmt::Display) -> crate::Error {
    Code::InvalidValue.because(format!("cannot write to GPUSIM_COUNTERS: {cause}"))
}
