//! What a card can do at best, by measurement, and the latency that follows from it.

use std::time::{Duration, Instant};

use mkml_flywheel::{MatrixId, Role, Shape};
use mkml_model::Result;
use mkml_model::typical::{CANDIDATES, PROMPT_TOKENS};
use serde::Serialize;

use crate::driver::{Memory, Priority, Stream};
use crate::variant::Variant;
use crate::{Gpu, Optimization};

/// Far above any L2.
const BUFFER_BYTES: usize = 2 << 30;
const CHAINS: usize = 8;
/// A warp's share of each instruction.
const MMA_OPERATIONS: usize = 2 * 16 * 8 * 32;
const WGMMA_OPERATIONS: usize = 2 * 16 * 128 * 32;
const ENOUGH_TIME: Duration = Duration::from_millis(2);
/// A burst runs at a boost clock that the card cannot hold.
const WARM_UP: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Serialize)]
pub struct Ceilings {
    pub bytes_per_second: f64,
    pub int8_operations_per_second: f64,
}

/// Arithmetic, and no measurement: 1,024 tokens in, best of 8, 64 out.
#[derive(Serialize)]
pub struct Floor {
    pub latency_seconds: f64,
    pub requests_per_second: f64,
}

pub(crate) fn variants() -> [Variant; 2] {
    [
        Variant::new(mkml_kernels::PEAK_BANDWIDTH, 256, &[]),
        Variant::new(mkml_kernels::PEAK_MMA, 256, &[("CHAINS", CHAINS)]),
    ]
}

pub(crate) fn wgmma_variant() -> Variant {
    Variant::new(mkml_kernels::PEAK_WGMMA, 256, &[("CHAINS", CHAINS)]).for_one_architecture()
}

impl Ceilings {
    pub fn measure(gpu: &Gpu) -> Result<Self> {
        let stream = Stream::new(gpu.card.context, Priority::Usual)?;
        let buffer = Memory::new(gpu.card.context, BUFFER_BYTES)?;
        let [read, mma] = variants();
        let read = gpu.kernel(&read)?;
        let read_blocks = read.occupancy()? * gpu.card.multiprocessors;
        let chunks_per_second = rate(&stream, 1 << 20, BUFFER_BYTES / 16, |chunks| {
            // SAFETY: the arguments are those of peak_bandwidth.cu, and the buffer has that many chunks.
            unsafe { read.launch(&stream, [read_blocks, 1], [&buffer.address, &(chunks as u32), &buffer.address]) }
        })?;
        let operations_per_second = |variant: &Variant, warp_operations: usize| -> Result<f64> {
            let kernel = gpu.kernel(variant)?;
            let blocks = kernel.occupancy()?.min(2) * gpu.card.multiprocessors;
            let rounds_per_second = rate(&stream, 1, 1 << 20, |rounds| {
                // SAFETY: the arguments are those of peak_mma.cu and peak_wgmma.cu.
                unsafe { kernel.launch(&stream, [blocks, 1], [&(rounds as u32), &buffer.address]) }
            })?;
            Ok((blocks * kernel.threads() / 32 * CHAINS * warp_operations) as f64 * rounds_per_second)
        };
        let mut int8_operations_per_second = operations_per_second(&mma, MMA_OPERATIONS)?;
        if gpu.allowed().contains(Optimization::Wgmma) {
            int8_operations_per_second =
                int8_operations_per_second.max(operations_per_second(&wgmma_variant(), WGMMA_OPERATIONS)?);
        }
        Ok(Self { bytes_per_second: 16.0 * chunks_per_second, int8_operations_per_second })
    }

    /// The prompt's products at the int8 rate, then 64 reads of the weights. A matrix has one pass or two.
    pub fn floor(
        self,
        shape: &Shape,
        four_bit_rows: impl Fn(Role) -> usize,
        passes: impl Fn(MatrixId) -> usize,
    ) -> Floor {
        let mut layer_weights = 0.0;
        let mut all_weights = 0.0;
        let mut bytes = 0.0;
        for id in MatrixId::all(shape).filter(|&id| id != MatrixId::Embedding) {
            let columns = shape.columns(id.role());
            let weights = (passes(id) * shape.rows(id.role()) * columns) as f64;
            layer_weights += if id == MatrixId::Head { 0.0 } else { weights };
            all_weights += weights;
            bytes += weights - (four_bit_rows(id.role()) * columns) as f64 * (1.0 - 4.25 / 8.0);
        }
        let prefill = 2.0 * PROMPT_TOKENS as f64 * layer_weights / self.int8_operations_per_second;
        let decode = 2.0 * CANDIDATES as f64 * 64.0 * all_weights / self.int8_operations_per_second;
        let reading = 64.0 * bytes / self.bytes_per_second;
        Floor { latency_seconds: prefill + reading, requests_per_second: (prefill + decode).recip() }
    }
}

/// Units a second, at the first amount that takes long enough to time.
fn rate(stream: &Stream, mut amount: usize, most: usize, work: impl Fn(usize) -> Result<()>) -> Result<f64> {
    work(amount)?;
    while amount < most && stream.time(|| work(amount))? < ENOUGH_TIME {
        amount *= 2;
    }
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 2 || start.elapsed() < 2 * WARM_UP {
        times.push(stream.time(|| work(amount))?);
    }
    let mut settled = times.split_off(times.len() / 2);
    settled.sort_unstable();
    Ok(amount as f64 / settled[settled.len() / 2].as_secs_f64())
}
