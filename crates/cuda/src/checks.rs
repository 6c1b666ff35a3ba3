//! What only this back end has to check: that no tiling, graph or cached block changes a result.

use std::sync::Arc;

use fastrand::Rng;
use mkml_flywheel::{Architecture, Family, Linear, MatrixId, Role, Shape};
use mkml_model::selftest::{self, Check, Depth};
use mkml_model::{
    BLOCK_TOKENS, BlockCopy, BlockId, Capacity, Decoder, Draw, Error, HostKv, Result, Row, Runner, Sample, Step,
    kv_block_bytes, random,
};
use rayon::prelude::*;

use crate::driver::{Priority, Stream};
use crate::host_cache::HostCache;
use crate::tiling::{BASELINE, Tiling};
use crate::transfer::Uploader;
use crate::{Cuda, Gpu, Optimization};

/// More rows than the widest tiling takes.
const CAPACITY: Capacity = Capacity { rows: 192, outputs: 192, ..selftest::CAPACITY };

/// So small a wave leaves small matrices with both whole and split tiles.
const SMALL_WAVE: usize = 7;
/// What a decode step's graph has, and plain launches of one step at a time lack.
const IN_GRAPHS: [Optimization; 3] = [Optimization::Prefetch, Optimization::RunAhead, Optimization::KernelOverlap];

/// Holds each tiling against the scalar reference. One that this NVRTC or driver cannot build is left out, with a warning.
pub fn tilings(gpu: &Arc<Gpu>, shape: &Shape, depth: Depth) -> Result<Vec<Check>> {
    let mut device = Cuda::new(gpu, shape, CAPACITY)?;
    let mut checks = Vec::new();
    for tiling in buildable(gpu, gpu.offered_tilings()) {
        checks.extend(check_tiling(&mut device, tiling, SMALL_WAVE, shape, depth)?);
    }
    Ok(checks)
}

fn check_tiling(device: &mut Cuda, tiling: Tiling, wave: usize, shape: &Shape, depth: Depth) -> Result<Vec<Check>> {
    device.multiplier.insist_on(&device.gpu, &device.frame.stream, tiling, wave)?;
    // Every group of a block tile's tokens must be used, and the last left ragged.
    let width = tiling.tokens();
    let row_counts = match depth {
        Depth::Quick => &[if width < 64 { width + 5 } else { width - 3 }][..],
        Depth::Thorough => &[1, width / 2 + 1, width, width + 13],
    };
    of_tiling(tiling, selftest::products_at(device, shape, row_counts))
}

/// Names the tiling in its checks, or in their error.
fn of_tiling(tiling: Tiling, checks: Result<Vec<Check>>) -> Result<Vec<Check>> {
    let checks = checks.map_err(|error| match tiling.optimization() {
        Some(optimization) => Error::Device(format!(
            "{error}, in the tiling {tiling}. `--gpu-disable {}` does without it",
            optimization.name()
        )),
        None => error,
    })?;
    Ok(checks.into_iter().map(|check| Check { name: format!("{tiling}, {}", check.name), ..check }).collect())
}

/// Holds the adapters' variants against the scalar reference: of every tiling, or of the narrowest and a wide one.
pub fn adapters(gpu: &Arc<Gpu>, shape: &Shape, depth: Depth) -> Result<Vec<Check>> {
    let tilings = match depth {
        Depth::Quick => vec![BASELINE[0], BASELINE[3]],
        Depth::Thorough => buildable(gpu, gpu.offered_tilings()),
    };
    adapters_with(gpu, shape, &tilings)
}

pub(crate) fn adapters_with(gpu: &Arc<Gpu>, shape: &Shape, tilings: &[Tiling]) -> Result<Vec<Check>> {
    gpu.prepare(&Vec::from_iter(tilings.iter().map(|tiling| tiling.variant().adapting())))?;
    let mut device = Cuda::new(gpu, shape, CAPACITY)?;
    let mut checks = Vec::new();
    for &tiling in tilings {
        device.multiplier.insist_on(gpu, &device.frame.stream, tiling, SMALL_WAVE)?;
        checks.extend(of_tiling(tiling, selftest::adapters(&mut device, shape, tiling.tokens() + 13))?);
    }
    Ok(checks)
}

