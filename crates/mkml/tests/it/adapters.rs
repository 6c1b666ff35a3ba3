//! Adapters as PEFT saves them. `scripts/check-checkpoints` holds the same kinds against PEFT itself.

use std::collections::HashMap;
use std::fs;

use candle_core::{Device, Tensor};
use mkml_loader::{Checkpoint, Error, Source, SourceOptions};
use serde_json::{Value, json};

use crate::checkpoint::{Fixture, HIDDEN, VOCABULARY};

const RESIZED: usize = VOCABULARY + 2;

/// A matrix that holds one value throughout.
struct Saved(&'static str, usize, f32);

fn adapted(fixture: &Fixture, mut config: Value, saved: &[Saved]) -> Result<Checkpoint, Error> {
    let folder = tempfile::tempdir().unwrap();
    config["base_model_name_or_path"] = json!(fixture.source());
    fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    let tensor = |&Saved(name, rows, value): &Saved| {
        (format!("base_model.model.{name}"), Tensor::full(value, (rows, HIDDEN), &Device::Cpu).unwrap())
    };
    let tensors: HashMap<_, _> = saved.iter().map(tensor).collect();
    candle_core::safetensors::save(&tensors, folder.path().join("adapter_model.safetensors")).unwrap();
    Checkpoint::open(&Source::open(folder.path().to_str().unwrap(), &SourceOptions::default())?)
}

/// The base's weights are all 1.
fn base(is_tied: bool) -> Fixture {
    Fixture::edited(json!({ "tie_word_embeddings": is_tied }), |_, values| values.fill(1.0))
}

/// The first value of the first row, and of the last two.
fn ends(table: &mkml_loader::Tensor) -> [f32; 3] {
    let values = table.to_vec();
    [0, values.len() - 2 * HIDDEN, values.len() - HIDDEN].map(|at| values[at])
}

#[test]
fn only_starts_that_leave_the_base_alone_are_merged() {
    let fixture = base(false);
    for start in [json!(true), json!(false), json!("Gaussian"), json!("eva"), json!("orthogonal")] {
        adapted(&fixture, json!({ "init_lora_weights": start }), &[Saved("lm_head.weight", VOCABULARY, 1.0)]).unwrap();
    }
    for start in [json!("lora_ga"), json!("pissa_niter_4"), json!("OLoRA"), json!("astra"), json!("new"), json!({})] {
        let error = adapted(&fixture, json!({ "init_lora_weights": start }), &[]).err().unwrap().to_string();
        assert!(error.contains(&format!("init_lora_weights {start} is not supported")), "{error}");
    }
}

#[test]
fn a_saved_module_may_resize_the_vocabulary() {
    let config = json!({ "modules_to_save": ["embed_tokens", "lm_head"] });
    let saved = [
        Saved("model.embed_tokens.weight", RESIZED, 2.0),
        Saved("model.embed_tokens.original_module.weight", RESIZED, 9.0),
        Saved("lm_head.modules_to_save.weight", RESIZED, 3.0),
        Saved("lm_head.original_module.weight", RESIZED, 9.0),
    ];
    for is_tied in [false, true] {
        let checkpoint = adapted(&base(is_tied), config.clone(), &saved).unwrap();
        assert_eq!(checkpoint.shape().vocabulary, RESIZED);
        assert_eq!(ends(&checkpoint.weights.embedding), [2.0; 3]);
        assert_eq!(ends(&checkpoint.weights.head), [3.0; 3]);
    }
    // A tied head stays with the embedding from before training.
    assert_eq!(ends(&adapted(&base(true), config.clone(), &saved[..2]).unwrap().weights.head), [9.0; 3]);
    let error = adapted(&base(false), config, &saved[..2]).err().unwrap().to_string();
    assert!(error.contains("embed_tokens has 272 rows and lm_head has 270"), "{error}");
}

#[test]
fn trained_tokens_replace_their_rows() {
    let rows = |count| Saved("model.embed_tokens.token_adapter.trainable_tokens_delta", count, 5.0);
    let ids = |ids: Value| json!({ "trainable_token_indices": ids });
    let resized = [
        rows(2),
        Saved("model.embed_tokens.token_adapter.base_layer.weight", RESIZED, 2.0),
        Saved("lm_head.weight", RESIZED, 3.0),
    ];
    let weights = adapted(&base(false), ids(json!([RESIZED - 1, 0])), &resized).unwrap().weights;
    assert_eq!(ends(&weights.embedding), [5.0, 2.0, 5.0]);
    assert_eq!(ends(&weights.head), [3.0; 3]);

    // A tied head follows, and new tokens need no saved table.
    let checkpoint = adapted(&base(true), ids(json!([VOCABULARY])), &[rows(1)]).unwrap();
    assert_eq!(checkpoint.shape().vocabulary, VOCABULARY + 1);
    assert_eq!(ends(&checkpoint.weights.embedding), [1.0, 1.0, 5.0]);
    assert_eq!(ends(&checkpoint.weights.head), [1.0, 1.0, 5.0]);
    assert!(!checkpoint.weights.head.is_bf16());

    let both = [rows(1), Saved("lm_head.token_adapter.trainable_tokens_delta", 1, 6.0)];
    let by_module = json!({ "model.embed_tokens": [0], "lm_head": [VOCABULARY - 1] });
    let weights = adapted(&base(true), ids(by_module), &both).unwrap().weights;
    assert_eq!(ends(&weights.embedding), [5.0, 1.0, 1.0]);
    assert_eq!(ends(&weights.head), [1.0, 1.0, 6.0]);

    for (indices, expected) in
        [(json!([RESIZED]), "a row for token 270"), (json!([1, 2]), "does not fit"), (json!(null), "disagree")]
    {
        let error = adapted(&base(true), ids(indices), &[rows(1)]).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
