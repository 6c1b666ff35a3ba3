//! transformers' `tojson`, which is Python's `json.dumps` with nothing escaped for HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::strings::failure;

const MAX_INDENT: usize = 16;

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
    sorts_keys: bool,
}

pub(super) fn dumps(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let indent: Option<usize> = options.get("indent")?;
    let sorts_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let separators: Vec<String> = match options.get::<Option<Value>>("separators")? {
        Some(pair) => pair.try_iter()?.map(|separator| separator.to_string()).collect(),
        None => vec![if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    options.assert_all_used()?;
    let [comma, colon] = <[String; 2]>::try_from(separators).map_err(|_| failure("separators must be a pair"))?;
    let text = Style { indent, comma, colon, sorts_keys }.write(value, 0);
    if !ensure_ascii {
        return Ok(text);
    }
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escaped).collect())
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> String {
        let inner = |item: &Value| self.write(item, depth + 1);
        let items = value.try_iter().into_iter().flatten();
        match value.kind() {
            ValueKind::Map => {
                let mut keys: Vec<_> = items.collect();
                if self.sorts_keys {
                    keys.sort();
                }
                let name =
                    |key: &Value| if key.as_str().is_some() { inner(key) } else { format!("\"{}\"", inner(key)) };
                let entry = |key: &Value| name(key) + &self.colon + &inner(&value.get_item(key).unwrap_or_default());
                format!("{{{}}}", self.joined(keys.iter().map(entry).collect(), depth))
            }
            ValueKind::Seq | ValueKind::Iterable => {
                format!("[{}]", self.joined(items.map(|item| inner(&item)).collect(), depth))
            }
            _ => serde_json::to_string(value).unwrap_or_default(),
        }
    }

    fn joined(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.filter(|_| !items.is_empty()) else { return items.join(&self.comma) };
        let line = |depth: usize| format!("\n{}", " ".repeat(indent.min(MAX_INDENT) * depth));
        line(depth + 1) + &items.join(&(self.comma.clone() + &line(depth + 1))) + &line(depth)
    }
}
