//! Which instruction sets to offer. Each use of AMX must first pass a trial against the vectors.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mkml_flywheel::{MatrixId, Role, Shape};
use mkml_model::selftest::Check;
use mkml_model::{BLOCK_TOKENS, BlockId, Buffer, Capacity, Device, Result, Step, random, selftest};

use crate::Cpu;
use crate::simd::amx::Amx;
use crate::simd::{AmxUses, Isa, Level};

/// One for each path of the GEMM: half a group, a whole one, and several with a short last one.
const GEMM_TOKENS: [usize; 3] = [8, 32, 110];
const PROMPT_TOKENS: usize = 300;
const CANDIDATES: usize = 8;
/// The decode steps that a prompt of that length stands for in a request.
const DECODE_STEPS: u32 = 20;
const ROUNDS: usize = 3;

impl Isa {
    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        static WITH_TILES: OnceLock<Option<Isa>> = OnceLock::new();
        WITH_TILES.get_or_init(with_tiles).iter().copied().chain(Self::of_vectors())
    }
}

fn with_tiles() -> Option<Isa> {
    let vectors = Isa::of_vectors().find(|isa| matches!(isa.level, Level::Avx512Vnni(_)))?;
    let amx = Amx::detect()?;
    let tiles = Isa { amx: AmxUses::all(amx), ..vectors };
    let wins = |name: &str, trial: fn(Isa) -> Result<Trial>| {
        let (tiles, vectors) = (trial(tiles).ok()?, trial(vectors).ok()?);
        tracing::debug!("a trial of {name} took {:?} with AMX, and {:?} with VNNI", tiles.time, vectors.time);
        if tiles.bits != vectors.bits {
            tracing::warn!("AMX is not used for {name}, since its sums differ from VNNI's on this processor");
            return None;
        }
        (tiles.time < vectors.time).then_some(amx)
    };
    let amx = AmxUses {
        gemm: wins("GEMMs", Trial::of_gemms),
        attention: wins("attention", Trial::of_attention),
        adapters: adapters_are_right(tiles).then_some(amx),
    };
    (amx != AmxUses::default()).then_some(Isa { amx, ..vectors })
}

/// Adapters are not timed. Their bits on tiles differ from the vectors', so a busy host could change a seed's reply.
fn adapters_are_right(isa: Isa) -> bool {
    let cpu = Cpu::new(&selftest::adapter_model(), selftest::CAPACITY, isa, 1);
    let checks = cpu.and_then(|mut cpu| selftest::adapters(&mut cpu, GEMM_TOKENS[1]));
    let are_right = checks.is_ok_and(|checks| checks.iter().all(Check::passed));
    if !are_right {
        tracing::warn!("AMX is not used for adapters, since they differ from the scalar reference on this processor");
    }
    are_right
}

#[derive(Default)]
struct Trial {
    bits: Vec<u32>,
    time: Duration,
}

impl Trial {
    /// With a matrix that has rows of both widths.
    fn of_gemms(isa: Isa) -> Result<Self> {
        let shape = Shape { hidden: 256, intermediate: 1024, ..selftest::SHAPE };
        let mut rng = Rng::with_seed(1);
        let mut cpu = device(isa, &shape, None)?;
        let matrix = cpu.load(&random::matrix(&mut rng, &shape, Role::Down, shape.hidden / 2))?;
        let mut trial = Self::default();
        for tokens in GEMM_TOKENS {
            cpu.write(Buffer::Gated, &random::floats(&mut rng, tokens * shape.intermediate, 1.0))?;
            let product = |cpu: &mut Cpu| cpu.linear(MatrixId::Layer(0, Role::Down), &matrix);
            trial.run(&mut cpu, &prefill(tokens), Buffer::Residual, 1, product)?;
        }
        Ok(trial)
    }

    fn of_attention(isa: Isa) -> Result<Self> {
        Self::of_attention_in(isa, Shape { heads: 3, kv_heads: 1, ..selftest::SHAPE }, None)
    }

    /// A prompt, and a step of its candidates.
    fn of_attention_in(isa: Isa, shape: Shape, window: Option<usize>) -> Result<Self> {
        let mut rng = Rng::with_seed(1);
        let mut cpu = device(isa, &shape, window)?;
        let blocks = blocks(PROMPT_TOKENS + CANDIDATES * BLOCK_TOKENS);
        let (prompt, tails) = blocks.split_at(blocks.len() - CANDIDATES);
        let mut decode = Step::default();
        decode.push_decode(PROMPT_TOKENS, prompt, tails.chunks(1).map(|tail| (&[0][..], tail)));
        cpu.allocate_kv(blocks.len())?;
        let mut trial = Self::default();
        for (step, times) in [(prefill(PROMPT_TOKENS), 1), (decode, DECODE_STEPS)] {
            cpu.write(Buffer::Qkv, &random::floats(&mut rng, step.rows.len() * shape.rows(Role::Qkv), 2.0))?;
            trial.run(&mut cpu, &step, Buffer::Attended, times, |cpu| cpu.attend(&step, 0))?;
        }
        Ok(trial)
    }

    /// The least time of a few rounds counts so many `times`.
    fn run(
        &mut self,
        cpu: &mut Cpu,
        step: &Step,
        out: Buffer,
        times: u32,
        work: impl Fn(&mut Cpu) -> Result<()>,
    ) -> Result<()> {
        let mut least = Duration::MAX;
        for _ in 0..ROUNDS {
            let start = Instant::now();
            cpu.execute(step, false, &work)?;
            least = least.min(start.elapsed());
        }
        self.time += times * least;
        self.bits.extend(cpu.read(out, step.rows.len())?.into_iter().map(f32::to_bits));
        Ok(())
    }
}

fn device(isa: Isa, shape: &Shape, window: Option<usize>) -> Result<Cpu> {
    let capacity = Capacity { rows: PROMPT_TOKENS, outputs: 1, ..selftest::CAPACITY };
    Cpu::new(&selftest::model(shape.clone(), window), capacity, isa, 1)
}

fn blocks(tokens: usize) -> Vec<BlockId> {
    (0..tokens.div_ceil(BLOCK_TOKENS) as u32).map(BlockId).collect()
}

fn prefill(tokens: usize) -> Step {
    let mut step = Step::default();
    step.push_prefill(&vec![0; tokens], 0..tokens, &blocks(tokens));
    step
}

#[test]
fn gemms_and_attention_on_tiles_give_the_vectors_bits() {
    const WIDE: Shape = Shape { heads: 8, kv_heads: 1, head_dim: 128, ..selftest::SHAPE };
    const UNSHARED: Shape = Shape { heads: 2, kv_heads: 2, ..selftest::SHAPE };
    let wide = |isa| Trial::of_attention_in(isa, WIDE, Some(150));
    let unshared = |isa| Trial::of_attention_in(isa, UNSHARED, None);
    for vectors in Isa::of_vectors() {
        for trial in [Trial::of_gemms, Trial::of_attention, wide, unshared] {
            let expected = trial(vectors).unwrap().bits;
            assert!(2 * std::collections::HashSet::<_>::from_iter(&expected).len() > expected.len());
            for amx in Amx::model_and_own() {
                let bits = trial(Isa { amx: AmxUses::all(amx), ..vectors }).unwrap().bits;
                assert!(bits == expected, "{amx:?} on {}", vectors.name());
            }
        }
    }
}
