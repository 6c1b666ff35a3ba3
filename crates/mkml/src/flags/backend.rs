//! The flags that choose the device.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use mkml_core::{Backend, BackendOptions, DeviceChoice};
use mkml_cuda::Optimization;

fn device_name(text: &str) -> Result<DeviceChoice> {
    Ok(match text {
        "auto" => DeviceChoice::Auto,
        "cpu" => DeviceChoice::Cpu,
        "cuda" => DeviceChoice::Cuda(0),
        _ => DeviceChoice::Cuda(
            text.strip_prefix("cuda:").and_then(|n| n.parse().ok()).context("expected auto, cpu, cuda or cuda:N")?,
        ),
    })
}

fn optimization() -> impl TypedValueParser<Value = Optimization> {
    let all = || Optimization::ALL.iter().copied();
    PossibleValuesParser::new(all().map(Optimization::name))
        .map(move |name| all().find(|optimization| optimization.name() == name).expect("a possible value"))
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct BackendArgs {
    /// Where the model runs: auto, cpu, cuda or cuda:N
    #[arg(long, env = "MKML_DEVICE", default_value = "auto", value_parser = device_name)]
    device: DeviceChoice,
    /// CPU threads [default: the cores that this process may use]
    #[arg(long, env = "MKML_THREADS")]
    threads: Option<NonZeroUsize>,
    /// The CPU kernels to use [default: the fastest that this processor has]
    #[arg(long, env = "MKML_CPU_KERNELS", value_parser = ["amx", "avx512-vnni", "avx512", "avx2", "scalar"])]
    cpu_kernels: Option<String>,
    /// Pick the GPU's tilings by rule, and do not time them at the first start
    #[arg(long, env = "MKML_NO_AUTOTUNE", value_parser = BoolishValueParser::new())]
    no_autotune: bool,
    /// Do without these of the GPU's optimizations. None changes a result
    #[arg(long, env = "MKML_GPU_DISABLE", value_name = "NAMES", value_delimiter = ',', value_parser = optimization())]
    gpu_disable: Vec<Optimization>,
}

impl BackendArgs {
    /// Also sizes the thread pool for bulk work, so call it once.
    pub fn choose(&self) -> Result<Backend> {
        self.start_threads()?;
        Backend::choose(&self.options())
    }

    /// In place of [`choose`](Self::choose), for work that needs no device.
    pub fn start_threads(&self) -> Result<()> {
        Ok(rayon::ThreadPoolBuilder::new().num_threads(self.options().thread_count()).build_global()?)
    }

    pub fn may_use_gpu(&self) -> bool {
        !matches!(self.device, DeviceChoice::Cpu)
    }

    fn options(&self) -> BackendOptions {
        let mut options = BackendOptions::default();
        options.device = self.device;
        options.threads = self.threads;
        options.cpu_kernels = self.cpu_kernels.clone();
        options.no_autotune = self.no_autotune;
        options.gpu_disable = self.gpu_disable.clone();
        options
    }
}
