//! What the files beside a tokenizer do to a prompt. The expected values are those of transformers and mistral-common.

use std::fs;
use std::path::{Path, PathBuf};

use mkml_chat::{ChatMessage, ChatTemplate, Ending, Variables};
use mkml_loader::{Pattern, PromptText, Source, SourceOptions, TextEncoder, TokenizerFiles};
use serde_json::{Value, json};

use crate::checkpoint::{BOS, EOS, Fixture};
use crate::checkpoints::read_json;
use crate::process::mkml;

fn write(folder: &Path, name: &str, content: Value) {
    fs::write(folder.join(name), content.to_string()).unwrap();
}

fn tokenizer_files(folder: &Path, pattern: Option<Pattern>) -> Result<TokenizerFiles, mkml_loader::Error> {
    TokenizerFiles::of(&Source::open(folder.to_str().unwrap(), &SourceOptions { pattern, ..Default::default() })?)
}

fn encoder(folder: &Path) -> TextEncoder {
    TextEncoder::new(&tokenizer_files(folder, None).unwrap()).unwrap()
}

fn ids(folder: &Path, text: &str) -> Vec<u32> {
    encoder(folder).encode(&PromptText::template(text), false).unwrap()
}

/// Each message is a role, a colon and a text.
fn prompt(folder: &Path, messages: &[&str]) -> Result<String, String> {
    let message = |line: &&str| {
        let (role, content) = line.split_once(':').unwrap();
        ChatMessage::new(role, content)
    };
    let encoder = encoder(folder);
    let template = ChatTemplate::of(&tokenizer_files(folder, None).unwrap(), &encoder).unwrap();
    let rendered = template.render(
        messages.iter().map(message).collect(),
        Ending::GenerationPrompt,
        &Variables::default(),
        &encoder,
    );
    rendered.map(|text| text.as_str().into()).map_err(|error| error.to_string())
}

fn adapter(fixture: &Fixture) -> PathBuf {
    let folder = fixture.path("adapter");
    fs::create_dir(&folder).unwrap();
    write(&folder, "adapter_config.json", json!({ "base_model_name_or_path": fixture.source() }));
    folder
}

/// The bytes from id 1000, and then "'T" and "he".
fn write_tekken(folder: &Path, version: &str, settings: Value) {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let digit = |index: usize| char::from(DIGITS[index]);
    let bytes = (0..256).map(|byte| format!("{}{}==", digit(byte >> 2), digit(byte << 4 & 63)));
    let entries = bytes.chain(["J1Q=".into(), "aGU=".into()]).enumerate();
    let vocab: Vec<_> = entries.map(|(rank, text)| json!({ "rank": rank, "token_bytes": text })).collect();
    let config =
        json!({ "pattern": ".", "version": version, "default_vocab_size": 1258, "default_num_special_tokens": 1000 });
    write(folder, "tekken.json", json!({ "config": config, "vocab": vocab, "model_settings_builder": settings }));
}

#[test]
fn an_adapters_settings_win_whichever_file_holds_them() {
    let fixture = Fixture::new();
    let folder = adapter(&fixture);
    fs::write(fixture.source().join("chat_template.jinja"), "base {{ bos_token }}").unwrap();
    assert_eq!(prompt(&folder, &["user:Hi"]).unwrap(), "base <s>");

    write(&fixture.source(), "tokenizer_config.json", json!({ "bos_token": "<s>", "added_tokens_decoder": {} }));
    write(&folder, "special_tokens_map.json", json!({ "bos_token": "<go>" }));
    write(&folder, "chat_template.json", json!({ "chat_template": "own {{ bos_token }}" }));
    assert_eq!(prompt(&folder, &["user:Hi"]).unwrap(), "own <go>");
    assert_eq!(ids(&folder, "<go>"), [258]);

    fs::remove_file(folder.join("special_tokens_map.json")).unwrap();
    write(&fixture.source(), "special_tokens_map.json", json!({ "bos_token": "<s>" }));
    write(&folder, "tokenizer_config.json", json!({ "bos_token": "</s>", "chat_template": "newer {{ bos_token }}" }));
    assert_eq!(prompt(&folder, &["user:Hi"]).unwrap(), "newer </s>");

    write_tekken(&folder, "v7", Value::Null);
    assert_eq!(ids(&folder, "a"), [1097]);
}

