//! Replays recorded conversations through `/chat`, a turn at a time.
//!
//! The history keeps the recorded replies, so that every run sends the same turns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use reqwest::{Method, RequestBuilder};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::endpoint::{send, time};
use crate::level::Sample;
use crate::{Client, Error};

/// A proxy can hash on it, to keep each conversation on one replica.
const CONVERSATION_HEADER: &str = "x-conversation-id";
const USUAL_LIVE: usize = 32;
/// Conversations that are begun at once.
const WARM_UP_CLIENTS: usize = 8;

/// Recorded conversations, as `/chat` bodies. There is at least one, and they need not be in memory.
pub trait Recording: Send + Sync {
    fn count(&self) -> usize;

    fn body(&self, index: usize) -> Value;

    /// Of their content.
    fn hash(&self) -> u64;
}

#[derive(Clone)]
pub struct Replay {
    recording: Arc<dyn Recording>,
    /// Conversations that take turns. There is at least one for each client.
    pub live: usize,
    /// From a reply to its conversation's next request.
    pub think_time: Duration,
    /// Each key replaces that of a body, and of the server's submission.
    pub generation_params: Map<String, Value>,
}

/// What a report keeps of it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplaySummary {
    pub conversations: usize,
    /// Of their content.
    pub hash: u32,
    pub live: usize,
    pub think_seconds: f64,
}

impl Replay {
    pub fn new(recording: impl Recording + 'static) -> Self {
        let recording = Arc::new(recording);
        Self { recording, live: USUAL_LIVE, think_time: Duration::ZERO, generation_params: Map::new() }
    }

    pub(crate) fn summary(&self) -> ReplaySummary {
        ReplaySummary {
            conversations: self.recording.count(),
            hash: self.recording.hash() as u32,
            live: self.live,
            think_seconds: self.think_time.as_secs_f64(),
        }
    }
}

fn history(body: &Value) -> &[Value] {
    body["chat_history"].as_array().map_or(&[], Vec::as_slice)
}

/// How many messages each of its requests had. The bot spoke after each, and a greeting is no reply.
fn turns(body: &Value) -> VecDeque<usize> {
    let history = history(body);
    let is_bots = |index| history.get(index).is_none_or(|message: &Value| message["sender"] == body["bot_name"]);
    let turns = VecDeque::from_iter((1..=history.len()).filter(|&length| is_bots(length) && !is_bots(length - 1)));
    if turns.is_empty() { [history.len()].into() } else { turns }
}

struct Chat {
    /// It counts on through the passes over the file.
    number: usize,
    recorded: Value,
    turns: VecDeque<usize>,
    ready: Instant,
}

#[derive(Default)]
struct Chats {
    /// Those with no request in flight. The one that has waited longest is first.
    waiting: VecDeque<Chat>,
    live: usize,
    begun: usize,
}

pub(crate) struct Live<'a> {
    client: &'a Client,
    replay: &'a Replay,
    /// Sets this run's prompts apart from those that an earlier one left in the cache.
    first_mark: usize,
    chats: Mutex<Chats>,
}

impl<'a> Live<'a> {
    pub fn new(client: &'a Client, replay: &'a Replay) -> Self {
        let first_mark = fastrand::usize(100_000..900_000);
        Self { client, replay, first_mark, chats: Mutex::default() }
    }

    pub fn summary(&self) -> ReplaySummary {
        self.replay.summary()
    }

    pub fn count(&self) -> usize {
        self.chats().live
    }

    /// Joins conversations part-way, with one unmeasured request each, until there are as many as a level needs.
    pub async fn begin(&self, clients: usize) -> Result<usize, Error> {
        let live = self.replay.live.max(clients);
        let joining = live.saturating_sub(self.count());
        stream::iter(0..joining).map(|_| self.join()).buffer_unordered(WARM_UP_CLIENTS).try_collect::<()>().await?;
        let mut chats = self.chats();
        chats.live = live;
        chats.waiting.truncate(live);
        // Their users do not all stop thinking at once.
        let start = Instant::now();
        for (index, chat) in chats.waiting.iter_mut().enumerate() {
            chat.ready = start + self.replay.think_time.mul_f64(index as f64 / live as f64);
        }
        Ok(live)
    }

