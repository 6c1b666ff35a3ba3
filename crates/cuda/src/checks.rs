//! What only this back end has to check: that neither a tiling nor a graph changes a result.

use std::sync::Arc;

use fastrand::Rng;
use mkml_flywheel::Shape;
use mkml_model::selftest::{self, CAPACITY, Check, Depth};
use mkml_model::{BlockId, Decoder, Draw, Error, Result, Runner, Step, random};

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

/// Runs decode steps of several sizes through one graph, and then each again without it.
pub fn graphs(gpu: &Arc<Gpu>, shape: &Shape) -> Result<Check> {
    let (shape, mut rng) = (&Shape { layers: 1, ..shape.clone() }, Rng::with_seed(5));
    let matrix = |id: mkml_flywheel::MatrixId| Ok(random::matrix(&mut rng, shape, id.role(), 0));
    let mut decoder = Decoder::load(Cuda::new(gpu, shape, CAPACITY)?, shape, matrix)?;
    let (blocks, mut step) = ([0, 1, 2, 3, 4, 5, 6].map(BlockId), Step::default());
    let ((table, tails), prompt) = (blocks.split_at(2), [0; 33]);
    decoder.allocate_kv(blocks.len())?;
    step.push_prefill(&prompt, 0..prompt.len(), table);
    decoder.run(&step)?;

    let (reply, mut differences) = ([shape.vocabulary as u32 - 1; 2], 0);
    for (candidates, replied) in [(5, 1), (2, 2)] {
        step.clear();
        for row in step.push_decode(
            prompt.len(),
            table,
            tails.chunks(1).take(candidates).map(|tail| (&reply[..replied], tail)),
        ) {
            let output = step.push_output(row);
            step.draws.push(Draw { top_k: 9, ..Draw::unfiltered(output, 0.2 * row as f32) });
        }
        let replayed = decoder.run(&step)?.to_vec();
        // A step with more draws than rows is never a graph.
        step.draws.push(step.draws[0]);
        differences += replayed.iter().zip(decoder.run(&step)?).filter(|(a, b)| a.chosen != b.chosen).count();
    }
    Ok(Check { name: "draws that differ in a graph".into(), error: differences as f32, tolerance: 0.0 })
}

/// Runs every kernel that a model will use on small inputs.
pub fn before_serving(gpu: &Arc<Gpu>, shape: &Shape) -> Result<()> {
    // Between them these have each of the model's dimensions, and no large matrix.
    let thin = Shape { layers: 1, hidden: 64, ..shape.clone() };
    let hollow =
        Shape { layers: 1, heads: 1, kv_heads: 1, head_dim: 64, intermediate: 128, vocabulary: 64, ..shape.clone() };
    let mut checks = tilings(gpu, &hollow, Depth::Quick)?;
    checks.push(graphs(gpu, &hollow)?);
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
