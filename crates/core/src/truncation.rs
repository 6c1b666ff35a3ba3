//! Notices when truncation keeps defeating the prompt cache.

use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mkml_engine::Completion;

/// How many more truncated prompts must miss the cache than hit it.
const MOST_MISSES: usize = 20;

#[derive(Default)]
pub(crate) struct TruncationWatch {
    misses: AtomicUsize,
}

impl TruncationWatch {
    /// Takes a prompt that lost its start without stable truncation, on a server that caches prompts.
    pub fn observe(&self, completion: &Completion) {
        static ADVICE: Once = Once::new();
        if 2 * completion.cached_tokens >= completion.prompt_tokens {
            let _ = self.misses.fetch_update(Relaxed, Relaxed, |misses| misses.checked_sub(1));
        } else if self.misses.fetch_add(1, Relaxed) + 1 >= MOST_MISSES {
            ADVICE.call_once(|| {
                tracing::warn!(
                    "long conversations keep missing the prompt cache, since truncation moves their start at each turn. \
                     --stable-truncation would keep most of them cached, and show the model about 15% less history"
                );
            });
        }
    }
}
