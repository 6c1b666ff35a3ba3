//! Remembers how many tokens a message has, since each turn sends the whole history again.

use std::collections::HashMap;
use std::sync::Mutex;

use mkml_loader::{Marked, TextEncoder};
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
    pub(crate) fn of(&self, text: &Marked, encoder: &TextEncoder) -> Result<usize> {
        let (key, lock) =
            (xxh3_64(text.as_str().as_bytes()), || self.generations.lock().expect("nothing panics while holding it"));
        let known = lock().iter().find_map(|generation| generation.get(&key).copied());
        let count = known.map_or_else(|| encoder.encode(text, false).map(|ids| ids.len()), Ok)?;
        let mut generations = lock();
        if generations[0].len() == GENERATION {
            generations.swap(0, 1);
            generations[0].clear();
        }
        generations[0].insert(key, count);
        Ok(count)
    }
}
