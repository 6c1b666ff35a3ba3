//! Chooses the device.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mkml_cuda::{Cuda, CudaQuantizer, Gpu, Optimization};
use mkml_model::encode::MatrixQuantizer;
use mkml_model::{Device, Scalar};
use mkml_quantizer::HostQuantizer;

/// A GPU's steps take a second at most. A large model's can take minutes on a CPU, which does not hang.
pub(crate) const GPU_STEP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU if it suits the kernels, or else the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct BackendOptions {
    pub device: DeviceChoice,
    /// For the CPU's steps. Quantizing and loading use rayon's global pool.
    pub threads: Option<NonZeroUsize>,
    /// `avx512-vnni`, `avx512`, `avx2` or `scalar`. The fastest that the processor has by default.
    pub cpu_kernels: Option<String>,
    /// Picks the GPU's tilings by rule, and does not time them.
    pub no_autotune: bool,
    pub gpu_disable: Vec<Optimization>,
}

impl BackendOptions {
    /// By default, the cores that the cgroup's quota allows.
    pub fn thread_count(&self) -> usize {
        self.threads.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
    }
}

/// A GPU, or the CPU with one set of kernels.
#[derive(Clone)]
pub struct Backend(pub(crate) Kind);

#[derive(Clone)]
pub(crate) enum Kind {
    Cuda(Arc<Gpu>),
    #[cfg(target_arch = "x86_64")]
    Simd {
        isa: mkml_cpu::Isa,
        threads: usize,
    },
    Scalar,
}

impl Backend {
    pub fn choose(options: &BackendOptions) -> Result<Self> {
        let open = |ordinal| Gpu::open(ordinal, crate::cache::locks::kernels(), !options.no_autotune);
        let gpu = match options.device {
            DeviceChoice::Cpu => return Self::cpu(options),
            DeviceChoice::Cuda(ordinal) => open(ordinal).context("cannot use the GPU")?,
            DeviceChoice::Auto => match open(0) {
                Ok(gpu) => gpu,
                Err(reason) if reason.is_present => {
                    tracing::warn!("using the CPU, although this machine has a GPU: {reason}");
                    return Self::cpu(options);
                }
                Err(reason) => {
                    tracing::info!("using the CPU, since no NVIDIA GPU was found");
                    tracing::debug!("{reason}");
                    return Self::cpu(options);
                }
            },
        };
        tracing::info!("using the GPU, since it suits the kernels: {gpu}");
        let gpu = gpu.without(&options.gpu_disable);
        tracing::info!("the optimizations to try are [{}]", gpu.optimization_names().join(", "));
        Ok(Self(Kind::Cuda(gpu.into())))
    }

    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        if let Kind::Cuda(gpu) = &self.0 { Some(gpu) } else { None }
    }

    /// Repeats `attempt` without each of a GPU's optimizations that fails in it. A kernel has hung after `timeout`, or
    /// by default after a minute. After a hang or a trap, the error is a [`LostContext`](mkml_cuda::LostContext).
    pub fn falling_back<T>(&self, timeout: Option<Duration>, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match self.gpu() {
            Some(gpu) => gpu.falling_back(timeout.unwrap_or(GPU_STEP_TIMEOUT), attempt),
            None => attempt(),
        }
    }

    /// The kernels and threads for a model that runs on the CPU whatever the device.
    pub(crate) fn host_kernels(&self) -> Option<mkml_scorer::CpuKernels> {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Cuda(_) => Some((mkml_cpu::Isa::available().next()?, BackendOptions::default().thread_count())),
            #[cfg(target_arch = "x86_64")]
            Kind::Simd { isa, threads } => Some((isa, threads)),
            _ => None,
        }
    }

    fn cpu(options: &BackendOptions) -> Result<Self> {
        let wanted = options.cpu_kernels.as_deref();
        #[cfg(target_arch = "x86_64")]
        if let Some(isa) = mkml_cpu::Isa::available().find(|isa| wanted.is_none_or(|name| name == isa.name())) {
            return Ok(Self(Kind::Simd { isa, threads: options.thread_count() }));
        }
        match wanted {
            None | Some("scalar") => Ok(Self(Kind::Scalar)),
            Some(name) => bail!("this processor cannot run the {name} kernels. Leave --cpu-kernels out"),
        }
    }
}

/// Pairs each device with the encoder that works where its activations are.
pub(crate) trait Quantizes: Device {
    fn encoder(&self) -> Result<Box<dyn MatrixQuantizer<Self>>> {
        Ok(Box::new(HostQuantizer::default()))
    }
}

impl Quantizes for Scalar {}

#[cfg(target_arch = "x86_64")]
impl Quantizes for mkml_cpu::Cpu {}

impl Quantizes for Cuda {
    fn encoder(&self) -> Result<Box<dyn MatrixQuantizer<Self>>> {
        Ok(Box::new(CudaQuantizer::new(self)?))
    }
}

/// Builds a backend's device and evaluates `$body` with it. A macro, because each arm has its own device type.
macro_rules! with_device {
    ($backend:expr, $model:expr, $capacity:expr, |$device:pat_param| $body:expr) => {
        $crate::backend::with_device!($backend, mkml_cuda::Cuda::new, $model, $capacity, |$device| $body)
    };
    ($backend:expr, $on_gpu:expr, $model:expr, $capacity:expr, |$device:pat_param| $body:expr) => {
        match &$backend.0 {
            $crate::backend::Kind::Cuda(gpu) => {
                let $device = $on_gpu(gpu, $model, $capacity)?;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::backend::Kind::Simd { isa, threads } => {
                let $device = mkml_cpu::Cpu::new($model, $capacity, *isa, *threads)?;
                $body
            }
            $crate::backend::Kind::Scalar => {
                let $device = mkml_model::Scalar::new($model, $capacity);
                $body
            }
        }
    };
}
pub(crate) use with_device;
