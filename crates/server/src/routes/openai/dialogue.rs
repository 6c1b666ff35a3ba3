//! The part of a chat request that goes through the model's template: its messages and variables.

use mkml_chat::{ChatMessage, Ending, Part, Variables};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{ApiError, Service};

#[derive(Deserialize, ToSchema)]
pub(super) struct Dialogue {
    messages: Vec<Turn>,
    /// Whether the template opens the assistant's turn. True by default, unless a message is continued.
    add_generation_prompt: Option<bool>,
    /// Whether the reply goes on with the last message. It then holds only what is new.
    #[serde(default)]
    continue_final_message: bool,
    /// Variables for the template, such as `enable_thinking`.
    #[serde(default)]
    #[schema(value_type = Object)]
    chat_template_kwargs: Map<String, Value>,
    /// Reaches the template. `none` switches thinking off.
    reasoning_effort: Option<String>,
    /// The same as in `chat_template_kwargs`.
    enable_thinking: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct Turn {
    role: String,
    content: Option<Content>,
    name: Option<String>,
    /// What the assistant thought before this message.
    reasoning_content: Option<String>,
    /// The same as `reasoning_content`.
    reasoning: Option<String>,
    /// On a last message of the assistant's, the same as `continue_final_message`.
    #[serde(default)]
    prefix: bool,
    /// Not supported.
    #[serde(default)]
    #[schema(value_type = Vec<serde_json::Value>)]
    tool_calls: Vec<IgnoredAny>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of text parts. Images, audio and files are not supported")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum ContentPart {
    Thinking { thinking: Thought, closed: Option<bool> },
    Text { text: String, r#type: Option<String> },
}

/// Mistral's API gives a thought as text parts.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Thought {
    Text(String),
    Parts(Vec<ThoughtPart>),
}

#[derive(Deserialize, ToSchema)]
struct ThoughtPart {
    text: String,
}

impl From<ContentPart> for Part {
    fn from(part: ContentPart) -> Self {
        match part {
            ContentPart::Thinking { thinking, closed } => {
                let thinking = match thinking {
                    Thought::Text(text) => text,
                    Thought::Parts(parts) => parts.into_iter().map(|part| part.text).collect(),
                };
                Self::Thinking { thinking, closed: closed.unwrap_or(true) }
            }
            ContentPart::Text { text, r#type } => match r#type.as_deref() {
                Some("thinking" | "reasoning" | "reasoning_text") => Self::Thinking { thinking: text, closed: true },
                _ => Self::Text { text },
            },
        }
    }
}

impl Turn {
    /// An error's field is the turn's own key.
    fn message(self) -> Result<ChatMessage, ApiError> {
        let role = match &*self.role {
            _ if !self.tool_calls.is_empty() => return Err(ApiError::invalid("tool_calls", "is not supported")),
            "developer" => "system".into(),
            "system" | "user" | "assistant" => self.role,
            _ => return Err(ApiError::invalid("role", "must be system, developer, user or assistant")),
        };
        let mut thoughts = [self.reasoning_content, self.reasoning].into_iter().flatten().filter(|it| !it.is_empty());
        let thought = thoughts.next();
        if thoughts.next().is_some_and(|other| Some(other) != thought) {
            return Err(ApiError::invalid("reasoning", "is another name for reasoning_content, which differs"));
        }
        let content = match self.content {
            None if thought.is_some() => Vec::new(),
            None => return Err(ApiError::invalid("content", "is required")),
            Some(Content::Text(text)) => vec![Part::Text { text }],
            Some(Content::Parts(parts)) => parts.into_iter().map(Part::from).collect(),
        };
        let thought = thought.map(|thinking| Part::Thinking { thinking, closed: true });
        Ok(ChatMessage { role, parts: thought.into_iter().chain(content).collect(), name: self.name })
    }
}

impl Dialogue {
    pub fn ending(&self) -> Result<Ending, ApiError> {
        let prefix = self.messages.iter().position(|turn| turn.prefix);
        if let Some(index) = prefix
            && (index + 1 < self.messages.len() || self.messages[index].role != "assistant")
        {
            let field = format!("messages[{index}].prefix");
            return Err(ApiError::invalid(&field, "is only for a last message of the assistant's"));
        }
        let is_open = self.continue_final_message || prefix.is_some();
        match self.add_generation_prompt {
            Some(true) if is_open => {
                Err(ApiError::invalid("add_generation_prompt", "cannot be true with continue_final_message or prefix"))
            }
            _ if is_open => Ok(Ending::Open),
            Some(false) => Ok(Ending::Closed),
            _ => Ok(Ending::GenerationPrompt),
        }
    }

    pub fn variables(&self, service: &Service) -> Result<Variables, ApiError> {
        let mut given = self.chat_template_kwargs.clone();
        let outside = [
            ("reasoning_effort", self.reasoning_effort.clone().map(Value::from)),
            ("enable_thinking", self.enable_thinking.map(Value::from)),
        ];
        for (name, value) in outside.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            if given.insert(name.into(), value.clone()).is_some_and(|inside| inside != value) {
                return Err(ApiError::invalid(name, "has another value in chat_template_kwargs"));
            }
        }
        let variables = service.model().template().variables(given, &service.openai.template_variables);
        let in_full = |name: &str| {
            if self.chat_template_kwargs.contains_key(name) {
                format!("chat_template_kwargs.{name}")
            } else {
                name.into()
            }
        };
        variables.map_err(|invalid| ApiError::from(invalid).renamed(in_full))
    }

    pub fn into_messages(self) -> Result<Vec<ChatMessage>, ApiError> {
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages", "is empty"));
        }
        let message = |(index, turn): (usize, Turn)| {
            turn.message().map_err(|error| error.renamed(|key| format!("messages[{index}].{key}")))
        };
        self.messages.into_iter().enumerate().map(message).collect()
    }
}
