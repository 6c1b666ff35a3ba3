//! The messages of a chat, and the form in which a template takes them.

use minijinja::Value;
use minijinja::value::Serde;
use serde::Serialize;

const ROLES: [&str; 3] = ["system", "user", "assistant"];

#[derive(Clone, Debug)]
pub struct ChatMessage {
    pub role: String,
    pub parts: Vec<Part>,
    pub name: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Part {
    Text {
        text: String,
    },
    /// Earlier reasoning. The model goes on with one that is not closed.
    Thinking {
        thinking: String,
        closed: bool,
    },
}

impl ChatMessage {
    pub fn new(role: &str, text: impl Into<String>) -> Self {
        Self { role: role.into(), parts: vec![Part::Text { text: text.into() }], name: None }
    }

    /// All that a user wrote in the message.
    pub(crate) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        self.parts.iter_mut().map(Part::text_mut).chain([&mut self.role]).chain(&mut self.name)
    }

    /// The memory that it holds.
    pub fn size_bytes(&self) -> usize {
        let parts = self.parts.iter().map(|part| size_of::<Part>() + part.text().len());
        size_of::<Self>() + parts.sum::<usize>() + self.name.as_ref().map_or(0, String::len)
    }
}

impl Part {
    pub(crate) fn text(&self) -> &str {
        let (Self::Text { text } | Self::Thinking { thinking: text, .. }) = self;
        text
    }

    pub fn text_mut(&mut self) -> &mut String {
        let (Self::Text { text } | Self::Thinking { thinking: text, .. }) = self;
        text
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self, Self::Thinking { .. })
    }
}

/// A message as a template sees it.
#[derive(Serialize)]
struct Shown<'a> {
    role: &'a str,
    content: Content<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    /// Templates know earlier reasoning by either of these keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(String),
    Parts(&'a [Part]),
}

/// What a template can make of a message's parts. The rest are joined before it sees them.
#[derive(Default)]
pub(crate) struct PartHandling {
    /// The roles whose lists of text parts it joins itself.
    joins_text: Vec<&'static str>,
    /// The roles whose thinking it takes as a part, and not under a key.
    takes_thinking: Vec<&'static str>,
    separator: &'static str,
}

impl PartHandling {
    /// Finds out by trying. `render` gives a template's text for some messages, and nothing if it refuses them.
    pub fn of(separator: &'static str, render: impl Fn(Value) -> Option<String>) -> Self {
        let [first, second] = ["7041936", "5820417"];
        let text = |text: &str| Part::Text { text: text.into() };
        let roles_that_show = |parts: [Part; 2]| {
            let shows = |role: &&str| {
                let tried = Shown::new(role, Content::Parts(&parts));
                let user = Shown::new("user", Content::Text("Hello".into()));
                let messages = match *role {
                    "system" => vec![tried, user],
                    "user" => vec![tried],
                    _ => vec![user, tried],
                };
                // A template that takes only text may print the list itself.
                let is_listed = |shown: &str| shown.contains("'type'") || shown.contains("\"type\"");
                let shown = render(Value::from(Serde(&messages)));
                shown.is_some_and(|shown| shown.contains(first) && shown.contains(second) && !is_listed(&shown))
            };
            ROLES.into_iter().filter(shows).collect()
        };
        Self {
            joins_text: roles_that_show([text(first), text(second)]),
            takes_thinking: roles_that_show([Part::Thinking { thinking: first.into(), closed: true }, text(second)]),
            separator,
        }
    }

    pub fn shown(&self, messages: &[ChatMessage]) -> Value {
        Value::from(Serde(Vec::from_iter(messages.iter().map(|message| self.show(message)))))
    }

    fn show<'a>(&self, message: &'a ChatMessage) -> Shown<'a> {
        let ChatMessage { role, parts, name } = message;
        let joined = |is_thinking: bool| {
            let texts = parts.iter().filter(|part| part.is_thinking() == is_thinking).map(Part::text);
            Vec::from_iter(texts.filter(|text| !text.is_empty())).join(self.separator)
        };
        let has_thinking = parts.iter().any(Part::is_thinking);
        let keeps_parts = if has_thinking { &self.takes_thinking } else { &self.joins_text }.contains(&role.as_str());
        if keeps_parts && (has_thinking || parts.len() > 1) {
            return Shown { name: name.as_deref(), ..Shown::new(role, Content::Parts(parts)) };
        }
        let reasoning = has_thinking.then(|| joined(true));
        let plain = Shown::new(role, Content::Text(joined(false)));
        Shown { name: name.as_deref(), reasoning_content: reasoning.clone(), reasoning, ..plain }
    }
}

impl<'a> Shown<'a> {
    fn new(role: &'a str, content: Content<'a>) -> Self {
        Self { role, content, name: None, reasoning_content: None, reasoning: None }
    }
}
