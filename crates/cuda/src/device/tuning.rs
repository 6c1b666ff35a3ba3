//! Tunes each GEMM, and then chooses the settings that only a whole decode step can judge.

use std::time::{Duration, Instant};

use fastrand::Rng;
use mkml_flywheel::Role;
use mkml_model::typical::{self, REQUEST_BLOCKS};
use mkml_model::{Buffer, Decoder, Device, ModelRunner, Result, Step, StepCosts, random};

use super::{Cuda, Settings};
use crate::checks::steps;
use crate::weights::GpuMatrix;
use crate::{Gpu, Optimization};

/// Rows of noise repeat after this many.
const NOISE_ROWS: usize = 64;
/// Steps are timed for this long, or this often.
const ENOUGH_TIME: Duration = Duration::from_millis(30);
const ENOUGH_STEPS: u32 = 8;
/// A change that saves less than this share of a step may be noise.
const LEAST_GAIN: f32 = 0.003;
/// A change must win this many times in a row, each against a new timing of what it would replace.
const ROUNDS: usize = 2;

/// The amounts of prefetching that are timed, as fractions of L2. The last is the largest.
const L2_SHARES: [usize; 3] = [32, 12, 5];

type Change = Box<dyn Fn(&mut Settings)>;

/// Each is tried on the best settings so far.
fn changes(gpu: &Gpu) -> Vec<Change> {
    let prefetching = |set_bytes: Change| -> Change {
        Box::new(move |settings| {
            settings.optimizations = settings.optimizations.with(Optimization::Prefetch);
            set_bytes(settings);
        })
    };
    let mut changes = Vec::new();
    for bytes in L2_SHARES.map(|share| gpu.card.l2_bytes / share) {
        changes.push(prefetching(Box::new(move |settings| settings.prefetch_in_attention = bytes)));
        for role in Role::LAYER {
            changes.push(prefetching(Box::new(move |settings| settings.prefetch_before[role as usize] = bytes)));
        }
    }
    for optimization in [Optimization::EvictFirst, Optimization::KernelOverlap, Optimization::RunAhead] {
        changes.push(Box::new(move |settings| settings.optimizations = settings.optimizations.without(optimization)));
    }
    changes
}

impl Cuda {
    pub(super) fn tune_gemm(&mut self, role: Role, matrices: &[&GpuMatrix]) -> Result<()> {
        self.apply(Settings::by_rule(&self.gpu));
        self.gemm.switch_to(&self.gpu, &self.frame.stream, &self.gpu.tilings(self.settings.optimizations))?;
        if !self.gpu.autotunes {
            return Ok(());
        }
        let rows = if role == Role::Head { self.capacity.rows.min(self.capacity.outputs) } else { self.capacity.rows };
        let input = Buffer::input_of(role);
        let width = input.width(self.architecture.shape());
        let noise = random::floats(&mut Rng::with_seed(1), NOISE_ROWS * width, 1.0);
        self.write(input, &noise.repeat(rows.div_ceil(NOISE_ROWS))[..rows * width])?;
        self.gemm.tune(&self.gpu, &mut self.frame, role, matrices, rows)
    }
}

/// Tunes the GEMMs, tries each optimization in a whole step, chooses the settings, and checks the choice. The decoder is
/// left with no KV pool.
pub fn tune(decoder: &mut Decoder<Cuda>) -> Result<()> {
    decoder.tune_gemms()?;
    let device = decoder.device_mut();
    let gpu = device.gpu.clone();
    let by_rule = device.settings;
    let candidates = if gpu.autotunes { gpu.allowed() } else { by_rule.optimizations };
    let key = format!("{:?} {} {candidates:?} {:?}", device.architecture, device.gemm.tuned_for, mkml_kernels::DECODER);
    decoder.allocate_kv(REQUEST_BLOCKS)?;

    let most_prefetch = gpu.card.l2_bytes / L2_SHARES[L2_SHARES.len() - 1];
    gpu.trials.check_once(&key, || steps::try_each(decoder, candidates, most_prefetch))?;
    let settings = match gpu.autotunes {
        true => gpu.remembered(&key, |it: &Settings| it.is_allowed_on(&gpu), || best_settings(decoder, by_rule))?,
        false => by_rule,
    };
    tracing::debug!("{settings:?}");
    steps::spot_check(decoder, settings)?;

    let device = decoder.device_mut();
    device.apply(settings);
    device.attention.pool = None;
    Ok(())
}

/// Times steps of several sizes, after [`tune`]. The decoder is left with no KV pool.
pub fn step_costs(decoder: &mut Decoder<Cuda>, weight_bytes: u64) -> Result<StepCosts> {
    let Cuda { gpu, architecture, capacity, gemm, .. } = &*decoder.device_mut();
    if !gpu.autotunes {
        return Ok(StepCosts::by_rule(weight_bytes, architecture.shape().layers));
    }
    let gpu = gpu.clone();
    let capacity = *capacity;
    let kernels = format!("{} {:?} {:?}", gemm.tuned_for, gpu.allowed(), mkml_kernels::DECODER);
    let key = format!("costs {architecture:?} {weight_bytes} {:?} {kernels}", StepCosts::bounds(capacity));
    gpu.remembered(&key, StepCosts::is_valid, || {
        decoder.allocate_kv(StepCosts::KV_BLOCKS)?;
        decoder.device_mut().clear_kv()?;
        let optimizations = decoder.device_mut().settings.optimizations;
        let costs = gpu.trials.run(optimizations, "timing steps", || StepCosts::time(decoder, capacity));
        decoder.device_mut().attention.pool = None;
        costs
    })
}

fn best_settings(decoder: &mut Decoder<Cuda>, mut best: Settings) -> Result<Settings> {
    let gpu = decoder.device_mut().gpu.clone();
    decoder.device_mut().clear_kv()?;
    let step = typical::decode(1);
    let mut time = |settings: Settings| {
        gpu.trials.run(settings.optimizations, "timing a decode step", || time_steps(decoder, settings, &step))
    };
    'changes: for change in changes(&gpu) {
        let mut settings = best;
        change(&mut settings);
        if settings == best || !settings.is_allowed_on(&gpu) {
            continue;
        }
        for _ in 0..ROUNDS {
            let to_beat = time(best)?.mul_f32(1.0 - LEAST_GAIN);
            if time(settings)? >= to_beat {
                continue 'changes;
            }
        }
        best = settings;
    }
    Ok(best)
}

/// The median time between two steps' samples, as the engine would see it.
fn time_steps(decoder: &mut Decoder<Cuda>, settings: Settings, step: &Step) -> Result<Duration> {
    decoder.device_mut().apply(settings);
    // The first step captures the graph. With run-ahead, one step is always in flight.
    match decoder.queue() {
        Some(queue) => queue.submit(step)?,
        None => drop(decoder.run(step)?),
    }
    let mut advance = || match decoder.queue() {
        Some(queue) => queue.submit(step).and_then(|()| queue.collect()).map(|_| Instant::now()),
        None => decoder.run(step).map(|_| Instant::now()),
    };
    let start = advance()?;
    let mut last = start;
    let mut times = Vec::new();
    while times.len() < ENOUGH_STEPS as usize && (times.len() < 3 || last - start < ENOUGH_TIME) {
        let now = advance()?;
        times.push(now - last);
        last = now;
    }
    decoder.queue().map(|queue| queue.collect().map(drop)).transpose()?;
    times.sort_unstable();
    let median = times[times.len() / 2];
    tracing::trace!("{settings:?} takes {median:.1?}");
    Ok(median)
}
