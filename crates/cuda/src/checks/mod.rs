//! What only this back end has to check: that no tiling, graph or cached block changes a result.

mod gemms;
mod start;
pub(crate) mod steps;

use fastrand::Rng;
use mkml_flywheel::Shape;
use mkml_model::selftest::{self, Check};
use mkml_model::{BlockCopy, BlockId, Capacity, HostKv, Result, kv_block_bytes};

pub use self::gemms::{adapters, tilings};
pub(crate) use self::start::try_tilings;
pub use self::start::{before_serving, before_serving_adapters, before_serving_host_cache};
pub use self::steps::{cache_hit, graphs};
use crate::Gpu;
use crate::driver::{Address, Memory, Priority, Stream};
use crate::host_cache::HostCache;
use crate::transfer::Uploader;

/// More rows than the widest tiling takes.
const CAPACITY: Capacity = Capacity { rows: 192, outputs: 192, ..selftest::CAPACITY };
/// So small a wave leaves small matrices with both whole and split tiles.
const SMALL_WAVE: usize = 7;

/// Swaps the first and third blocks by way of host memory, in a pool of three layers and so many blocks.
pub fn host_cache(gpu: &Gpu, shape: &Shape, blocks: usize) -> Result<Check> {
    let shape = Shape { layers: 3, ..shape.clone() };
    let piece = kv_block_bytes(&shape) / shape.layers;
    let stream = Stream::new(gpu.card.context, Priority::Usual)?;
    let mut uploader = Uploader::new(stream.context)?;
    let pool = Memory::new(stream.context, blocks * kv_block_bytes(&shape))?;
    let layers = [0, 1, 2].map(|layer| pool.address + (layer * blocks * piece) as Address);
    let mut before = vec![0; 9 * piece];
    Rng::with_seed(8).fill(&mut before);
    for (layer, content) in layers.into_iter().zip(before.chunks(3 * piece)) {
        uploader.upload(&stream, layer, content)?;
    }
    stream.synchronize()?;

    let mut cache = HostCache::new(gpu, &shape, &pool, 2)?;
    let out = [(0, 1), (2, 0)].map(|(block, slot)| BlockCopy::ToHost { block: BlockId(block), slot });
    let back = [(0, 0), (1, 2)].map(|(slot, block)| BlockCopy::ToDevice { slot, block: BlockId(block) });
    cache.begin([out, back].concat())?;
    cache.wait()?;

    let mut error = 0;
    for (layer, content) in layers.into_iter().zip(before.chunks(3 * piece)) {
        let after = stream.download::<u8>(layer, 3 * piece)?;
        error += differences(&after, &Vec::from_iter(content.rchunks(piece).flatten().copied()));
    }
    Ok(Check { name: "bytes that differ after the host cache".into(), error: error as f32, tolerance: 0.0 })
}

fn differences<T: PartialEq>(ours: &[T], theirs: &[T]) -> usize {
    ours.iter().zip(theirs).filter(|(a, b)| a != b).count() + ours.len().abs_diff(theirs.len())
}
