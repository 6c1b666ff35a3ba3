//! How much memory a request takes at each stage, for the [budget](super::budget). These are estimates from above.

use mkml_engine::{Completion, Grammar, Request, Sampling};

/// A connection, its task, and the engine's record of a request.
const REQUEST_BYTES: usize = 16 << 10;
/// A token's id, log-probability and text.
const TOKEN_BYTES: usize = 16;
const ALTERNATIVE_BYTES: usize = 8;
/// A token or an alternative with its log-probability, as JSON.
pub(crate) const LOGPROB_JSON_BYTES: usize = 100;
pub(crate) const TOKEN_ID_JSON_BYTES: usize = 8;
/// A token that a stream's client has yet to read.
pub(crate) const EVENT_BYTES: usize = 512;
/// Most replies end long before `max_tokens`, so no more than this is set aside for them and their JSON. The rest
/// is drawn when they are known.
const RESERVED_REPLY_BYTES: usize = 256 << 10;

/// Of a body, while it is parsed and its text is copied and tokenized. Seven bytes of JSON can take 700.
pub(crate) fn of_body(json: &[u8]) -> usize {
    let mut total = 12 * json.len();
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            b'{' => total += 700,
            b'[' => total += 300,
            b',' => total += 100,
            b':' => total += 60,
            _ => {}
        }
    }
    total
}

/// From its place in the queue until its answer is made. What is being generated is bounded by the KV cache.
pub(crate) fn of_request(request: &Request) -> usize {
    let Sampling { banned_strings, dry_sequence_breakers, logit_bias, .. } = &request.sampling;
    let texts = request.stop.words.iter().chain(banned_strings).chain(dry_sequence_breakers);
    let text_bytes: usize = texts.map(|text| size_of::<String>() + text.len()).sum();
    let grammar_bytes = request.grammar.as_ref().map_or(0, Grammar::size_bytes);
    let ids = request.prompt.len() + request.stop.tokens.len();
    let settings = REQUEST_BYTES + 4 * ids + 32 * logit_bias.len() + text_bytes + grammar_bytes;
    if request.streams {
        return settings;
    }
    let token_bytes = TOKEN_BYTES + (1 + request.top_logprobs) * LOGPROB_JSON_BYTES;
    settings + RESERVED_REPLY_BYTES.min(request.candidates * request.max_tokens * token_bytes)
}

/// What its replies take beyond [`of_request`].
pub(crate) fn of_completion(completion: &Completion, top_logprobs: usize) -> usize {
    let bytes = completion.generated_tokens() * (TOKEN_BYTES + ALTERNATIVE_BYTES * top_logprobs);
    bytes.saturating_sub(RESERVED_REPLY_BYTES)
}

/// `tokenizers` makes a string of each token, and copies the text as it joins them.
pub(crate) fn of_decoding(tokens: usize, text_bytes: usize) -> usize {
    100 * tokens + 4 * text_bytes
}

/// Of log-probabilities being written: each choice's JSON, and then the whole answer's.
pub(crate) fn of_writing(logprobs: usize) -> usize {
    2 * logprobs * LOGPROB_JSON_BYTES
}
