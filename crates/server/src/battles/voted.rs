//! The battles that this server has had a vote for, in bounded memory.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::StatusCode;

use super::Winner;
use super::ballot::{Serial, now_milliseconds};
use crate::ApiError;

/// About 35 MB.
const MOST_VOTES: usize = 1_000_000;

/// A battle that is forgotten counts as expired, and so do all before it. So none takes a second vote.
#[derive(Default)]
pub(super) struct Voted {
    votes: BTreeMap<Serial, Vote>,
    /// The newest that has expired.
    horizon: Serial,
}

#[derive(Clone, Copy)]
struct Vote {
    winner: Winner,
    is_durable: bool,
}

pub(super) enum Claim {
    First,
    /// The same vote has been counted.
    Repeat,
    /// An earlier vote is being written, and may yet fail.
    Undecided,
}

impl Voted {
    /// Counts a battle as voted on. Fails if the battle has expired, or has had another vote.
    pub fn claim(&mut self, serial: Serial, winner: Winner, lifetime: Duration) -> Result<Claim, ApiError> {
        let oldest = now_milliseconds().saturating_sub(lifetime.as_millis() as u64);
        self.horizon = self.horizon.max(Serial { milliseconds: oldest, random: 0 });
        while self.votes.first_key_value().is_some_and(|(&first, _)| first <= self.horizon) {
            self.votes.pop_first();
        }
        if serial <= self.horizon {
            return Err(ApiError::new(StatusCode::GONE, "this battle has expired, by the server's --battle-lifetime"));
        }
        match self.votes.get(&serial) {
            Some(first) if !first.is_durable => return Ok(Claim::Undecided),
            Some(first) if first.winner == winner => return Ok(Claim::Repeat),
            Some(_) => {
                return Err(ApiError::new(StatusCode::CONFLICT, "this battle has had another vote, which stands"));
            }
            None => {}
        }
        self.votes.insert(serial, Vote { winner, is_durable: false });
        if self.votes.len() > MOST_VOTES {
            self.horizon = self.votes.pop_first().map_or(self.horizon, |(first, _)| first);
        }
        Ok(Claim::First)
    }

    pub fn confirm(&mut self, serial: Serial) {
        self.votes.entry(serial).and_modify(|vote| vote.is_durable = true);
    }

    /// For a vote that could not be kept, and may come again.
    pub fn release(&mut self, serial: Serial) {
        self.votes.remove(&serial);
    }
}
