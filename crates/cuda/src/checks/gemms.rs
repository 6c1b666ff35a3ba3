//! Holds each tiling, and its variant for adapters, against the scalar reference.

use std::sync::Arc;

use mkml_flywheel::Architecture;
use mkml_model::Result;
use mkml_model::selftest::{self, Check, Depth};

use super::{CAPACITY, SMALL_WAVE};
use crate::device::Settings;
use crate::tiling::{BASELINE, Tiling};
use crate::{Cuda, Gpu};

pub fn tilings(gpu: &Arc<Gpu>, model: &Architecture, depth: Depth) -> Result<Vec<Check>> {
    let tilings = gpu.tilings(gpu.allowed());
    gpu.prepare_tilings(&tilings, Tiling::variant)?;
    let mut device = Cuda::optimized(gpu, model, CAPACITY)?;
    each_on_trial(gpu, &tilings, |tiling| products(&mut device, tiling, SMALL_WAVE, depth))
}

/// Checks the adapters' variants of every tiling, or of the narrowest and a wide one.
pub fn adapters(gpu: &Arc<Gpu>, model: &Architecture, depth: Depth) -> Result<Vec<Check>> {
    let tilings = match depth {
        Depth::Quick => vec![BASELINE[0], BASELINE[3]],
        Depth::Thorough => gpu.tilings(gpu.allowed()),
    };
    gpu.prepare_tilings(&tilings, Tiling::adapting_variant)?;
    let mut device = Cuda::optimized(gpu, model, CAPACITY)?;
    each_on_trial(gpu, &tilings, |tiling| adapted_products(&mut device, tiling))
}

fn each_on_trial(
    gpu: &Gpu,
    tilings: &[Tiling],
    mut check: impl FnMut(Tiling) -> Result<Vec<Check>>,
) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for &tiling in tilings {
        let own = gpu.trials.run(tiling.needs(), tiling, || check(tiling))?;
        checks.extend(own.into_iter().map(|check| Check { name: format!("{tiling}, {}", check.name), ..check }));
    }
    Ok(checks)
}

pub(super) fn products(device: &mut Cuda, tiling: Tiling, wave: usize, depth: Depth) -> Result<Vec<Check>> {
    insist_on(device, tiling, wave)?;
    // Every group of a block tile's tokens must be used, and the last left ragged.
    let width = tiling.tokens();
    let row_counts = match depth {
        Depth::Quick => &[if width < 64 { width + 5 } else { width - 3 }][..],
        Depth::Thorough => &[1, width / 2 + 1, width, width + 13],
    };
    selftest::products_at(device, row_counts)
}

pub(super) fn adapted_products(device: &mut Cuda, tiling: Tiling) -> Result<Vec<Check>> {
    insist_on(device, tiling, SMALL_WAVE)?;
    selftest::adapters(device, tiling.tokens() + 13)
}

pub(super) fn insist_on(device: &mut Cuda, tiling: Tiling, wave: usize) -> Result<()> {
    let optimizations = device.settings.optimizations.iter().chain(tiling.needs().iter()).collect();
    device.apply(Settings { optimizations, ..device.settings });
    device.gemm.insist_on(&device.gpu, &device.frame.stream, tiling, wave)
}
