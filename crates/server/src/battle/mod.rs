//! `/battle` and `/vote`: two models answer one conversation, and a user says blindly which did better.
//!
//! A battle's id holds all that its vote needs, so a server keeps nothing until the vote, and any replica can take that.

mod ballot;
mod keys;
mod log;
mod voted;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::future::try_join;
use mkml_store::Store;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::OnceCell;
use utoipa::ToSchema;

use self::ballot::{Ballot, Contestant};
use self::keys::Keys;
use self::log::Log;
use self::voted::Voted;
use crate::catalog::Choice;
use crate::chat::{Chat, ChatInput, ChatRequest};
use crate::error::ErrorBody;
use crate::json::Body;
use crate::{ApiError, Call, Catalog, Server};

/// What a server needs for battles.
pub struct Arena {
    keys: Keys,
    lifetime: Duration,
    voted: Mutex<Voted>,
    log: Log,
    /// Set once the log has taken a write.
    is_writable: OnceCell<()>,
}

impl Arena {
    /// Keeps the votes in a folder or under a prefix, beside the key with which its servers take each other's. A battle
    /// takes a vote for `lifetime`.
    pub fn in_store(store: Store, lifetime: Duration) -> Self {
        Self::new(Log::in_store(store.clone()), store, lifetime)
    }

    /// The same, with the votes in one file.
    pub fn in_file(file: &Path, key_store: Store, lifetime: Duration) -> Result<Self, mkml_store::Error> {
        Ok(Self::new(Log::file(file)?, key_store, lifetime))
    }

    fn new(log: Log, key_store: Store, lifetime: Duration) -> Self {
        Self { keys: Keys::in_store(key_store), lifetime, voted: Mutex::default(), log, is_writable: OnceCell::new() }
    }

    /// In place of a stored key.
    pub fn with_secret(self, secret: &str) -> Self {
        Self { keys: Keys::given(secret), ..self }
    }

    /// No user is asked to judge a battle whose vote could not be kept.
    async fn check_log(self: &Arc<Self>) -> Result<(), ApiError> {
        let arena = self.clone();
        let write_nothing =
            async || tokio::spawn(async move { arena.log.append("").await }).await.map_err(|it| it.to_string())?;
        let checked = self.is_writable.get_or_try_init(write_nothing).await;
        checked
            .copied()
            .map_err(|cause| ApiError::unavailable(format!("cannot keep votes in {cause}. Give another --battle-log")))
    }

    fn voted(&self) -> MutexGuard<'_, Voted> {
        self.voted.lock()
    }
}

fn arena(server: &Server) -> Result<Arc<Arena>, ApiError> {
    server.config.arena.clone().map_err(ApiError::not_found)
}

#[derive(Deserialize, ToSchema)]
struct Pairing {
    /// Two names or submission ids. By default two fine-tunes at random, or the only one and the base.
    models: Option<Vec<String>>,
}

/// Only for the schema.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
pub(crate) struct BattleRequest {
    #[serde(flatten)]
    chat: ChatRequest,
    #[serde(flatten)]
    #[schema(inline)]
    pairing: Pairing,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Battle {
    battle_id: String,
    /// Two, in random order.
    replies: Vec<String>,
    /// For each, `length` if it was cut.
    finish_reasons: Vec<&'static str>,
    /// Whether the conversation was cut for either.
    truncated: bool,
    request_id: String,
}

struct Side {
    call: Call,
    chat: Chat,
}

/// Has two models answer, each with its own submission, and does not say which gave which reply.
#[utoipa::path(
    post, path = "/battle", request_body = BattleRequest,
    responses((status = 200, body = Battle), (status = "default", body = ErrorBody))
)]
pub(crate) async fn battle(State(server): State<Arc<Server>>, call: Call, body: Bytes) -> Result<Response, ApiError> {
    let arena = arena(&server)?;
    arena.check_log().await?;
    let key = arena.keys.sealing().await?;
    let [first, second] = call.parse(body, sides).await?;
    let (one, other) = try_join(first.chat.run(&first.call), second.chat.run(&second.call)).await?;
    let battle = Battle {
        battle_id: key.seal(&Ballot::new([&first.call, &second.call].map(Contestant::of)))?,
        truncated: one.truncated || other.truncated,
        finish_reasons: vec![one.finish_reason(), other.finish_reason()],
        replies: vec![one.model_output, other.model_output],
        request_id: call.request_id(),
    };
    call.answer(0, |_| Ok(battle)).await
}

