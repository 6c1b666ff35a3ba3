//! What battles need of a server: a key for their ids, and a log for their votes.
//!
//! A battle's id holds all that its vote needs, so a server keeps nothing until the vote, and any replica can take that.

mod ballot;
mod keys;
mod log;
mod voted;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mkml_store::Store;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::OnceCell;

pub(crate) use self::ballot::{Ballot, Contestant, Key};
use self::keys::Keys;
use self::log::Log;
use self::voted::Voted;
use crate::ApiError;

/// What a server needs for battles.
pub struct Arena {
    keys: Keys,
    lifetime: Duration,
    voted: Mutex<Voted>,
    log: Log,
    /// Set once the log has taken a write.
    is_writable: OnceCell<()>,
}

impl Arena {
    /// Keeps the votes in a folder or under a prefix, beside the key with which its servers take each other's. A battle
    /// takes a vote for `lifetime`.
    pub fn in_store(store: Store, lifetime: Duration) -> Self {
        Self::new(Log::in_store(store.clone()), store, lifetime)
    }

    /// The same, with the votes in one file.
    pub fn in_file(file: &Path, key_store: Store, lifetime: Duration) -> Result<Self, mkml_store::Error> {
        Ok(Self::new(Log::file(file)?, key_store, lifetime))
    }

    fn new(log: Log, key_store: Store, lifetime: Duration) -> Self {
        Self { keys: Keys::in_store(key_store), lifetime, voted: Mutex::default(), log, is_writable: OnceCell::new() }
    }

    /// In place of a stored key.
    pub fn with_secret(self, secret: &str) -> Self {
        Self { keys: Keys::given(secret), ..self }
    }

    /// The key for a new battle's id. It fails if the vote could not be kept, so that no user judges in vain.
    pub(crate) async fn sealing_key(self: &Arc<Self>) -> Result<Key, ApiError> {
        self.check_log().await?;
        self.keys.sealing().await
    }

    /// Makes a vote durable, and returns the battle's contestants. `winner` is 0 or 1.
    pub(crate) async fn count(&self, battle_id: &str, winner: usize) -> Result<[Contestant; 2], ApiError> {
        let Ballot { serial, contestants } = self.keys.open(battle_id).await?;
        let loser = &contestants[1 - winner];
        let winner = &contestants[winner];
        let line = json!({
            "battle_id": battle_id,
            "winner": winner.submission_id.as_ref().unwrap_or(&winner.name),
            "loser": loser.submission_id.as_ref().unwrap_or(&loser.name),
            "winner_name": winner.name,
            "loser_name": loser.name,
            "time": crate::now(),
        });
        self.voted.lock().claim(serial, self.lifetime)?;
        self.log.append(&format!("{line}\n")).await.map_err(|cause| {
            self.voted.lock().release(serial);
            ApiError::unavailable(format!("cannot keep the vote in {cause}. It has not been counted, so send it again"))
        })?;
        Ok(contestants)
    }

    async fn check_log(self: &Arc<Self>) -> Result<(), ApiError> {
        let arena = self.clone();
        let write_nothing =
            async || tokio::spawn(async move { arena.log.append("").await }).await.map_err(|it| it.to_string())?;
        let checked = self.is_writable.get_or_try_init(write_nothing).await;
        checked
            .copied()
            .map_err(|cause| ApiError::unavailable(format!("cannot keep votes in {cause}. Give another --battle-log")))
    }
}
