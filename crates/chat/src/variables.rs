//! A request's variables for a chat template, and the several names of the switch for thinking.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::Invalid;
use crate::lenient::near_miss;

const EFFORT: &str = "reasoning_effort";
const ON_OR_OFF: [&str; 2] = ["enable_thinking", "thinking"];
/// The request's other keys set these.
const RESERVED: [&str; 5] =
    ["messages", "add_generation_prompt", "continue_final_message", "chat_template", crate::variables::LEAVE_OPEN];

/// Variables that have been checked against a template.
#[derive(Clone, Default)]
pub struct Variables(pub(crate) Map<String, Value>);

/// What a template's source and its usual prompt tell of the variables that it takes.
#[derive(Default)]
pub(crate) struct Inputs {
    /// The variables that the template reads.
    pub names: HashSet<String>,
    /// Whether the model thinks when no variable is set.
    pub thinks: bool,
}

fn is_switch(name: &str) -> bool {
    name == EFFORT || ON_OR_OFF.contains(&name)
}

impl Inputs {
    pub fn may_think(&self) -> bool {
        self.thinks || self.names.iter().any(|name| is_switch(name))
    }

    /// `given` over `defaults`. An error's field is the variable's name.
    pub fn check(&self, given: Map<String, Value>, defaults: &Map<String, Value>) -> Result<Variables, Invalid> {
        let mut variables = defaults.clone();
        // A default under another of the switch's names would contradict the request.
        if given.keys().any(|name| is_switch(name)) {
            variables.retain(|name, _| !is_switch(name));
        }
        variables.extend(given);
        for name in variables.keys() {
            if RESERVED.contains(&name.as_str()) {
                return Err(Invalid::new(name, "cannot be set as a variable"));
            }
            if !self.names.contains(name)
                && let Some(meant) = near_miss(name, self.names.iter().map(String::as_str))
            {
                return Err(Invalid::new(name, format!("is not read by the chat template. Did you mean {meant}?")));
            }
        }
        self.settle_thinking(&mut variables)?;
        Ok(Variables(variables))
    }

    /// Gives the switch under every name, as vLLM does. Where the template reads none, it must ask for what the model does.
    fn settle_thinking(&self, variables: &mut Map<String, Value>) -> Result<(), Invalid> {
        let on_or_off = ON_OR_OFF.into_iter().find_map(|name| Some((name, variables.get(name)?.as_bool()?)));
        let by_effort = variables.get(EFFORT).map(|effort| (EFFORT, effort != "none"));
        let Some((field, is_wanted)) = on_or_off.or(by_effort) else {
            return match ON_OR_OFF.into_iter().find(|&name| variables.contains_key(name)) {
                Some(name) => Err(Invalid::new(name, "must be true or false")),
                None => Ok(()),
            };
        };
        for name in ON_OR_OFF {
            variables.entry(name).or_insert(is_wanted.into());
        }
        if !is_wanted {
            variables.entry(EFFORT).or_insert("none".into());
        }
        let is_read = variables.keys().any(|name| is_switch(name) && self.names.contains(name));
        let asks_for_a_level = field == EFFORT && is_wanted;
        if is_read || (is_wanted == self.thinks && !asks_for_a_level) {
            return Ok(());
        }
        let habit = if self.thinks { "thinks" } else { "does not think" };
        Err(Invalid::new(
            field,
            format!("cannot take effect: this model {habit}, and its chat template lacks that switch"),
        ))
    }
}

/// A template that reads this variable leaves the last message open itself, and is not cut as transformers would cut
/// it. The loader's for `tekken.json` does, since mistral-common trims an open message of spaces and not of newlines.
pub(crate) const LEAVE_OPEN: &str = "mkml_leave_open";
