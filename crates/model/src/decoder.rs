//! The Mistral and Llama decoder.

use mkml_flywheel::{Matrix, MatrixId, Role, Shape};

use crate::{Buffer, Device, Result, Sample, Step};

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
    /// Indexed by [`Role`].
    layers: Vec<[M; 4]>,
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
        let layers = (0..shape.layers).map(|layer| {
            let [qkv, attention_out, gate_up, down] = Role::LAYER.map(|role| load(MatrixId::Layer(layer, role)));
            Ok([qkv?, attention_out?, gate_up?, down?])
        });
        let layers = layers.collect::<Result<_>>()?;
        let weights = Weights { embedding, layers, head: load(MatrixId::Head)? };
        Ok(Self { shape: shape.clone(), weights, device })
    }

    pub fn tune(&mut self) -> Result<()> {
        let Weights { layers, head, .. } = &self.weights;
        for role in Role::LAYER {
            self.device.tune(role, &layers.iter().map(|layer| &layer[role as usize]).collect::<Vec<_>>())?;
        }
        self.device.tune(Role::Head, &[head])
    }

    fn forward(&mut self, step: &Step) -> Result<()> {
        let Weights { embedding, layers, head } = &self.weights;
        self.device.execute(step, true, |device| {
            device.embed(step, embedding.as_ref().unwrap_or(head))?;
            for (index, [qkv, attention_out, gate_up, down]) in layers.iter().enumerate() {
                device.linear(Role::Qkv, qkv)?;
                device.attend(step, index)?;
                if index + 1 == layers.len() {
                    // Every key and value is stored by now, so the other rows have nothing left to give.
                    device.keep_outputs(step)?;
                }
                device.linear(Role::AttentionOut, attention_out)?;
                device.linear(Role::GateUp, gate_up)?;
                device.linear(Role::Down, down)?;
            }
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
