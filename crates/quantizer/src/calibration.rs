//! Cuts the calibration text into windows, which make one step.

use mkml_flywheel::Shape;
use mkml_loader::{PromptText, TextEncoder};
use mkml_model::{BLOCK_TOKENS, BlockId, Capacity, Step};

use crate::{Error, Result};

/// Role-play, prose, code and several languages.
pub const TEXT: &str = include_str!("calibration.txt");

const MIN_TOKENS: usize = 64;
const WINDOWS: Windows = Windows { count: 8, tokens: 512 };
/// For a model narrower than [`NARROW`]. Those are for trying mkml on a CPU, where calibration is most of the wait.
const SHORT_WINDOWS: Windows = Windows { count: 8, tokens: 224 };
pub(crate) const NARROW: usize = 1024;

/// What a [`Job`](crate::Job) needs of its device.
pub const CAPACITY: Capacity = Capacity { rows: WINDOWS.count * WINDOWS.tokens, outputs: 1, context: WINDOWS.tokens };

pub struct Windows {
    pub count: usize,
    pub tokens: usize,
}

impl Windows {
    pub(crate) fn for_quantizing(shape: &Shape) -> Self {
        if shape.hidden < NARROW { SHORT_WINDOWS } else { WINDOWS }
    }

    /// The windows are spread over a longer text.
    pub fn cut(self, text: &str, tokenizer: &TextEncoder, shape: &Shape) -> Result<Step> {
        let known = |token: &u32| (*token as usize) < shape.vocabulary;
        let tokens: Vec<u32> =
            tokenizer.encode(&PromptText::template(text), false)?.into_iter().filter(known).collect();
        if tokens.len() < MIN_TOKENS {
            return Err(Error::ShortCalibration { tokens: tokens.len(), least: MIN_TOKENS });
        }
        let (mut step, length) = (Step::default(), self.tokens.min(shape.max_positions));
        let mut blocks = (0..).map(BlockId);
        for section in tokens.chunks(length.max(tokens.len().div_ceil(self.count))) {
            let window: Vec<u32> = tokenizer.bos().filter(known).iter().chain(section).copied().take(length).collect();
            step.push_prefill(
                &window,
                0..window.len(),
                &Vec::from_iter(blocks.by_ref().take(length.div_ceil(BLOCK_TOKENS))),
            );
        }
        Ok(step)
    }
}