fn buildable(gpu: &Gpu, tilings: Vec<Tiling>) -> Vec<Tiling> {
    let builds = |tiling: &Tiling| {
        gpu.verdict(*tiling) != Some(false)
            && gpu.kernel(&tiling.variant()).inspect_err(|error| drop_tiling(gpu, *tiling, error)).is_ok()
    };
    tilings.into_par_iter().with_max_len(1).filter(builds).collect()
}

fn drop_tiling(gpu: &Gpu, tiling: Tiling, reason: &Error) {
    // A compiler's log follows the first line.
    let reason = reason.to_string();
    tracing::warn!("doing without the tiling {tiling}: {}", reason.lines().next().unwrap_or_default());
    tracing::debug!("{reason}");
    gpu.record_verdict(tiling, false);
}

/// Admits each tiling beyond the baseline to the tuner's candidates, if it builds and agrees with the scalar reference.
pub(crate) fn vet_tilings(gpu: &Arc<Gpu>, shape: &Shape) -> Result<()> {
    if !gpu.autotunes {
        return Ok(());
    }
    let mut tilings = gpu.offered_tilings();
    tilings.retain(|tiling| !BASELINE.contains(tiling) && gpu.verdict(*tiling).is_none());
    // Enough of K to go around the longest ring of stages, and end within one. The families differ in their epilogues.
    let llama = Shape { family: Family::Llama, hidden: 256, intermediate: 2240, ..hollow(shape) };
    let gpt2 = Shape { family: Family::Gpt2, ..llama.clone() };
    let mut split = Cuda::new(gpu, &llama, CAPACITY)?;
    let mut unsplit = Cuda::new(gpu, &gpt2, CAPACITY)?;
    for tiling in buildable(gpu, tilings) {
        let mut check = || {
            let mut checks = check_tiling(&mut split, tiling, SMALL_WAVE, &llama, Depth::Quick)?;
            checks.extend(check_tiling(&mut unsplit, tiling, 1, &gpt2, Depth::Quick)?);
            if tiling.is_wgmma() {
                checks.push(graphs_with(gpu, &Shape { hidden: 64, ..hollow(shape) }, tiling)?);
            }
            all_passed(gpu, checks)
        };
        match check() {
            Ok(()) => gpu.record_verdict(tiling, true),
            // A fault within a kernel ends the context, and nothing more can run in this process.
            Err(error) if split.frame.stream.synchronize().is_err() => return Err(error),
            Err(error) => drop_tiling(gpu, tiling, &error),
        }
    }
    Ok(())
}

fn one_random_layer(gpu: &Arc<Gpu>, shape: &Shape, tiling: Tiling, kv_blocks: usize) -> Result<Decoder<Cuda>> {
    let shape = &Shape { layers: 1, ..shape.clone() };
    let mut rng = Rng::with_seed(5);
    let mut device = Cuda::new(gpu, shape, CAPACITY)?;
    device.multiplier.insist_on(gpu, &device.frame.stream, tiling, SMALL_WAVE)?;
    // Tuning may turn these on.
    let mut settings = device.settings;
    if gpu.allows(Optimization::Prefetch) {
        settings.prefetch_before.fill(1 << 12);
        settings.prefetch_in_attention = 1 << 12;
    }
    device.apply(settings);
    let mut decoder = Decoder::build(device, &Architecture::plain(shape), |id: MatrixId| {
        let mut linear = Linear::from(random::matrix(&mut rng, shape, id.role(), 0));
        linear.second_pass = (id.role() == Role::AttentionOut).then(|| random::second_pass(&mut rng, &linear.matrix));
        Ok(linear)
    })?;
    decoder.allocate_kv(kv_blocks)?;
    Ok(decoder)
}

fn differences(ours: &[Sample], theirs: &[Sample]) -> usize {
    ours.iter().zip(theirs).filter(|(a, b)| a.chosen != b.chosen).count()
}

/// Runs decode steps of two sizes through one graph, the second queued ahead if the device does that. Then runs each
/// again without the graph.
pub fn graphs(gpu: &Arc<Gpu>, shape: &Shape) -> Result<Check> {
    graphs_with(gpu, shape, BASELINE[0])
}

