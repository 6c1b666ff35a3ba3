//! Properties of the parsers. Those of truncation are in `assembly.rs`, and those of stop words in the engine.

use std::fs;
use std::path::Path;

use mkml_chat::{Assembly, Conversation, Formatter, TokenCounts};
use mkml_flywheel::Manifest;
use mkml_loader::{PromptText, Source, Tokenizer, TokenizerFiles};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::checkpoint::Fixture;
use crate::real_model;

/// JSON pointers to every value within it.
fn places(value: &Value) -> Vec<String> {
    let within = |(key, inner): (&String, &Value)| {
        [String::new()].into_iter().chain(places(inner)).map(|rest| format!("/{key}{rest}")).collect::<Vec<_>>()
    };
    value.as_object().into_iter().flatten().flat_map(within).collect()
}

/// The document, with a few of its values replaced by awkward ones.
fn mutants(document: Value) -> impl Strategy<Value = Value> {
    let awkward =
        json!([null, true, 0, -1, 1, 2, 64, 128, 65_537, u32::MAX, u64::MAX, 0.5, 1e300, -1e-300, "", "../x", [], {}]);
    let change = (select(places(&document)), select(awkward.as_array().unwrap().clone()));
    prop::collection::vec(change, 1..4).prop_map(move |changes| {
        let mut document = document.clone();
        changes.into_iter().for_each(|(place, value)| _ = document.pointer_mut(&place).map(|old| *old = value));
        document
    })
}

proptest! {
    #[test]
    fn a_manifest_is_refused_by_name_or_is_sound(manifest in mutants(crate::format::manifest()), cut in any::<Index>()) {
        let (text, path) = (manifest.to_string(), Path::new("flywheel.json"));
        prop_assert!(Manifest::parse(&text.as_bytes()[..cut.index(text.len())], path).is_err());
        match Manifest::parse(text.as_bytes(), path) {
            Ok(read) => prop_assert!(read.architecture().parameters() > 0 && read.files().all(|name| !name.contains('/') && read.lists(&name))),
            Err(error) => prop_assert!(error.to_string().starts_with("flywheel.json "), "{error}"),
        }
    }
}

#[test]
fn a_config_is_refused_by_name_or_is_taken_at_its_word() {
    let fixture = Fixture::new();
    let path = fixture.source().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["rope_scaling"] = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 99 });
    proptest!(|(config in mutants(config))| {
        fs::write(&path, config.to_string()).unwrap();
        match Source::open(fixture.source().to_str().unwrap(), &Default::default()).and_then(|source| source.architecture()) {
            Ok(model) => {
                let shape = model.shape();
                prop_assert!(config["hidden_size"] == shape.hidden && config["num_hidden_layers"] == shape.layers && config["vocab_size"] == shape.vocabulary);
                prop_assert!(shape.parameters() > 0 && model.layers()[0].rope.unwrap().frequencies(shape.head_dim).iter().all(|frequency| frequency.is_finite()));
            }
            Err(error) => prop_assert!(error.to_string().contains("config.json"), "{error}"),
        }
    });
}

fn tokenizer() -> Tokenizer {
    Tokenizer::new(&TokenizerFiles::in_folder(&Fixture::new().source()).unwrap()).unwrap()
}

#[test]
fn a_template_renders_as_pythons_format_would_and_names_are_never_read_as_templates() {
    let (encoder, names) = (tokenizer(), ["{user_name}", "}}{"]);
    let parts = vec![
        ("{{", "{"),
        ("}}", "}"),
        ("{bot_name}", names[0]),
        ("{user_name}", names[1]),
        ("é", "é"),
        ("\n", "\n"),
        ("bot_name", "bot_name"),
    ];
    let conversation =
        Conversation { bot_name: names[0].into(), user_name: names[1].into(), ..Conversation::default() };
    proptest!(|(parts in prop::collection::vec(select(parts), 0..12))| {
        let (response_template, expected): (String, String) = parts.into_iter().unzip();
        let formatter = Formatter { response_template, memory_template: String::new(), prompt_template: String::new(), ..Formatter::default() };
        prop_assert!(formatter.check("formatter").is_ok());
        let (conversation, counts) = (&conversation, &TokenCounts::default());
        let assembly = Assembly { conversation, notes: &[], formatter: &formatter, encoder: &encoder, counts, budget: 999, budget_field: "" };
        let prompt = assembly.prompt().unwrap();
        prop_assert_eq!(prompt.text.as_str(), expected);
    });
}

fn pieces_spell_any_text(tokenizer: &Tokenizer) {
    proptest!(|(text in "( |\n|the|<s>|é|你|👩|[ -~]|[ぁ-ゖ]){0,40}")| {
        let mut literal = PromptText::default();
        literal.push_literal(&text);
        let ids = tokenizer.encode(&literal, false).unwrap();
        prop_assert_eq!(ids.iter().flat_map(|&id| tokenizer.piece(id).unwrap()).copied().collect::<Vec<_>>(), text.as_bytes());
        prop_assert_eq!(tokenizer.decode(&ids).unwrap(), text);
    });
}

#[test]
fn detokenizing_undoes_tokenizing() {
    pieces_spell_any_text(&tokenizer());
}

#[test]
#[ignore = "downloads SmolLM2's tokenizer; scripts/test runs it"]
fn it_does_with_a_trained_tokenizer_too() {
    let source = Source::open(real_model::MODEL, &Default::default()).unwrap();
    pieces_spell_any_text(&Tokenizer::new(&TokenizerFiles::of(&source).unwrap()).unwrap());
}
