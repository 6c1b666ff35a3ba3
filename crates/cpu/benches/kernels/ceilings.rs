//! What this processor can do at best, with every thread at work.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::thread;
use std::time::Instant;

use memmap2::MmapMut;

const ROUNDS: usize = 20_000_000;
/// Independent sums, enough to hide an instruction's latency.
const CHAINS: usize = 12;
const STREAM_BYTES: usize = 512 << 20;

/// Each is per second. A multiply-add is two operations.
#[derive(Clone, Copy)]
pub struct Ceilings {
    pub bytes: f64,
    pub int8_operations: f64,
}

impl Ceilings {
    pub fn measure(threads: usize) -> Self {
        assert!(is_x86_feature_detected!("avx2"));
        let has_vnni = is_x86_feature_detected!("avx512vnni");
        let mut memory = MmapMut::map_anon(threads * STREAM_BYTES).expect("memory to read");
        let _ = memory.advise(memmap2::Advice::HugePage);
        memory.fill(1);
        // SAFETY: each function's features were detected above.
        unsafe {
            Self {
                bytes: best_rate(threads, |thread| read(&memory[thread * STREAM_BYTES..][..STREAM_BYTES])),
                int8_operations: best_rate(threads, |_| if has_vnni { vnni() } else { pair_sums() }),
            }
        }
    }
}

/// `work` returns how much it did.
fn best_rate(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let rate = |_| {
        let (start, work) = (Instant::now(), &work);
        let done: usize = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
            workers.into_iter().map(|worker| worker.join().expect("no panic")).sum()
        });
        done as f64 / start.elapsed().as_secs_f64()
    };
    (0..7).map(rate).fold(0.0, f64::max)
}

/// Four streams at once, which is more than one keeps in flight.
#[target_feature(enable = "avx2")]
fn read(bytes: &[u8]) -> usize {
    let lines: &[[u64; 8]] = bytemuck::cast_slice(bytes);
    let (quarter, mut sums) = (lines.len() / 4, [0u64; 8]);
    for index in 0..quarter {
        for stream in 0..4 {
            sums.iter_mut().zip(&lines[stream * quarter + index]).for_each(|(sum, word)| *sum ^= word);
        }
    }
    black_box(sums);
    bytes.len()
}

macro_rules! peak {
    ($($name:ident, $features:literal, $operations:literal: $start:expr, $step:expr;)*) => {$(
        #[target_feature(enable = $features)]
        fn $name() -> usize {
            let (mut sums, factor) = black_box(([$start; CHAINS], $start));
            for _ in 0..ROUNDS {
                sums.iter_mut().for_each(|sum| *sum = $step(*sum, factor));
            }
            black_box(sums);
            ROUNDS * CHAINS * $operations
        }
    )*};
}

peak! {
    vnni, "avx512f,avx512vnni", 128: _mm512_set1_epi32(1), |sum, x| _mm512_dpbusd_epi32(sum, x, x);
    pair_sums, "avx2", 64: _mm256_set1_epi32(1), |sum, x| _mm256_maddubs_epi16(sum, x);
}