fn graphs_with(gpu: &Arc<Gpu>, shape: &Shape, tiling: Tiling) -> Result<Check> {
    const PROMPT: [u32; 33] = [0; 33];
    let blocks = [0, 1, 2, 3, 4, 5, 6].map(BlockId);
    let (table, tails) = blocks.split_at(2);
    let mut decoder = one_random_layer(gpu, shape, tiling, blocks.len())?;
    let mut prefill = Step::default();
    prefill.push_prefill(&PROMPT, 0..PROMPT.len(), table);
    decoder.run(&prefill)?;

    let decode = |replies: &[Vec<u32>]| {
        let mut step = Step::default();
        for row in step.push_decode(PROMPT.len(), table, replies.iter().map(Vec::as_slice).zip(tails.chunks(1))) {
            let output = step.push_output(row);
            step.draws.push(Draw { top_k: 9, ..Draw::unfiltered(output, 0.2 * row as f32) });
        }
        step
    };
    let last_token = shape.vocabulary as u32 - 1;
    let first = decode(&vec![vec![last_token]; 5]);
    // Its two rows take the tokens of the first step's last draws.
    let second = |tokens: [u32; 2]| decode(&tokens.map(|token| vec![last_token, token]));
    let drawn = |samples: &[Sample]| [3, 4].map(|draw| samples[draw].chosen.token);
    let (first_samples, second_samples);
    if let Some(queue) = decoder.queue() {
        queue.submit(&first)?;
        queue.submit(&second([Row::DRAWN | 3, Row::DRAWN | 4]))?;
        first_samples = queue.collect()?.to_vec();
        second_samples = queue.collect()?.to_vec();
    } else {
        first_samples = decoder.run(&first)?.to_vec();
        second_samples = decoder.run(&second(drawn(&first_samples)))?.to_vec();
    }

    let mut error = 0;
    for (mut step, replayed) in [(first, &first_samples), (second(drawn(&first_samples)), &second_samples)] {
        // A step with more draws than rows is never a graph.
        step.draws.push(step.draws[0]);
        error += differences(replayed, decoder.run(&step)?);
    }
    Ok(Check { name: "draws that differ in a graph".into(), error: error as f32, tolerance: 0.0 })
}

/// Computes a prompt's end on blocks that another prompt left, as a hit in the prompt cache does, and then the whole of it.
pub fn cache_hit(gpu: &Arc<Gpu>, shape: &Shape) -> Result<Check> {
    let shared = 2 * BLOCK_TOKENS;
    let mut decoder = one_random_layer(gpu, shape, BASELINE[2], 7)?;
    let mut rng = Rng::with_seed(6);
    let prompt: Vec<u32> = (0..shared + 7).map(|_| rng.u32(..shape.vocabulary as u32)).collect();
    let earlier = [&prompt[..shared], &[0; 20]].concat();
    let mut last_logits = |prompt: &[u32], cached: usize, table: [u32; 3]| {
        let mut step = Step::default();
        let rows = step.push_prefill(prompt, cached..prompt.len(), &table.map(BlockId));
        step.push_output(rows.end - 1);
        decoder.logits(&step).map(|logits| logits.concat())
    };
    last_logits(&earlier, 0, [5, 1, 3])?;
    let hit = last_logits(&prompt, shared, [5, 1, 0])?;
    let whole = last_logits(&prompt, 0, [2, 6, 4])?;
    let error = hit.iter().zip(&whole).filter(|(a, b)| a != b).count();
    Ok(Check { name: "logits that differ after a cache hit".into(), error: error as f32, tolerance: 0.0 })
}

/// Swaps the first and last of three blocks by way of host memory, in a pool of three layers.
pub fn host_cache(gpu: &Arc<Gpu>, shape: &Shape) -> Result<Check> {
    let shape = Shape { layers: 3, ..shape.clone() };
    let mut expected = vec![0; 3 * kv_block_bytes(&shape)];
    Rng::with_seed(8).fill(&mut expected);
    let stream = Stream::new(gpu.card.context, Priority::Usual)?;
    let mut uploader = Uploader::new(stream.context)?;
    let pool = uploader.copy_of(&stream, &expected)?;
    stream.synchronize()?;

    let mut cache = HostCache::new(gpu, &shape, &pool, 2)?;
    let out = [(0, 1), (2, 0)].map(|(block, slot)| BlockCopy::ToHost { block: BlockId(block), slot });
    let back = [(0, 0), (1, 2)].map(|(slot, block)| BlockCopy::ToDevice { slot, block: BlockId(block) });
    cache.begin([out, back].concat())?;
    cache.wait()?;

    let piece = kv_block_bytes(&shape) / shape.layers;
    for layer in expected.chunks_mut(3 * piece) {
        let (first, rest) = layer.split_at_mut(piece);
        first.swap_with_slice(&mut rest[piece..]);
    }
    let error = stream.download::<u8>(pool.address, pool.bytes)?.iter().zip(&expected).filter(|(a, b)| a != b).count();
    Ok(Check { name: "bytes that differ after the host cache".into(), error: error as f32, tolerance: 0.0 })
}

