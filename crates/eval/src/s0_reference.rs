//! The checkpoint in s0 on a device, for a model too large to run in f32 on the CPU.
//!
//! Each matrix is quantized for the very tokens that it then takes, and dropped. So the device holds one at a time.

use std::ops::ControlFlow::Continue;

use mkml_flywheel::{MatrixId, Profile, Role, Shape};
use mkml_loader::Checkpoint;
use mkml_model::encode::MatrixQuantizer;
use mkml_model::{BLOCK_TOKENS, BlockId, Buffer, Capacity, Device, Step};
use mkml_quantizer::Calibrator;

use crate::sequence::WINDOW;
use crate::{Error, Predictor, Sequence};

pub struct S0Reference<D: Device> {
    shape: Shape,
    head: D::Matrix,
    device: D,
    /// For each sequence, its scored rows of the residual stream after the last layer.
    states: Vec<Vec<f32>>,
}

impl Sequence {
    /// What the device of an [`S0Reference`] must be built for, with one layer of the checkpoint.
    pub fn capacity_for_all(sequences: &[Self]) -> Capacity {
        let lengths = sequences.iter().map(|sequence| sequence.tokens.len());
        Capacity { rows: lengths.clone().sum(), outputs: WINDOW / 2, context: lengths.fold(1, usize::max) }
    }
}

impl<D: Device> S0Reference<D> {
    /// The checkpoint must have every token of the sequences.
    pub fn run(
        device: D,
        encoder: Box<dyn MatrixQuantizer<D>>,
        checkpoint: &Checkpoint,
        sequences: &[Sequence],
        mut finished_layer: impl FnMut(),
    ) -> Result<Self, Error> {
        let weights = &checkpoint.weights;
        let shape = checkpoint.shape();
        let mut step = Step::default();
        let mut blocks = (0..).map(BlockId);
        let mut scored_rows = Vec::new();
        for sequence in sequences {
            let table: Vec<_> = blocks.by_ref().take(sequence.tokens.len().div_ceil(BLOCK_TOKENS)).collect();
            let first = step.push_prefill(&sequence.tokens, 0..sequence.tokens.len(), &table).start;
            scored_rows.push(first + sequence.scored().start..first + sequence.scored().end);
        }
        let rows = step.rows.len();

        let mut calibrator =
            Calibrator::new(device, encoder, shape, step, |row, out| weights.embedding.read(row.token as usize, out))?;
        let ids = MatrixId::all(shape).filter(|&id| id != MatrixId::Embedding).collect();
        let mut head = None;
        calibrator.encode_all(checkpoint, Profile::S0, ids, |id, matrix| {
            match id {
                MatrixId::Head => head = Some(matrix),
                MatrixId::Layer(_, Role::Down) => finished_layer(),
                _ => {}
            }
            Continue(())
        })?;

        let mut device = calibrator.into_device();
        let residual = device.read(Buffer::Residual, rows)?;
        let states = scored_rows.iter().map(|rows| residual[rows.start * shape.hidden..rows.end * shape.hidden].into());
        let head = device.load(&head.expect("every model has one"))?;
        Ok(Self { shape: shape.clone(), head, device, states: states.collect() })
    }
}

impl<D: Device> Predictor for S0Reference<D> {
    fn predict(&mut self, index: usize, sequence: &Sequence) -> Result<Vec<Vec<f32>>, Error> {
        let rows = sequence.scored().len();
        let mut step = Step { outputs: (0..rows as u32).collect(), ..Step::default() };
        step.push_prefill(&sequence.tokens[..rows], 0..rows, &vec![BlockId(0); rows.div_ceil(BLOCK_TOKENS)]);
        self.device.write(Buffer::Residual, &self.states[index])?;
        self.device.execute(&step, false, |device| device.linear(MatrixId::Head, &self.head))?;
        let padded = self.device.read(Buffer::Logits, rows)?;
        Ok(padded.chunks(Buffer::Logits.width(&self.shape)).map(|row| row[..self.shape.vocabulary].into()).collect())
    }
}
