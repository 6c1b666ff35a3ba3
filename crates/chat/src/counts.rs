//! Remembers how many tokens a message has, since each turn sends the whole history again.

use std::collections::HashMap;

use mkml_loader::{PromptText, TextEncoder};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::Result;

const GENERATION: usize = 1 << 18;

/// For one tokenizer. A count only guides the search for a cut, which is then checked, so a collision does no harm.
#[derive(Default)]
pub struct TokenCounts {
    /// The newer generation, then the older.
    generations: Mutex<[HashMap<u64, usize>; 2]>,
}

impl TokenCounts {
    /// `None` if it is over `limit`.
    pub(crate) fn of(&self, text: &PromptText, encoder: &TextEncoder, limit: usize) -> Result<Option<usize>> {
        let key = xxh3_64(text.as_str().as_bytes());
        let lock = || self.generations.lock();
        let mut count = lock().iter().find_map(|generation| generation.get(&key).copied());
        if count.is_none() {
            count = encoder.encode_at_most(text, false, limit)?.map(|ids| ids.len());
        }
        let Some(count) = count.filter(|&count| count <= limit) else { return Ok(None) };
        let mut generations = lock();
        if generations[0].len() == GENERATION {
            generations.swap(0, 1);
            generations[0].clear();
        }
        generations[0].insert(key, count);
        Ok(Some(count))
    }
}
