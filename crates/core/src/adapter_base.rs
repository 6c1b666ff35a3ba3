//! What a running model keeps in order to take fine-tunes.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mkml_engine::FineTune;
use mkml_flywheel::{Lora, MatrixId, Role, Shape};

use crate::matrices::Matrices;

/// What a fine-tune is checked against, and laid out for. It holds none of the base's files, which a user may rewrite.
pub(crate) struct AdapterBase {
    /// Absent for random weights.
    pub stored: Option<mkml_flywheel::Base>,
    pub shape: Shape,
    /// For each layer, by role.
    input_norms: Vec<Vec<Vec<f32>>>,
    pub max_rank: usize,
}

impl AdapterBase {
    pub fn new(matrices: &Matrices, max_rank: usize) -> Result<Self> {
        let shape = matrices.shape().clone();
        let of_layer =
            |layer| Role::LAYER.iter().map(|&role| matrices.input_norm(MatrixId::Layer(layer, role))).collect();
        let input_norms = (0..shape.layers).map(of_layer).collect::<mkml_model::Result<_>>()?;
        let stored = if let Matrices::Stored(flywheel) = matrices { Some(flywheel.as_ref().into()) } else { None };
        Ok(Self { stored, shape, input_norms, max_rank })
    }

    pub fn check_rank(&self, source: &str, rank: usize) -> Result<()> {
        let most = self.max_rank;
        ensure!(rank <= most, "{source} does not fit: its rank is {rank}, and the server's --max-lora-rank is {most}");
        Ok(())
    }

    pub fn lay_out(&self, lora: &Lora) -> Result<Arc<FineTune>> {
        let input_norm = |layer: usize, role: Role| Ok(self.input_norms[layer][role as usize].clone());
        Ok(FineTune::new(mkml_model::Adapter::new(lora, &self.shape, input_norm)?).into())
    }
}