#[test]
fn tokens_declared_in_any_side_file_count() {
    let fixture = Fixture::new();
    let folder = fixture.source();
    write(&folder, "added_tokens.json", json!({ "<a>": 259, "<b>": 258 }));
    write(
        &folder,
        "special_tokens_map.json",
        json!({ "additional_special_tokens": ["<c>", "<a>"], "pad_token": "<d>" }),
    );
    assert_eq!(ids(&folder, "<s><a><b><c><d></s>"), [BOS, 259, 258, 261, 260, EOS]);
    assert_eq!(["<a>", "<b>"].map(|token| encoder(&folder).special_tokens().contains_key(token)), [true, false]);

    // This key replaces both of the older files.
    let decoder = json!({ "258": { "content": "<e>" }, "257": { "content": "</s>", "special": true, "lstrip": true } });
    write(&folder, "tokenizer_config.json", json!({ "added_tokens_decoder": decoder, "eos_token": "<f>" }));
    assert_eq!(ids(&folder, "<e><f> </s><a>"), [258, 259, EOS, 60, 97, 62]);

    let adapter = adapter(&fixture);
    write(&adapter, "added_tokens.json", json!({ "<g>": 260 }));
    assert_eq!(ids(&adapter, "<e><g>"), [258, 260]);
    write(&adapter, "added_tokens.json", json!({ "<g>": "next" }));
    assert!(tokenizer_files(&adapter, None).err().unwrap().to_string().contains("added_tokens.json: <g>"));
}

#[test]
fn a_wrong_split_pattern_is_named_and_mended_on_request() {
    let fixture = Fixture::new();
    let folder = fixture.source();
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    write_tekken(&folder, "v7", Value::Null);
    let converted = tokenizer_files(&folder, None).unwrap();
    let (_, text) = converted.iter().find(|(name, _)| *name == "tokenizer.json").unwrap();
    fs::write(folder.join("tokenizer.json"), text).unwrap();
    fs::remove_file(folder.join("tekken.json")).unwrap();

    let split = |pattern| {
        let encoder = TextEncoder::new(&tokenizer_files(&folder, pattern).unwrap()).unwrap();
        encoder.encode(&PromptText::template("'The"), false).unwrap()
    };
    let wrong = [1039, 1084, 1104, 1101];
    let right = [1256, 1257];
    assert_eq!(split(None), wrong);
    assert_eq!(split(Some(Pattern::TekkenJson)), right);
    // The warning comes before any weights are read.
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    assert!(
        mkml("quantize").arg(&folder).arg("--out").arg(fixture.path("out")).fails().contains("--tokenizer-pattern")
    );

    write(&folder, "tokenizer_config.json", json!({ "fix_mistral_regex": true }));
    assert_eq!(split(None), right);
    assert_eq!(split(Some(Pattern::TokenizerJson)), wrong);
    let mut config = read_json(&folder.join("config.json"));
    config["transformers_version"] = "5.1.0".into();
    write(&folder, "config.json", config);
    assert_eq!(split(None), wrong);
}

#[test]
fn tekken_json_is_prompted_as_its_version_says() {
    let fixture = Fixture::new();
    let folder = fixture.source();
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    let long =
        ["system:S", "user:a", "assistant:b ", "assistant:c  ", "user:d", "user:", "user:e", "system:T", "user:f"];
    let greeting = ["system:S", "assistant:a", "user:b"];

    write_tekken(&folder, "v3", Value::Null);
    let expected = "<s>[INST]a[/INST]b \n\nc</s>[INST]d\n\ne[/INST][INST]S\n\nT\n\nf[/INST]";
    assert_eq!(prompt(&folder, &long).unwrap(), expected);
    assert_eq!(prompt(&folder, &greeting).unwrap(), "<s>[INST][/INST]a</s>[INST]S\n\nb[/INST]");
    assert_eq!(prompt(&folder, &["system:S"]).unwrap(), "<s>[INST]S\n\n[/INST]");
    assert!(prompt(&folder, &["narrator:a"]).unwrap_err().contains("a role must be"));
    // The most messages that a request may have fit in a template's steps.
    prompt(&folder, &["user:a", "assistant:b"].repeat(5000)).unwrap();

    write_tekken(&folder, "v7", Value::Null);
    let expected = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]a[/INST]b \n\nc</s>[INST]d\n\ne[/INST]\
        [SYSTEM_PROMPT]T[/SYSTEM_PROMPT][INST]f[/INST]";
    assert_eq!(prompt(&folder, &long).unwrap(), expected);

    write_tekken(&folder, "v15", json!({ "reasoning_effort": { "default": "none" } }));
    let expected = r#"<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]a</s>[MODEL_SETTINGS]{"reasoning_effort": "none"}[/MODEL_SETTINGS][INST]b[/INST]"#;
    assert_eq!(prompt(&folder, &greeting).unwrap(), expected);

    write_tekken(&folder, "v99", Value::Null);
    assert!(prompt(&folder, &greeting).unwrap_err().contains("chat format of tekken.json v99"));
    fs::write(folder.join("chat_template.jinja"), "own").unwrap();
    assert_eq!(prompt(&folder, &greeting).unwrap(), "own");
}
