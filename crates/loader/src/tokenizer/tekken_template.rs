//! A chat template for a `tekken.json`, which gives the prompt that mistral-common does for the file's version.

use serde_json::Value;

use super::tekken::Head;

const BODY: &str = include_str!("tekken_template.jinja");
const SETTINGS: &str = r#"{%- if reasoning_effort and effort not in efforts -%}
    {{- raise_exception('reasoning_effort must be one of ' ~ efforts | join(', ')) -}}
{%- endif -%}
{%- set settings = '[MODEL_SETTINGS]{"reasoning_effort": "' ~ effort ~ '"}[/MODEL_SETTINGS]' if effort else '' -%}"#;

/// None if the file states no version.
pub(crate) fn of(head: &Head) -> Option<String> {
    let version = head.config.version.as_deref()?;
    let has_system_turns = match version {
        "v2" | "v3" => false,
        "v7" | "v11" | "v13" | "v15" => true,
        // The model still serves the routes that need no template.
        _ => {
            let problem = format!(
                "mkml does not know the chat format of tekken.json {version}. Add a chat_template.jinja to the checkpoint"
            );
            return Some(format!("{{{{ raise_exception({}) }}}}", Value::from(problem)));
        }
    };
    let separator = if version == "v15" { "" } else { "\n\n" };
    let has_think_tokens = head.special_tokens.iter().flatten().any(|token| token["token_str"] == "[THINK]");
    let facts = [
        ("has_system_turns", has_system_turns.to_string()),
        ("has_thinking", (has_think_tokens && ["v13", "v15"].contains(&version)).to_string()),
        ("separator", Value::from(separator).to_string()),
    ];
    let facts = facts.map(|(name, value)| format!("{{%- set {name} = {value} -%}}\n")).concat();
    Some(format!("{facts}{}\n{BODY}", settings(&head.model_settings_builder["reasoning_effort"])))
}

/// Sets `settings`. Only a file that lists efforts gets a template that reads `reasoning_effort`.
fn settings(efforts: &Value) -> String {
    if efforts.is_null() {
        return "{%- set settings = '' -%}".into();
    }
    let default = Value::from(efforts["default"].as_str().unwrap_or_default());
    let values = Value::from(efforts["values"].as_array().cloned().unwrap_or_default());
    format!("{{%- set effort = reasoning_effort or {default} -%}}\n{{%- set efforts = {values} -%}}\n{SETTINGS}")
}
