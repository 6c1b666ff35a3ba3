//! Server-sent events.

use std::sync::Arc;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use mkml_engine::Event;
use serde::Serialize;

use super::parameters::StreamOptions;
use super::{Answer, Header, Usage};
use crate::ApiError;
use crate::call::Generation;
use crate::record::{CLIENT_LEFT, Record};

/// `choices` is given each event with the index of its generation, and gives a chunk's worth for each of its results.
pub(super) fn respond<Choice: Serialize>(
    record: Option<Arc<Record>>,
    header: Header,
    options: StreamOptions,
    generations: Vec<Generation>,
    mut choices: impl FnMut(usize, Event) -> Vec<Choice> + Send + 'static,
) -> Response {
    let set_status = move |status| record.iter().for_each(|record| record.set_status(status));
    set_status(CLIENT_LEFT);
    let (mut unfinished, mut usage) = (generations.len(), Usage::default());
    let events = stream::select_all(generations.into_iter().enumerate().map(|(index, generation)| {
        let next = move |generation: Option<Generation>| async move {
            let mut generation = generation?;
            let event = generation.next().await;
            let goes_on = matches!(event, Ok(Event::Prefilled(_) | Event::Grew(_)));
            Some(((index, event), goes_on.then_some(generation)))
        };
        stream::unfold(Some(generation), next).boxed()
    }));

    let mut chunks = move |index, event: Result<Event, ApiError>| {
        let chunk = |choices, usage| sse::Event::default().json_data(Answer { header: header.clone(), choices, usage });
        let mut chunks = match event? {
            Event::Finished(outcome) => {
                usage.add(&outcome?);
                unfinished -= 1;
                Vec::from_iter((unfinished == 0 && options.include_usage).then(|| chunk(Vec::new(), Some(usage))))
            }
            progress => choices(index, progress).into_iter().map(|choice| chunk(vec![choice], None)).collect(),
        };
        chunks.extend((unfinished == 0).then(|| Ok(sse::Event::default().data("[DONE]"))));
        Ok::<_, ApiError>((chunks, unfinished == 0))
    };
    // The status has been sent, so a failure can only be the last event.
    let until_failure = events.scan(false, move |has_failed, (index, event)| {
        let next = (!*has_failed).then(|| match chunks(index, event) {
            Ok((chunks, is_last)) => {
                set_status(if is_last { 200 } else { CLIENT_LEFT });
                chunks
            }
            Err(error) => {
                *has_failed = true;
                set_status(500);
                vec![sse::Event::default().json_data(error.body())]
            }
        });
        std::future::ready(next)
    });
    Sse::new(until_failure.flat_map(stream::iter)).keep_alive(KeepAlive::default()).into_response()
}
