//! Where Jinja in Python, which templates are written for, has more than minijinja or differs from it.

mod json;
mod percent;
mod strings;

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, State, Value};

pub(crate) use self::percent::with_percent_as_filter;
use self::strings::failure;

pub(crate) fn imitate(environment: &mut Environment) {
    environment.set_unknown_method_callback(method);
    environment.add_filter(percent::FILTER, percent::format);
    environment.add_filter("tojson", json::dumps);
    environment.add_filter("indent", strings::indent);
    environment.add_filter("trim", |state: &mut State, value: &Value, characters: Option<Value>| {
        method(state, &value.to_string().into(), "strip", characters.as_slice())
    });
    environment.add_filter("center", |state: &mut State, value: &Value, width: Option<i64>| {
        method(state, &value.to_string().into(), "center", &[width.unwrap_or(80).into()])
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // Whatever has a length and takes an index. minijinja's slices are lazy, and Python's are lists.
    environment.add_test("sequence", |value: &Value| !value.is_none() && value.try_iter().is_ok());
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    if let Some(text) = value.as_str()
        && let Some(result) = strings::method(state, text, name, args)?
    {
        return Ok(result);
    }
    if name == "index" && matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
        let (wanted,): (&Value,) = from_args(args)?;
        let index = value.try_iter()?.position(|item| item == *wanted);
        return index.map(Value::from).ok_or_else(|| failure("the item is not in the list"));
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args)
}
