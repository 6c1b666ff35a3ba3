//! What only this back end has to check: that every tiling gives the same results.

use std::sync::Arc;

use mkml_flywheel::Shape;
use mkml_model::selftest::{self, CAPACITY, Check, Depth};
use mkml_model::{Error, Result};

use crate::product::{Plan, TILINGS};
use crate::{Cuda, Gpu};

/// Holds each tiling against the scalar reference.
pub fn tilings(gpu: &Arc<Gpu>, shape: &Shape, depth: Depth) -> Result<Vec<Check>> {
    let (mut device, mut checks) = (Cuda::new(gpu, shape, CAPACITY)?, Vec::new());
    for (index, tiling) in TILINGS.into_iter().enumerate() {
        // So small a wave leaves small matrices with both whole and split patches.
        device.multiplier.insist_on(Plan { tiling: index, wave: 7 });
        let label = format!("tiling {index} ({} × {})", tiling.rows(), tiling.tokens());
        let labelled = |check: Check| Check { name: format!("{label}, {}", check.name), ..check };
        checks.extend(selftest::products(&mut device, shape, depth)?.into_iter().map(labelled));
    }
    Ok(checks)
}

/// Runs every kernel that a model will use on small inputs.
pub fn before_serving(gpu: &Arc<Gpu>, shape: &Shape) -> Result<()> {
    // Between them these have each of the model's dimensions, and no large matrix.
    let thin = Shape { layers: 1, hidden: 64, ..shape.clone() };
    let hollow =
        Shape { layers: 1, heads: 1, kv_heads: 1, head_dim: 64, intermediate: 128, vocabulary: 64, ..shape.clone() };
    let mut checks = tilings(gpu, &hollow, Depth::Quick)?;
    for shape in [thin, hollow] {
        checks.extend(selftest::run(&mut Cuda::new(gpu, &shape, CAPACITY)?, &shape, Depth::Quick)?);
    }
    checks.into_iter().find(|check| !check.passed()).map_or(Ok(()), |Check { name, error, tolerance }| {
        Err(Error::Device(format!(
            "on the {gpu}, a kernel disagrees with the scalar reference ({name}: error {error:.1e}, \
             at most {tolerance:.0e}). Report the output of `mkml selftest --device cuda`"
        )))
    })
}
