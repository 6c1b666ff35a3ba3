//! One entry of a response's `choices`.

use mkml_engine::{Reply, Scores};
use mkml_loader::Tokenizer;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Answer, Query};

#[derive(Serialize)]
pub(super) struct Choice<'a> {
    index: usize,
    text: String,
    finish_reason: &'static str,
    logprobs: Option<Logprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
}

/// An echoed prompt's first token has nothing before it, and so no log-probability.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    /// In characters.
    text_offset: Vec<usize>,
    #[serde(skip)]
    characters: usize,
}

pub(super) fn render<'a>(
    index: usize,
    answer: &Answer,
    reply: &'a Reply,
    query: &Query,
    tokenizer: &Tokenizer,
) -> Choice<'a> {
    let logprobs = query.logprobs.then(|| {
        let mut logprobs = Logprobs::default();
        if let Some(echo) = &answer.echo {
            logprobs.push(tokenizer, answer.prompt_tokens[0], None, None);
            logprobs.extend(tokenizer, &answer.completion.prompt_scores);
            // The tokens may spell more than the text did: a BOS, or SentencePiece's leading space.
            let added = logprobs.characters.saturating_sub(echo.chars().count());
            logprobs.text_offset.iter_mut().for_each(|offset| *offset = offset.saturating_sub(added));
            logprobs.characters = echo.chars().count();
        }
        logprobs.extend(tokenizer, &reply.scores);
        logprobs
    });
    Choice {
        index,
        text: answer.echo.clone().unwrap_or_default() + &reply.text,
        finish_reason: reply.finish.name(),
        logprobs,
        token_ids: query.return_token_ids.then_some(&reply.scores.tokens),
    }
}

impl Logprobs {
    fn extend(&mut self, tokenizer: &Tokenizer, scores: &Scores) {
        for (index, (&token, &logprob)) in scores.tokens.iter().zip(&scores.logprobs).enumerate() {
            let likeliest = scores.top(index).iter().map(|top| (top.token, top.logprob)).chain([(token, logprob)]);
            let top = likeliest.map(|(token, logprob)| (spelling(tokenizer, token), logprob.into())).collect();
            self.push(tokenizer, token, Some(logprob), Some(top));
        }
    }

    fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprob: Option<f32>, top: Option<Map<String, Value>>) {
        self.tokens.push(spelling(tokenizer, token));
        self.token_logprobs.push(logprob);
        self.top_logprobs.push(top);
        self.text_offset.push(self.characters);
        let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
        self.characters += tokenizer.piece(token).unwrap_or_default().iter().filter(starts_character).count();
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
