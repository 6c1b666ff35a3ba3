//! A `/chat` conversation, and who says what in it.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::lenient::{Invalid, near_miss, parse};
use crate::{ChatMessage, Formatter, GenerationParams};

const MAX_MESSAGES: usize = 10_000;

const MAX_NAME_BYTES: usize = 256;
/// The keys of a `/chat` body.
const KEYS: [&str; 11] = [
    "memory",
    "notes",
    "prompt",
    "chat_history",
    "bot_name",
    "user_name",
    "generation_params",
    "formatter",
    "seed",
    "model",
    "cache_salt",
];
/// Words in their own right, which only happen to be a letter away from a key.
const OTHER_WORDS: [&str; 7] = ["nodes", "votes", "mode", "seen", "feed", "speed", "formatted"];
/// Other formats' names for the turns, and for a turn's text.
const TURNS_KEYS: [&str; 10] = [
    "history",
    "messages",
    "message",
    "conversation",
    "conversations",
    "chat",
    "contents",
    "turns",
    "dialog",
    "dialogue",
];
/// Those of them that may as well hold an id.
const ID_KEYS: [&str; 2] = ["conversation", "chat"];
const TEXT_KEYS: [&str; 5] = ["message", "content", "text", "value", "mes"];
const SENDER_KEYS: [&str; 6] = ["sender", "role", "from", "speaker", "author", "is_user"];

#[derive(Clone, Default, Deserialize, ToSchema)]
pub struct Conversation {
    /// Who the bot is.
    #[serde(default)]
    pub memory: String,
    /// What comes before the history.
    #[serde(default)]
    pub prompt: String,
    /// Oldest first.
    #[serde(default)]
    pub chat_history: Vec<Message>,
    /// Lore and author's notes. Truncation never takes them.
    #[serde(default)]
    pub notes: Vec<Note>,
    pub bot_name: String,
    pub user_name: String,
}

#[derive(Clone, Deserialize, ToSchema)]
pub struct Message {
    /// The bot's name, `assistant` or `bot`. The user's name, `user` or `human`. Anyone else speaks under their own name.
    pub sender: String,
    pub message: String,
}

#[derive(Clone, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Note {
    pub text: String,
    /// How many messages follow it. If fewer are left, it goes before them all.
    #[serde(default)]
    pub depth: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Speaker<'a> {
    Bot,
    User,
    Other(&'a str),
}

impl Conversation {
    /// From a `/chat` body. A key that was surely meant to take effect, and would be ignored, is refused.
    pub fn read(body: &Value) -> Result<Self, Invalid> {
        let others = body.as_object().into_iter().flatten().filter(|(key, _)| !KEYS.contains(&key.as_str()));
        for (key, value) in others {
            if let Some(problem) = misplacement(key, value) {
                return Err(Invalid::new(key, problem));
            }
        }
        parse(body)
    }

    /// Names go before the words for roles, and exact names before those in another case.
    pub fn speaker<'a>(&self, sender: &'a str) -> Speaker<'a> {
        let is = |name: &str| sender.trim().to_lowercase() == name.trim().to_lowercase();
        match sender {
            _ if sender == self.bot_name => Speaker::Bot,
            _ if sender == self.user_name => Speaker::User,
            _ if is(&self.bot_name) => Speaker::Bot,
            _ if [&self.user_name, "user", "human", ""].into_iter().any(is) => Speaker::User,
            _ if ["assistant", "bot"].into_iter().any(is) => Speaker::Bot,
            other => Speaker::Other(other),
        }
    }

    /// A template may repeat a name many times.
    pub(crate) fn check_sizes(&self) -> crate::Result<()> {
        check_messages("chat_history", self.chat_history.len())?;
        check_messages("notes", self.notes.len())?;
        let too_long = |field: &str| Err(Invalid::new(field, format!("may have up to {MAX_NAME_BYTES} bytes")).into());
        for (field, name) in [("bot_name", &self.bot_name), ("user_name", &self.user_name)] {
            if name.len() > MAX_NAME_BYTES {
                return too_long(field);
            }
        }
        match self.chat_history.iter().position(|message| message.sender.len() > MAX_NAME_BYTES) {
            Some(index) => too_long(&format!("chat_history[{index}].sender")),
            None => Ok(()),
        }
    }

    /// As a chat template takes it. The memory and the prompt are the system's message, and a third party is a user.
    pub fn messages(&self) -> Vec<ChatMessage> {
        let setting = [&self.memory, &self.prompt].into_iter().filter(|text| !text.trim().is_empty());
        let setting = Vec::from_iter(setting.map(String::as_str)).join("\n\n");
        let turn = |Message { sender, message }: &Message| match self.speaker(sender) {
            Speaker::Bot => ChatMessage::new("assistant", message),
            Speaker::User => ChatMessage::new("user", message),
            Speaker::Other(name) => ChatMessage::new("user", format!("{name}: {message}")),
        };
        let system = (!setting.is_empty()).then(|| ChatMessage::new("system", setting));
        system.into_iter().chain(self.chat_history.iter().map(turn)).collect()
    }
}

/// What is wrong with a key that `/chat` does not have, unless it is harmless.
fn misplacement(key: &str, value: &Value) -> Option<String> {
    let is_turn =
        |item: &Value| [&TEXT_KEYS[..], &SENDER_KEYS].iter().all(|keys| keys.iter().any(|key| item.get(key).is_some()));
    let items = value.as_array().map_or(&[][..], Vec::as_slice);
    let lowercase = key.to_lowercase();
    let has_turns = TURNS_KEYS.contains(&&*lowercase)
        && match value.as_str().map(str::trim) {
            Some(text) if ID_KEYS.contains(&&*lowercase) => text.contains(char::is_whitespace),
            Some(text) => !text.is_empty(),
            None => holds_a_list(value) || is_turn(value),
        };
    if has_turns || items.iter().any(is_turn) {
        return Some("holds turns, which belong in chat_history, each with a sender and a message".into());
    }
    if let Some(meant) = near_miss(key, KEYS).filter(|_| !OTHER_WORDS.contains(&key)) {
        return Some(format!("is not a known key. Did you mean {meant}?"));
    }
    // OpenAI's names for the samplers have been refused already, unless their values are neutral.
    let owner = match key {
        _ if GenerationParams::OWN_NAMES.contains(&key) => "generation_params",
        _ if Formatter::KEYS.contains(&key) => "formatter",
        _ => return None,
    };
    Some(format!("belongs in {owner}"))
}

/// Whether a value is a list with items, or has one at any depth.
fn holds_a_list(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(holds_a_list),
        _ => false,
    }
}

pub(crate) fn check_messages(field: &str, count: usize) -> Result<(), Invalid> {
    if count > MAX_MESSAGES {
        return Err(Invalid::new(field, format!("has {count} messages, and the limit is {MAX_MESSAGES}")));
    }
    Ok(())
}
