//! A formatter's templates, and what their braces mean.

use std::iter;
use std::sync::LazyLock;

use mkml_loader::PromptText;
use regex::Regex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Invalid;

/// An empty template drops its field.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Formatter {
    pub memory_template: String,
    pub prompt_template: String,
    pub bot_template: String,
    pub user_template: String,
    pub note_template: String,
    pub response_template: String,
    /// Whether old messages are dropped whole, or cut by token.
    pub truncate_by_message: bool,
    /// Drops history in large steps, so that most turns find their prompt in the cache.
    pub stable_truncation: bool,
}

impl Default for Formatter {
    fn default() -> Self {
        Self {
            memory_template: "{bot_name}'s Persona: {memory}\n####\n".into(),
            prompt_template: "{prompt}\n<START>\n".into(),
            bot_template: "{bot_name}: {message}\n".into(),
            user_template: "{user_name}: {message}\n".into(),
            note_template: "{note}\n".into(),
            response_template: "{bot_name}:".into(),
            truncate_by_message: false,
            stable_truncation: false,
        }
    }
}

impl Formatter {
    const MAX_TEMPLATE_BYTES: usize = 16 << 10;
    const MAX_PLACEHOLDERS: usize = 32;

    pub const KEYS: [&str; 8] = [
        "memory_template",
        "prompt_template",
        "bot_template",
        "user_template",
        "note_template",
        "response_template",
        "truncate_by_message",
        "stable_truncation",
    ];

    /// Each with its key, and the placeholders that it takes beside the names.
    fn templates(&self) -> [(&'static str, &str, &'static [&'static str]); 6] {
        [
            ("memory_template", &self.memory_template, &["memory", "optional_memory"]),
            ("prompt_template", &self.prompt_template, &["prompt", "optional_prompt"]),
            ("bot_template", &self.bot_template, &["message"]),
            ("user_template", &self.user_template, &["message"]),
            ("note_template", &self.note_template, &["note", "text", "message"]),
            ("response_template", &self.response_template, &[]),
        ]
    }

    /// Refuses a template that renders, but would lose users' text. Those that are the same in `accepted` pass, since a
    /// stored submission keeps its behaviour. `field` is where the formatter came from.
    pub fn check_slips(&self, field: &str, accepted: &Self) -> Result<(), Invalid> {
        static WHOLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{\{|\}\}|\{\w+\}").expect("a valid pattern"));
        static BROKEN: LazyLock<Regex> = LazyLock::new(|| {
            let name = "(?:(?:bot|user)_name|(?:optional_)?(?:memory|prompt)|message|note)";
            Regex::new(&format!(r"\{{\s*{name}\b|\b{name}\s*\}}")).expect("a valid pattern")
        });
        for ((key, template, content), (_, earlier, _)) in self.templates().into_iter().zip(accepted.templates()) {
            let refuse = |problem: &str| Err(Invalid::new(&format!("{field}.{key}"), problem));
            if template == earlier || template.is_empty() {
                continue;
            }
            if let Some(broken) = BROKEN.find(&WHOLE.replace_all(template, "\0")) {
                return refuse(&format!(
                    "has {:?}, which is no whole placeholder. For a brace, write two",
                    broken.as_str()
                ));
            }
            let has_content =
                parts(template).any(|part| matches!(part, Part::Placeholder(name) if content.contains(&name)));
            match content {
                ["message"] if !has_content => {
                    return refuse(
                        "lacks {message}, so the model would not see what was said. To drop the turns, make it empty",
                    );
                }
                ["note", ..] if !has_content => return refuse("lacks {note}. To drop the notes, make it empty"),
                _ => {}
            }
        }
        Ok(())
    }

    /// Refuses a template that cannot be rendered. `field` is where the formatter came from.
    pub fn check(&self, field: &str) -> Result<(), Invalid> {
        for (key, template, content) in self.templates() {
            let refuse = |problem| Err(Invalid::new(&format!("{field}.{key}"), problem));
            let names = || {
                parts(template).filter_map(|part| if let Part::Placeholder(name) = part { Some(name) } else { None })
            };
            if template.len() > Self::MAX_TEMPLATE_BYTES || names().count() > Self::MAX_PLACEHOLDERS {
                return refuse(format!(
                    "may have up to {} bytes and {} placeholders",
                    Self::MAX_TEMPLATE_BYTES,
                    Self::MAX_PLACEHOLDERS
                ));
            }
            let known = [&["bot_name", "user_name"], content].concat();
            if let Some(name) = names().find(|name| !known.contains(name)) {
                return refuse(format!("has {{{name}}}, and takes only {}. For a brace, write two", known.join(", ")));
            }
        }
        Ok(())
    }
}

enum Part<'a> {
    Text(&'a str),
    Placeholder(&'a str),
}

/// As in Python, a doubled brace is one brace. So is any that does not enclose a name.
fn parts(mut rest: &str) -> impl Iterator<Item = Part<'_>> {
    iter::from_fn(move || {
        let is_name = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        let name = rest
            .strip_prefix('{')
            .and_then(|inner| Some(&inner[..inner.find(['{', '}']).filter(|&end| inner[end..].starts_with('}'))?]));
        let (part, taken) = match (name.filter(is_name), rest.find(['{', '}'])) {
            _ if rest.is_empty() => return None,
            (Some(name), _) => (Part::Placeholder(name), name.len() + 2),
            (None, Some(0)) => (Part::Text(&rest[..1]), if rest[1..].starts_with(&rest[..1]) { 2 } else { 1 }),
            (None, brace) => (Part::Text(&rest[..brace.unwrap_or(rest.len())]), brace.unwrap_or(rest.len())),
        };
        rest = &rest[taken..];
        Some(part)
    })
}

pub(crate) fn shows_user_name(template: &str) -> bool {
    parts(template).any(|part| matches!(part, Part::Placeholder("user_name")))
}

/// Fills a template in, in one pass: nothing in users' text is ever read as a placeholder.
pub(crate) fn render(out: &mut PromptText, template: &str, [bot_name, user_name]: [&str; 2], content: &str) {
    let is_optional = |part| matches!(part, Part::Placeholder("optional_memory" | "optional_prompt"));
    if content.trim().is_empty() && parts(template).any(is_optional) {
        return;
    }
    for part in parts(template) {
        match part {
            Part::Text(text) => out.push_template(text),
            Part::Placeholder("bot_name") => out.push_literal(bot_name),
            Part::Placeholder("user_name") => out.push_literal(user_name),
            Part::Placeholder(_) => out.push_literal(content),
        }
    }
}
