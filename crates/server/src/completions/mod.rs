//! OpenAI's `/v1/completions`, with vLLM's extra parameters.

mod choice;
mod query;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::http::StatusCode;
use futures_util::future::try_join_all;
use mkml_engine::Completion;
use serde_json::{Value, json};

use self::query::Query;
use crate::json::Fields;
use crate::routes::Ready;
use crate::{ApiError, Prompt, Service};

/// One prompt's outcome.
struct Answer {
    prompt_tokens: Vec<u32>,
    /// The prompt's text, if it is to be echoed.
    echo: Option<String>,
    completion: Completion,
}

pub(crate) async fn create(Ready(service): Ready, mut body: Fields) -> Result<Json<Value>, ApiError> {
    if let Some(model) = body.optional::<String>("model")?.filter(|model| *model != service.name) {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            format!("model {model} is not served here, but {} is", service.name),
        ));
    }
    let query = Query::read(&mut body)?;
    let answers = try_join_all(query.prompts.iter().map(|prompt| answer(&service, &query, prompt))).await?;

    let chosen =
        answers.iter().flat_map(|answer| answer.completion.replies[..query.n].iter().map(move |reply| (answer, reply)));
    let render = |(index, (answer, reply))| choice::render(index, answer, reply, &query, &service.tokenizer);
    let choices: Vec<_> = chosen.enumerate().map(render).collect();
    let prompt_tokens: usize = answers.iter().map(|answer| answer.prompt_tokens.len()).sum();
    // As at OpenAI, the candidates that lost count too.
    let replies = answers.iter().flat_map(|answer| &answer.completion.replies);
    let completion_tokens: usize = replies.map(|reply| reply.scores.tokens.len()).sum();
    Ok(Json(json!({
        "id": format!("cmpl-{:032x}", fastrand::u128(..)),
        "object": "text_completion",
        "created": SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "model": service.name,
        "choices": choices,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": { "cached_tokens": 0 },
        },
    })))
}

async fn answer(service: &Arc<Service>, query: &Query, prompt: &Prompt) -> Result<Answer, ApiError> {
    let prompt_tokens = service.encode(prompt.clone(), true).await?;
    let mut completion = service.complete(prompt_tokens.clone(), query.options.clone()).await?;
    if query.options.candidates > query.n {
        completion.rank();
    }
    let echo = query.echo.then(|| match prompt {
        Prompt::Text(text) => Ok(text.clone()),
        Prompt::Tokens(tokens) => service.tokenizer.decode(tokens).map_err(ApiError::internal),
    });
    Ok(Answer { prompt_tokens, echo: echo.transpose()?, completion })
}
