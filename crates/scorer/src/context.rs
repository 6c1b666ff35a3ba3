//! What a reward model sees before a reply, in the form that it was trained on.

use std::sync::Arc;

use mkml_chat::{ChatMessage, ChatTemplate, Ending, Error, Invalid, Part, Variables};
use mkml_loader::{PromptText, TextEncoder};

type Result<T> = std::result::Result<T, Error>;

pub enum Context {
    /// A text that the reply goes on from.
    Text(PromptText),
    /// A conversation that the reply closes, through the reward model's own template.
    Chat(Chat),
}

pub struct Chat {
    template: Arc<ChatTemplate>,
    messages: Vec<ChatMessage>,
    /// Whether a reply is the rest of the last message.
    is_open: bool,
    /// The conversation up to the reply.
    shown: PromptText,
}

impl Context {
    pub fn text(&self) -> &str {
        let (Self::Text(text) | Self::Chat(Chat { shown: text, .. })) = self;
        text.as_str()
    }

    /// The memory that it holds.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.size_bytes(),
            Self::Chat(chat) => {
                chat.shown.size_bytes() + chat.messages.iter().map(ChatMessage::size_bytes).sum::<usize>()
            }
        }
    }
}

impl Chat {
    /// Fits the conversation into about `budget` tokens. It loses its oldest turns, then the end of its system messages,
    /// and then the start of the turns that are left.
    pub(crate) fn new(
        template: &Arc<ChatTemplate>,
        encoder: &TextEncoder,
        mut messages: Vec<ChatMessage>,
        is_open: bool,
        budget: usize,
    ) -> Result<Self> {
        let variables = &Variables::default();
        let ending = if is_open { Ending::Open } else { Ending::GenerationPrompt };
        let answered = closed_by(messages.clone(), is_open, "Yes");
        if template.render(answered, Ending::Closed, variables, encoder).is_err() {
            messages = alternating(messages, is_open);
        }
        let mut messages = template.newest_within(budget, messages, ending, variables, encoder).map_err(blamed)?;
        let mut shown = template.render(messages.clone(), ending, variables, encoder).map_err(blamed)?;
        if encoder.encode_at_most(&shown, false, budget)?.is_none() {
            shorten(&mut messages, encoder, budget)?;
            shown = template.render(messages.clone(), ending, variables, encoder).map_err(blamed)?;
        }
        Ok(Self { template: template.clone(), messages, is_open, shown })
    }

    /// The whole conversation, in up to `most` tokens. A reply that is too long loses its end, and the turn still closes.
    pub(crate) fn ids(&self, encoder: &TextEncoder, reply: &str, most: usize) -> Result<Vec<u32>> {
        let reply = if self.is_open { reply.trim_end() } else { reply.trim() };
        let encode = |reply: &str| -> Result<_> {
            let messages = closed_by(self.messages.clone(), self.is_open, reply);
            let text = self.template.render(messages, Ending::Closed, &Variables::default(), encoder)?;
            Ok(encoder.encode(&text, false)?)
        };
        let mut ids = encode(reply)?;
        if ids.len() > most {
            let kept = encoder.token_starts(reply)?.len().saturating_sub(ids.len() - most);
            ids = encode(start_of(reply, encoder, kept)?)?;
            ids.drain(..ids.len().saturating_sub(most));
        }
        Ok(ids)
    }
}

fn closed_by(mut messages: Vec<ChatMessage>, is_open: bool, reply: &str) -> Vec<ChatMessage> {
    match messages.last_mut().filter(|_| is_open).map(|last| &mut last.parts) {
        Some(parts) => match parts.last_mut() {
            Some(Part::Text { text }) => text.push_str(reply),
            _ => parts.push(Part::Text { text: reply.into() }),
        },
        None => messages.push(ChatMessage::new("assistant", reply)),
    }
    messages
}

/// For a template that refuses a system message, a greeting or two turns of one role: the user and the assistant
/// take turns, with the user first and the reply's place left for the assistant.
fn alternating(messages: Vec<ChatMessage>, is_open: bool) -> Vec<ChatMessage> {
    let mut turns = vec![("user", String::new())];
    for message in messages {
        let role = if message.role == "assistant" { "assistant" } else { "user" };
        if turns.last().is_some_and(|(last, _)| *last != role) {
            turns.push((role, String::new()));
        }
        let (_, turn) = turns.last_mut().expect("it starts with one");
        for part in message.parts {
            if let Part::Text { text } = part {
                turn.extend([if turn.is_empty() { "" } else { "\n\n" }, &text]);
            }
        }
    }
    if !is_open && turns.len() % 2 == 0 {
        turns.push(("user", String::new()));
    }
    turns.into_iter().map(|(role, text)| ChatMessage::new(role, text)).collect()
}

/// System messages share up to half of the budget, and the newest texts take the rest.
fn shorten(messages: &mut [ChatMessage], encoder: &TextEncoder, budget: usize) -> Result<()> {
    let (system, turns): (Vec<_>, Vec<_>) = messages.iter_mut().partition(|message| message.role == "system");
    let mut used = 0;
    for text in system.into_iter().flat_map(|message| &mut message.parts).map(Part::text_mut) {
        *text = start_of(text, encoder, (budget / 2).saturating_sub(used))?.into();
        used += encoder.token_starts(text)?.len();
    }
    for text in turns.into_iter().flat_map(|message| &mut message.parts).rev().map(Part::text_mut) {
        *text = encoder.last_tokens(text, budget.saturating_sub(used))?.into();
        used += encoder.token_starts(text)?.len();
    }
    Ok(())
}

fn start_of<'t>(text: &'t str, encoder: &TextEncoder, tokens: usize) -> Result<&'t str> {
    let text = encoder.start_holding(text, tokens)?;
    Ok(encoder.token_starts(text)?.get(tokens).map_or(text, |&end| &text[..end]))
}

/// The client would otherwise take the fault for that of the model which it asked.
fn blamed(error: Error) -> Error {
    match error {
        Error::Invalid(Invalid { field, problem }) => {
            Invalid { field, problem: format!("are not fit for the reward model, and {problem}") }.into()
        }
        other => other,
    }
}
