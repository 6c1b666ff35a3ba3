//! What the engine knows of a model's ids.

use mkml_model::TokenId;

use crate::{Request, Vocabulary};

pub(crate) struct Tokens {
    pieces: Vocabulary,
    /// Ids that the model has and the tokenizer lacks.
    pub unknown: Vec<TokenId>,
    /// A bit for each token that has a newline.
    pub newlines: Vec<u32>,
}

impl Tokens {
    pub fn new(pieces: Vocabulary) -> Self {
        let mut tokens = Self { unknown: Vec::new(), newlines: vec![0; pieces.len().div_ceil(32)], pieces };
        for (id, piece) in (0..).zip(&tokens.pieces) {
            match piece {
                None => tokens.unknown.push(id),
                Some(bytes) if bytes.contains(&b'\n') => allow(&mut tokens.newlines, id),
                Some(_) => {}
            }
        }
        tokens
    }

    pub fn count(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, token: TokenId) -> &[u8] {
        self.pieces[token as usize].as_deref().unwrap_or_default()
    }

    /// What a token adds to one of this request's replies.
    pub fn text_of<'a>(&'a self, token: TokenId, request: &'a Request) -> &'a [u8] {
        let spelling = request.special_token_text.as_ref().and_then(|spellings| spellings.get(&token));
        spelling.map_or_else(|| self.piece(token), String::as_bytes)
    }
}

/// Sets a token's bit in a mask.
pub(crate) fn allow(mask: &mut [u32], token: TokenId) {
    mask[token as usize / 32] |= 1 << (token % 32);
}
