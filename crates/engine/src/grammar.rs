//! Compiles a constraint, with llguidance. That takes milliseconds, so the caller's thread does it.

use std::sync::Arc;
use std::{fmt, thread};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use mkml_model::TokenId;
use serde_json::{Value, json};

use crate::constraint::{Constraint, Form};
use crate::rejection::Rejection;
use crate::request::Vocabulary;

const MAX_SOURCE_BYTES: usize = 64 << 10;
/// A pattern takes time by the square of its length.
const MAX_PATTERN_BYTES: usize = 4 << 10;
/// llguidance recurses along every `$ref`. This holds the longest chain that a source has room for, and is only mapped.
const STACK_BYTES: usize = 512 << 20;
/// The lexer makes its states as replies reach them.
const MAX_LEXER_STATES: usize = 8192;

/// A request's candidates each walk a copy, and share its lexer.
#[derive(Clone)]
pub struct Grammar {
    pub(crate) matcher: Matcher,
    pub(crate) field: &'static str,
    source_bytes: usize,
}

impl Grammar {
    /// An estimate, with the lexer at its limit.
    pub fn size_bytes(&self) -> usize {
        256 * (MAX_LEXER_STATES + self.source_bytes)
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the grammar of {}", self.field)
    }
}

pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// It takes up to a second, for a large vocabulary.
    pub fn new(vocabulary: &Vocabulary) -> Self {
        // A token with no text is in no mask. The trie needs an end token, so it gets one past the model's.
        let mut pieces = Vec::from_iter(vocabulary.iter().map(|piece| piece.as_deref().unwrap_or_default().to_vec()));
        pieces.push(vec![TokTrie::SPECIAL_TOKEN_MARKER, b'.']);
        let trie = TokTrie::from(&TokRxInfo::new(pieces.len() as u32, vocabulary.len() as TokenId), &pieces);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).expect("its own patterns are valid");
        *factory.quiet().limits_mut() = ParserLimits {
            max_lexer_states: MAX_LEXER_STATES,
            max_grammar_size: 50_000,
            // Errors would otherwise quote the reply.
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Self(factory)
    }

    /// With a token for each byte, to check a constraint before there is a model.
    pub fn of_bytes() -> Self {
        Self::new(&(0..=u8::MAX).map(|byte| Some([byte].into())).collect())
    }

    pub fn compile(&self, constraint: Constraint) -> Result<Grammar, Rejection> {
        thread::scope(|scope| {
            let compiling =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || self.build(constraint));
            compiling.map_err(|_| Rejection::Busy)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn build(&self, Constraint { field, form }: Constraint) -> Result<Grammar, Rejection> {
        let refuse = |problem: String| Rejection::Invalid { field: field.into(), problem };
        let unsupported = |error: &dyn fmt::Display| refuse(format!("cannot be enforced: {}", summary(error)));
        let source = match form {
            Form::Json(None) => json!({ "type": "object" }).to_string(),
            Form::Json(Some(Value::String(text))) => text.clone(),
            Form::Json(Some(schema)) => schema.to_string(),
            Form::Regex(pattern) => pattern.into(),
            Form::Choice([]) => return Err(refuse("is empty".into())),
            Form::Choice(choices) => Vec::from_iter(choices.iter().map(|choice| regex::escape(choice))).join("|"),
        };
        if source.len() > MAX_SOURCE_BYTES {
            return Err(refuse(format!("has {} bytes, and the limit is {MAX_SOURCE_BYTES}", source.len())));
        }
        let (pattern_bytes, grammar) = match form {
            Form::Json(_) => {
                let schema =
                    serde_json::from_str(&source).map_err(|error| refuse(format!("is no JSON schema: {error}")))?;
                let schema = on_one_line(schema);
                (bytes_of_patterns(&schema), TopLevelGrammar::from_json_schema(schema))
            }
            Form::Regex(_) => (source.len(), TopLevelGrammar::from_regex(&source)),
            Form::Choice(_) => (0, TopLevelGrammar::from_regex(&source)),
        };
        if pattern_bytes > MAX_PATTERN_BYTES {
            return Err(refuse(format!("has {pattern_bytes} bytes of patterns, and the limit is {MAX_PATTERN_BYTES}")));
        }
        let mut matcher = Matcher::new(Ok(self.0.create_parser(grammar).map_err(|error| unsupported(&error))?));
        // The first mask shows most of what is too complex.
        matcher.compute_mask().map_err(|error| unsupported(&error))?;
        Ok(Grammar { matcher, field, source_bytes: source.len() })
    }
}

fn bytes_of_patterns(schema: &Value) -> usize {
    let of_field = |(key, value): (&String, &Value)| match (key.as_str(), value) {
        ("pattern", Value::String(pattern)) => pattern.len(),
        ("patternProperties", Value::Object(by)) => {
            by.keys().map(String::len).sum::<usize>() + bytes_of_patterns(value)
        }
        _ => bytes_of_patterns(value),
    };
    match schema {
        Value::Object(fields) => fields.iter().map(of_field).sum(),
        Value::Array(items) => items.iter().map(bytes_of_patterns).sum(),
        _ => 0,
    }
}

/// With free whitespace, a model may write nothing else. A newline is also the usual stop word.
fn on_one_line(mut schema: serde_json::Map<String, Value>) -> Value {
    let options = json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " });
    schema.insert("x-guidance".into(), options);
    schema.into()
}

/// llguidance's messages can run to many lines.
pub(crate) fn summary(error: &dyn fmt::Display) -> String {
    let message = format!("{error:#}");
    let words = Vec::from_iter(message.split_whitespace()).join(" ");
    words[..words.floor_char_boundary(300)].into()
}
