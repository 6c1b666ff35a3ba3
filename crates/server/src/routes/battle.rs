//! `/battle` and `/vote`: two models answer one conversation, and a user says blindly which did better.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::future::try_join;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat::{Chat, ChatInput, ChatRequest};
use crate::battles::Arena;
use crate::battles::{Ballot, Contestant};
use crate::error::ErrorBody;
use crate::fine_tunes::catalog::Choice;
use crate::json::Body;
use crate::{ApiError, Call, Catalog, Server};

pub(crate) fn arena(server: &Server) -> Result<Arc<Arena>, ApiError> {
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
    pub battle_id: String,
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
    let key = arena(&server)?.sealing_key().await?;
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
    pub battle_id: String,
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
    // A task of its own, so that a client that leaves cannot part the count from the line.
    let count = async move {
        let _holds_a_drain_up = call;
        arena.count(&battle_id, winner).await
    };
    let contestants = tokio::spawn(count).await.map_err(ApiError::internal)??;
    let models = contestants.iter().map(|contestant| contestant.name.clone()).collect();
    let [winner, loser] = [winner, 1 - winner].map(|place| contestants[place].name.clone());
    Ok(Json(Verdict { models, winner, loser, recorded: true }))
}
