//! Checks a back end's kernels against the scalar reference.

use anyhow::{Context, Result};
use mkml_cuda::{Cuda, CudaQuantizer};
use mkml_flywheel::Architecture;
use mkml_model::selftest::{Check, Depth};
use mkml_model::{Device, selftest};
use mkml_quantizer::HostQuantizer;

use crate::backend::{Backend, with_device};

const QUICK_ROW_LENGTH: usize = 8192;

#[non_exhaustive]
pub struct SelfTest {
    pub device: String,
    /// Each with a description of the shape that it ran on.
    pub checks: Vec<(String, Check)>,
}

impl SelfTest {
    pub fn run(backend: &Backend, depth: Depth) -> Result<Self> {
        backend.falling_back(None, || Self::attempt(backend, depth))
    }

    fn attempt(backend: &Backend, depth: Depth) -> Result<Self> {
        let mut test = Self { device: String::new(), checks: Vec::new() };
        for model in selftest::models() {
            test.add(&model, |device_name| {
                let mut checks = with_device!(backend, Cuda::optimized, &model, selftest::CAPACITY, |mut device| {
                    *device_name = device.describe();
                    selftest::run(&mut device, depth)?
                });
                if let Some(gpu) = backend.gpu() {
                    // A tiling is the same kernel for every shape, and the longest rows take half of all the time.
                    if depth == Depth::Thorough || model.shape().intermediate <= QUICK_ROW_LENGTH {
                        checks.extend(mkml_cuda::checks::tilings(gpu, &model, depth)?);
                    }
                    checks.push(mkml_cuda::checks::graphs(gpu, &model)?);
                    checks.push(mkml_cuda::checks::cache_hit(gpu, &model)?);
                    checks.push(mkml_cuda::checks::host_cache(gpu, model.shape(), 3)?);
                }
                Ok(checks)
            })?;
        }
        for model in selftest::layer_models() {
            test.add(&model, |_| {
                with_device!(backend, Cuda::optimized, &model, selftest::CAPACITY, |mut device| {
                    Ok(selftest::layers(&mut device, &selftest::varied_layers(&model), depth)?)
                })
            })?;
        }
        let model = selftest::adapter_model();
        test.add(&model, |_| match backend.gpu() {
            Some(gpu) => Ok(mkml_cuda::checks::adapters(gpu, &model, depth)?),
            None => with_device!(backend, Cuda::optimized, &model, selftest::CAPACITY, |mut device| {
                Ok(selftest::adapters(&mut device, 77)?)
            }),
        })?;
        let model = selftest::long_model();
        if let Some(gpu) = backend.gpu() {
            test.add(&model, |_| {
                let mut device = Cuda::optimized(gpu, &model, selftest::CAPACITY)?;
                let mut encoder = CudaQuantizer::new(&device)?;
                Ok(selftest::encoding(&mut device, &mut encoder, &mut HostQuantizer::default())?)
            })?;
        }
        if depth == Depth::Thorough {
            test.add(&model, |_| {
                with_device!(backend, Cuda::optimized, &model, selftest::LONG_CAPACITY, |mut device| {
                    Ok(selftest::long_attention(&mut device)?)
                })
            })?;
        }
        Ok(test)
    }

    /// `run` may fill in the device's name.
    fn add(&mut self, model: &Architecture, run: impl FnOnce(&mut String) -> Result<Vec<Check>>) -> Result<()> {
        let shape = model.shape();
        let heads = format!(
            "{:?}, {} heads of {} on {} KV heads",
            shape.activation, shape.heads, shape.head_dim, shape.kv_heads
        );
        let checks = run(&mut self.device).with_context(|| format!("while checking {heads}"))?;
        self.checks.extend(checks.into_iter().map(|check| (heads.clone(), check)));
        Ok(())
    }
}
