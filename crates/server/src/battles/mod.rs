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
use serde_json::{Value, json};
use tokio::sync::OnceCell;

pub(crate) use self::ballot::{Ballot, Contestant, Key};
use self::keys::Keys;
use self::log::Log;
use self::voted::{Claim, Voted};
use crate::ApiError;

const REPEAT_POLL: Duration = Duration::from_millis(10);

/// The better reply's place, or `None` for a tie.
pub(crate) type Winner = Option<u8>;

/// What a server needs for battles.
pub struct Arena {
    keys: Keys,
    lifetime: Duration,
    voted: Mutex<Voted>,
    log: Log,
    /// Whether the log also gets each battle's conversation and replies.
    pub keeps_text: bool,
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
        let keys = Keys::in_store(key_store);
        Self { keys, lifetime, voted: Mutex::default(), log, keeps_text: false, is_writable: OnceCell::new() }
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

    /// Makes a vote durable unless it is already, and returns the battle's contestants.
    pub(crate) async fn count(
        &self,
        battle_id: &str,
        winner: Winner,
        metadata: Option<Value>,
    ) -> Result<[Contestant; 2], ApiError> {
        let ballot = self.keys.open(battle_id).await?;
        loop {
            let claim = self.voted.lock().claim(ballot.serial, winner, self.lifetime)?;
            match claim {
                Claim::First => break,
                Claim::Repeat => return Ok(ballot.contestants),
                Claim::Undecided => tokio::time::sleep(REPEAT_POLL).await,
            }
        }
        self.log.append(&format!("{}\n", vote_line(battle_id, &ballot, winner, metadata))).await.map_err(|cause| {
            self.voted.lock().release(ballot.serial);
            ApiError::unavailable(format!("cannot keep the vote in {cause}. It has not been counted, so send it again"))
        })?;
        self.voted.lock().confirm(ballot.serial);
        Ok(ballot.contestants)
    }

    /// Makes a battle's text durable, since its vote may go to another replica.
    pub(crate) async fn keep_text(self: &Arc<Self>, line: Value) -> Result<(), ApiError> {
        let arena = self.clone();
        let written = tokio::spawn(async move { arena.log.append(&format!("{line}\n")).await });
        let written = written.await.map_err(ApiError::internal)?;
        written.map_err(|cause| ApiError::unavailable(format!("cannot keep the battle's text in {cause}")))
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

/// A tie has its first reply's model as the `winner`.
fn vote_line(battle_id: &str, ballot: &Ballot, winner: Winner, metadata: Option<Value>) -> Value {
    let first = usize::from(winner.unwrap_or(0));
    let [better, worse] = [first, 1 - first].map(|place| &ballot.contestants[place]);
    let mut line = json!({
        "battle_id": battle_id,
        "winner": better.submission_id.as_ref().unwrap_or(&better.name),
        "loser": worse.submission_id.as_ref().unwrap_or(&worse.name),
        "winner_name": better.name,
        "loser_name": worse.name,
        "time": crate::now(),
    });
    match winner {
        Some(place) => line["winner_place"] = place.into(),
        None => line["tie"] = true.into(),
    }
    if let Some(rewards) = ballot.rewards {
        line["winner_reward"] = f32::from_bits(rewards[first]).into();
        line["loser_reward"] = f32::from_bits(rewards[1 - first]).into();
    }
    if let Some(metadata) = metadata {
        line["metadata"] = metadata;
    }
    line
}
