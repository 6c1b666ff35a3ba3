//! Chat logs as people have them: `/chat` bodies, OpenAI's `messages`, and ShareGPT's `conversations`.

use mkml_chat::{Conversation, Speaker};
use serde_json::{Value, json};

const TURNS_KEYS: [&str; 3] = ["messages", "conversations", "conversation"];

/// A `/chat` body that ends with a user's turn, if it has one. A model that is asked to go on from its own reply would
/// be measured on what no user sees.
pub(super) fn chat_body(mut logged: Value) -> Result<Value, String> {
    mkml_chat::tidy(&mut logged);
    let mut body = match foreign_key(&logged) {
        Some(key) => converted(&logged, key)?,
        None if ["chat_history", "bot_name"].iter().any(|key| logged.get(key).is_some()) => logged,
        None => return Err("it has no chat_history, messages or conversations".into()),
    };
    let conversation = Conversation::read(&body).map_err(|invalid| invalid.to_string())?;
    let is_bots =
        Vec::from_iter(conversation.chat_history.iter().map(|turn| conversation.speaker(&turn.sender) == Speaker::Bot));
    if let Some(Value::Array(history)) = body.get_mut("chat_history") {
        history.truncate(is_bots.iter().rposition(|is_bots| !is_bots).map_or(usize::MAX, |last| last + 1));
        // A replay finds the bot's turns by its name.
        for (turn, _) in history.iter_mut().zip(is_bots).filter(|&(_, is_bots)| is_bots) {
            turn["sender"] = conversation.bot_name.as_str().into();
        }
    }
    Ok(body)
}

/// The key that holds a log's turns, if that is not `/chat`'s own.
pub(super) fn foreign_key(logged: &Value) -> Option<&'static str> {
    TURNS_KEYS.into_iter().find(|&key| logged[key].is_array() && logged["chat_history"].is_null())
}

/// System messages become the memory. Tools' turns, and the log's other keys, are left out.
fn converted(logged: &Value, key: &str) -> Result<Value, String> {
    let bot_name = logged["bot_name"].as_str().unwrap_or("Assistant");
    let user_name = logged["user_name"].as_str().unwrap_or("User");
    let mut memory = Vec::from_iter(["memory", "system"].iter().filter_map(|key| text_of(&logged[key])));
    let mut history = Vec::new();
    for (index, turn) in logged[key].as_array().into_iter().flatten().enumerate() {
        let first_of = |keys: [&str; 3]| keys.into_iter().find_map(|key| turn.get(key));
        let Some(role) = first_of(["role", "from", "sender"]).and_then(Value::as_str) else {
            return Err(format!("{key}[{index}] has no role or from"));
        };
        let is_a_call = turn.get("tool_calls").or(turn.get("function_call")).is_some();
        let text = match first_of(["content", "value", "message"]).and_then(text_of) {
            None if is_a_call => continue,
            None => return Err(format!("{key}[{index}] has no text in content or value")),
            Some(text) => text,
        };
        let sender = match &*role.to_lowercase() {
            "system" | "developer" => {
                memory.push(text);
                continue;
            }
            "tool" | "function" | "function_call" | "observation" => continue,
            "assistant" | "gpt" | "chatgpt" | "model" | "bard" | "bing" => bot_name,
            _ => role,
        };
        history.push(json!({ "sender": sender, "message": text }));
    }
    if history.is_empty() {
        return Err(format!("{key} has no turn of a user's or an assistant's"));
    }
    Ok(json!({ "bot_name": bot_name, "user_name": user_name, "memory": memory.join("\n\n"), "chat_history": history }))
}

/// A text, or a list's text parts.
fn text_of(content: &Value) -> Option<String> {
    match content {
        Value::String(text) => Some(text.clone()),
        Value::Array(parts) => Some(Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n")),
        _ => None,
    }
}
