//! The checks on small inputs that come before a model serves. Each is skipped once it has passed on this kind of card.

use std::sync::Arc;

use mkml_flywheel::{Activation, Architecture, Layer, Shape};
use mkml_model::selftest::{self, Check, Depth};
use mkml_model::{Error, Result};

use super::gemms::{adapted_products, products};
use super::{CAPACITY, SMALL_WAVE, host_cache, steps};
use crate::device::Settings;
use crate::optimization::Optimizations;
use crate::tiling::{BASELINE, Tiling};
use crate::{Cuda, Gpu, Optimization};

/// Has the model's residual stream, and no large matrix.
fn hollow(model: &Architecture) -> Architecture {
    model.resized(|shape| Shape {
        layers: 1,
        heads: 1,
        kv_heads: 1,
        head_dim: 64,
        intermediate: 128,
        vocabulary: 64,
        ..shape
    })
}

/// Has all of the model's dimensions but its residual stream.
fn thin(model: &Architecture) -> Architecture {
    model.resized(|shape| Shape { layers: 1, hidden: 64, ..shape })
}

/// Holds the baseline's kernels against the scalar reference, and then the tilings that the tuner may choose.
pub fn before_serving(gpu: &Arc<Gpu>, architecture: &Architecture) -> Result<()> {
    // Between them these have each of the model's dimensions.
    let thin = thin(architecture);
    let hollow = hollow(architecture);
    check_once(gpu, &format!("tilings and graphs {hollow:?}"), || {
        let mut checks = vec![steps::graphs_with(gpu, &hollow, Settings::default())?];
        let mut device = Cuda::new(gpu, &hollow, CAPACITY)?;
        for tiling in BASELINE {
            checks.extend(products(&mut device, tiling, SMALL_WAVE, Depth::Quick)?);
        }
        Ok(checks)
    })?;
    for model in [&hollow, &thin] {
        check_once(gpu, &format!("kernels {model:?}"), || {
            selftest::run(&mut Cuda::new(gpu, model, CAPACITY)?, Depth::Quick)
        })?;
    }
    // Those checks had the first layer, but without biases or the weights of its norms.
    let is_unchecked = |layer: &&Layer| **layer != thin.layers()[0] || layer.qk_norm || !layer.biases.is_empty();
    for layer in architecture.layers().iter().filter(is_unchecked) {
        check_once(gpu, &format!("layer {thin:?} {layer:?}"), || {
            selftest::layers(&mut Cuda::new(gpu, &thin, CAPACITY)?, std::slice::from_ref(layer), Depth::Quick)
        })?;
    }
    try_tilings(gpu)
}

/// Tries each tiling beyond the baseline that the tuner may choose. A tiling is the same kernel for every model.
pub(crate) fn try_tilings(gpu: &Arc<Gpu>) -> Result<()> {
    let tilings = gpu.tilings(Settings::by_rule(gpu).optimizations);
    gpu.prepare_tilings(&tilings, Tiling::variant)?;
    // Enough of K to go around the longest ring of stages, and end within one. Each activation has its epilogue.
    let split =
        hollow(&Architecture::mistral_small()).resized(|shape| Shape { hidden: 256, intermediate: 2240, ..shape });
    let unsplit = split.resized(|shape| Shape { activation: Activation::Gelu, ..shape });
    for alike in tilings[BASELINE.len()..].chunk_by(|a, b| a.needs() == b.needs()) {
        gpu.trials.check_once(&format!("{alike:?}"), || {
            for (model, wave) in [(&split, SMALL_WAVE), (&unsplit, 1)] {
                let mut device = Cuda::new(gpu, model, CAPACITY)?;
                for &tiling in alike {
                    trial(gpu, tiling.needs(), tiling, || products(&mut device, tiling, wave, Depth::Quick))?;
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Runs the kernels that a model's device has built for adapters.
pub fn before_serving_adapters(gpu: &Arc<Gpu>, model: &Architecture) -> Result<()> {
    let mut tilings = gpu.tilings(gpu.allowed());
    tilings.retain(|tiling| gpu.has_built(&tiling.adapting_variant()));
    let small = hollow(model).resized(|shape| Shape { hidden: 128, ..shape });
    let mut cases = Vec::from_iter(tilings.iter().map(|&tiling| (small.clone(), tiling, Optimizations::NONE)));
    cases.extend([hollow(model), thin(model)].map(|model| (model, tilings[0], Optimizations::NONE)));
    if gpu.allowed().contains(Optimization::KernelOverlap) {
        cases.push((small, tilings[tilings.len() - 1], Optimizations::NONE.with(Optimization::KernelOverlap)));
    }
    for (model, tiling, beside) in cases {
        gpu.trials.check_once(&format!("adapters {model:?} {tiling:?} {beside:?}"), || {
            let mut device = Cuda::new(gpu, &model, CAPACITY)?;
            device.apply(Settings::of(beside));
            let suspects = tiling.needs().iter().chain(beside.iter()).collect();
            trial(gpu, suspects, tiling, || adapted_products(&mut device, tiling))
        })?;
    }
    Ok(())
}

/// Runs the copies that a model's host cache will make.
pub fn before_serving_host_cache(gpu: &Arc<Gpu>, shape: &Shape) -> Result<()> {
    all_passed(vec![host_cache(gpu, shape, 3)?]).map_err(|error| in_the_baseline(gpu, &error))
}

fn check_once(gpu: &Gpu, key: &str, run: impl FnOnce() -> Result<Vec<Check>>) -> Result<()> {
    gpu.trials.check_once(key, || all_passed(run()?).map_err(|error| in_the_baseline(gpu, &error)))
}

fn trial(gpu: &Gpu, suspects: Optimizations, tiling: Tiling, run: impl FnOnce() -> Result<Vec<Check>>) -> Result<()> {
    gpu.trials.run(suspects, tiling, || all_passed(run()?))
}

fn all_passed(checks: Vec<Check>) -> Result<()> {
    let Some(Check { name, error, tolerance }) = checks.into_iter().find(|check| !check.passed()) else {
        return Ok(());
    };
    Err(Error::Device(format!(
        "a kernel disagrees with the scalar reference ({name}: error {error:.1e}, at most {tolerance:.0e})"
    )))
}

fn in_the_baseline(gpu: &Gpu, error: &Error) -> Error {
    Error::Device(format!("on the {gpu}, {error}. Report the output of `mkml selftest --device cuda`"))
}