    async fn join(&self) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct ReplayAnswer {
            model_input: String,
        }
        let mut chat = self.next_chat();
        chat.turns.drain(..fastrand::Rng::with_seed(chat.number as u64).usize(..chat.turns.len()));
        let mut body = self.body(&chat);
        body["generation_params"]["best_of"] = 1.into();
        let ReplayAnswer { model_input } = send(self.request(&chat, &body)).await?;
        if chat.number == 0 && !model_input.contains(&self.first_mark.to_string()) {
            tracing::warn!(
                "the prompt does not show `memory`, so a second pass over the file, or a second run, will find the \
                 first one's prompts in the cache. That flatters the figures"
            );
        }
        self.advance(chat);
        Ok(())
    }

    /// The next turn of the conversation that has waited longest. Without a time that it was `due`, its user thinks first.
    pub async fn turn(&self, due: Option<Instant>) -> Result<Sample, Error> {
        let waiting = self.chats().waiting.pop_front();
        // At a rate, all may have a request in flight. A new user does not wait for them.
        let chat = waiting.unwrap_or_else(|| {
            self.chats().live += 1;
            self.next_chat()
        });
        if due.is_none() && !self.replay.think_time.is_zero() {
            tokio::time::sleep_until(chat.ready.into()).await;
        }
        let outcome = time(self.request(&chat, &self.body(&chat)), due.unwrap_or_else(Instant::now)).await;
        self.advance(chat);
        outcome
    }

    /// One that has ended gives its place to the file's next.
    fn advance(&self, mut chat: Chat) {
        chat.turns.pop_front();
        if chat.turns.is_empty() {
            chat = self.next_chat();
        }
        self.chats().waiting.push_back(Chat { ready: Instant::now() + self.replay.think_time, ..chat });
    }

    fn next_chat(&self) -> Chat {
        let mut chats = self.chats();
        let number = chats.begun;
        chats.begun += 1;
        let recorded = self.replay.recording.body(number % self.replay.recording.count());
        Chat { number, turns: turns(&recorded), recorded, ready: Instant::now() }
    }

    fn body(&self, chat: &Chat) -> Value {
        let recorded = &chat.recorded;
        let mut body = recorded.clone();
        body["model"] = self.client.model_for(chat.number).into();
        body["chat_history"] = history(recorded)[..chat.turns[0]].into();
        // Each pass over the file has its own mark, so that it shares no more than the file's conversations do.
        let mark = self.first_mark + chat.number / self.replay.recording.count();
        body["memory"] = json!(format!("{mark} {}", recorded["memory"].as_str().unwrap_or_default()));
        let mut params = recorded["generation_params"].as_object().cloned().unwrap_or_default();
        params.extend(self.replay.generation_params.clone());
        body["generation_params"] = params.into();
        body
    }

    fn request(&self, chat: &Chat, body: &Value) -> RequestBuilder {
        let request = self.client.endpoint.request(Method::POST, "chat").json(body);
        request.header(CONVERSATION_HEADER, format!("{}-{}", self.first_mark, chat.number))
    }

    fn chats(&self) -> MutexGuard<'_, Chats> {
        self.chats.lock()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_was_made_wherever_the_bot_spoke_after_a_user() {
        let of = |senders: &str| {
            let history = Vec::from_iter(senders.chars().map(|sender| json!({ "sender": sender })));
            Vec::from(turns(&json!({ "bot_name": "B", "chat_history": history })))
        };
        assert_eq!([of("BUBUUBBU"), of("UB"), of("B"), of("")], [vec![2, 5, 8], vec![1], vec![1], vec![0]]);
    }
}
