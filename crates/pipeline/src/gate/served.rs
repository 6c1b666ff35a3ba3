//! Evaluates a model through its servers. They have no checkpoint, so there is no divergence.

use std::time::Duration;

use mkml_eval::{Figures, Quality};
use mkml_profiler::Endpoint;
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::EvalRequest;
use crate::{Record, Result, fail};

const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Chat {
    model_input: String,
    model_output: String,
}

/// The perplexities are of the samples' prompts.
pub(super) async fn evaluate(endpoint: &Endpoint, record: &Record, request: &EvalRequest) -> Result<Quality> {
    // A body that names no model gets the base.
    let model = json!(record.onto.as_ref().map(|onto| &onto.name));
    let mut samples = Vec::new();
    let mut prompts = Vec::new();
    for mut body in request.sample_bodies() {
        body["model"] = model.clone();
        let chat: Chat = endpoint.post("chat", &body, TIMEOUT).await?;
        samples.push(EvalRequest::sample(&body, chat.model_output));
        prompts.push(chat.model_input);
    }
    if let Some(figures) = &request.known {
        return Ok(Quality::new(figures.clone(), samples));
    }
    let mut figures = score(endpoint, &model, &prompts).await?;
    if record.is_fine_tune() {
        figures.base_perplexity = Some(score(endpoint, &Value::Null, &prompts).await?.perplexity);
    }
    Ok(Quality::new(figures, samples))
}

async fn score(endpoint: &Endpoint, model: &Value, prompts: &[String]) -> Result<Figures> {
    let mut logprobs = Vec::new();
    for prompt in prompts {
        let body = json!({ "model": model, "prompt": prompt, "max_tokens": 0, "echo": true, "logprobs": 0 });
        let answer: Value = endpoint.post("v1/completions", &body, TIMEOUT).await?;
        let all = answer["choices"][0]["logprobs"]["token_logprobs"].as_array().map_or(&[][..], Vec::as_slice);
        logprobs.extend(all[all.len() / 2..].iter().filter_map(Value::as_f64));
    }
    if logprobs.is_empty() {
        return fail("the formatter leaves nothing of the conversations to score");
    }
    let loss = -logprobs.iter().sum::<f64>() / logprobs.len() as f64;
    Ok(Figures::alone(loss.exp().min(f64::MAX), logprobs.len()))
}