fn sides(call: &Call, mut body: Body) -> Result<[Side; 2], ApiError> {
    if body.0.get("model").is_some() {
        return Err(ApiError::invalid("model", "is not supported on this route. Give two in models"));
    }
    let [mut first, mut second] = pair(&call.catalog, &body)?.map(|choice| call.fork(choice));
    body.take("models");
    if Contestant::of(&first) == Contestant::of(&second) {
        return Err(ApiError::invalid("models", "names the same model twice"));
    }
    if fastrand::bool() {
        std::mem::swap(&mut first, &mut second);
    }
    let side = |call: Call| -> Result<_, ApiError> {
        Ok(Side { chat: ChatInput::read(&call, Body(body.0.clone()))?.tokenize(&call)?, call })
    };
    Ok([side(first)?, side(second)?])
}

fn pair(catalog: &Catalog, body: &Body) -> Result<[Choice; 2], ApiError> {
    if let Pairing { models: Some(names) } = body.read()? {
        let [first, second] = &names[..] else { return Err(ApiError::invalid("models", "must name two")) };
        let choices = [catalog.choose(first, body)?, catalog.choose(second, body)?];
        if let Some(choice) = choices.iter().find(|choice| catalog.awaits_gate(&choice.service)) {
            let message = format!("{} is in no battle until it has passed the gate", choice.service.model().name());
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        return Ok(choices);
    }
    let mut services = catalog.fine_tunes();
    services.retain(|service| !catalog.awaits_gate(service));
    if services.len() < 2 {
        services.push(catalog.base().clone());
    }
    fastrand::shuffle(&mut services);
    let [first, second, ..] = &services[..] else {
        return Err(ApiError::not_found("no fine-tune is loaded and past the gate"));
    };
    Ok([first, second].map(|service| Choice { service: service.clone(), blend: None }))
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Vote {
    battle_id: String,
    /// The better reply's place: 0 or 1.
    winner: usize,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Verdict {
    /// The names, in the order of the replies.
    models: Vec<String>,
    winner: String,
    loser: String,
    /// Always true: a vote that cannot be kept gets 503.
    recorded: bool,
}

/// Counts a battle's vote, and names its models. 409 for a second vote, and 410 once the battle has expired.
#[utoipa::path(
    post, path = "/vote", request_body = Vote,
    responses((status = 200, body = Verdict), (status = "default", body = ErrorBody))
)]
pub(crate) async fn vote(
    State(server): State<Arc<Server>>,
    call: Call,
    body: Bytes,
) -> Result<Json<Verdict>, ApiError> {
    let arena = arena(&server)?;
    let Vote { battle_id, winner } = call.parse(body, |_, body| body.read()).await?;
    if winner > 1 {
        return Err(ApiError::invalid("winner", "must be 0 or 1"));
    }
    let Ballot { serial, contestants } = arena.keys.open(&battle_id).await?;
    let loser = &contestants[1 - winner];
    let winner = &contestants[winner];
    let line = json!({
        "battle_id": battle_id,
        "winner": winner.submission_id.as_ref().unwrap_or(&winner.name),
        "loser": loser.submission_id.as_ref().unwrap_or(&loser.name),
        "winner_name": winner.name,
        "loser_name": loser.name,
        "time": crate::now(),
    });
    // A task of its own, so that a client that leaves cannot part the count from the line.
    let count = async move {
        arena.voted().claim(serial, arena.lifetime)?;
        let written = arena.log.append(&format!("{line}\n")).await;
        // Until here, it holds a drain up.
        drop(call);
        written.map_err(|cause| {
            arena.voted().release(serial);
            ApiError::unavailable(format!("cannot keep the vote in {cause}. It has not been counted, so send it again"))
        })
    };
    tokio::spawn(count).await.map_err(ApiError::internal)??;
    let models = contestants.iter().map(|contestant| contestant.name.clone()).collect();
    Ok(Json(Verdict { models, winner: winner.name.clone(), loser: loser.name.clone(), recorded: true }))
}
