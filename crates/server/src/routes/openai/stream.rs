//! Server-sent events.

use std::iter;
use std::sync::Arc;

use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response, sse};
use futures_util::stream;
use futures_util::stream::StreamExt;
use mkml_engine::{Delta, Event, Logprobs, Request, Ticket};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::mpsc;

use super::parameters::StreamOptions;
use super::{Answer, Header, Usage};
use crate::memory::budget::Reservation;
use crate::memory::footprint::EVENT_BYTES;
use crate::metrics::request_log::CLIENT_LEFT;
use crate::{ApiError, Call};

/// A client that keeps up needs no more than this, and so cannot be failed by others' use of the budget.
const RESERVED_EVENTS: usize = 256;

/// They are made as they are sent, since an echo is repeated for each choice.
pub(super) type Items<T> = Box<dyn Iterator<Item = T> + Send>;

/// What a route makes of its requests' progress: a chunk for each choice that it returns.
pub(super) trait Chunker: Send + 'static {
    type Choice: Serialize + 'static;

    fn prefilled(&mut self, call: &Call, request: usize, prompt_scores: Logprobs) -> Items<Self::Choice>;

    fn grew(&mut self, call: &Call, request: usize, delta: Delta) -> Self::Choice;

    /// For the next chunk, beside its choices.
    fn take_prompt_token_ids(&mut self) -> Option<Vec<u32>> {
        None
    }
}

enum Message {
    Prefilled { request: usize, prompt_scores: Logprobs },
    Grew { request: usize, delta: Delta },
    Finished(Usage),
}

/// The messages that the client has yet to take. They count against the budget.
struct Backlog {
    /// `None` once they did not fit.
    sender: Option<mpsc::UnboundedSender<Result<Message, ApiError>>>,
    unread: usize,
    reservation: Reservation,
}

impl Backlog {
    fn push(&mut self, message: Result<Message, ApiError>) {
        let Some(sender) = &self.sender else { return };
        self.unread += 1;
        if self.reservation.resize(self.reservation.bytes().max(self.unread * EVENT_BYTES)).is_ok() {
            drop(sender.send(message));
            return;
        }
        drop(sender.send(Err(ApiError::busy("the client has left more unread than --request-memory has room for"))));
        self.sender = None;
    }
}

/// A stream whose chunks are all known.
pub(super) fn at_once(call: &Call, chunks: impl Iterator<Item = impl Serialize>) -> Result<Response, ApiError> {
    let mut events = Vec::new();
    for chunk in chunks {
        events.extend(b"data: ");
        serde_json::to_writer(&mut events, &chunk).map_err(ApiError::internal)?;
        events.extend(b"\n\n");
    }
    events.extend(b"data: [DONE]\n\n");
    call.respond_with("text/event-stream", events)
}

/// Requests under way. Dropping it cancels them.
pub(super) struct Generations {
    call: Call,
    messages: mpsc::UnboundedReceiver<Result<Message, ApiError>>,
    backlog: Arc<Mutex<Backlog>>,
    tickets: Vec<Ticket>,
    prompt_tokens: usize,
}

impl Generations {
    pub fn start(call: Call, requests: Vec<Request>) -> Result<Self, ApiError> {
        let (sender, messages) = mpsc::unbounded_channel();
        let mut reservation = call.reserve();
        let candidates: usize = requests.iter().map(|request| request.candidates).sum();
        reservation.resize((RESERVED_EVENTS + 2 * candidates) * EVENT_BYTES)?;
        let backlog = Arc::new(Mutex::new(Backlog { sender: Some(sender), unread: 0, reservation }));

        let prompt_tokens = requests.iter().map(|request| request.prompt.len()).sum();
        let mut tickets = Vec::new();
        for (index, request) in requests.into_iter().enumerate() {
            let backlog = backlog.clone();
            let record = call.record.as_ref().map(Arc::downgrade).unwrap_or_default();
            let model_metrics = call.service().metrics.clone();
            let listener = move |event| {
                let message = match event {
                    Event::Prefilled(prompt_scores) => Ok(Message::Prefilled { request: index, prompt_scores }),
                    Event::Grew(delta) => Ok(Message::Grew { request: index, delta }),
                    Event::Finished(Err(failure)) => Err(failure.into()),
                    // The replies have been sent piece by piece, so only their counts are kept.
                    Event::Finished(Ok(completion)) => {
                        record.upgrade().inspect(|record| record.add(&completion, &model_metrics));
                        Ok(Message::Finished(Usage::of([&completion])))
                    }
                };
                backlog.lock().push(message);
            };
            tickets.push(call.model().submit(request, listener)?);
        }
        Ok(Self { call, messages, backlog, tickets, prompt_tokens })
    }

