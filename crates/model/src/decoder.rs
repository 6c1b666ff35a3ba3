//! The Mistral and Llama decoder.

use mkml_flywheel::{Matrix, MatrixId, Role, Shape};

use crate::{Buffer, Device, Layers, Result, Sample, Step};

/// A loaded model, whatever its device.
pub trait Runner: Send {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()>;

    /// Returns a sample for each of the step's draws.
    fn run(&mut self, step: &Step) -> Result<&[Sample]>;

    /// Returns the logits of each of the step's outputs.
    fn logits(&mut self, step: &Step) -> Result<Vec<Vec<f32>>>;
}

pub struct Decoder<D: Device> {
    shape: Shape,
    weights: Weights<D::Matrix>,
    device: D,
}

struct Weights<M> {
    embedding: Option<M>,
    layers: Layers<M>,
    head: M,
}

impl<D: Device> Decoder<D> {
    /// Moves the matrices that `source` gives onto the device, in the order of [`MatrixId::all`].
    pub fn load<'a>(
        mut device: D,
        shape: &Shape,
        mut source: impl FnMut(MatrixId) -> Result<Matrix<'a>>,
    ) -> Result<Self> {
        let mut load = |id| device.load(&source(id)?);
        let embedding = (!shape.tied_head).then(|| load(MatrixId::Embedding)).transpose()?;
        let layers = Layers::load(shape.layers, |layer, role| load(MatrixId::Layer(layer, role)))?;
        let weights = Weights { embedding, layers, head: load(MatrixId::Head)? };
        Ok(Self { shape: shape.clone(), weights, device })
    }

    pub fn tune(&mut self) -> Result<()> {
        self.weights.layers.tune(&mut self.device)?;
        self.device.tune(Role::Head, &[&self.weights.head])
    }

    fn forward(&mut self, step: &Step) -> Result<()> {
        let Weights { embedding, layers, head } = &self.weights;
        self.device.execute(step, true, |device| {
            device.embed(step, embedding.as_ref().unwrap_or(head))?;
            layers.forward(device, step)?;
            device.linear(Role::Head, head)?;
            device.sample(step)
        })
    }
}

impl<D: Device> Runner for Decoder<D> {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.device.allocate_kv(blocks)
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        self.forward(step)?;
        self.device.samples()
    }

    fn logits(&mut self, step: &Step) -> Result<Vec<Vec<f32>>> {
        self.forward(step)?;
        let padded = self.device.read(Buffer::Logits, step.outputs.len())?;
        Ok(padded.chunks(Buffer::Logits.width(&self.shape)).map(|row| row[..self.shape.vocabulary].into()).collect())
    }
}
