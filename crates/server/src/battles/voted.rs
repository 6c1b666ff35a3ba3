//! The battles that this server has had a vote for, in bounded memory.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::http::StatusCode;

use super::ballot::{Serial, now_milliseconds};
use crate::ApiError;

/// About 30 MB.
const MOST_VOTES: usize = 1_000_000;

/// A battle that is forgotten counts as expired, and so do all before it. So none takes a second vote.
#[derive(Default)]
pub(super) struct Voted {
    serials: BTreeSet<Serial>,
    /// The newest that has expired.
    horizon: Serial,
}

impl Voted {
    /// Counts a battle as voted on, unless it has been or has expired.
    pub fn claim(&mut self, serial: Serial, lifetime: Duration) -> Result<(), ApiError> {
        let oldest = now_milliseconds().saturating_sub(lifetime.as_millis() as u64);
        self.horizon = self.horizon.max(Serial { milliseconds: oldest, random: 0 });
        while self.serials.first().is_some_and(|&first| first <= self.horizon) {
            self.serials.pop_first();
        }
        if serial <= self.horizon {
            return Err(ApiError::new(StatusCode::GONE, "this battle has expired, by the server's --battle-lifetime"));
        }
        if self.serials.contains(&serial) {
            return Err(ApiError::new(StatusCode::CONFLICT, "this battle has had its vote"));
        }
        self.serials.insert(serial);
        if self.serials.len() > MOST_VOTES {
            self.horizon = self.serials.pop_first().unwrap_or(self.horizon);
        }
        Ok(())
    }

    /// For a vote that could not be kept, and may come again.
    pub fn release(&mut self, serial: Serial) {
        self.serials.remove(&serial);
    }
}
