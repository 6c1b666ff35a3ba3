//! The steps of the usual request, for benchmarks of kernels.

use crate::{BLOCK_TOKENS, BlockId, Noise, SampleParams, Step};

pub const PROMPT_TOKENS: usize = 1024;
pub const CANDIDATES: usize = 8;
pub const REQUEST_BLOCKS: usize = PROMPT_TOKENS / BLOCK_TOKENS + CANDIDATES;
/// Half of a reply.
const REPLY: [u32; BLOCK_TOKENS] = [0; BLOCK_TOKENS];

pub fn prefill() -> Step {
    let mut step = Step::default();
    step.push_prefill(&[0; PROMPT_TOKENS], 0..PROMPT_TOKENS, &blocks(0)[CANDIDATES..]);
    step
}

pub fn decode(requests: usize) -> Step {
    let mut step = Step::default();
    for blocks in (0..requests).map(blocks) {
        let (tails, prompt) = blocks.split_at(CANDIDATES);
        for row in step.push_decode(PROMPT_TOKENS, prompt, tails.chunks(1).map(|tail| (&REPLY[..], tail))) {
            let output = step.push_output(row);
            step.draws.push(SampleParams { top_k: 40, ..SampleParams::unfiltered(output, Noise::new(0, row, 0)) });
        }
    }
    step
}

fn blocks(request: usize) -> Vec<BlockId> {
    (request * REQUEST_BLOCKS..(request + 1) * REQUEST_BLOCKS).map(|block| BlockId(block as u32)).collect()
}
