//! Checks a back end's kernels against the scalar reference.

use anyhow::{Context, Result};
use mkml_cuda::{Cuda, CudaEncoder};
use mkml_flywheel::Shape;
use mkml_model::Device;
use mkml_model::selftest::{self, Check, Depth};
use mkml_quantizer::HostEncoder;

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
        for shape in selftest::shapes() {
            test.add(&shape, |device_name| {
                let mut checks = with_device!(backend, Cuda::optimized, &shape, selftest::CAPACITY, |mut device| {
                    *device_name = device.describe();
                    selftest::run(&mut device, &shape, depth)?
                });
                if let Some(gpu) = backend.gpu() {
                    // A tiling is the same kernel for every shape, and the longest rows take half of all the time.
                    if depth == Depth::Thorough || shape.intermediate <= QUICK_ROW_LENGTH {
                        checks.extend(mkml_cuda::checks::tilings(gpu, &shape, depth)?);
                    }
                    checks.push(mkml_cuda::checks::graphs(gpu, &shape)?);
                    checks.push(mkml_cuda::checks::cache_hit(gpu, &shape)?);
                    checks.push(mkml_cuda::checks::host_cache(gpu, &shape, 3)?);
                }
                Ok(checks)
            })?;
        }
        for shape in selftest::layer_shapes() {
            test.add(&shape, |_| {
                with_device!(backend, Cuda::optimized, &shape, selftest::CAPACITY, |mut device| {
                    Ok(selftest::layers(&mut device, &shape, &selftest::varied_layers(&shape), depth)?)
                })
            })?;
        }
        let shape = selftest::adapter_shape();
        test.add(&shape, |_| match backend.gpu() {
            Some(gpu) => Ok(mkml_cuda::checks::adapters(gpu, &shape, depth)?),
            None => with_device!(backend, Cuda::optimized, &shape, selftest::CAPACITY, |mut device| {
                Ok(selftest::adapters(&mut device, &shape, 77)?)
            }),
        })?;
        let shape = selftest::long_shape();
        if let Some(gpu) = backend.gpu() {
            test.add(&shape, |_| {
                let mut device = Cuda::optimized(gpu, &shape, selftest::CAPACITY)?;
                let mut encoder = CudaEncoder::new(&device)?;
                Ok(selftest::encoding(&mut device, &shape, &mut encoder, &mut HostEncoder::default())?)
            })?;
        }
        if depth == Depth::Thorough {
            test.add(&shape, |_| {
                with_device!(backend, Cuda::optimized, &shape, selftest::LONG_CAPACITY, |mut device| {
                    Ok(selftest::long_attention(&mut device, &shape)?)
                })
            })?;
        }
        Ok(test)
    }

    /// `run` may fill in the device's name.
    fn add(&mut self, shape: &Shape, run: impl FnOnce(&mut String) -> Result<Vec<Check>>) -> Result<()> {
        let heads =
            format!("{:?}, {} heads of {} on {} KV heads", shape.family, shape.heads, shape.head_dim, shape.kv_heads);
        let checks = run(&mut self.device).with_context(|| format!("while checking {heads}"))?;
        self.checks.extend(checks.into_iter().map(|check| (heads.clone(), check)));
        Ok(())
    }
}
