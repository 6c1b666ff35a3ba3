//! Streams the values of JSON Lines, or of one JSON array.

use std::fmt;
use std::io::BufRead;

use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde_json::Value;

/// Gives `keep` up to `most` values, and reads no further. An error starts with its place in the file.
pub(super) fn for_each(
    mut text: impl BufRead,
    most: usize,
    mut keep: impl FnMut(Value) -> Result<(), String>,
) -> Result<(), String> {
    let start = text.fill_buf().map_err(|error| format!("line 1: {error}"))?;
    if start.trim_ascii_start().starts_with(b"[") {
        let mut items = Items { keep, left: most };
        let mut json = serde_json::Deserializer::from_reader(text);
        let outcome = json.deserialize_seq(&mut items).and_then(|()| json.end());
        // The parser wants the rest of an array, even one that is not needed.
        return outcome.or_else(|error| if items.left == 0 { Ok(()) } else { Err(format!("in its array: {error}")) });
    }
    let mut left = most;
    let mut number = 0;
    for line in text.split(b'\n') {
        let line = line.map_err(|error| format!("line {}: {error}", number + 1))?;
        let line =
            str::from_utf8(&line).map_err(|_| format!("line {} is not UTF-8. Save the file as UTF-8", number + 1))?;
        // A byte order mark stays inside files that were joined.
        for line in line.trim_end_matches('\r').split('\r').map(|line| line.trim_start_matches('\u{feff}')) {
            number += 1;
            if line.trim().is_empty() {
                continue;
            }
            let not_json = |error: serde_json::Error| format!("column {} is not part of a JSON object", error.column());
            let object = serde_json::from_str(line).map_err(not_json);
            object.map(Value::Object).and_then(&mut keep).map_err(|problem| format!("line {number}: {problem}"))?;
            left -= 1;
            if left == 0 {
                return Ok(());
            }
        }
    }
    Ok(())
}

struct Items<F> {
    keep: F,
    left: usize,
}

impl<'de, F: FnMut(Value) -> Result<(), String>> Visitor<'de> for &mut Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of conversations")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for number in 1..=self.left {
            let Some(item) = items.next_element()? else { break };
            (self.keep)(item).map_err(|problem| A::Error::custom(format!("conversation {number}: {problem}")))?;
            self.left -= 1;
        }
        Ok(())
    }
}
