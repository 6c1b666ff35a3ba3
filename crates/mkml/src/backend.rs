//! Chooses the device.

use std::num::NonZeroUsize;
use std::thread;

use anyhow::Result;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DeviceName {
    Auto,
    Cpu,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct BackendArgs {
    /// Where the model runs
    #[arg(long, env = "MKML_DEVICE", default_value = "auto")]
    device: DeviceName,
    /// CPU threads [default: the cores that this process may use]
    #[arg(long, env = "MKML_THREADS")]
    threads: Option<NonZeroUsize>,
    /// The CPU kernels to use [default: the fastest that this processor has]
    #[arg(long, env = "MKML_CPU_KERNELS", value_parser = ["avx512-vnni", "avx512", "avx2", "scalar"])]
    cpu_kernels: Option<String>,
}

#[derive(Clone)]
pub enum Backend {
    #[cfg(target_arch = "x86_64")]
    Simd {
        isa: mkml_cpu::Isa,
        threads: usize,
    },
    Scalar,
}

impl BackendArgs {
    /// Also sizes the thread pool for bulk work, so call it once.
    pub fn choose(&self) -> Result<Backend> {
        // This follows the cgroup's CPU quota.
        let threads = self.threads.map_or_else(thread::available_parallelism, Ok)?.get();
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
        let wanted = self.cpu_kernels.as_deref();
        #[cfg(target_arch = "x86_64")]
        if let Some(isa) = mkml_cpu::Isa::available().find(|isa| wanted.is_none_or(|name| name == isa.name())) {
            return Ok(Backend::Simd { isa, threads });
        }
        match wanted {
            None | Some("scalar") => Ok(Backend::Scalar),
            Some(name) => anyhow::bail!("this processor cannot run the {name} kernels. Leave --cpu-kernels out"),
        }
    }
}

/// Builds a backend's device and evaluates `$body` with it. A macro, because each arm has its own device type.
macro_rules! with_device {
    ($backend:expr, $shape:expr, $capacity:expr, |$device:pat_param| $body:expr) => {
        match $backend {
            #[cfg(target_arch = "x86_64")]
            $crate::backend::Backend::Simd { isa, threads } => {
                let $device = mkml_cpu::Cpu::new($shape, $capacity, *isa, *threads)?;
                $body
            }
            $crate::backend::Backend::Scalar => {
                let $device = mkml_model::Scalar::new($shape, $capacity);
                $body
            }
        }
    };
}
pub(crate) use with_device;
