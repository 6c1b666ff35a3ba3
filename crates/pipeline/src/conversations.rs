//! The `/chat` bodies that the checks send.

use std::path::Path;

use mkml_chat::Conversation;
use serde_json::Value;

use crate::{Error, Result, fail};

pub struct Conversations(Vec<Value>);

impl Conversations {
    pub fn built_in() -> Self {
        Self::parse(include_str!("conversations.jsonl"), "the built-in conversations").expect("they are tested")
    }

    /// JSON Lines.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&mkml_loader::read_lines(path)?, &path.display().to_string())
    }

    /// Never empty.
    pub fn bodies(&self) -> &[Value] {
        &self.0
    }

    fn parse(text: &str, name: &str) -> Result<Self> {
        let body = |(number, line): (usize, &str)| {
            let refuse = |problem: String| Error::Other(format!("{name}, line {number}: {problem}"));
            let not_json =
                |error: serde_json::Error| refuse(format!("column {} is not part of a JSON object", error.column()));
            let mut body = Value::Object(serde_json::from_str(line).map_err(not_json)?);
            mkml_chat::tidy(&mut body);
            mkml_chat::parse::<Conversation>(&body).map(|_| body).map_err(|invalid| refuse(invalid.to_string()))
        };
        // A byte order mark stays inside files that were joined.
        let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}')));
        let bodies = lines.filter(|(_, line)| !line.trim().is_empty()).map(body).collect::<Result<Vec<_>>>()?;
        if bodies.is_empty() { fail(format!("{name} holds no conversation")) } else { Ok(Self(bodies)) }
    }
}