/// Has the model's residual stream, and no large matrix.
fn hollow(shape: &Shape) -> Shape {
    Shape { layers: 1, heads: 1, kv_heads: 1, head_dim: 64, intermediate: 128, vocabulary: 64, ..shape.clone() }
}

/// Has all of the model's dimensions but its residual stream.
fn thin(shape: &Shape) -> Shape {
    Shape { layers: 1, hidden: 64, ..shape.clone() }
}

/// Runs every kernel that a model will use on small inputs. A tiling beyond the baseline serves only after this, and is
/// dropped with a warning if it fails.
pub fn before_serving(gpu: &Arc<Gpu>, shape: &Shape) -> Result<()> {
    // Between them these have each of the model's dimensions.
    let thin = thin(shape);
    let hollow = hollow(shape);
    let mut checks = vec![graphs(gpu, &hollow)?];
    if !checks[0].passed() {
        let names = IN_GRAPHS.map(Optimization::name).join(", ");
        tracing::warn!("doing without {names}: with them, a graph's draws differ from plain launches'");
        gpu.disable(&IN_GRAPHS);
        checks = vec![graphs(gpu, &hollow)?];
    }
    let mut device = Cuda::new(gpu, &hollow, CAPACITY)?;
    checks.extend(selftest::run(&mut device, &hollow, Depth::Quick)?);
    checks.extend(selftest::second_passes(&mut device, &hollow)?);
    for tiling in BASELINE {
        checks.extend(check_tiling(&mut device, tiling, SMALL_WAVE, &hollow, Depth::Quick)?);
    }
    let mut device = Cuda::new(gpu, &thin, CAPACITY)?;
    checks.extend(selftest::run(&mut device, &thin, Depth::Quick)?);
    checks.extend(selftest::second_passes(&mut device, &thin)?);
    all_passed(gpu, checks)?;
    vet_tilings(gpu, shape)
}

/// [`before_serving`], and then the kernels of each kind of layer that the shape does not describe.
pub fn before_serving_architecture(gpu: &Arc<Gpu>, architecture: &Architecture) -> Result<()> {
    before_serving(gpu, architecture.shape())?;
    if architecture.is_plain() {
        return Ok(());
    }
    let mut kinds = Vec::new();
    for layer in architecture.layers() {
        if !kinds.contains(layer) {
            kinds.push(layer.clone());
        }
    }
    let thin = thin(architecture.shape());
    all_passed(gpu, selftest::layers(&mut Cuda::new(gpu, &thin, CAPACITY)?, &thin, &kinds, Depth::Quick)?)
}

/// Runs the kernels that a model's device has built for adapters.
pub fn before_serving_adapters(gpu: &Arc<Gpu>, shape: &Shape) -> Result<()> {
    let mut tilings = gpu.proven_tilings();
    tilings.retain(|tiling| gpu.has_built(&tiling.variant().adapting()));
    let mut checks = adapters_with(gpu, &Shape { hidden: 128, ..hollow(shape) }, &tilings)?;
    for shape in [hollow(shape), thin(shape)] {
        checks.extend(adapters_with(gpu, &shape, &tilings[..1])?);
    }
    all_passed(gpu, checks)
}

/// Runs the copies that a model's host cache will make.
pub fn before_serving_host_cache(gpu: &Arc<Gpu>, shape: &Shape) -> Result<()> {
    all_passed(gpu, vec![host_cache(gpu, shape)?])
}

fn all_passed(gpu: &Gpu, checks: Vec<Check>) -> Result<()> {
    let Some(Check { name, error, tolerance }) = checks.into_iter().find(|check| !check.passed()) else {
        return Ok(());
    };
    Err(Error::Device(format!(
        "on the {gpu}, a kernel disagrees with the scalar reference ({name}: error {error:.1e}, at most \
         {tolerance:.0e}). Report the output of `mkml selftest --device cuda`"
    )))
}
