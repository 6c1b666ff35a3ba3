//! A model's own chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::io;
use std::io::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use mkml_loader::{PromptText, TextEncoder, TokenizerFiles};
use regex::Regex;
use serde_json::Map;

use crate::messages::{ChatMessage, Part, PartHandling};
use crate::variables::{Inputs, LEAVE_OPEN, Variables};
use crate::{Invalid, Result, python};

const NAME: &str = "chat";
/// Template instructions for one request: 200 for each of the most messages.
const FUEL: u64 = 2_000_000;
const MAX_RENDERED_BYTES: usize = 8 << 20;

/// Only a fallback, for older flywheel folders and for a `tekken.json` that states no version. Any other gets the
/// template of its version from the loader.
const MISTRAL: &str = "{{ '<s>' }}{% for m in messages %}\
    {% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]\
    {% elif m.role == 'assistant' %}{{ m.content }}</s>\
    {% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}";

/// Where a rendered conversation ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Where the assistant's reply begins: transformers' `add_generation_prompt`.
    GenerationPrompt,
    /// After the last message, and whatever closes it.
    Closed,
    /// Inside the last message, which the model goes on with: transformers' `continue_final_message`.
    Open,
}

pub struct ChatTemplate {
    /// Or why there is none. A model without one still serves the other routes.
    environment: std::result::Result<Environment<'static>, String>,
    parts: PartHandling,
    inputs: Inputs,
}

impl ChatTemplate {
    pub fn absent() -> Self {
        Self::unusable("the model has no chat template. Use /v1/completions or /chat".into())
    }

    fn unusable(reason: String) -> Self {
        Self { environment: Err(reason), parts: PartHandling::default(), inputs: Inputs::default() }
    }

    pub fn of(tokenizer_files: &TokenizerFiles, encoder: &TextEncoder) -> Result<Self> {
        let is_mistral =
            ["[INST]", "[SYSTEM_PROMPT]"].iter().all(|&token| encoder.special_tokens().contains_key(token));
        let Some(source) = tokenizer_files.chat_template()?.or(is_mistral.then(|| MISTRAL.into())) else {
            return Ok(Self::absent());
        };
        // Mistral's own repos may name neither.
        let usual = [("bos_token", "<s>"), ("eos_token", "</s>")]
            .into_iter()
            .filter(|(_, token)| encoder.special_tokens().contains_key(*token));
        let mut tokens: BTreeMap<_, _> = usual.map(|(name, token)| (name.into(), token.into())).collect();
        tokens.extend(tokenizer_files.named_tokens()?);
        let environment = match environment(&source, tokens) {
            Ok(environment) => environment,
            Err(error) => return Ok(Self::unusable(format!("the model's chat template does not compile: {error}"))),
        };
        let try_out = |ending, messages| run(&environment, context(messages, ending)).ok();
        let parts = PartHandling::of(part_separator(&source, encoder), |messages| try_out(Ending::Closed, messages));
        let usual_prompt = try_out(Ending::GenerationPrompt, parts.shown(&[ChatMessage::new("user", "Hello")]));
        let inputs = Inputs {
            names: environment.get_template(NAME).expect("it was added").undeclared_variables(false),
            thinks: thinks(&source, &usual_prompt.unwrap_or_default()),
        };
        Ok(Self { environment: Ok(environment), parts, inputs })
    }

    /// Whether the model thinks before it answers, or can be told to.
    pub fn may_think(&self) -> bool {
        self.inputs.may_think()
    }

    /// A request's variables over the server's. One that would be ignored, to the answer's cost, is refused by its name.
    pub fn variables(
        &self,
        given: Map<String, serde_json::Value>,
        defaults: &Map<String, serde_json::Value>,
    ) -> std::result::Result<Variables, Invalid> {
        self.inputs.check(given, defaults)
    }

    pub fn render(
        &self,
        mut messages: Vec<ChatMessage>,
        ending: Ending,
        variables: &Variables,
        encoder: &TextEncoder,
    ) -> Result<PromptText> {
        crate::conversation::check_messages("messages", messages.len())?;
        let refuse = |reason: &str| Invalid::new("messages", format!("cannot be rendered: {reason}"));
        let environment = self.environment.as_ref().map_err(|reason| refuse(reason))?;

        // A flag goes through the template inside each special token that a user spelled, to mark it afterwards.
        let flag = random_flag();
        let flagged = |text: &str| with_flags(text, &flag, encoder);
        messages.iter_mut().flat_map(ChatMessage::texts_mut).for_each(|text| *text = flagged(text));
        // Another finds the end of an open message. The space after it shows whether the template trims.
        let end_flag = random_flag();
        let is_cut = ending == Ending::Open && !self.inputs.names.contains(LEAVE_OPEN);
        if is_cut && let Some(last) = messages.last_mut() {
            if matches!(last.parts.last(), None | Some(Part::Thinking { closed: true, .. })) {
                last.parts.push(Part::Text { text: String::new() });
            }
            last.parts.last_mut().expect("it has one").text_mut().extend([&end_flag, " "]);
        }
        let mut context = context(self.parts.shown(&messages), ending);
        context.extend(variables.0.iter().map(|(name, value)| (name.as_str(), variable(value, &flagged))));
        let mut rendered = run(environment, context).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => refuse(&format!("the model's chat template is over the limit of {FUEL} steps")),
            ErrorKind::WriteFailure => {
                refuse(&format!("the text is over the limit of {} MiB", MAX_RENDERED_BYTES >> 20))
            }
            _ => refuse(&format!("the model's chat template says: {error}")),
        })?;
        if is_cut {
            rendered = cut_at(&end_flag, &rendered)
                .ok_or_else(|| refuse("the model's chat template drops the end of the message to continue"))?;
        }
        Ok(marked(&rendered, &flag))
    }

    /// Drops the oldest turns until the rest have up to `budget` tokens. System messages and the last turn always stay.
    pub fn newest_within(
        &self,
        budget: usize,
        messages: Vec<ChatMessage>,
        ending: Ending,
        variables: &Variables,
        encoder: &TextEncoder,
    ) -> Result<Vec<ChatMessage>> {
        let from = |start: usize| {
            let kept = messages.iter().enumerate().filter(|(index, turn)| *index >= start || turn.role == "system");
            kept.map(|(_, message)| message.clone()).collect::<Vec<_>>()
        };
        let fits = |start: usize| -> Result<bool> {
            let prompt = self.render(from(start), ending, variables, encoder)?;
            Ok(encoder.encode_at_most(&prompt, false, budget)?.is_some())
        };
        if fits(0)? {
            return Ok(messages);
        }
        // Templates want the user to speak first.
        let starts: Vec<_> = (0..messages.len()).filter(|&index| messages[index].role == "user").collect();
        let too_long = starts.partition_point(|&start| !fits(start).unwrap_or(false));
        Ok(from(starts.get(too_long).or(starts.last()).copied().unwrap_or(0)))
    }
}

