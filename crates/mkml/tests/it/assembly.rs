//! Prompt assembly for `/chat`. With the fixture's tokenizer, a byte is a token.

use mkml_chat::{Assembly, Conversation, Formatter, Message, Note, Prompt, TokenCounts};
use mkml_loader::{PromptText, Source, TextEncoder, TokenizerFiles};
use proptest::prelude::*;

use crate::checkpoint::{BOS, EOS, Fixture};
use crate::real_model;

fn bytes() -> TextEncoder {
    TextEncoder::new(&TokenizerFiles::in_folder(&Fixture::new().source()).unwrap()).unwrap()
}

fn terse(truncate_by_message: bool) -> Formatter {
    let [memory_template, prompt_template, bot_template, user_template, response_template] =
        ["M{memory}|", "P{prompt}|", "B{message}|", "U{message}|", "{bot_name}:"].map(String::from);
    Formatter {
        memory_template,
        prompt_template,
        bot_template,
        user_template,
        note_template: "N{note}|".into(),
        response_template,
        truncate_by_message,
        stable_truncation: false,
    }
}

/// The messages are the user's and the bot's in turn.
fn conversation(memory: &str, prompt: &str, messages: &[impl AsRef<str>]) -> Conversation {
    let message = |(text, sender): (&_, &&str)| Message {
        sender: sender.to_string(),
        message: AsRef::<str>::as_ref(text).into(),
    };
    let chat_history = messages.iter().zip(["user", "b"].iter().cycle()).map(message).collect();
    Conversation {
        memory: memory.into(),
        prompt: prompt.into(),
        chat_history,
        notes: Vec::new(),
        bot_name: "b".into(),
        user_name: "u".into(),
    }
}

fn assemble(
    encoder: &TextEncoder,
    conversation: &Conversation,
    formatter: &Formatter,
    budget: usize,
) -> Result<Prompt, String> {
    let assembly = Assembly {
        conversation,
        notes: &conversation.notes,
        formatter,
        encoder,
        counts: &TokenCounts::default(),
        budget,
        budget_field: "budget",
    };
    assembly.prompt().map_err(|error| error.to_string())
}

#[test]
fn the_oldest_text_goes_first_and_templates_stay_whole() {
    let (encoder, conversation) = (bytes(), conversation("mmm", "pppp", &["1111", "2222", "33éé"]));
    let cases = [
        (34, "Mmmm|Ppppp|U1111|B2222|U33éé|b:", "Mmmm|Ppppp|U1111|B2222|U33éé|b:"),
        (32, "Mmmm|Ppp|U1111|B2222|U33éé|b:", "Mmmm|U1111|B2222|U33éé|b:"),
        (25, "Mmmm|U1|B2222|U33éé|b:", "Mmmm|B2222|U33éé|b:"),
        (24, "Mmmm|B2222|U33éé|b:", "Mmmm|B2222|U33éé|b:"),
        (13, "Mmmm|Ué|b:", "Mmmm|Ué|b:"),
        (11, "Mmm|Ué|b:", "Mmm|Ué|b:"),
    ];
    for (budget, by_token, by_message) in cases {
        let text = |whole| assemble(&encoder, &conversation, &terse(whole), budget).unwrap().text.as_str().to_owned();
        assert_eq!([text(false), text(true)], [by_token, by_message], "in {budget} tokens");
    }
    assert!(assemble(&encoder, &conversation, &terse(true), 8).err().unwrap().starts_with("budget leaves 8 tokens"));
}

#[test]
fn notes_stand_at_their_depths_outlast_the_history_and_stay_text() {
    let notes = [("a", 0), ("<s>{note}", 2), ("c", 9), (" ", 1), ("d", 0)];
    let notes = notes.map(|(text, depth)| Note { text: text.into(), depth }).into();
    let conversation = Conversation { notes, ..conversation("m", "pp", &["1111", "2222", "3333"]) };
    let assembled = |budget| assemble(&bytes(), &conversation, &terse(true), budget);
    let whole = assembled(99).unwrap();
    assert_eq!(whole.text.as_str(), "Mm|Ppp|Nc|U1111|N<s>{note}|B2222|U3333|Na|Nd|b:");
    assert_eq!(whole.ids.iter().filter(|&&id| id == BOS).count(), 1);
    assert_eq!(assembled(33).unwrap().text.as_str(), "Mm|Nc|N<s>{note}|U3333|Na|Nd|b:");
    assert!(assembled(20).err().unwrap().contains("the notes"));
}

