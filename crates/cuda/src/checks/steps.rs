//! Runs whole steps in two ways that must give the same bits.

use std::sync::Arc;

use fastrand::Rng;
use mkml_flywheel::{Architecture, MatrixId, Role};
use mkml_model::selftest::Check;
use mkml_model::typical::CANDIDATES;
use mkml_model::{
    BLOCK_TOKENS, BlockId, Buffer, Decoder, Device, Error, ModelRunner, Noise, Penalties, Result, Row, Sample,
    SampleParams, Step, TokenId, random,
};

use super::gemms::insist_on;
use super::{CAPACITY, SMALL_WAVE, differences};
use crate::device::Settings;
use crate::optimization::Optimizations;
use crate::tiling::{BASELINE, Tiling};
use crate::{Cuda, Gpu, Optimization};

/// At a real model's widths, so many rows fill the card several times over, and take a wide tiling twice.
const PROMPT_TOKENS: usize = 200;
const PROMPT_BLOCKS: usize = PROMPT_TOKENS.div_ceil(BLOCK_TOKENS);
const KV_BLOCKS: usize = PROMPT_BLOCKS + CANDIDATES;

/// A request's first steps, on the first [`KV_BLOCKS`] of the pool.
struct Request {
    prompt: Vec<TokenId>,
    blocks: [BlockId; KV_BLOCKS],
}

impl Request {
    fn new(device: &Cuda, prompt_tokens: usize) -> Self {
        let mut rng = Rng::with_seed(9);
        let length = prompt_tokens.min(device.capacity.rows);
        let prompt = (0..length).map(|_| rng.u32(..device.architecture.shape().vocabulary as u32)).collect();
        Self { prompt, blocks: std::array::from_fn(|block| BlockId(block as u32)) }
    }

    fn prefill(&self) -> Step {
        let mut step = Step::default();
        let rows = step.push_prefill(&self.prompt, 0..self.prompt.len(), &self.blocks[..PROMPT_BLOCKS]);
        step.push_output(rows.end - 1);
        step
    }

    /// Each candidate's first token is one of the prompt's.
    fn first_decode(&self) -> Step {
        self.decode(Vec::from_iter(self.prompt[..CANDIDATES].iter().map(|&token| vec![token])))
    }

    /// Fewer rows, in the same graph, with these tokens.
    fn second_decode(&self, tokens: [TokenId; 2]) -> Step {
        self.decode(tokens.map(|token| vec![0, token]).into())
    }

    /// Two candidates go on, each with a token and two drafted ones. The graph of so many rows has some to spare.
    fn drafts(&self) -> Step {
        let drafted = |candidate: usize| (3..6).map(move |length| self.prompt[candidate..][..length].to_vec());
        self.rows((0..2).flat_map(drafted).collect(), 3)
    }

    fn decode(&self, replies: Vec<Vec<TokenId>>) -> Step {
        self.rows(replies, 1)
    }

    fn rows(&self, replies: Vec<Vec<TokenId>>, per_candidate: usize) -> Step {
        let (table, tails) = self.blocks.split_at(PROMPT_BLOCKS);
        let tails = tails.chunks(1).flat_map(|tail| std::iter::repeat_n(tail, per_candidate));
        let mut step = Step::default();
        let rows = step.push_decode(self.prompt.len(), table, replies.iter().map(Vec::as_slice).zip(tails));
        for (row, reply) in rows.zip(&replies) {
            let draw = SampleParams::unfiltered(step.push_output(row), Noise::new(9, row, 0));
            // Every other row is drawn to its reply's tokens, which a step that is queued ahead has to look up.
            let reply = step.push_penalized(if row % 2 == 1 { reply } else { &[] });
            let penalties = Penalties { repetition: 1.0, presence: -9.0, reply, ..draw.penalties };
            step.draws.push(SampleParams { top_k: 9, penalties, ..draw });
        }
        step
    }

    /// The bits of the prompt's logits, of two decode steps' draws, of the second's logits, and of a step with drafts.
    /// The second decode step is queued ahead if the device does that.
    fn run(&self, decoder: &mut Decoder<Cuda>, in_graphs: bool) -> Result<Vec<u32>> {
        const DRAWS: [usize; 2] = [3, 4];
        decoder.device_mut().clear_kv()?;
        let mut bits = Vec::from_iter(decoder.logits(&self.prefill())?.concat().into_iter().map(f32::to_bits));
        let shaped = |mut step: Step| {
            // A step with more draws than rows is never a graph.
            step.draws.extend((!in_graphs).then_some(step.draws[0]));
            step
        };
        let first = shaped(self.first_decode());
        let mut samples;
        if let Some(queue) = decoder.queue().filter(|_| in_graphs) {
            queue.submit(&first)?;
            queue.submit(&self.second_decode(DRAWS.map(|draw| Row::DRAWN | draw as u32)))?;
            samples = queue.collect()?.to_vec();
            samples.extend(queue.collect()?);
        } else {
            samples = decoder.run(&first)?[..CANDIDATES].to_vec();
            let second = shaped(self.second_decode(DRAWS.map(|draw| samples[draw].chosen.token)));
            samples.extend(&decoder.run(&second)?[..DRAWS.len()]);
        }
        bits.extend(result_bits(decoder.device_mut(), &samples, DRAWS.len())?);
        let drafts = self.drafts();
        let rows = drafts.rows.len();
        let samples = decoder.run(&shaped(drafts))?[..rows].to_vec();
        bits.extend(result_bits(decoder.device_mut(), &samples, rows)?);
        Ok(bits)
    }
}

