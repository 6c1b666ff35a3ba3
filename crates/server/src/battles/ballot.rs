//! A battle's id: who fought it and when, encrypted, so that a voter can neither read nor forge one.

use std::time::UNIX_EPOCH;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::rand;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{ApiError, Call};

/// Ballots are padded to a multiple of this, so that an id's length says little of the names in it.
const PADDING_BYTES: usize = 64;

/// Tells battles apart, and orders them by age.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "[u64; 2]", into = "[u64; 2]")]
pub(super) struct Serial {
    /// Since 1970.
    pub milliseconds: u64,
    pub random: u64,
}

impl From<[u64; 2]> for Serial {
    fn from([milliseconds, random]: [u64; 2]) -> Self {
        Self { milliseconds, random }
    }
}

impl From<Serial> for [u64; 2] {
    fn from(serial: Serial) -> Self {
        [serial.milliseconds, serial.random]
    }
}

pub(super) fn now_milliseconds() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Contestant {
    pub name: String,
    #[serde(rename = "id")]
    pub submission_id: Option<String>,
}

impl Contestant {
    /// A blend of the flags is rated as a whole.
    pub fn of(call: &Call) -> Self {
        match call.blend().filter(|blend| !blend.is_promoted) {
            Some(blend) => Self { name: blend.name.clone(), submission_id: None },
            None => Self { name: call.model().name().into(), submission_id: call.service().submission_id.clone() },
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub(super) serial: Serial,
    /// In the order of the replies.
    pub contestants: [Contestant; 2],
    /// The bits of the replies' rewards, if the server has a reward model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rewards: Option<[u32; 2]>,
}

impl Ballot {
    pub fn new(contestants: [Contestant; 2], rewards: Option<[f32; 2]>) -> Self {
        let serial = Serial { milliseconds: now_milliseconds(), random: fastrand::u64(..) };
        Self { serial, contestants, rewards: rewards.map(|rewards| rewards.map(f32::to_bits)) }
    }
}

pub(crate) struct Key(LessSafeKey);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &Sha256::digest(secret)).expect("it has 256 bits")))
    }

    pub fn seal(&self, ballot: &Ballot) -> Result<String, ApiError> {
        let mut content = serde_json::to_vec(ballot).map_err(ApiError::internal)?;
        content.resize(content.len().next_multiple_of(PADDING_BYTES), b' ');
        let nonce = random_bytes::<NONCE_LEN>()?;
        let sealed = self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut content);
        sealed.map_err(ApiError::internal)?;
        Ok(URL_SAFE_NO_PAD.encode([&nonce[..], &content].concat()))
    }

    /// A ballot has only one spelling that opens, so the leaderboard can tell repeats by it.
    pub fn open(&self, battle_id: &str) -> Option<Ballot> {
        let mut bytes = URL_SAFE_NO_PAD.decode(battle_id).ok()?;
        let (nonce, content) = bytes.split_first_chunk_mut()?;
        let content = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), content).ok()?;
        serde_json::from_slice(content).ok()
    }
}

pub(super) fn random_bytes<const N: usize>() -> Result<[u8; N], ApiError> {
    let mut bytes = [0; N];
    rand::fill(&mut bytes).map_err(ApiError::internal)?;
    Ok(bytes)
}
