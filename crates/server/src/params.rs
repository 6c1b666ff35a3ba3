//! A submission's `generation_params`, in the engine's terms.

use mkml_chat::GenerationParams;
use mkml_core::Options;
use mkml_engine::{Limits, Sampling};

use crate::error::ApiError;
use crate::json::{Seed, top_k};

pub(crate) fn options(params: &GenerationParams, seed: Option<Seed>) -> Result<Options, ApiError> {
    Ok(Options {
        candidates: params.best_of,
        max_tokens: params.max_output_tokens,
        sampling: Sampling {
            temperature: params.temperature,
            top_k: top_k(params.top_k).map_err(renamed)?,
            top_p: params.top_p,
            min_p: params.min_p,
            repetition_penalty: params.repetition_penalty,
            frequency_penalty: params.frequency_penalty,
            presence_penalty: params.presence_penalty,
            ..Sampling::default()
        },
        stop: params.stopping_words.clone(),
        seed: seed.and_then(Seed::fixed),
        ..Options::default()
    })
}

/// Fails if a server with these limits could never answer with these parameters.
pub fn check_params(params: &GenerationParams, limits: &Limits) -> Result<(), ApiError> {
    options(params, None)?.request(vec![0]).validate(limits, 1).map_err(renamed)
}

/// Puts the engine's complaint in a submission's words.
pub(crate) fn renamed(error: impl Into<ApiError>) -> ApiError {
    error.into().renamed(|field| match field {
        "prompt" => "the formatted prompt".into(),
        "max_tokens" => "generation_params.max_output_tokens".into(),
        "stop" => "generation_params.stopping_words".into(),
        same => format!("generation_params.{same}"),
    })
}
