//! `--conversations`: chat logs in the usual formats.

use std::fs;

use mkml_pipeline::Conversations;
use mkml_profiler::Recording;
use serde_json::{Value, json};

fn read(content: impl AsRef<[u8]>, most: usize) -> Result<Vec<Value>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    let conversations = Conversations::read(file.path(), most).map_err(|error| error.to_string())?;
    Ok((0..conversations.count()).map(|index| conversations.body(index)).collect())
}

fn turns(keys: [&str; 2], turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(speaker, text)| json!({ keys[0]: speaker, keys[1]: text })).collect()
}

#[test]
fn each_format_gives_the_same_chat_cut_at_its_last_user_turn_in_lines_or_an_array() {
    let said = |user, bot| [(user, "Tea? é"), (bot, "Yes."), (user, "Now?"), (bot, "Soon."), (bot, "Wait.")];
    let names = json!({ "bot_name": "Assistant", "user_name": "User", "memory": "Be brief." });
    let history = turns(["sender", "message"], &said("user", "assistant"));
    let own = crate::http::merged(&names, &json!({ "chat_history": history }));
    let system = [("system", "Be brief.")];
    let mut messages = turns(["role", "content"], &[&system[..], &said("user", "assistant")].concat());
    messages[1]["content"] = json!([{ "type": "text", "text": "Tea? é" }, { "type": "image_url" }]);
    let tools =
        [json!({ "role": "assistant", "content": null, "tool_calls": [] }), json!({ "role": "tool", "content": "1" })];
    messages.as_array_mut().unwrap().splice(2..2, tools);
    let openai = json!({ "model": "gpt", "stream": true, "messages": messages });
    let sharegpt =
        json!({ "id": 7, "conversations": turns(["from", "value"], &[&system[..], &said("user", "gpt")].concat()) });

    let history = turns(["sender", "message"], &said("user", "Assistant")[..3]);
    let expected = vec![crate::http::merged(&names, &json!({ "chat_history": history })); 3];
    let array = format!("{:#}", json!([own, openai, sharegpt]));
    for text in [format!("{own}\r\n\n{openai}\r\u{feff}{sharegpt}"), array] {
        assert_eq!(read(&text, usize::MAX).unwrap(), expected);
        for mark in ["", "\u{feff}"] {
            let utf16 = Vec::from_iter(format!("{mark}{text}").encode_utf16().flat_map(u16::to_le_bytes));
            assert_eq!(read(utf16, usize::MAX).unwrap(), expected);
            // What is not needed is not read.
            assert_eq!(read(format!("{mark}{}", &text[..text.len() - 9]), 2).unwrap(), expected[..2]);
        }
    }
}

#[test]
fn a_log_whose_turns_would_be_lost_is_refused_with_its_place() {
    let good = r#"{"bot_name": "A", "user_name": "B"}"#;
    for (line, expected) in [
        (r#"{"bot_name": "A", "user_name": "B", "history": [["a", "b"]]}"#, "history holds turns"),
        (r#"{"turns": [{"role": "user", "content": "a"}]}"#, "it has no chat_history, messages or conversations"),
        (r#"{"messages": []}"#, "messages has no turn"),
        (r#"{"messages": [{"role": "user", "txt": "a"}]}"#, "messages[0] has no text"),
        (r#"{"conversations": [["a", "b"]]}"#, "conversations[0] has no role"),
    ] {
        for (text, place) in [(format!("{good}\n{line}"), "line 2"), (format!("[{good}, {line}]"), "conversation 2")] {
            let error = read(text, usize::MAX).unwrap_err();
            assert!(error.contains(&format!("{place}: {expected}")), "{error}");
        }
    }
    assert!(read(format!("[{good}]\n[{good}]"), usize::MAX).unwrap_err().contains("trailing characters"));
    assert!(read([good.as_bytes(), b"\n\xe9"].concat(), usize::MAX).unwrap_err().contains("line 2 is not UTF-8"));
    assert!(read("[]", usize::MAX).unwrap_err().contains("holds no conversation"));
}
