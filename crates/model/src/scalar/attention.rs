//! Rope, the KV pool and attention.

use half::f16;
use mkml_flywheel::{Role, Shape};
use rayon::prelude::*;

use crate::{AttentionParams, BLOCK_TOKENS, Span, Step};

pub(super) struct AttentionLayer {
    pub params: AttentionParams,
    /// A key and then a value in each slot, in f16.
    kv: Vec<u16>,
}

impl AttentionLayer {
    pub fn new(params: AttentionParams) -> Self {
        Self { params, kv: Vec::new() }
    }

    pub fn allocate_kv(&mut self, shape: &Shape, blocks: usize) {
        self.kv = vec![0; blocks * BLOCK_TOKENS * 2 * shape.kv_width()];
    }

    pub fn attend(&mut self, shape: &Shape, step: &Step, qkv: &mut [f32], attended: &mut [f32]) {
        let dim = shape.head_dim;
        let query_width = shape.query_width();
        let kv_width = shape.kv_width();
        let pool: &mut [f16] = bytemuck::cast_slice_mut(&mut self.kv);
        for (row, qkv) in step.rows.iter().zip(qkv.chunks_mut(shape.rows(Role::Qkv))) {
            prepare_queries_and_keys(shape, &self.params, row.position, &mut qkv[..query_width + kv_width]);
            for (stored, value) in pool[row.slot as usize * 2 * kv_width..].iter_mut().zip(&qkv[query_width..]) {
                *stored = f16::from_f32(value.clamp(f16::MIN.into(), f16::MAX.into()));
            }
        }

        let pool = &*pool;
        let entry = |table: Span, index: usize| {
            let block = step.blocks[table.range()][index / BLOCK_TOKENS];
            &pool[(block.0 as usize * BLOCK_TOKENS + index % BLOCK_TOKENS) * 2 * kv_width..]
        };
        for group in &step.groups {
            for index in group.rows.range() {
                let row = &step.rows[index];
                let [prompt, tail] = group.visible(row, self.params.window());
                let entries: Vec<_> =
                    prompt.map(|at| entry(group.prompt, at)).chain(tail.map(|at| entry(row.tail, at))).collect();
                let queries = &qkv[index * shape.rows(Role::Qkv)..];
                let outputs = attended[index * query_width..][..query_width].par_chunks_mut(dim);
                outputs.enumerate().for_each(|(head, out)| {
                    let at = head / shape.heads_per_kv() * dim;
                    let keys = entries.iter().map(|entry| &entry[at..][..dim]);
                    let values = entries.iter().map(|entry| &entry[kv_width + at..][..dim]);
                    attend_head(&queries[head * dim..][..dim], keys, values, out);
                });
            }
        }
    }
}

/// `heads` has a row's queries and then its keys.
fn prepare_queries_and_keys(shape: &Shape, params: &AttentionParams, position: u32, heads: &mut [f32]) {
    for (index, head) in heads.chunks_mut(shape.head_dim).enumerate() {
        let is_query = index < shape.heads;
        if let Some(norm) = params.qk_norm() {
            rms_norm(head, if is_query { &norm.query } else { &norm.key }, shape.norm_epsilon);
        }
        if let Some(frequencies) = params.frequencies() {
            rope(head, position, frequencies);
        }
        if is_query {
            let multiplier = params.query_multiplier(position);
            head.iter_mut().for_each(|value| *value *= multiplier);
        }
    }
}

fn rms_norm(head: &mut [f32], weights: &[f32], epsilon: f32) {
    let rms = (head.iter().map(|value| value * value).sum::<f32>() / head.len() as f32 + epsilon).sqrt();
    head.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight / rms);
}

/// Pairs dimension `i` with `i + dim / 2`, as Hugging Face checkpoints do.
fn rope(head: &mut [f32], position: u32, frequencies: &[f32]) {
    let (low, high) = head.split_at_mut(frequencies.len());
    for ((x, y), frequency) in low.iter_mut().zip(high).zip(frequencies) {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}

fn attend_head<'a>(
    query: &[f32],
    keys: impl Iterator<Item = &'a [f16]>,
    values: impl Iterator<Item = &'a [f16]>,
    out: &mut [f32],
) {
    let dot = |key: &[f16]| query.iter().zip(key).map(|(q, k)| q * k.to_f32()).sum::<f32>();
    let scores: Vec<f32> = keys.map(|key| dot(key) / (query.len() as f32).sqrt()).collect();
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = scores.iter().map(|score| (score - largest).exp()).sum();
    out.fill(0.0);
    for (score, value) in scores.iter().zip(values) {
        let weight = (score - largest).exp() / total;
        out.iter_mut().zip(value).for_each(|(out, value)| *out += weight * value.to_f32());
    }
}
