//! What gives logits for the sequences.

use mkml_model::{BLOCK_TOKENS, BlockId, Capacity, ModelRunner, Step};

use crate::{Error, Reference, Sequence};

pub trait Predictor {
    /// The logits of the scored rows of the sequence at `index`.
    fn predict(&mut self, index: usize, sequence: &Sequence) -> Result<Vec<Vec<f32>>, Error>;
}

impl Predictor for Reference {
    fn predict(&mut self, index: usize, sequence: &Sequence) -> Result<Vec<Vec<f32>>, Error> {
        Ok(self.logits(index, sequence.scored())?)
    }
}

/// A quantized model, which takes each sequence as a prompt.
pub struct Prefill<'a> {
    runner: &'a mut dyn ModelRunner,
    capacity: Capacity,
    adapter_slot: Option<usize>,
}

impl<'a> Prefill<'a> {
    /// `capacity` is what the runner was built for. The adapter in the slot must be loaded.
    pub fn new(runner: &'a mut dyn ModelRunner, capacity: Capacity, adapter_slot: Option<usize>) -> Self {
        Self { runner, capacity, adapter_slot }
    }
}

impl Predictor for Prefill<'_> {
    fn predict(&mut self, _: usize, sequence: &Sequence) -> Result<Vec<Vec<f32>>, Error> {
        let scored = sequence.scored();
        let table: Vec<_> = (0..sequence.tokens.len().div_ceil(BLOCK_TOKENS) as u32).map(BlockId).collect();
        self.runner.allocate_kv(table.len())?;
        let mut logits = Vec::new();
        let mut start = 0;
        while start < scored.end {
            let first_output = start.max(scored.start);
            let end = scored.end.min(start + self.capacity.rows).min(first_output + self.capacity.outputs);
            let outputs = (first_output..end).map(|row| (row - start) as u32).collect();
            let mut step = Step { outputs, ..Step::default() };
            let rows = step.push_prefill(&sequence.tokens, start..end, &table);
            if let Some(slot) = self.adapter_slot {
                step.push_adapter(rows, slot);
            }
            if step.outputs.is_empty() {
                self.runner.run(&step)?;
            } else {
                logits.extend(self.runner.logits(&step)?);
            }
            start = end;
        }
        Ok(logits)
    }
}
