//! Checks of attention: chunked prefill, shared-prefix decode, both in one step, and drafts.

use std::ops::{Range, RangeInclusive};

use fastrand::Rng;

use super::harness::{Check, LONG_CAPACITY, Pair, relative_error};
use crate::{BLOCK_TOKENS, BlockId, Buffer, Device, Result, Step, random};

/// Queries and probabilities may be rounded to f16, as keys and values are.
const TOLERANCE: f32 = 4e-3;
const BLOCKS: usize = 48;
/// The long prompt's, two long tails', and eight short ones'.
const LONG_BLOCKS: usize = 66 + 2 * 10 + 8;
const REPLY: [u32; 40] = [0; 40];

struct Request {
    prompt: Vec<u32>,
    table: Vec<BlockId>,
    tails: Vec<Vec<BlockId>>,
}

impl Request {
    fn new(free: &mut Vec<BlockId>, prompt_tokens: usize, candidates: usize) -> Self {
        let mut take = |tokens: usize| free.split_off(free.len() - tokens.div_ceil(BLOCK_TOKENS));
        let table = take(prompt_tokens);
        Self { prompt: vec![0; prompt_tokens], table, tails: (0..candidates).map(|_| take(REPLY.len())).collect() }
    }

    fn prefill(&self, step: &mut Step, chunk: Range<usize>) {
        step.push_prefill(&self.prompt, chunk, &self.table);
    }

    /// Each candidate gets a row for each of these lengths of its reply.
    fn decode(&self, step: &mut Step, lengths: RangeInclusive<usize>) {
        let rows = self.tails.iter().flat_map(|tail| lengths.clone().map(|length| (&REPLY[..length], &tail[..])));
        step.push_decode(self.prompt.len(), &self.table, rows);
    }
}

/// The steps of three overlapping requests, on scattered blocks.
fn schedule(rng: &mut Rng, is_quick: bool) -> Vec<Step> {
    let mut free: Vec<_> = (0..BLOCKS as u32).map(BlockId).collect();
    rng.shuffle(&mut free);
    let (half, decode_steps) = if is_quick { (40, 2) } else { (150, 34) };
    let [long, short, single] =
        [(2 * half + 1, 9), (64, 2), (1, 1)].map(|(tokens, count)| Request::new(&mut free, tokens, count));
    let mut steps = vec![Step::default(); 3 + decode_steps];
    long.prefill(&mut steps[0], 0..half);
    single.prefill(&mut steps[0], 0..1);
    long.prefill(&mut steps[1], half..half + 1);
    short.prefill(&mut steps[1], 0..37);
    long.prefill(&mut steps[2], half + 1..2 * half + 1);
    for (index, step) in steps[3..].iter_mut().enumerate() {
        if index < 3 {
            long.decode(step, index + 1..=index + 1);
        }
        single.decode(step, index + 1..=index + 1);
        if index == 0 { short.prefill(step, 37..64) } else { short.decode(step, index..=index) }
    }
    // Drafts, of which one replaces keys that were rejected.
    let mut drafts = Step::default();
    short.decode(&mut drafts, decode_steps.saturating_sub(3).max(1)..=decode_steps + 1);
    steps.push(drafts);
    steps
}

/// A prompt that is long enough for the most KV splits, and tails that are split too. Another request shares the first
/// 1,024 tokens' blocks, as after a hit in the prompt cache.
fn long_schedule(rng: &mut Rng) -> Vec<Step> {
    const PROMPT: [u32; 2100] = [0; 2100];
    const REPLY: [u32; 300] = [0; 300];
    let mut blocks: Vec<_> = (0..LONG_BLOCKS as u32).map(BlockId).collect();
    rng.shuffle(&mut blocks);
    let (table, rest) = blocks.split_at(PROMPT.len().div_ceil(BLOCK_TOKENS));
    let (long_tails, short_tails) = rest.split_at(2 * REPLY.len().div_ceil(BLOCK_TOKENS));
    let long_tails = long_tails.chunks(long_tails.len() / 2);

    // The tails are filled as prompts are, since decoding them would take hundreds of steps.
    let mut steps = Vec::new();
    for (tokens, table) in [(&PROMPT[..], table)].into_iter().chain(long_tails.clone().map(|tail| (&REPLY[..], tail))) {
        for start in (0..tokens.len()).step_by(LONG_CAPACITY.rows) {
            let mut step = Step::default();
            step.push_prefill(tokens, start..tokens.len().min(start + LONG_CAPACITY.rows), table);
            steps.push(step);
        }
    }
    for (index, replied) in [256, 257, 300].into_iter().enumerate() {
        let mut step = Step::default();
        step.push_decode(PROMPT.len(), table, long_tails.clone().map(|tail| (&REPLY[..replied], tail)));
        step.push_decode(
            1024,
            &table[..1024 / BLOCK_TOKENS],
            short_tails.chunks(1).map(|tail| (&REPLY[..=index], tail)),
        );
        steps.push(step);
    }
    steps
}

pub(super) fn checks<D: Device>(pair: &mut Pair<D>) -> Result<Vec<Check>> {
    let steps = schedule(&mut pair.rng, pair.is_quick);
    compare(pair, BLOCKS, steps, ["prefill attention", "decode attention"])
}

pub(super) fn long_checks<D: Device>(pair: &mut Pair<D>) -> Result<Vec<Check>> {
    let steps = long_schedule(&mut pair.rng);
    compare(
        pair,
        LONG_BLOCKS,
        steps,
        ["prefill attention, 2,100 tokens", "decode attention, 2,100 tokens and a tail of 300"],
    )
}

/// `names` are for the prompts' rows, and for the decode rows.
fn compare<D: Device>(pair: &mut Pair<D>, blocks: usize, steps: Vec<Step>, names: [&str; 2]) -> Result<Vec<Check>> {
    fn attend<D: Device>(device: &mut D, step: &Step, layer: usize, qkv: &[f32]) -> Result<Vec<f32>> {
        device.write(Buffer::Qkv, qkv)?;
        device.execute(step, false, |device| device.attend(step, layer))?;
        device.read(Buffer::Attended, step.rows.len())
    }

    pair.device.allocate_kv(blocks)?;
    pair.reference.allocate_kv(blocks)?;
    let layer = pair.shape.layers - 1;
    let width = pair.shape.query_width();
    let mut checks = names.map(|name| Check { name: name.into(), error: 0.0, tolerance: TOLERANCE });
    for step in steps {
        let qkv = random::floats(&mut pair.rng, step.rows.len() * Buffer::Qkv.width(&pair.shape), 2.5);
        let actual = attend(pair.device, &step, layer, &qkv)?;
        let expected = attend(&mut pair.reference, &step, layer, &qkv)?;
        for group in &step.groups {
            let values = group.rows.range().start * width..group.rows.range().end * width;
            let check = &mut checks[usize::from(step.is_decode(group))];
            check.error = check.error.max(relative_error(&actual[values.clone()], &expected[values], width));
        }
    }
    Ok(checks.into())
}