#[test]
fn stable_truncation_keeps_a_long_recent_message_that_fits() {
    let messages = [vec!["short".to_owned(); 9], vec!["l".repeat(70), "so?".into()]].concat();
    let formatter = Formatter { stable_truncation: true, ..terse(true) };
    let prompt = assemble(&bytes(), &conversation("", "", &messages), &formatter, 100).unwrap();
    assert!(prompt.text.as_str().contains(&messages[9]), "{}", prompt.text.as_str());
}

#[test]
fn an_empty_template_drops_its_field_at_no_cost() {
    let formatter = Formatter { memory_template: String::new(), prompt_template: String::new(), ..terse(false) };
    let prompt =
        assemble(&bytes(), &conversation(&"m".repeat(99), &"p".repeat(99), &["hello"]), &formatter, 10).unwrap();
    assert_eq!(prompt.text.as_str(), "Uhello|b:");
}

#[test]
fn special_tokens_and_braces_are_text_unless_a_template_spells_them() {
    let formatter = Formatter { user_template: "<s>{{{user_name}}}<{message}</s>".into(), ..terse(false) };
    let formatter = Formatter { memory_template: String::new(), prompt_template: String::new(), ..formatter };
    let conversation = Conversation { user_name: "<s>".into(), ..conversation("", "", &["/s>{bot_name}</s>"]) };
    let text = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
    let expected = [vec![BOS], text("{<s>}</s>{bot_name}</s>"), vec![EOS], text("b:")].concat();
    assert_eq!(assemble(&bytes(), &conversation, &formatter, 99).unwrap().ids, expected);
}

#[test]
fn a_long_text_is_cut_even_where_it_makes_one_token_or_none() {
    let fixture = Fixture::new();
    let wordpiece = serde_json::json!({
        "version": "1.0",
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "model": { "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": { "[UNK]": 0 } },
    });
    std::fs::write(fixture.source().join("tokenizer.json"), wordpiece.to_string()).unwrap();
    let encoder = TextEncoder::new(&TokenizerFiles::in_folder(&fixture.source()).unwrap()).unwrap();
    for (letter, memory_bytes) in [("a", 0), (" ", 0), ("é", 66_000), ("a", 65_530)] {
        let conversation = conversation(&"m".repeat(memory_bytes), "", &[letter.repeat(66_000)]);
        let prompt = assemble(&encoder, &conversation, &terse(false), 256).unwrap();
        assert!(prompt.ids.len() <= 256 && prompt.text.as_str().ends_with(&(letter.repeat(9999) + "|b:")));
    }
}

fn holds_for_any_conversation(encoder: &TextEncoder) {
    let text =
        || prop::collection::vec(prop::sample::select(&["the", " ", "\n", "é", "你", "12", "{", "<", "😀"][..]), 0..30);
    let inputs = (text(), text(), prop::collection::vec(text(), 1..9), 75..260usize, any::<[bool; 2]>());
    proptest!(|((memory, prompt, messages, budget, [truncate_by_message, stable_truncation]) in inputs)| {
        let messages: Vec<_> = messages.iter().map(|words| words.concat() + "!").collect();
        let conversation = conversation(&memory.concat(), &prompt.concat(), &messages);
        let formatter = Formatter { truncate_by_message, stable_truncation, ..Formatter::default() };
        let Prompt { text, ids } = assemble(encoder, &conversation, &formatter, budget).unwrap();
        prop_assert!(ids.len() <= budget && text.as_str().starts_with("b's Persona: ") && text.as_str().ends_with("!\nb:"));
        prop_assert_eq!(ids, encoder.encode(&PromptText::template(text.as_str()), true).unwrap());
    });
}

#[test]
fn any_prompt_fits_and_has_the_ids_of_its_whole_text() {
    holds_for_any_conversation(&bytes());
}

#[test]
#[ignore = "downloads SmolLM2's tokenizer; scripts/test runs it"]
fn the_same_holds_where_tokens_merge_across_pieces() {
    let source = Source::open(real_model::MODEL, &Default::default()).unwrap();
    holds_for_any_conversation(&TextEncoder::new(&TokenizerFiles::of(&source).unwrap()).unwrap());
}
