//! `/battle` and `/vote`: two models answer one conversation, and a user says blindly which did better.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::future::try_join;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::chat::{Chat, ChatInput, ChatRequest};
use crate::battles::{Arena, Ballot, Contestant};
use crate::error::ErrorBody;
use crate::fine_tunes::catalog::Choice;
use crate::json::Body;
use crate::{ApiError, Call, Server};

const MAX_METADATA_BYTES: usize = 4096;
/// The keys of a body that `--battle-log-text` keeps.
const CONVERSATION_KEYS: [&str; 6] = ["bot_name", "user_name", "memory", "prompt", "notes", "chat_history"];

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
    let arena = arena(&server)?;
    let key = arena.sealing_key().await?;
    let keeps_text = arena.keeps_text;
    let read =
        move |call: &Call, body| Ok((keeps_text.then(|| conversation(call, &body)).transpose()?, sides(call, body)?));
    let (conversation, [first, second]) = call.parse(body, read).await?;
    let (one, other) = try_join(first.chat.run(&first.call), second.chat.run(&second.call)).await?;
    let rewards = one.reward().zip(other.reward()).map(Into::into);
    let battle_id = key.seal(&Ballot::new([&first.call, &second.call].map(Contestant::of), rewards))?;
    if let Some(conversation) = conversation {
        let replies = [&one.model_output, &other.model_output];
        let users_text = json!([conversation, replies]).to_string();
        let special_tokens = call.model().tokenizer().special_tokens();
        let line = json!({
            "battle_id": battle_id,
            "conversation": conversation,
            "model_inputs": [one.model_input, other.model_input],
            "replies": replies,
            "spells_special_token": special_tokens.keys().any(|spelling| users_text.contains(spelling.as_str())),
        });
        arena.keep_text(line).await?;
    }
    let battle = Battle {
        battle_id,
        truncated: one.truncated || other.truncated,
        finish_reasons: vec![one.finish_reason(), other.finish_reason()],
        replies: vec![one.model_output, other.model_output],
        request_id: call.request_id(),
    };
    call.answer(0, |_| Ok(battle)).await
}

fn conversation(call: &Call, Body(body): &Body) -> Result<Value, ApiError> {
    let kept = Value::from_iter(CONVERSATION_KEYS.into_iter().filter_map(|key| Some((key, body.get(key)?.clone()))));
    call.hold(crate::memory::footprint::of_body(kept.to_string().as_bytes()))?;
    Ok(kept)
}

fn sides(call: &Call, mut body: Body) -> Result<[Side; 2], ApiError> {
    if body.0.get("model").is_some() {
        return Err(ApiError::invalid("model", "is not supported on this route. Give two in models"));
    }
    let [mut first, mut second] = pair(call, &body)?.map(|choice| call.fork(choice));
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

fn pair(call: &Call, body: &Body) -> Result<[Choice; 2], ApiError> {
    let catalog = &call.catalog;
    if let Pairing { models: Some(names) } = body.read()? {
        let [first, second] = &names[..] else { return Err(ApiError::invalid("models", "must name two")) };
        // Either may be a split name that has the other among its models.
        let second = call.choose_against(second, body, Some(&call.choose(first, body)?.service))?;
        let choices = [call.choose_against(first, body, Some(&second.service))?, second];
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
    /// The better reply's place, 0 or 1, or `"tie"`.
    winner: Value,
    /// Goes into the log with the vote. Up to 4 KiB.
    metadata: Option<Value>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Verdict {
    /// The names, in the order of the replies.
    models: Vec<String>,
    /// Null in a tie, and so is the loser.
    winner: Option<String>,
    loser: Option<String>,
    /// Always true: a vote that cannot be kept gets 503.
    recorded: bool,
}

/// Counts a battle's vote, and names its models. A repeat gets the same answer. 409 for a vote that differs from
/// the first, and 410 once the battle has expired.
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
    let Vote { battle_id, winner, metadata } = call.parse(body, |_, body| body.read()).await?;
    let winner = match winner.as_u64() {
        Some(place @ (0 | 1)) => Some(place as u8),
        _ if winner == "tie" => None,
        _ => return Err(ApiError::invalid("winner", r#"must be 0, 1 or "tie""#)),
    };
    if metadata.as_ref().is_some_and(|metadata| metadata.to_string().len() > MAX_METADATA_BYTES) {
        return Err(ApiError::invalid("metadata", format!("may have up to {MAX_METADATA_BYTES} bytes")));
    }
    // A task of its own, so that a client that leaves cannot part the count from the line.
    let count = async move {
        let _holds_a_drain_up = call;
        arena.count(&battle_id, winner, metadata).await
    };
    let contestants = tokio::spawn(count).await.map_err(ApiError::internal)??;
    let models = contestants.iter().map(|contestant| contestant.name.clone()).collect();
    let [winner, loser] = [0, 1].map(|flip| winner.map(|place| contestants[usize::from(place ^ flip)].name.clone()));
    Ok(Json(Verdict { models, winner, loser, recorded: true }))
}
