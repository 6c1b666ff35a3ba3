//! A language model: an embedding, the layers, a head and sampling.

use mkml_flywheel::{Matrix, MatrixId, Role};

use crate::{AdapterSlots, Buffer, Device, Error, HostKv, Layers, Result, Sample, Step, StepCosts, configure_layer};

/// A loaded model, whatever its device.
pub trait ModelRunner: Send {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()>;

    /// Returns a sample for each of the step's draws.
    fn run(&mut self, step: &Step) -> Result<&[Sample]>;

    /// Returns the logits of each of the step's outputs.
    fn logits(&mut self, step: &Step) -> Result<Vec<Vec<f32>>>;

    fn step_costs(&self) -> StepCosts {
        StepCosts::default()
    }

    /// `None` unless its device gains by being given a step while another runs.
    fn queue(&mut self) -> Option<&mut dyn StepQueue> {
        None
    }

    /// `None` if it has no room for adapters.
    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        None
    }

    /// See [`Device::allocate_host_kv`].
    fn allocate_host_kv(&mut self, _slots: usize) -> Result<()> {
        Err(Error::Device("this model has no host cache".into()))
    }

    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        None
    }
}

/// [`ModelRunner::run`] in two halves, so that the host's work for a step can overlap the device's for the one before.
pub trait StepQueue {
    /// Returns without waiting. At most two steps may be uncollected.
    fn submit(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest uncollected step, and returns a sample for each of its draws.
    fn collect(&mut self) -> Result<&[Sample]>;
}

pub struct Decoder<D: Device> {
    weights: DecoderWeights<D::Matrix>,
    device: D,
    /// What the scheduler is told.
    pub costs: StepCosts,
    uncollected: usize,
}

struct DecoderWeights<M> {
    embedding: Option<M>,
    layers: Layers<M>,
    head: M,
}

impl<D: Device> Decoder<D> {
    /// Moves what `source` gives onto the device, in the order of [`MatrixId::all`].
    pub fn load<'a>(mut device: D, mut source: impl FnMut(MatrixId) -> Result<Matrix<'a>>) -> Result<Self> {
        let architecture = device.architecture().clone();
        let shape = architecture.shape();
        let mut load = |id| {
            let mut matrix = source(id)?;
            if let MatrixId::Layer(layer, Role::Qkv) = id {
                configure_layer(&mut device, layer, &architecture.layers()[layer], matrix.qk_norm.take())?;
            }
            device.load(&matrix)
        };
        let embedding = if shape.tied_head { None } else { Some(load(MatrixId::Embedding)?) };
        let layers = Layers::load(shape.layers, |layer, role| load(MatrixId::Layer(layer, role)))?;
        let weights = DecoderWeights { embedding, layers, head: load(MatrixId::Head)? };
        Ok(Self { weights, device, costs: StepCosts::default(), uncollected: 0 })
    }

    pub fn tune_gemms(&mut self) -> Result<()> {
        self.weights.layers.tune(&mut self.device)?;
        self.device.tune(Role::Head, &[&self.weights.head])
    }

    pub fn device_mut(&mut self) -> &mut D {
        &mut self.device
    }

    /// See [`Device::allocate_adapters`].
    pub fn allocate_adapters(&mut self, slots: usize, max_rank: usize) -> Result<()> {
        self.device.allocate_adapters(slots, max_rank)
    }

    fn forward(&mut self, step: &Step) -> Result<()> {
        self.weights.forward(&mut self.device, step)
    }
}

impl<M> DecoderWeights<M> {
    fn forward(&self, device: &mut impl Device<Matrix = M>, step: &Step) -> Result<()> {
        device.execute(step, true, |device| {
            device.embed(step, self.embedding.as_ref().unwrap_or(&self.head))?;
            self.layers.forward(device, step)?;
            device.linear(MatrixId::Head, &self.head)?;
            device.sample(step)
        })
    }
}

impl<D: Device> StepQueue for Decoder<D> {
    fn submit(&mut self, step: &Step) -> Result<()> {
        assert!(self.uncollected < 2, "a third step would overwrite the first one's samples");
        self.forward(step)?;
        self.uncollected += 1;
        Ok(())
    }

    fn collect(&mut self) -> Result<&[Sample]> {
        self.uncollected = self.uncollected.checked_sub(1).expect("a step has been submitted");
        if self.uncollected == 0 { self.device.samples() } else { self.device.earlier_samples() }
    }
}

impl<D: Device> ModelRunner for Decoder<D> {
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
        let shape = self.device.architecture().shape();
        Ok(padded.chunks(Buffer::Logits.width(shape)).map(|row| row[..shape.vocabulary].into()).collect())
    }

    fn step_costs(&self) -> StepCosts {
        self.costs.clone()
    }

    fn queue(&mut self) -> Option<&mut dyn StepQueue> {
        if self.device.runs_ahead() { Some(self) } else { None }
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        self.device.adapter_slots()
    }

    fn allocate_host_kv(&mut self, slots: usize) -> Result<()> {
        self.device.allocate_host_kv(slots)
    }

    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        self.device.host_kv()
    }
}
