//! Cuts the calibration text into windows, and puts them on the device as one step.

use mkml_loader::Checkpoint;
use mkml_model::{BLOCK_TOKENS, BlockId, Buffer, Capacity, Device, Step};

use crate::{Error, Result};

/// Role-play, prose, code and several languages.
pub const TEXT: &str = include_str!("calibration.txt");

const WINDOWS: usize = 8;
const WINDOW_TOKENS: usize = 512;
pub(crate) const MIN_TOKENS: usize = 64;

pub const CAPACITY: Capacity = Capacity { rows: WINDOWS * WINDOW_TOKENS, outputs: 1, context: WINDOW_TOKENS };

/// Leaves the windows' embeddings in the residual stream.
pub(crate) fn begin(device: &mut impl Device, checkpoint: &Checkpoint, text: &str) -> Result<Step> {
    let Checkpoint { shape, tokenizer, weights, .. } = checkpoint;
    let known = |token: &u32| (*token as usize) < shape.vocabulary;
    let tokens: Vec<u32> = tokenizer.encode(text, false)?.into_iter().filter(known).collect();
    if tokens.len() < MIN_TOKENS {
        return Err(Error::ShortCalibration(tokens.len()));
    }

    // The windows are spread over a longer text.
    let mut step = Step::default();
    let window_blocks = WINDOW_TOKENS / BLOCK_TOKENS;
    let blocks: Vec<_> = (0..(WINDOWS * window_blocks) as u32).map(BlockId).collect();
    let sections = tokens.chunks(WINDOW_TOKENS.max(tokens.len().div_ceil(WINDOWS)));
    for (section, table) in sections.zip(blocks.chunks(window_blocks)) {
        let window: Vec<u32> =
            tokenizer.bos().filter(known).iter().chain(section).copied().take(WINDOW_TOKENS).collect();
        step.push_prefill(&window, 0..window.len(), table);
    }

    let mut residual = vec![0.0; step.rows.len() * shape.hidden];
    for (row, out) in step.rows.iter().zip(residual.chunks_mut(shape.hidden)) {
        weights.embedding.read(row.token as usize, out);
    }
    device.allocate_kv(blocks.len())?;
    device.write(Buffer::Residual, &residual)?;
    Ok(step)
}
