//! How the prompt cache names a block, in either of its tiers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use mkml_model::{BLOCK_TOKENS, TokenId};

/// Requests share cached prompts only if they have the same salt. The default is that of a request without one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheSalt(pub [u8; 16]);

/// Names a prompt's first whole blocks. Names are never reused, so a match is exact and needs no hash to be trusted.
///
/// The default is the base's empty prefix.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Prefix(u64, CacheSalt);

impl Prefix {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed), CacheSalt::default())
    }

    /// The empty prefix that a model's requests with this salt share.
    pub fn salted(self, salt: CacheSalt) -> Self {
        Self(self.0, salt)
    }
}

/// A block's tokens, after those that came before it.
pub(crate) type Key = (Prefix, [TokenId; BLOCK_TOKENS]);
