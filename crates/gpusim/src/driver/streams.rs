//! Streams, events and graphs. No stream waits for another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::{Driver, Handle};
use crate::queue::Action;
use crate::settings::Mishap;
use crate::{Code, Result};

pub(super) type Graph = Arc<[Action]>;

#[derive(Default)]
pub(super) struct Stream {
    queue: VecDeque<Queued>,
    capture: Option<Capture>,
    is_hung: bool,
    /// The number of its earliest launch that may still be running, or zero before its first action.
    oldest_running: u64,
}

enum Queued {
    Action(Action),
    Record(Handle),
}

struct Capture {
    thread: ThreadId,
    actions: Vec<Action>,
    is_valid: bool,
}

#[derive(Default)]
pub(super) struct Event {
    stream: Handle,
    /// Records that its stream has yet to reach.
    pending: usize,
    instructions: Option<u64>,
    is_timed: bool,
}

impl Driver {
    pub fn create_stream(&mut self) -> Handle {
        let handle = self.new_handle();
        self.streams.insert(handle, Stream::default())
    }

    pub(crate) fn destroy_stream(&mut self, stream: Handle) -> Result<()> {
        self.synchronize_stream(stream)?;
        self.streams.remove(stream).map(drop)
    }

    pub fn synchronize(&mut self) -> Result<()> {
        let streams: Vec<Handle> = self.streams.0.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| self.synchronize_stream(stream))
    }

    pub fn synchronize_stream(&mut self, stream: Handle) -> Result<()> {
        self.drain(stream, |_| false)
    }

    /// As [`query_event`](Self::query_event), for all of a stream's work.
    pub(crate) fn query_stream(&mut self, stream: Handle) -> Result<()> {
        let outcome = self.synchronize_stream(stream);
        self.caller_hangs = false;
        outcome
    }

    pub(crate) fn create_event(&mut self, is_timed: bool) -> Handle {
        let handle = self.new_handle();
        self.events.insert(handle, Event { is_timed, ..Event::default() })
    }

    pub(crate) fn destroy_event(&mut self, event: Handle) -> Result<()> {
        self.events.remove(event).map(drop)
    }

    pub(crate) fn record_event(&mut self, event: Handle, stream: Handle) -> Result<()> {
        self.forbid_capture()?;
        let (state, queue) = (self.events.get(event)?, &mut self.streams.get(stream)?.queue);
        *state = Event { stream, pending: state.pending + 1, instructions: None, ..*state };
        queue.push_back(Queued::Record(event));
        Ok(())
    }

    pub(crate) fn synchronize_event(&mut self, event: Handle) -> Result<()> {
        let stream = self.events.get(event)?.stream;
        self.drain(stream, |driver| driver.events.0[&event].pending == 0)
    }

    /// Work runs only when asked for, so a poll does it all. Only a hung stream is not ready.
    pub(crate) fn query_event(&mut self, event: Handle) -> Result<()> {
        let outcome = self.synchronize_event(event);
        self.caller_hangs = false;
        outcome
    }

    pub(crate) fn instructions_between(&mut self, events: [Handle; 2]) -> Result<u64> {
        let [start, end] = events.map(|event| match *self.events.get(event)? {
            Event { is_timed: false, .. } => Err(Code::InvalidHandle.because("the event was made without timing")),
            Event { pending: 1.., .. } => Err(Code::NotReady.because("the event's stream has not reached it")),
            Event { instructions, .. } => {
                instructions.ok_or_else(|| Code::InvalidHandle.because("it was never recorded"))
            }
        });
        Ok(end?.saturating_sub(start?))
    }

    pub fn begin_capture(&mut self, stream: Handle) -> Result<()> {
        match &mut self.streams.get(stream)?.capture {
            _ if stream == 0 => Err(Code::CaptureUnsupported.because("the default stream cannot be captured")),
            Some(_) => Err(Code::IllegalState.because("the stream is being captured already")),
            capture => {
                *capture = Some(Capture { thread: thread::current().id(), actions: Vec::new(), is_valid: true });
                Ok(())
            }
        }
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let capture = self.streams.get(stream)?.capture.take();
        let mut capture = capture.ok_or_else(|| Code::IllegalState.because("the stream is not being captured"))?;
        let (graph, handle) = (capture.actions()?[..].into(), self.new_handle());
        Ok(self.graphs.insert(handle, graph))
    }

    pub(crate) fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let (graph, handle) = (self.graphs.get(graph)?.clone(), self.new_handle());
        Ok(self.graphs.insert(handle, graph))
    }

    pub(crate) fn destroy_graph(&mut self, graph: Handle) -> Result<()> {
        self.graphs.remove(graph).map(drop)
    }

    pub fn replay(&mut self, graph: Handle, stream: Handle) -> Result<()> {
        self.forbid_capture()?;
        let graph = self.graphs.get(graph)?.clone();
        self.enqueue(stream, Action::Replay(graph))
    }

    pub(super) fn enqueue(&mut self, stream: Handle, action: Action) -> Result<()> {
        let stream = self.streams.get(stream)?;
        match &mut stream.capture {
            Some(capture) => capture.actions()?.push(action),
            None => stream.queue.push_back(Queued::Action(action)),
        }
        Ok(())
    }

    /// For calls that allocate or wait. They fail during their thread's capture, and spoil it.
    pub(super) fn forbid_capture(&mut self) -> Result<()> {
        let mut captures = self.streams.0.values_mut().filter_map(|stream| stream.capture.as_mut());
        let Some(capture) = captures.find(|capture| capture.thread == thread::current().id()) else { return Ok(()) };
        capture.is_valid = false;
        Err(Code::CaptureUnsupported.because("this call is illegal during a capture"))
    }

    fn drain(&mut self, stream: Handle, is_enough: impl Fn(&Self) -> bool) -> Result<()> {
        self.forbid_capture()?;
        self.check_healthy()?;
        while !is_enough(self) {
            let state = self.streams.get(stream)?;
            if state.is_hung {
                self.caller_hangs = true;
                return Err(Code::NotReady.into());
            }
            let Some(queued) = state.queue.pop_front() else { break };
            match queued {
                Queued::Action(action) => match self.perform(&action, stream) {
                    Err(error) if error.code == Code::NotReady => self.streams.get(stream)?.is_hung = true,
                    outcome => outcome.inspect_err(|fault| self.fault = Some(fault.code))?,
                },
                Queued::Record(event) => {
                    if let Ok(event) = self.events.get(event) {
                        event.pending -= 1;
                        event.instructions = Some(self.executor.machine.instructions);
                    }
                }
            }
        }
        Ok(())
    }

    fn perform(&mut self, action: &Action, stream: Handle) -> Result<()> {
        let stream = self.streams.get(stream)?;
        if matches!(action, Action::Replay(_)) {
            let number = self.executor.replays + 1;
            if self.mishap == Some(Mishap::Hang(number)) {
                self.executor.replays = number;
                return Err(Code::NotReady.into());
            }
            if self.mishap == Some(Mishap::UnknownCode(number)) {
                self.fault_is_unknown = true;
                return Err(Code::LaunchFailed.because("an injected failure"));
            }
        }
        self.executor.perform(action, None, &mut stream.oldest_running)
    }
}

impl Capture {
    fn actions(&mut self) -> Result<&mut Vec<Action>> {
        let spoilt = || Code::CaptureInvalidated.because("an illegal call spoilt the capture");
        self.is_valid.then_some(&mut self.actions).ok_or_else(spoilt)
    }
}
