//! Times each kernel at a model's shape, against the card's ceilings.

mod ceilings;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use mkml_flywheel::{Architecture, Role, Shape};
use mkml_model::typical::{CANDIDATES, PROMPT_TOKENS, REQUEST_BLOCKS, decode, prefill};
use mkml_model::{Buffer, Capacity, Device, Result, Step, kv_block_bytes, random};
use serde::Serialize;

pub use self::ceilings::{Ceilings, Floor};
#[cfg(test)]
pub(crate) use self::ceilings::{variants, wgmma_variant};
use crate::prefetch::Prefetch;
use crate::{Cuda, Gpu, checks};

/// Decode steps are timed with this many requests in flight.
const REQUESTS: [usize; 3] = [1, 8, 32];
/// Copies of a matrix take turns until they add up to this, which no L2 holds.
const ROTATION_BYTES: usize = 400 << 20;
const ENOUGH_TIME: Duration = Duration::from_millis(5);

#[derive(Serialize)]
pub struct Timing {
    pub kernel: String,
    pub rows: usize,
    pub microseconds: f64,
    /// The ceiling that binds it: bandwidth or int8.
    pub bound: &'static str,
    pub share_of_ceiling: f64,
}

/// The least that an operation must move and compute. An f16 operation counts as two of int8.
#[derive(Clone, Copy, Default)]
struct Cost {
    bytes: usize,
    operations: usize,
}

struct Bench<'a> {
    device: Cuda,
    shape: &'a Shape,
    ceilings: Ceilings,
    timings: Vec<Timing>,
}

/// `four_bit_rows` gives each role's share of 4-bit rows in q4. The products of s0 are timed too.
pub fn kernels(
    gpu: &Arc<Gpu>,
    model: &Architecture,
    ceilings: Ceilings,
    four_bit_rows: impl Fn(Role) -> usize,
) -> Result<Vec<Timing>> {
    checks::try_tilings(gpu)?;
    let most_rows = REQUESTS[REQUESTS.len() - 1] * CANDIDATES;
    let capacity = Capacity { rows: PROMPT_TOKENS, outputs: most_rows, context: 2 * PROMPT_TOKENS };
    let shape = model.shape();
    let mut bench = Bench { device: Cuda::new(gpu, model, capacity)?, shape, ceilings, timings: Vec::new() };
    let mut rng = Rng::with_seed(1);
    for buffer in Buffer::ALL {
        bench.device.write(buffer, &random::floats(&mut rng, buffer.len(shape, capacity), 4.0))?;
    }
    let steps: Vec<_> = REQUESTS.map(decode).into_iter().chain([prefill()]).collect();
    bench.device.allocate_kv(most_rows / CANDIDATES * REQUEST_BLOCKS)?;
    steps.iter().try_for_each(|step| bench.attention_and_sampling(step))?;
    for role in Role::ALL {
        let steps = if role == Role::Head { &steps[..REQUESTS.len()] } else { &steps };
        bench.products(&mut rng, role, 0, steps)?;
        if four_bit_rows(role) > 0 {
            bench.products(&mut rng, role, four_bit_rows(role), steps)?;
        }
    }
    Ok(bench.timings)
}

impl Bench<'_> {
    fn attention_and_sampling(&mut self, step: &Step) -> Result<()> {
        let (shape, rows) = (self.shape, step.rows.len());
        let layer = |turn: usize| turn % shape.layers;
        if step.draws.is_empty() {
            let cost = Cost { bytes: 6 * rows * 2 * shape.kv_width(), operations: 0 };
            self.time("rope", step, cost, |device, turn| device.attention.store(&device.frame, layer(turn)))?;
        }
        let keys: usize = step.rows.iter().map(|row| row.position as usize + 1).sum();
        let cost = Cost {
            bytes: step.blocks.len() * kv_block_bytes(shape) / shape.layers,
            operations: 8 * keys * shape.query_width(),
        };
        self.time("attend and merge", step, cost, |device, turn| {
            device.attention.attend(&device.frame, layer(turn), Prefetch::NONE)?;
            device.attention.merge(&device.frame)
        })?;
        if step.draws.is_empty() {
            return Ok(());
        }
        self.time("sample", step, Cost { bytes: 4 * rows * shape.vocabulary, operations: 0 }, |device, _| {
            device.sampler.sample(&device.frame, rows)
        })
    }

    fn products(&mut self, rng: &mut Rng, role: Role, four_bit_rows: usize, steps: &[Step]) -> Result<()> {
        let matrix = random::matrix(rng, self.shape, role, four_bit_rows);
        let copies = ROTATION_BYTES.div_ceil(matrix.size_bytes()).min(self.shape.layers);
        let copies = (0..copies).map(|_| self.device.load(&matrix)).collect::<Result<Vec<_>>>()?;
        self.device.tune(role, &copies.iter().collect::<Vec<_>>())?;
        for step in steps {
            let (values, first) = (step.rows.len() * matrix.columns(), &copies[0]);
            if four_bit_rows == 0 {
                let cost = Cost { bytes: values * if role == Role::Down { 3 } else { 5 }, operations: 0 };
                self.time(&format!("quantize {role}"), step, cost, |device, _| {
                    device.gemm.quantize(&device.frame, role, first, Prefetch::NONE)
                })?;
                if role == Role::Head {
                    self.time("embed", step, cost, |device, _| device.embed(step, first))?;
                }
            }
            // The tuner has left other rows' activations.
            self.device
                .execute(step, false, |device| device.gemm.quantize(&device.frame, role, first, Prefetch::NONE))?;
            let name = format!("multiply {role} {}", if four_bit_rows == 0 { "s0" } else { "q4" });
            let cost = Cost { bytes: matrix.size_bytes(), operations: 2 * values * matrix.rows() };
            self.time(&name, step, cost, |device, turn| {
                device.gemm.multiply(&device.frame, role, &copies[turn % copies.len()])
            })?;
        }
        Ok(())
    }

    /// Times a graph of many turns, since launching from the host takes longer than the small kernels do. The turns do
    /// not overlap: in a step, no kernel follows a copy of itself.
    fn time(
        &mut self,
        kernel: &str,
        step: &Step,
        cost: Cost,
        work: impl Fn(&mut Cuda, usize) -> Result<()>,
    ) -> Result<()> {
        let (stream, mut seconds) = (self.device.frame.stream.clone(), 0.0);
        let overlapped = stream.overlaps_kernels();
        stream.set_overlap(false);
        self.device.execute(step, false, |device| {
            let turns = (ENOUGH_TIME.div_duration_f32(stream.time(|| work(device, 0))?) as usize).clamp(1, 100);
            let graph = stream.capture(|| (1..=turns).try_for_each(|turn| work(device, turn)))?;
            // SAFETY: nothing has been freed since the capture.
            let launch = || unsafe { graph.launch(&stream) };
            launch()?;
            seconds = stream.time(launch)?.as_secs_f64() / turns as f64;
            Ok(())
        })?;
        stream.set_overlap(overlapped);
        let moving = cost.bytes as f64 / self.ceilings.bytes_per_second;
        let computing = cost.operations as f64 / self.ceilings.int8_operations_per_second;
        self.timings.push(Timing {
            kernel: kernel.into(),
            rows: step.rows.len(),
            microseconds: seconds * 1e6,
            bound: if moving > computing { "bandwidth" } else { "int8" },
            share_of_ceiling: moving.max(computing) / seconds,
        });
        Ok(())
    }
}
