//! Reads JSON as people and their tools write it, with errors that name the field.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_value::DeserializerError;

#[derive(Debug, thiserror::Error)]
#[error("{field} {problem}")]
pub struct Invalid {
    /// A path, such as `generation_params.top_k`.
    pub field: String,
    pub problem: String,
}

impl Invalid {
    pub(crate) fn new(field: &str, problem: impl ToString) -> Self {
        Self { field: field.into(), problem: problem.to_string() }
    }
}

/// The keys of a JSON schema or of the caller's own data, in which nulls and the order of properties have a meaning.
const VERBATIM_KEYS: [&str; 5] = ["schema", "json_schema", "json", "guided_json", "metadata"];

/// Pairs of keys that give one setting.
const TWINS: [[&str; 2]; 3] =
    [["top_n_sigma", "nsigma"], ["dry_penalty_last_n", "dry_range"], ["structured_outputs", "response_format"]];

/// The other key for the same setting, if there is one.
pub fn twin_of(key: &str) -> Option<&'static str> {
    TWINS.into_iter().find_map(|[one, other]| (key == one).then_some(other).or((key == other).then_some(one)))
}

/// Puts settings over others, under whichever key each has them.
pub(crate) fn overlay(settings: &mut Map<String, Value>, changes: Map<String, Value>) {
    settings.retain(|key, _| twin_of(key).is_none_or(|twin| !changes.contains_key(twin)));
    settings.extend(changes);
}

/// Drops the keys that are null, which means the default, sorts the others, and makes 64.0 the integer 64.
pub fn tidy(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.sort_keys();
            fields
                .iter_mut()
                .filter(|(key, _)| !VERBATIM_KEYS.contains(&key.as_str()))
                .for_each(|(_, value)| tidy(value));
        }
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < 1e15) {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}

pub fn parse<T: DeserializeOwned>(value: &Value) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        wrong_key::<T>(value)
            .unwrap_or_else(|| Invalid::new(&error.path().to_string(), format!("is not valid: {}", error.inner())))
    })
}

/// Names a key that is missing or unknown. serde_json's errors are only prose, so serde_value reads the value again.
fn wrong_key<T: DeserializeOwned>(value: &Value) -> Option<Invalid> {
    let error = serde_path_to_error::deserialize::<_, T>(serde_value::to_value(value).ok()?).err()?;
    let path = error.path().to_string();
    match error.inner() {
        DeserializerError::MissingField(name) => {
            Some(Invalid::new(format!("{path}.{name}").trim_start_matches('.'), "is required"))
        }
        DeserializerError::UnknownField(name, known) => {
            let advice = match near_miss(name, known.iter().copied()) {
                Some(meant) => format!("Did you mean {meant}?"),
                None => format!("The keys are {}", known.join(", ")),
            };
            Some(Invalid::new(&path, format!("is not a known key. {advice}")))
        }
        _ => None,
    }
}

/// The known name that `name` misspells, if any: by its case or separators, by a letter or two, or by a long one's ending.
pub fn near_miss<'k>(name: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    const LONG_NAME: usize = 10;
    const TELLING_START: usize = 14;
    const LONGEST_NAME_BYTES: usize = 64;
    let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let given = letters(Some(name).filter(|name| name.len() <= LONGEST_NAME_BYTES)?);
    let distance = |known: &'k str| {
        let meant = letters(known);
        let edits = strsim::damerau_levenshtein(&given, &meant);
        let shared_start = given.chars().zip(meant.chars()).take_while(|(one, other)| one == other).count();
        let most_edits = if meant.len() < LONG_NAME { 1 } else { 2 };
        (edits <= most_edits || shared_start >= TELLING_START).then_some((edits, known))
    };
    known.into_iter().filter_map(distance).min().map(|(_, known)| known)
}

/// `base` with some of its keys changed. `field` is where the changes came from.
pub fn overridden<T: Clone + Serialize + DeserializeOwned>(
    base: &T,
    changes: Map<String, Value>,
    field: &str,
) -> Result<T, Invalid> {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(base) else { unreachable!("settings are plain structs") };
    overlay(&mut fields, changes);
    parse(&fields.into()).map_err(|error| Invalid { field: format!("{field}.{}", error.field), ..error })
}
