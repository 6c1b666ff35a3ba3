//! What a reply must look like, in the words of OpenAI's and vLLM's requests.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::rejection::{Rejection, require};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseFormat {
    Text,
    JsonObject {
        /// As in llama.cpp.
        #[serde(skip_serializing_if = "Option::is_none")]
        schema: Option<Value>,
    },
    JsonSchema {
        json_schema: NamedSchema,
    },
}

/// Its `name` and `strict` change nothing, since every schema is strict.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NamedSchema {
    schema: Value,
}

/// It has one key.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StructuredOutputs {
    /// A JSON schema, or its text.
    #[serde(skip_serializing_if = "Option::is_none")]
    json: Option<Value>,
    /// It must match the whole reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    regex: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    choice: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    json_object: Option<bool>,
}

#[derive(Clone, Copy)]
pub struct Constraint<'a> {
    /// The key that asked for it.
    pub(crate) field: &'static str,
    pub(crate) form: Form<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    /// Any object, without a schema.
    Json(Option<&'a Value>),
    Regex(&'a str),
    Choice(&'a [String]),
}

impl<'a> Constraint<'a> {
    pub(crate) fn of(
        format: Option<&'a ResponseFormat>,
        outputs: Option<&'a StructuredOutputs>,
    ) -> Result<Option<Self>, Rejection> {
        let by_format = match format {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject { schema }) => Some(Form::Json(schema.as_ref())),
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(Form::Json(Some(&json_schema.schema))),
        };
        let by_outputs = outputs.into_iter().flat_map(|StructuredOutputs { json, regex, choice, json_object }| {
            [
                ("structured_outputs.json", json.as_ref().map(|schema| Form::Json(Some(schema)))),
                ("structured_outputs.regex", regex.as_deref().map(Form::Regex)),
                ("structured_outputs.choice", choice.as_deref().map(Form::Choice)),
                ("structured_outputs.json_object", (*json_object == Some(true)).then_some(Form::Json(None))),
            ]
        });
        let all = [("response_format", by_format)].into_iter().chain(by_outputs);
        let mut given = all.filter_map(|(field, form)| Some(Self { field, form: form? }));
        let Some(first) = given.next() else { return Ok(None) };
        given.try_for_each(|second| {
            require(false, second.field, || format!("cannot be given beside {}", first.field))
        })?;
        Ok(Some(first))
    }
}
