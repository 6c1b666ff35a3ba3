//! A blend: a name for which one of several models answers each turn, by weight.

use std::str::FromStr;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::spec::check_name;
use crate::ApiError;
use crate::json::{Body, Seed};

/// The keys that hold a turn's text, on any route.
const INPUTS: [&str; 7] = ["bot_name", "user_name", "memory", "prompt", "chat_history", "messages", "text"];

/// It is written `NAME=MODEL[:WEIGHT],MODEL[:WEIGHT]…`.
#[derive(Clone)]
pub struct Blend {
    pub(crate) name: String,
    pub(crate) members: Vec<Member>,
}

#[derive(Clone)]
pub(crate) struct Member {
    pub model: String,
    pub weight: f64,
}

impl FromStr for Blend {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let Some((name, members)) = text.split_once('=') else {
            return Err(ApiError::invalid("a blend", "is written NAME=MODEL:WEIGHT,MODEL:WEIGHT"));
        };
        check_name("a blend's name", name.trim())?;
        Ok(Self { name: name.trim().into(), members: members.split(',').map(member).collect::<Result<_, _>>()? })
    }
}

fn member(text: &str) -> Result<Member, ApiError> {
    // A name may have colons of its own.
    let weighted = text.rsplit_once(':').and_then(|(model, weight)| Some((model, weight.trim().parse().ok()?)));
    let (model, weight) = weighted.unwrap_or((text, 1.0));
    check_name("a blend's model", model.trim())?;
    if !(1e-9..=1e9).contains(&weight) {
        return Err(ApiError::invalid("a blend's weight", "must be above 0, and at most a billion"));
    }
    Ok(Member { model: model.trim().into(), weight })
}

/// Draws one by weight. A seed fixes the draw for a turn, and leaves the turns of a conversation independent.
/// Each blend draws for itself, so that two in a battle need not agree.
pub(crate) fn draw<T>(blend: &str, mut weighted: Vec<(T, f64)>, body: &Body) -> Option<T> {
    let body = body.0["instances"].get(0).unwrap_or(&body.0);
    let seed = serde_json::from_value::<Seed>(body["seed"].clone()).ok().and_then(Seed::fixed);
    let uniform = seed.map_or_else(fastrand::f64, |seed| {
        let inputs = INPUTS.map(|key| &body[key]);
        let hash = Sha256::digest(mkml_loader::canonical_json(json!([blend, seed, inputs])));
        f64::from(u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]])) / 2f64.powi(32)
    });
    let mut left = uniform * weighted.iter().map(|(_, weight)| weight).sum::<f64>();
    while let Some((item, weight)) = weighted.pop() {
        left -= weight;
        if left < 0.0 || weighted.is_empty() {
            return Some(item);
        }
    }
    None
}
