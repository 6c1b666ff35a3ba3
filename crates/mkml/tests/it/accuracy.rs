//! Logits against candle-transformers and the f32 reference.

use std::fs;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::mistral;
use mkml_eval::Reference;
use mkml_loader::{Checkpoint, Source};
use mkml_model::{BlockId, Capacity, Step};
use serde_json::json;

use crate::checkpoint::{self, Fixture, HIDDEN, random_tokens};
use crate::process::mkml;

const PROMPT: usize = 45;
pub const TOKENS: usize = 90;
/// Sharp random attention magnifies rounding, to relative errors of about 0.05 and 0.3.
pub const S0_TOLERANCE: f32 = 0.07;
pub const Q4_TOLERANCE: f32 = 0.35;

/// Logits from the prompt's last token on: one prefill, then token by token.
pub fn ours(fixture: &Fixture, profile: &str, tokens: &[u32]) -> Vec<f32> {
    let mut model =
        checkpoint::load(&fixture.quantized(profile), Capacity { rows: PROMPT, outputs: 1, context: TOKENS });
    let (table, tail) = ([BlockId(3), BlockId(1)], [BlockId(0), BlockId(2)]);
    model.allocate_kv(4).unwrap();
    let logits = (PROMPT..=tokens.len()).flat_map(|length| {
        let mut step = Step::default();
        let rows = match length {
            PROMPT => step.push_prefill(&tokens[..PROMPT], 0..PROMPT, &table),
            _ => step.push_decode(PROMPT, &table, [(&tokens[PROMPT..length], &tail[..])]),
        };
        step.push_output(rows.end - 1);
        model.logits(&step).unwrap().remove(0)
    });
    logits.collect()
}

pub fn reference(fixture: &Fixture, tokens: &[u32]) -> Vec<f32> {
    let checkpoint =
        Checkpoint::open(&Source::open(fixture.source().to_str().unwrap(), &Default::default()).unwrap()).unwrap();
    Reference::run(&checkpoint, &[tokens], || {}).unwrap().logits(0, PROMPT - 1..tokens.len()).unwrap().concat()
}

fn candle_mistral(fixture: &Fixture, tokens: &[u32]) -> candle_core::Result<Vec<f32>> {
    let config = serde_json::from_slice(&fs::read(fixture.source().join("config.json"))?).unwrap();
    let tensors = candle_core::safetensors::load(fixture.source().join("model.safetensors"), &Device::Cpu)?;
    let mut model = mistral::Model::new(&config, VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu))?;
    let mut logits = Vec::new();
    for chunk in std::iter::once(0..PROMPT).chain((PROMPT..tokens.len()).map(|at| at..at + 1)) {
        let input = Tensor::new(&tokens[chunk.clone()], &Device::Cpu)?.unsqueeze(0)?;
        logits.extend(model.forward(&input, chunk.start)?.flatten_all()?.to_vec1::<f32>()?);
    }
    Ok(logits)
}

pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let gaps: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (gaps / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[track_caller]
pub fn assert_near(actual: &[f32], expected: &[f32], tolerance: f32) {
    let error = relative_error(actual, expected);
    println!("relative error {error}");
    assert!(error < tolerance, "relative error {error}, above {tolerance}");
}

#[test]
fn logits_match_candle_transformers_in_prefill_and_decode() {
    let (fixture, tokens) = (Fixture::new(), random_tokens(TOKENS, 1));
    let expected = candle_mistral(&fixture, &tokens).unwrap();
    assert_near(&reference(&fixture, &tokens), &expected, 1e-4);
    assert_near(&ours(&fixture, "s0", &tokens), &expected, S0_TOLERANCE);
    assert_near(&ours(&fixture, "q4", &tokens), &expected, Q4_TOLERANCE);

    let other_rope_base = Fixture::edited(json!({ "rope_theta": 1e4 }), |_, _| {});
    assert!(relative_error(&ours(&other_rope_base, "s0", &tokens), &expected) > 3.0 * S0_TOLERANCE);
}

#[test]
fn a_window_holds_exactly_its_size_with_a_tied_head_and_wide_heads() {
    let windowed = |size: usize| {
        Fixture::edited(json!({ "sliding_window": size, "tie_word_embeddings": true, "head_dim": 128 }), |_, _| {})
    };
    let (fixture, tokens) = (windowed(12), random_tokens(TOKENS, 2));
    let logits = ours(&fixture, "s0", &tokens);
    assert_near(&logits, &reference(&fixture, &tokens), S0_TOLERANCE);
    assert!(relative_error(&logits, &reference(&windowed(13), &tokens)) > 3.0 * S0_TOLERANCE);
}

#[test]
fn dead_channels_and_pruned_columns_quantize_cleanly() {
    let fixture = Fixture::edited(json!({}), |name, values| {
        if name.contains("norm") {
            values[..20].fill(0.0);
        } else if name.contains("embed_tokens") {
            // No calibration token is one of these bytes, so channel 40 comes alive only afterwards.
            values.chunks_mut(HIDDEN).enumerate().for_each(|(token, row)| row[40] = if token < 8 { 0.3 } else { 0.0 });
            values[200 * HIDDEN..201 * HIDDEN].fill(0.0);
        } else if name.contains("up_proj") {
            values[..100 * HIDDEN].fill(0.0);
        } else if name.contains("1.self_attn.o_proj") {
            values.fill(0.0);
        } else if !name.contains("down_proj") {
            values.chunks_mut(HIDDEN).for_each(|row| row[64..100].fill(0.0));
        }
    });
    let mut tokens = random_tokens(TOKENS, 3);
    tokens.iter_mut().step_by(3).for_each(|token| *token %= 8);
    tokens[0] = 200;
    let expected = reference(&fixture, &tokens);
    assert_near(&ours(&fixture, "s0", &tokens), &expected, S0_TOLERANCE);
    assert_near(&ours(&fixture, "q4", &tokens), &expected, Q4_TOLERANCE);
}

#[test]
fn eval_ranks_s0_above_q4_and_needs_enough_text() {
    let fixture = Fixture::new();
    let text = fixture.path("text.txt");
    fs::write(&text, "The quick brown fox jumps over the lazy dog. ".repeat(24)).unwrap();
    let eval = |profile| {
        mkml("eval").arg(fixture.quantized(profile)).arg("--reference").arg(fixture.source()).arg("--text").arg(&text)
    };
    let [s0, q4] = ["s0", "q4"].map(|profile| eval(profile).args(["--windows", "2"]).json());
    let figure = |report: &serde_json::Value, key: &str| report[key].as_f64().unwrap();
    assert!(0.0 < figure(&s0, "kld") && 10.0 * figure(&s0, "kld") < figure(&q4, "kld"), "{s0} {q4}");
    assert!((figure(&s0, "perplexity") / figure(&s0, "reference_perplexity") - 1.0).abs() < 0.02, "{s0}");
    assert!(figure(&s0, "same_top") > figure(&q4, "same_top") && s0["scored_tokens"] == 510);
    assert!(eval("s0").fails().contains("Lower --windows"));
}