    pub fn respond(self, header: Header, options: StreamOptions, chunker: impl Chunker) -> Response {
        self.set_status(CLIENT_LEFT);
        let unfinished = self.tickets.len();
        let writer =
            Writer { generations: self, header, options, chunker, usage: Usage::default(), sent_tokens: 0, unfinished };
        let events = stream::unfold(writer, |mut writer| async move { Some((writer.next().await?, writer)) });
        Sse::new(events.flat_map(stream::iter)).keep_alive(KeepAlive::default()).into_response()
    }

    async fn next(&mut self) -> Result<Message, ApiError> {
        let message = self.call.model().listen(self.messages.recv()).await?;
        self.backlog.lock().unread -= 1;
        message
    }

    fn set_status(&self, status: u16) {
        if let Some(record) = &self.call.record {
            record.set_status(status);
        }
    }
}

struct Writer<C> {
    generations: Generations,
    header: Header,
    options: StreamOptions,
    chunker: C,
    /// Of the requests that have finished.
    usage: Usage,
    sent_tokens: usize,
    unfinished: usize,
}

impl<C: Chunker> Writer<C> {
    /// The events for the next message.
    async fn next(&mut self) -> Option<Items<Result<sse::Event, axum::Error>>> {
        if self.unfinished == 0 {
            return None;
        }
        let message = self.generations.next().await;
        let call = &self.generations.call;
        let header = self.header.clone();
        if let Ok(Message::Grew { delta, .. }) = &message {
            self.sent_tokens += delta.scores.tokens.len();
        }
        let so_far = Usage::so_far(self.generations.prompt_tokens, self.sent_tokens);
        let so_far = self.options.has_usage_in_every_chunk().then_some(so_far);
        let mut prompt_token_ids = self.chunker.take_prompt_token_ids();
        let mut chunk = move |choices: Vec<C::Choice>, usage: Option<Usage>| {
            let answer = Answer::new(header.clone(), choices, usage.or(so_far));
            sse::Event::default().json_data(Answer { prompt_token_ids: prompt_token_ids.take(), ..answer })
        };
        Some(match message {
            Ok(Message::Prefilled { request, prompt_scores }) => {
                let choices = self.chunker.prefilled(call, request, prompt_scores);
                Box::new(choices.map(move |choice| chunk(vec![choice], None)))
            }
            Ok(Message::Grew { request, delta }) => {
                Box::new(iter::once(chunk(vec![self.chunker.grew(call, request, delta)], None)))
            }
            Ok(Message::Finished(usage)) => {
                self.usage += usage;
                self.unfinished -= 1;
                if self.unfinished > 0 {
                    return Some(Box::new(iter::empty()));
                }
                self.generations.set_status(200);
                let usage = self.options.include_usage.then(|| chunk(Vec::new(), Some(self.usage)));
                Box::new(usage.into_iter().chain([Ok(sse::Event::default().data("[DONE]"))]))
            }
            // The status has been sent, so a failure can only be the last event.
            Err(error) => {
                self.unfinished = 0;
                self.generations.set_status(error.status().as_u16());
                Box::new(iter::once(sse::Event::default().json_data(error.body())))
            }
        })
    }
}
