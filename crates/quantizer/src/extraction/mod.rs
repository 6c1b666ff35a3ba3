//! Finds the LoRA in a merged checkpoint, a matrix at a time. `docs/quantization.md` explains the method.

mod change;
mod dense;
mod fit;

use mkml_flywheel::{Lora, MatrixId, Projection, Role};
use mkml_loader::{DecoderTensors, Tensor};
use rayon::prelude::*;

use self::change::{Change, Precision};
use crate::{Error, Result};

/// Tensors are compared in runs of this many rows, and leave memory after each.
const RUN_ROWS: usize = 8192;

/// The two checkpoints must have the same layers.
pub struct Extraction<'a> {
    pub merged: &'a DecoderTensors,
    pub original: &'a DecoderTensors,
    pub max_rank: usize,
    /// Is told of each layer.
    pub finished: &'a dyn Fn(usize),
}

impl Extraction<'_> {
    pub fn run(&self) -> Result<Lora> {
        let mut lora = Lora::default();
        for layer in 0..self.original.architecture().shape().layers {
            for role in Role::LAYER {
                self.extract(layer, role, &mut lora)?;
            }
            // Early, to waste no time. But a full fine-tune should be refused for its rank, and not for some norm.
            if layer == 0 {
                self.check_frozen()?;
            }
            (self.finished)(layer);
        }
        Ok(lora)
    }

    fn extract(&self, layer: usize, role: Role, lora: &mut Lora) -> Result<()> {
        let merged = self.merged.linear(MatrixId::Layer(layer, role)).weights;
        let original = self.original.linear(MatrixId::Layer(layer, role)).weights;
        for (index, &projection) in Projection::of(role).iter().enumerate() {
            if first_changed_row(&original[index], &merged[index]).is_none() {
                continue;
            }
            let change = Change::between(&original[index], &merged[index])?;
            let update = fit::low_rank(&change, self.max_rank)?;
            tracing::debug!("{} has rank {}", change.tensor, update.rank());
            lora.insert(layer, projection, update);
        }
        Ok(())
    }

    /// All that an adapter cannot carry must be as it was.
    fn check_frozen(&self) -> Result<()> {
        for id in MatrixId::all(self.original.architecture().shape()) {
            let original = self.original.linear(id);
            let merged = self.merged.linear(id);
            original.vectors().zip(merged.vectors()).try_for_each(|(old, new)| check_unchanged(old, new))?;
        }
        check_unchanged(&self.original.embedding, &self.merged.embedding)?;
        check_unchanged(&self.original.head, &self.merged.head)
    }
}

fn check_unchanged(original: &Tensor, merged: &Tensor) -> Result<()> {
    let changed = |how: String| Err(Error::Changed { tensor: merged.name().into(), how });
    if original.dims() != merged.dims() {
        return changed(format!("it is {:?}, and not {:?}", merged.dims(), original.dims()));
    }
    match first_changed_row(original, merged) {
        Some(_) if merged.dims().len() == 1 => changed("its values differ".into()),
        Some(row) => changed(format!("row {row} differs")),
        None => Ok(()),
    }
}

/// Saving it in another type is no change.
fn first_changed_row(original: &Tensor, merged: &Tensor) -> Option<usize> {
    let columns = *merged.dims().last()?;
    let rows = merged.dims().iter().product::<usize>() / columns;
    let is_cast = |(&old, &new): (&f32, &f32)| Precision::ALL.iter().any(|precision| precision.round(old) == new);
    let differs = |row: &usize| {
        let mut old = vec![0.0; columns];
        let mut new = vec![0.0; columns];
        original.read(*row, &mut old);
        merged.read(*row, &mut new);
        old != new && !old.iter().zip(&new).all(is_cast)
    };
    (0..rows).step_by(RUN_ROWS).find_map(|first| {
        let found = (first..rows.min(first + RUN_ROWS)).into_par_iter().find_first(differs);
        original.release();
        merged.release();
        found
    })
}
