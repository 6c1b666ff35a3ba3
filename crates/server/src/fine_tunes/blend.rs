//! A blend: a name for which one of several models answers each turn, by weight.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::spec::check_name;
use crate::ApiError;
use crate::json::{Body, Seed};

/// The keys that hold a turn's text, on any route.
const INPUTS: [&str; 7] = ["bot_name", "user_name", "memory", "prompt", "chat_history", "messages", "text"];

/// A flag writes it `NAME=MODEL[:WEIGHT],MODEL[:WEIGHT]…`.
#[derive(Clone)]
pub struct Blend {
    pub(crate) name: String,
    /// By a model's name or id.
    pub(crate) weights: BTreeMap<String, f64>,
    /// Whether `mkml promote` made it. Its models then change, so each is rated for itself.
    pub(crate) is_promoted: bool,
    /// In a promoted name, the id of this version of the base. Every version draws the same conversations.
    pub(crate) base: Option<String>,
}

impl FromStr for Blend {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let Some((name, members)) = text.split_once('=') else {
            return Err(ApiError::invalid("a blend", "is written NAME=MODEL:WEIGHT,MODEL:WEIGHT"));
        };
        check_name("a blend's name", name.trim())?;
        let mut weights = BTreeMap::new();
        for text in members.split(',') {
            let (model, weight) = member(text)?;
            *weights.entry(model.into()).or_default() += weight;
        }
        Ok(Self { name: name.trim().into(), weights, is_promoted: false, base: None })
    }
}

fn member(text: &str) -> Result<(&str, f64), ApiError> {
    // A name may have colons of its own.
    let weighted = text.rsplit_once(':').and_then(|(model, weight)| Some((model, weight.trim().parse().ok()?)));
    let (model, weight) = weighted.unwrap_or((text, 1.0));
    check_name("a blend's model", model.trim())?;
    if !(1e-9..=1e9).contains(&weight) {
        return Err(ApiError::invalid("a blend's weight", "must be above 0, and at most a billion"));
    }
    Ok((model.trim(), weight))
}

/// What fixes a request's draw: who it says that it is, or else its seed and its turn, or else nothing.
pub(crate) struct Lot(String);

impl Lot {
    pub fn of(conversation_id: Option<&str>, Body(whole): &Body) -> Self {
        let body = whole["instances"].get(0).unwrap_or(whole);
        let user = [whole, body].into_iter().find_map(|body| match &body["user"] {
            Value::String(user) if !user.is_empty() => Some(user.clone()),
            Value::Number(user) => Some(user.to_string()),
            _ => None,
        });
        let seed = serde_json::from_value::<Seed>(body["seed"].clone()).ok().and_then(Seed::fixed);
        let turn = |seed| mkml_loader::canonical_json(json!([seed, INPUTS.map(|key| &body[key])]));
        Self(conversation_id.map(Into::into).or(user).or_else(|| seed.map(turn)).unwrap_or_else(crate::random_id))
    }
}

impl Blend {
    /// Its models, from the one that the lot draws.
    ///
    /// Each model arrives after a time that is exponential in its weight. So when one model's share grows, or another
    /// goes, no conversation moves between the rest.
    pub(crate) fn ranked(&self, Lot(lot): &Lot) -> impl Iterator<Item = &str> {
        let request = Sha256::new().chain_update(&self.name).chain_update(Sha256::digest(lot));
        let arrival = |(model, weight): (&'_ String, &f64)| {
            let model = if self.base.as_ref() == Some(model) { "" } else { model };
            let bits =
                u32::from_le_bytes(*request.clone().chain_update(model).finalize().first_chunk().expect("32 bytes"));
            -((f64::from(bits) + 0.5) / 2f64.powi(32)).ln() / weight
        };
        let mut arrivals = Vec::from_iter(self.weights.iter().map(|member| (arrival(member), member.0.as_str())));
        arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));
        arrivals.into_iter().map(|(_, model)| model)
    }
}
