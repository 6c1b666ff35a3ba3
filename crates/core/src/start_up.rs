//! What a device does between being built and serving. Only a GPU has kernels to check and tune.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use mkml_cuda::{Cuda, Gpu, checks};
use mkml_model::{Cache, Capacity, Decoder, Device, ModelRunner, Scalar, StepCosts};

use crate::cache::locks;

pub(crate) trait StartUp: Device {
    /// Comes before the weights are loaded.
    fn check_kernels(&self, _weight_bytes: u64, _: &mut Phases) -> Result<()> {
        Ok(())
    }

    fn tune_decoder(_: &mut Decoder<Self>, _: &mut Phases) -> Result<()> {
        Ok(())
    }

    /// Timed at the first start on this kind of processor.
    fn step_costs(decoder: &mut Decoder<Self>, capacity: Capacity, weight_bytes: u64) -> Result<StepCosts> {
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let kind = Vec::from_iter(processors.lines().take_while(|line| !line.starts_with("stepping")).skip(1).take(4));
        let device = decoder.device_mut();
        let cache =
            Cache::new(locks::kernels(), format!("{kind:?} {} {}", device.describe(), env!("CARGO_PKG_VERSION")));
        let key = format!("{:?} {weight_bytes} {:?}", device.architecture(), StepCosts::bounds(capacity));
        let json = cache.get_or_make("costs", &key, || {
            decoder.allocate_kv(StepCosts::KV_BLOCKS)?;
            Ok(serde_json::to_vec(&StepCosts::time(decoder, capacity)?).expect("plain data"))
        })?;
        Ok(serde_json::from_slice(&json)?)
    }

    fn check_adapter_kernels(&self) -> Result<()> {
        Ok(())
    }
}

impl StartUp for Scalar {
    /// It takes its rows one at a time.
    fn step_costs(_: &mut Decoder<Self>, _: Capacity, _: u64) -> Result<StepCosts> {
        Ok(StepCosts::default())
    }
}

#[cfg(target_arch = "x86_64")]
impl StartUp for mkml_cpu::Cpu {}

impl StartUp for Cuda {
    fn check_kernels(&self, weight_bytes: u64, phases: &mut Phases) -> Result<()> {
        // The device's buffers have now taken their share.
        check_fit(self.gpu(), weight_bytes)?;
        checks::before_serving(self.gpu(), self.architecture())?;
        phases.end("checked the kernels against the scalar reference");
        Ok(())
    }

    fn tune_decoder(decoder: &mut Decoder<Self>, phases: &mut Phases) -> Result<()> {
        mkml_cuda::tune(decoder)?;
        phases.end("chose the tilings");
        Ok(())
    }

    fn step_costs(decoder: &mut Decoder<Self>, _: Capacity, weight_bytes: u64) -> Result<StepCosts> {
        Ok(mkml_cuda::step_costs(decoder, weight_bytes)?)
    }

    fn check_adapter_kernels(&self) -> Result<()> {
        Ok(checks::before_serving_adapters(self.gpu(), self.architecture())?)
    }
}

pub(crate) fn check_fit(gpu: &Gpu, needed: u64) -> Result<()> {
    let free = gpu.free_and_total_bytes()?.0 as u64;
    let needed_size = ByteSize(needed).display().si();
    let free_size = ByteSize(free).display().si();
    ensure!(
        needed < free,
        "the model does not fit on the GPU: its weights need {needed} bytes ({needed_size}), and {free} bytes \
             ({free_size}) are free. Use the q4 profile or a larger card, or stop other programs on this one"
    );
    Ok(())
}

/// Logs how long each part of starting took.
pub(crate) struct Phases(Instant);

impl Phases {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn end(&mut self, what: &str) {
        tracing::info!("{what} in {:.1?}", self.0.elapsed());
        self.0 = Instant::now();
    }
}
