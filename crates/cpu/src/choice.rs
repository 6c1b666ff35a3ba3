//! Which instruction sets to offer. AMX is offered only once it has given VNNI's bits, and in less time.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mkml_flywheel::{Role, Shape};
use mkml_model::{Epilogue, Result, random, selftest};

use crate::gemm::kernel::Kernel;
use crate::gemm::{CpuMatrix, Gemm};
use crate::pool::Pool;
use crate::simd::amx::Amx;
use crate::simd::{Isa, Level};

/// One for each path of the kernel: half a group, a whole one, and several with a short last one.
const TOKENS: [usize; 3] = [8, 32, 110];
const ROUNDS: usize = 3;

impl Isa {
    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        static WITH_TILES: OnceLock<Option<Isa>> = OnceLock::new();
        WITH_TILES.get_or_init(with_tiles).iter().copied().chain(Self::of_vectors())
    }
}

fn with_tiles() -> Option<Isa> {
    let isa = Isa::of_vectors().find(|isa| matches!(isa.level, Level::Avx512Vnni(_)))?;
    let amx = Amx::detect()?;
    let tiles = Trial::of(isa, Kernel::Amx(amx)).ok()?;
    let vectors = Trial::of(isa, Kernel::Vnni).ok()?;
    if tiles.bits != vectors.bits {
        tracing::warn!("AMX is not used, since its sums differ from VNNI's on this processor");
        return None;
    }
    tracing::debug!("a trial took {:?} with AMX, and {:?} with VNNI", tiles.time, vectors.time);
    (tiles.time < vectors.time).then_some(Isa { amx: Some(amx), ..isa })
}

/// Products with a matrix that has rows of both widths.
struct Trial {
    bits: Vec<u32>,
    time: Duration,
}

impl Trial {
    fn of(isa: Isa, kernel: Kernel) -> Result<Self> {
        let shape = Shape { hidden: 256, intermediate: 1024, ..selftest::SHAPE };
        let [rows, columns] = [shape.rows(Role::Down), shape.columns(Role::Down)];
        let mut rng = Rng::with_seed(1);
        let matrix = CpuMatrix::new(&random::matrix(&mut rng, &shape, Role::Down, rows / 2))?;
        let mut pool = Pool::new(1)?;
        let mut gemm = Gemm::new(isa, kernel, 1, TOKENS[2], columns)?;
        let mut trial = Self { bits: Vec::new(), time: Duration::ZERO };
        for tokens in TOKENS {
            let mut out = vec![0.0; tokens * rows];
            gemm.quantize(&mut pool, &random::floats(&mut rng, tokens * columns, 1.0), &matrix, None);
            let time = |_| {
                let start = Instant::now();
                gemm.multiply(&mut pool, &matrix, None, Epilogue::Add, &mut out);
                start.elapsed()
            };
            trial.time += (0..ROUNDS).map(time).min().unwrap_or_default();
            trial.bits.extend(out.into_iter().map(f32::to_bits));
        }
        Ok(trial)
    }
}

#[test]
fn the_tile_kernel_gives_vnnis_bits() {
    for isa in Isa::available() {
        let bits = |kernel| Trial::of(isa, kernel).unwrap().bits;
        let expected = bits(Kernel::Vnni);
        assert!(2 * std::collections::HashSet::<_>::from_iter(&expected).len() > expected.len());
        for kernel in [Kernel::Amx(Amx::MODEL)].into_iter().chain(Amx::detect().map(Kernel::Amx)) {
            assert!(bits(kernel) == expected, "{kernel:?} on {}", isa.name());
        }
    }
}