fn context(messages: Value, ending: Ending) -> BTreeMap<&'static str, Value> {
    BTreeMap::from([
        ("messages", messages),
        ("add_generation_prompt", Value::from(ending == Ending::GenerationPrompt)),
        (LEAVE_OPEN, Value::from(ending == Ending::Open)),
    ])
}

fn run(environment: &Environment, context: BTreeMap<&str, Value>) -> std::result::Result<String, minijinja::Error> {
    let context = Value::from_pairs(context.into_iter().map(|(name, value)| (name.to_owned(), value)));
    let mut out = Bounded(Vec::new());
    environment.get_template(NAME).expect("it was added").render_captured_to(context, &mut out)?;
    Ok(String::from_utf8_lossy(&out.0).into_owned())
}

/// A request's variable, with `flagged` applied to each of its texts.
fn variable(value: &serde_json::Value, flagged: &impl Fn(&str) -> String) -> Value {
    match value {
        serde_json::Value::String(text) => flagged(text).into(),
        serde_json::Value::Array(items) => items.iter().map(|item| variable(item, flagged)).collect(),
        serde_json::Value::Object(keys) => {
            Value::from_pairs(keys.iter().map(|(key, item)| (flagged(key), variable(item, flagged))))
        }
        plain => Value::from(Serde(plain)),
    }
}

/// What joins a message's text parts for a template that takes only text: mistral-common's for Mistral's formats, of
/// which v15 is the first with model settings, and otherwise vLLM's.
fn part_separator(source: &str, encoder: &TextEncoder) -> &'static str {
    let has = |token: &str| source.contains(token) && encoder.special_tokens().contains_key(token);
    match (has("[INST]"), has("[MODEL_SETTINGS]")) {
        (true, true) => "",
        (true, false) => "\n\n",
        (false, _) => "\n",
    }
}

/// Mistral's models think only if their prompt tells them to. Other templates that know the tags are of models that do.
fn thinks(source: &str, usual_prompt: &str) -> bool {
    let has_effort = usual_prompt.contains("\"reasoning_effort\"") && !usual_prompt.contains("\"none\"");
    source.contains("think>") || usual_prompt.contains("[THINK]") || has_effort
}

/// Digits, which no change of case or escaping alters.
fn random_flag() -> String {
    format!("{:039}", fastrand::u128(..))
}

/// Puts the flag after the first character of each special token in the text.
fn with_flags(text: &str, flag: &str, encoder: &TextEncoder) -> String {
    let mut places: Vec<_> = encoder.special_spans(text).map(|span| text.ceil_char_boundary(span.start + 1)).collect();
    places.extend([0, text.len()]);
    places.sort_unstable();
    let parts: Vec<_> = places.array_windows().map(|&[start, end]| &text[start..end]).collect();
    parts.join(flag)
}

/// Takes the flags out, and marks the character before each as a user's.
fn marked(rendered: &str, flag: &str) -> PromptText {
    let mut marked = PromptText::default();
    let mut rest = rendered;
    while let Some((part, after)) = rest.split_once(flag) {
        let last = part.floor_char_boundary(part.len().saturating_sub(1));
        marked.push_template(&part[..last]);
        marked.push_literal(&part[last..]);
        rest = after;
    }
    marked.push_template(rest);
    marked
}

/// What comes before the end of an open message. `None` if the template dropped that end.
fn cut_at(end_flag: &str, rendered: &str) -> Option<String> {
    let (before, after) = rendered.rsplit_once(end_flag)?;
    let kept = if after.starts_with(' ') { before } else { before.trim_end() };
    // A template may show the message twice.
    Some(kept.replace(&format!("{end_flag} "), "").replace(end_flag, ""))
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_RENDERED_BYTES {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn environment(
    source: &str,
    tokens: BTreeMap<String, String>,
) -> std::result::Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    python::imitate(&mut environment);
    let failure = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", move |format: String| {
        let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC);
        jiff::fmt::strtime::format(format, &now).map_err(|error| failure(error.to_string()))
    });
    for (name, spelling) in tokens {
        environment.add_global(name, spelling);
    }
    environment.add_global("tools", ());
    environment.add_global("documents", ());

    // These tags mark the assistant's text for training, and change nothing else.
    let generation = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern");
    let source = python::with_percent_as_filter(&source.replace("\r\n", "\n"));
    environment.add_template_owned(NAME, generation.replace_all(&source, "${1}${2}with${3}").into_owned())?;
    Ok(environment)
}
