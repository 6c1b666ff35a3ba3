//! The key that replicas share, which the first of them leaves beside the votes.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use mkml_store::Store;
use tokio::sync::Mutex;

use super::ballot::{Ballot, Key, random_bytes};
use super::log::in_time;
use crate::ApiError;

const FILE: &str = "battle.key";
/// S3 charges for each read, and a battle should not wait long for one.
const BUCKET_PERIOD: Duration = Duration::from_secs(30);
const BUCKET_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Keys {
    /// Absent if the user gave a secret.
    store: Option<Store>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The last seals. Earlier ones still open the battles that they sealed.
    secrets: Vec<Vec<u8>>,
    checked: Option<Instant>,
}

impl Keys {
    pub fn in_store(store: Store) -> Self {
        Self { store: Some(store), known: Mutex::default() }
    }

    pub fn given(secret: &str) -> Self {
        Self { store: None, known: Known { secrets: vec![secret.into()], checked: None }.into() }
    }

    pub async fn sealing(&self) -> Result<Key, ApiError> {
        Ok(Key::new(self.secrets().await?.last().expect("there is one")))
    }

    pub async fn open(&self, battle_id: &str) -> Result<Ballot, ApiError> {
        let ballot = self.secrets().await?.iter().rev().find_map(|secret| Key::new(secret).open(battle_id));
        ballot.ok_or_else(|| ApiError::invalid("battle_id", "was not given by this server, or by one with its key"))
    }

    /// The store is asked again and again, since the key goes with the votes when those are archived.
    async fn secrets(&self) -> Result<Vec<Vec<u8>>, ApiError> {
        let mut known = self.known.lock().await;
        let Some(store) = &self.store else { return Ok(known.secrets.clone()) };
        let Some(ours) = known.secrets.last().cloned() else {
            let fresh = URL_SAFE_NO_PAD.encode(random_bytes::<32>()?).into_bytes();
            let secret = agree(store, fresh).await;
            known
                .secrets
                .push(secret.map_err(|cause| ApiError::unavailable(format!("cannot keep the battles' key: {cause}")))?);
            known.checked = Some(Instant::now());
            return Ok(known.secrets.clone());
        };
        if matches!(store, Store::Folder(_)) || known.checked.is_none_or(|at| at.elapsed() > BUCKET_PERIOD) {
            let check = async {
                match store.read(FILE).await {
                    Ok(Some(stored)) if !stored.is_empty() => Some(stored),
                    _ => agree(store, ours.clone()).await.ok(),
                }
            };
            let stored = tokio::time::timeout(BUCKET_TIMEOUT, check).await.ok().flatten();
            known.secrets.extend(stored.filter(|stored| *stored != ours));
            known.checked = Some(Instant::now());
        }
        Ok(known.secrets.clone())
    }
}

/// The stored secret, which becomes `secret` if there is none.
async fn agree(store: &Store, mut secret: Vec<u8>) -> Result<Vec<u8>, String> {
    let keep_first = |stored: Option<&[u8]>| {
        if let Some(stored) = stored.filter(|stored| !stored.is_empty()) {
            secret = stored.into();
        }
        Ok(secret.clone())
    };
    in_time(store, store.update(FILE, keep_first)).await?;
    Ok(secret)
}
