//! transformers' `LlamaTokenizer`, which puts SentencePiece's spaces where its settings say, whatever `tokenizer.json` has.

use serde_json::{Value, json};

/// Returns whether `tokenizer` changed. transformers reads a Mistral's file as it is, even if it names this class.
pub(crate) fn settle(tokenizer: &mut Value, settings: &Value, config: &Value) -> bool {
    let names_the_class = matches!(settings["tokenizer_class"].as_str(), Some("LlamaTokenizer" | "LlamaTokenizerFast"));
    let is_sentencepiece = tokenizer["model"]["byte_fallback"] == true;
    if config["model_type"] != "llama" || !names_the_class || !is_sentencepiece || !settings["auto_map"].is_null() {
        return false;
    }
    let mut decoders = vec![
        json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }),
        json!({ "type": "ByteFallback" }),
        json!({ "type": "Fuse" }),
    ];
    let mut scheme = "never";
    if settings["add_prefix_space"] != false {
        // The legacy behaviour also puts a space after every special token.
        scheme = if settings["legacy"] == true { "always" } else { "first" };
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let stages = [
        ("normalizer", Value::Null),
        ("pre_tokenizer", json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false })),
        ("decoder", json!({ "type": "Sequence", "decoders": decoders })),
    ];
    let mut is_changed = false;
    for (key, stage) in stages {
        is_changed |= tokenizer[key] != stage;
        tokenizer[key] = stage;
    }
    is_changed
}
