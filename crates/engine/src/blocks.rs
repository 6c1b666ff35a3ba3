//! KV blocks: free, in use, or idle but still holding a prompt that may come again.

use std::collections::{BTreeMap, HashMap};

use mkml_model::{BlockId, TokenId};

use crate::host_cache::HostCache;
use crate::prefix::{Key, Prefix};

struct Cached {
    key: Key,
    /// What its key's tokens complete.
    prefix: Prefix,
    users: usize,
    /// Its place among the idle blocks, if it has no users.
    released: u64,
}

/// The cached blocks that a prompt starts with.
pub(crate) struct Hit {
    pub blocks: Vec<BlockId>,
    pub prefix: Prefix,
    /// Those that follow them in host memory.
    pub on_host: Vec<Key>,
}

pub(crate) struct BlockPool {
    /// Last in, first out: recently used memory is warm.
    free: Vec<BlockId>,
    cached: HashMap<BlockId, Cached>,
    by_key: HashMap<Key, BlockId>,
    /// Least recently used first.
    idle: BTreeMap<u64, BlockId>,
    clock: u64,
    /// For each block, whether the drafter's pool has all of its tokens too.
    pub is_drafted: Vec<bool>,
    pub host: HostCache,
}

impl BlockPool {
    pub fn new(blocks: usize) -> Self {
        let free = (0..blocks as u32).rev().map(BlockId).collect();
        Self {
            free,
            cached: HashMap::new(),
            by_key: HashMap::new(),
            idle: BTreeMap::new(),
            clock: 0,
            is_drafted: vec![false; blocks],
            host: HostCache::default(),
        }
    }

    /// Blocks that nothing is using.
    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn find(&self, root: Prefix, tokens: &[TokenId]) -> Hit {
        let mut hit = Hit { blocks: Vec::new(), prefix: root, on_host: Vec::new() };
        let chunks = tokens.as_chunks().0;
        for &tokens in chunks {
            let Some(&block) = self.by_key.get(&(hit.prefix, tokens)) else { break };
            hit.blocks.push(block);
            hit.prefix = self.cached[&block].prefix;
        }
        let mut prefix = hit.prefix;
        for &tokens in &chunks[hit.blocks.len()..] {
            let Some(next) = self.host.find(&(prefix, tokens)) else { break };
            hit.on_host.push((prefix, tokens));
            prefix = next;
        }
        hit
    }

    /// Whether there are this many blocks, those of the hit included.
    pub fn can_provide(&self, blocks: usize, hit: &Hit) -> bool {
        blocks <= self.available() + hit.blocks.iter().filter(|block| self.cached[block].users > 0).count()
    }

    pub fn share(&mut self, hit: &Hit) {
        for block in &hit.blocks {
            let cached = self.cached.get_mut(block).expect("a hit is used at once");
            cached.users += 1;
            self.idle.remove(&cached.released);
        }
    }

    /// A prompt's table of so many blocks, which starts with those of the hit.
    pub fn take_after(&mut self, hit: &Hit, count: usize) -> Vec<BlockId> {
        self.share(hit);
        hit.on_host.iter().for_each(|key| self.host.reserve(key));
        let own = self.take(count - hit.blocks.len());
        // The end first, so that the host evicts a prompt from its end too.
        hit.on_host.iter().zip(&own).rev().for_each(|(&key, &block)| self.host.restore(key, block));
        [&hit.blocks[..], &own].concat()
    }

    /// The blocks may not be written until the host cache's queued copies are done.
    pub fn take(&mut self, count: usize) -> Vec<BlockId> {
        let blocks: Vec<_> = (0..count).map(|_| self.free.pop().unwrap_or_else(|| self.evict())).collect();
        blocks.iter().for_each(|block| self.is_drafted[block.0 as usize] = false);
        blocks
    }

    /// Offers later prompts a block that prefill has filled. Returns the prefix that it completes.
    pub fn publish(&mut self, block: BlockId, key: Key) -> Prefix {
        let holder = *self.by_key.entry(key).or_insert(block);
        let new =
            || Cached { key, prefix: self.host.remove(&key).unwrap_or_else(Prefix::unique), users: 1, released: 0 };
        self.cached.entry(holder).or_insert_with(new).prefix
    }

    /// Empties `table`. Its end goes first, so a prompt is evicted from its end.
    pub fn release(&mut self, table: &mut Vec<BlockId>) {
        for block in table.drain(..).rev() {
            let Some(cached) = self.cached.get_mut(&block) else {
                self.free.push(block);
                continue;
            };
            cached.users -= 1;
            if cached.users == 0 {
                self.clock += 1;
                cached.released = self.clock;
                self.idle.insert(self.clock, block);
            }
        }
    }

    fn evict(&mut self) -> BlockId {
        let (_, block) = self.idle.pop_first().expect("admission counted the blocks");
        let Cached { key, prefix, .. } = self.cached.remove(&block).expect("an idle block is cached");
        self.by_key.remove(&key);
        self.host.store(key, prefix, block);
        block
    }
}
