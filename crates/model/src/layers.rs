//! The stack of decoder layers, which a language model and a classifier have in common.

use mkml_flywheel::{Layer, MatrixId, Operation, QkNorm, Role};

use crate::{AttentionParams, Device, Result, Step};

/// Each layer's matrices, in the order of [`Role::LAYER`].
pub struct Layers<M>(Vec<[M; 4]>);

/// Has the device's layer `slot` attend as `layer` does.
pub fn configure_layer(device: &mut impl Device, slot: usize, layer: &Layer, qk_norm: Option<QkNorm>) -> Result<()> {
    let params = AttentionParams::new(device.architecture().shape(), layer, qk_norm)?;
    device.configure_attention(slot, &params)
}

impl<M> Layers<M> {
    pub fn load<E>(
        count: usize,
        mut matrix: impl FnMut(usize, Role) -> std::result::Result<M, E>,
    ) -> std::result::Result<Self, E> {
        let layer = |layer| {
            let mut load = |role| matrix(layer, role);
            Ok([load(Role::Qkv)?, load(Role::AttentionOut)?, load(Role::GateUp)?, load(Role::Down)?])
        };
        (0..count).map(layer).collect::<std::result::Result<_, E>>().map(Self)
    }

    pub fn tune(&self, device: &mut impl Device<Matrix = M>) -> Result<()> {
        let of_role = |role: Role| self.0.iter().map(|layer| &layer[role as usize]).collect::<Vec<_>>();
        Role::LAYER.into_iter().try_for_each(|role| device.tune(role, &of_role(role)))
    }

    /// Takes the residual stream through every layer. Only the step's output rows come out.
    pub fn forward(&self, device: &mut impl Device<Matrix = M>, step: &Step) -> Result<()> {
        for (index, matrices) in self.0.iter().enumerate() {
            for operation in Layer::OPERATIONS {
                match *operation {
                    Operation::Linear(role) => device.linear(MatrixId::Layer(index, role), &matrices[role as usize])?,
                    Operation::Attention => {
                        device.anticipate(&matrices[Role::GateUp as usize]);
                        device.attend(step, index)?;
                        if index + 1 == self.0.len() {
                            // Every key and value is stored by now, so the other rows have nothing left to give.
                            device.keep_outputs(step)?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
