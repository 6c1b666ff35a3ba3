//! Log-probabilities, in the two shapes that OpenAI has for them.

use std::collections::BTreeMap;

use mkml_engine::Logprobs;
use mkml_loader::Tokenizer;
use serde::Serialize;
use utoipa::ToSchema;

/// An echoed prompt's first token has nothing before it, and so no log-probability.
#[derive(Clone, Default, Serialize, ToSchema)]
pub(super) struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
    /// In characters.
    text_offset: Vec<usize>,
    /// Where the next token starts.
    #[serde(skip)]
    pub characters: usize,
}

impl TextLogprobs {
    pub fn starting_at(characters: usize) -> Self {
        Self { characters, ..Self::default() }
    }

    pub fn of_prompt(tokenizer: &Tokenizer, text: &str, first_token: u32, scores: &Logprobs) -> Self {
        let mut logprobs = Self::default();
        logprobs.push(tokenizer, first_token, None, None);
        logprobs.characters = characters(tokenizer, first_token);
        logprobs.extend(tokenizer, scores, true);
        // The tokens may spell more than the text did: a BOS, or SentencePiece's leading space.
        let (added, characters) = (logprobs.characters.saturating_sub(text.chars().count()), text.chars().count());
        logprobs.text_offset.iter_mut().for_each(|offset| *offset = offset.saturating_sub(added));
        Self { characters, ..logprobs }
    }

    /// A special token that the text does not show takes no room in it.
    pub fn extend(&mut self, tokenizer: &Tokenizer, scores: &Logprobs, shows_special_tokens: bool) {
        for (index, (&token, &logprob)) in scores.tokens.iter().zip(&scores.logprobs).enumerate() {
            // Reversed, so that of two tokens with one spelling the likelier stays.
            let likeliest =
                scores.top(index).iter().map(|top| (top.token, top.logprob)).chain([(token, logprob)]).rev();
            let mut top = BTreeMap::new();
            top.extend(likeliest.map(|(token, logprob)| (spelling(tokenizer, token), logprob)));
            self.push(tokenizer, token, Some(logprob), Some(top));
            if shows_special_tokens || tokenizer.special_tokens().get(&spelling(tokenizer, token)) != Some(&token) {
                self.characters += characters(tokenizer, token);
            }
        }
    }

    fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprob: Option<f32>, top: Option<BTreeMap<String, f32>>) {
        self.tokens.push(spelling(tokenizer, token));
        self.token_logprobs.push(logprob);
        self.top_logprobs.push(top);
        self.text_offset.push(self.characters);
    }
}

/// How many start in a token.
fn characters(tokenizer: &Tokenizer, token: u32) -> usize {
    let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
    tokenizer.piece(token).unwrap_or_default().iter().filter(starts_character).count()
}

#[derive(Serialize, ToSchema)]
pub(super) struct ChatLogprobs {
    content: Vec<Position>,
}

#[derive(Serialize, ToSchema)]
struct Position {
    #[serde(flatten)]
    chosen: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

impl ChatLogprobs {
    pub fn of(tokenizer: &Tokenizer, scores: &Logprobs) -> Self {
        let entry = |token, logprob| TokenLogprob {
            token: spelling(tokenizer, token),
            logprob,
            bytes: tokenizer.piece(token).unwrap_or_default().into(),
        };
        let position = |(index, (&token, &logprob))| Position {
            chosen: entry(token, logprob),
            top_logprobs: scores.top(index).iter().map(|top| entry(top.token, top.logprob)).collect(),
        };
        Self { content: scores.tokens.iter().zip(&scores.logprobs).enumerate().map(position).collect() }
    }
}

/// A token that is not whole characters is spelled as OpenAI spells it: `bytes:\xe4\xbd`.
fn spelling(tokenizer: &Tokenizer, token: u32) -> String {
    let Some(piece) = tokenizer.piece(token) else { return format!("token_id:{token}") };
    match str::from_utf8(piece) {
        Ok(text) => text.into(),
        Err(_) => piece.iter().fold("bytes:".into(), |text: String, byte| text + &format!("\\x{byte:02x}")),
    }
}
