//! Request bodies, and the kinds of value that several routes take.

use axum::http::StatusCode;
use mkml_engine::CacheSalt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use crate::ApiError;

/// A JSON object, whatever the content type says.
pub(crate) struct Body(pub Value);

impl Body {
    pub fn parse(json: &[u8]) -> Result<Self, ApiError> {
        let malformed = |e| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {e}"));
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let mut value = Value::Object(serde_json::from_slice(json).map_err(malformed)?);
        mkml_chat::tidy(&mut value);
        Ok(Self(value))
    }

    /// Moves a value out, where [`Self::read`] would copy it.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.0.as_object_mut()?.remove(key)
    }

    /// Empty if the key is absent.
    pub fn take_object(&mut self, key: &str) -> Result<Map<String, Value>, ApiError> {
        match self.take(key) {
            None => Ok(Map::new()),
            Some(Value::Object(object)) => Ok(object),
            Some(_) => Err(ApiError::invalid(key, "is not valid: expected an object")),
        }
    }

    /// Takes the keys that `T` knows, and leaves the rest for other types. An error names its field.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        Ok(mkml_chat::parse(&self.0)?)
    }

    pub fn cache_salt(&self) -> Result<CacheSalt, ApiError> {
        match self.read::<Salted>()?.cache_salt.as_deref() {
            None => Ok(CacheSalt::default()),
            Some("") => Err(ApiError::invalid("cache_salt", "is empty")),
            Some(salt) => Ok(CacheSalt(*Sha256::digest(salt).first_chunk().expect("a digest is longer"))),
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Salted {
    /// Only requests with the same salt share cached prompts, so that none can tell what another has sent.
    cache_salt: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct ModelChoice {
    /// A fine-tune's name or submission id, a promoted name or a blend's. The base by default. Requests with the same
    /// `user`, or the same header `x-conversation-id`, get the same model of those that share a name.
    pub model: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(crate) enum Words {
    One(String),
    Many(Vec<String>),
}

impl Words {
    pub fn list(words: Option<Self>) -> Vec<String> {
        match words {
            None => Vec::new(),
            Some(Self::One(word)) => vec![word],
            Some(Self::Many(words)) => words,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
pub(crate) enum Seed {
    Unsigned(u64),
    Signed(i64),
}

impl Seed {
    /// -1 asks for a random one, as at llama.cpp and vLLM.
    pub fn fixed(self) -> Option<u64> {
        match self {
            Self::Unsigned(seed) => Some(seed),
            Self::Signed(-1) => None,
            Self::Signed(seed) => Some(seed.cast_unsigned()),
        }
    }
}
