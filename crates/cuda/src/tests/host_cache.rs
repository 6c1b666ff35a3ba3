//! The host cache's copies, on the simulator, which has a card's limit on the pitch.

use mkml_flywheel::Architecture;
use mkml_model::kv_block_bytes;

use crate::{Gpu, checks};

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn blocks_are_copied_from_a_pool_whose_layers_are_longer_than_the_longest_pitch() {
    let gpu = Gpu::open(0, None, false).unwrap();
    let shape = Architecture::mistral_small().shape().clone();
    let blocks = 3_000_000_000 / (kv_block_bytes(&shape) / shape.layers);
    assert!(checks::host_cache(&gpu, &shape, blocks).unwrap().passed());
}