/// The bits of some draws, and of the last step's rows of logits.
fn result_bits(device: &mut Cuda, samples: &[Sample], rows: usize) -> Result<Vec<u32>> {
    let draws = samples.iter().flat_map(|sample| [sample.chosen.token, sample.chosen.logprob.to_bits()]);
    Ok(draws.chain(device.read(Buffer::Logits, rows)?.into_iter().map(f32::to_bits)).collect())
}

/// Adds the optimizations to a model's steps one at a time, so that a fault names its cause. The last has them all.
pub(crate) fn try_each(decoder: &mut Decoder<Cuda>, optimizations: Optimizations, prefetch_bytes: usize) -> Result<()> {
    if optimizations == Optimizations::NONE {
        return Ok(());
    }
    let gpu = decoder.device_mut().gpu.clone();
    let request = Request::new(decoder.device_mut(), PROMPT_TOKENS);
    let mut run = |settings| {
        decoder.device_mut().apply(settings);
        request.run(decoder, true)
    };
    let mut settings = Settings::default();
    let expected = run(settings)?;
    optimizations.iter().try_for_each(|optimization| {
        settings = settings.with(optimization, prefetch_bytes);
        let suspects = Optimizations::NONE.with(optimization);
        gpu.trials.run(suspects, "a whole step", || same_as_the_baseline(&run(settings)?, &expected))
    })
}

/// Holds one of a model's decode steps under `settings` against the baseline's. Every start runs it.
pub(crate) fn spot_check(decoder: &mut Decoder<Cuda>, settings: Settings) -> Result<()> {
    if settings.optimizations == Optimizations::NONE {
        return Ok(());
    }
    let gpu = decoder.device_mut().gpu.clone();
    let step = Request::new(decoder.device_mut(), PROMPT_TOKENS).first_decode();
    let mut run = |settings| {
        decoder.device_mut().apply(settings);
        decoder.device_mut().clear_kv()?;
        let samples = decoder.run(&step)?.to_vec();
        result_bits(decoder.device_mut(), &samples, CANDIDATES)
    };
    gpu.trials.spot_check(settings.optimizations, "a decode step", || {
        // The baseline runs last. Otherwise a kernel that wrote nothing would find the right values in place.
        let actual = run(settings)?;
        same_as_the_baseline(&actual, &run(Settings::default())?)
    })
}

fn same_as_the_baseline(actual: &[u32], expected: &[u32]) -> Result<()> {
    match differences(actual, expected) {
        0 => Ok(()),
        count => Err(Error::Device(format!("{count} of its {} results differ from the baseline's", expected.len()))),
    }
}

fn one_random_layer(gpu: &Arc<Gpu>, model: &Architecture, tiling: Tiling, settings: Settings) -> Result<Decoder<Cuda>> {
    let model = model.with_one_layer();
    let mut rng = Rng::with_seed(5);
    let mut device = Cuda::new(gpu, &model, CAPACITY)?;
    device.apply(settings);
    insist_on(&mut device, tiling, SMALL_WAVE)?;
    let mut decoder = Decoder::load(device, |id: MatrixId| {
        let mut matrix = random::model_matrix(&mut rng, &model, id, 0);
        matrix.second_pass = (id.role() == Role::AttentionOut).then(|| random::second_pass(&mut rng, &matrix));
        Ok(matrix)
    })?;
    decoder.allocate_kv(KV_BLOCKS)?;
    Ok(decoder)
}

/// Holds decode steps in a graph, with every optimization of a step, against plain launches.
pub fn graphs(gpu: &Arc<Gpu>, model: &Architecture) -> Result<Check> {
    let prefetch = gpu.allowed().intersection([Optimization::Prefetch]);
    let settings = prefetch.iter().fold(Settings::of(gpu.allowed()), |settings, it| settings.with(it, 1 << 12));
    graphs_with(gpu, model, settings)
}

pub(super) fn graphs_with(gpu: &Arc<Gpu>, model: &Architecture, settings: Settings) -> Result<Check> {
    let mut decoder = one_random_layer(gpu, model, BASELINE[0], settings)?;
    let request = Request::new(decoder.device_mut(), BLOCK_TOKENS + 1);
    let error = differences(&request.run(&mut decoder, true)?, &request.run(&mut decoder, false)?);
    Ok(Check { name: "results that differ in a graph".into(), error: error as f32, tolerance: 0.0 })
}

/// Computes a prompt's end on blocks that another prompt left, as a hit in the prompt cache does, and then the whole of it.
pub fn cache_hit(gpu: &Arc<Gpu>, model: &Architecture) -> Result<Check> {
    let shared = 2 * BLOCK_TOKENS;
    let mut decoder = one_random_layer(gpu, model, BASELINE[2], Settings::of(gpu.allowed()))?;
    let prompt = Request::new(decoder.device_mut(), shared + 7).prompt;
    let earlier = [&prompt[..shared], &[0; 20]].concat();
    let mut last_logits = |prompt: &[u32], cached: usize, table: [u32; 3]| {
        let mut step = Step::default();
        let rows = step.push_prefill(prompt, cached..prompt.len(), &table.map(BlockId));
        step.push_output(rows.end - 1);
        decoder.logits(&step).map(|logits| logits.concat())
    };
    last_logits(&earlier, 0, [5, 1, 3])?;
    let hit = last_logits(&prompt, shared, [5, 1, 0])?;
    let error = differences(&hit, &last_logits(&prompt, 0, [2, 6, 4])?);
    Ok(Check { name: "logits that differ after a cache hit".into(), error: error as f32, tolerance: 0.0 })
}
