//! The methods of Python's `str` that minijinja-contrib lacks, or has with fewer arguments or other rules.

use std::sync::LazyLock;

use minijinja::value::{Kwargs, Rest, Tuple, ValueOrKwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use regex::Regex;

static DECIMAL: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\d+$"));
static IDENTIFIER: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[_\p{XID_Start}]\p{XID_Continue}*$"));
static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"[\p{C}\p{Z}--\x20]"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// `None` for a method that is not here.
pub(super) fn method(state: &State, text: &str, name: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match name {
        "strip" | "lstrip" | "rstrip" => strip(text, name, args)?.into(),
        "split" | "rsplit" => split(text, name == "rsplit", args)?,
        "splitlines" => lines(text, args)?,
        "partition" | "rpartition" => partition(text, name == "rpartition", args)?,
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => search(text, name, args)?,
        "ljust" | "rjust" | "center" | "zfill" => pad(state, text, name, args)?.into(),
        "expandtabs" => expand_tabs(state, text, args)?.into(),
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "title" => title(text).into(),
        "istitle" => (text.contains(is_cased) && title(text) == text).into(),
        "swapcase" => text.chars().map(|letter| in_case(letter, letter.is_lowercase())).collect::<String>().into(),
        // Through the upper case, ß becomes ss. Letter by letter, a last sigma gets no form of its own.
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "isdecimal" => DECIMAL.is_match(text).into(),
        "isidentifier" => IDENTIFIER.is_match(text).into(),
        "isprintable" => (!UNPRINTABLE.is_match(text)).into(),
        _ => return Ok(None),
    }))
}

/// Python counts the four ASCII separators too.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

fn in_case(letter: char, upper: bool) -> String {
    if upper { letter.to_uppercase().collect() } else { letter.to_lowercase().collect() }
}

/// A word starts after anything that has no case, an apostrophe included.
fn title(text: &str) -> String {
    let before = [' '].into_iter().chain(text.chars());
    text.chars().zip(before).map(|(letter, before)| in_case(letter, !is_cased(before))).collect()
}

fn strip<'t>(text: &'t str, name: &str, args: &[Value]) -> Result<&'t str, Error> {
    let (characters,): (Option<&str>,) = from_args(args)?;
    let goes = |character: char| characters.map_or(is_space(character), |listed| listed.contains(character));
    Ok(match name {
        "lstrip" => text.trim_start_matches(goes),
        "rstrip" => text.trim_end_matches(goes),
        _ => text.trim_matches(goes),
    })
}

fn split(text: &str, from_end: bool, args: &[Value]) -> Result<Value, Error> {
    let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = separator.or(named.get("sep")?);
    let most = most.or(named.get("maxsplit")?);
    named.assert_all_used()?;
    let cuts = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(text.len());
    let mut parts: Vec<_> = match separator {
        Some("") => return Err(failure("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(cuts + 1, separator).collect(),
        Some(separator) => text.splitn(cuts + 1, separator).collect(),
        None => words(text, from_end, cuts),
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// In the order in which they are cut off. What is left after `cuts` keeps the space at its far end.
fn words(mut rest: &str, from_end: bool, cuts: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        let cut = match from_end {
            true => rest.rsplit_once(is_space).map(|(others, word)| (word, others)),
            false => rest.split_once(is_space),
        };
        let Some((word, others)) = cut.filter(|_| words.len() < cuts) else { break };
        words.push(word);
        rest = others;
    }
    if !rest.is_empty() {
        words.push(rest);
    }
    words
}

fn lines(mut rest: &str, args: &[Value]) -> Result<Value, Error> {
    let (keeps_ends, named): (Option<bool>, Kwargs) = from_args(args)?;
    let keeps_ends = keeps_ends.or(named.get("keepends")?).unwrap_or(false);
    let is_break = |character| matches!(character, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let end = rest.find(is_break).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") { end + 2 } else { rest.ceil_char_boundary(end + 1) };
        lines.push(Value::from(&rest[..if keeps_ends { next } else { end }]));
        rest = &rest[next..];
    }
    Ok(lines.into())
}

/// Jinja's filter, which breaks lines as `splitlines` does and keeps a last newline. `width` may be the margin itself.
pub(super) fn indent(state: &mut State, value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (width, first, blank, named): (Option<Value>, Option<bool>, Option<bool>, Kwargs) = from_args(&args)?;
    let width = width.or(named.get("width")?).unwrap_or(Value::from(4));
    let indents_first = first.or(named.get("first")?).unwrap_or(false);
    let indents_blank = blank.or(named.get("blank")?).unwrap_or(false);
    named.assert_all_used()?;
    let margin = match width.as_str() {
        Some(margin) => margin.to_owned(),
        None => repeated(state, ' ', width.as_usize().unwrap_or(0))?,
    };
    let mut indented = Vec::new();
    for line in lines(&format!("{value}\n"), &[])?.try_iter()? {
        let line = line.to_string();
        let has_margin = if indented.is_empty() { indents_first } else { indents_blank || !line.is_empty() };
        state.consume_fuel(margin.len() as u64)?;
        indented.push(if has_margin { margin.clone() + &line } else { line });
    }
    Ok(indented.join("\n"))
}

fn partition(text: &str, from_end: bool, args: &[Value]) -> Result<Value, Error> {
    let (separator,): (&str,) = from_args(args)?;
    let cut = if from_end { text.rsplit_once(separator) } else { text.split_once(separator) };
    let parts = match cut {
        _ if separator.is_empty() => return Err(failure("the separator is empty")),
        Some((before, after)) => [before, separator, after],
        None if from_end => ["", "", text],
        None => [text, "", ""],
    };
    Ok(Tuple::from(parts.map(Value::from)).into())
}

/// The methods that take a start and an end, which count characters as a slice's do.
fn search(text: &str, name: &str, args: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
    let offset = |index: i64| match usize::try_from(index) {
        Ok(index) => text.char_indices().nth(index).map_or(text.len(), |(at, _)| at),
        Err(_) => text.char_indices().nth_back(!index as usize).map_or(0, |(at, _)| at),
    };
    let start = start.map_or(0, offset);
    let part = text.get(start..end.map_or(text.len(), offset)).unwrap_or_default();
    let not_text = || failure("only a string can be searched for");

    if name.ends_with("with") {
        let choices = if wanted.as_str().is_some() { vec![wanted.clone()] } else { wanted.try_iter()?.collect() };
        let choices: Vec<_> = choices.iter().map(Value::as_str).collect::<Option<_>>().ok_or_else(not_text)?;
        let fits = |choice: &str| if name == "startswith" { part.starts_with(choice) } else { part.ends_with(choice) };
        return Ok(choices.into_iter().any(fits).into());
    }
    let wanted = wanted.as_str().ok_or_else(not_text)?;
    if name == "count" {
        return Ok(part.matches(wanted).count().into());
    }
    let found = if name.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) };
    match found {
        Some(at) => Ok(text[..start + at].chars().count().into()),
        None if name.ends_with("find") => Ok(Value::from(-1)),
        None => Err(failure("the substring is not found")),
    }
}

fn pad(state: &State, text: &str, name: &str, args: &[Value]) -> Result<String, Error> {
    let (width, fill): (i64, Option<char>) = from_args(args)?;
    let width = usize::try_from(width).unwrap_or(0);
    let missing = width.saturating_sub(text.chars().count());
    if name == "zfill" {
        let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
        return Ok([sign, &repeated(state, '0', missing)?, digits].concat());
    }
    let left = match name {
        "ljust" => 0,
        "rjust" => missing,
        // The odd one goes to the left only in an odd width.
        _ => (missing + width % 2) / 2,
    };
    let fill = fill.unwrap_or(' ');
    Ok(repeated(state, fill, left)? + text + &repeated(state, fill, missing - left)?)
}

fn expand_tabs(state: &State, text: &str, args: &[Value]) -> Result<String, Error> {
    let (size,): (Option<usize>,) = from_args(args)?;
    let size = size.unwrap_or(8);
    let mut expanded = String::new();
    let mut column = 0_usize;
    for character in text.chars() {
        if character == '\t' {
            let spaces = column.checked_rem(size).map_or(0, |past| size - past);
            expanded += &repeated(state, ' ', spaces)?;
            column += spaces;
        } else {
            expanded.push(character);
            column = if matches!(character, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    Ok(expanded)
}

/// Costs a step for each, since a template chooses the count.
fn repeated(state: &State, fill: char, count: usize) -> Result<String, Error> {
    state.consume_fuel(count as u64)?;
    Ok(fill.to_string().repeat(count))
}

pub(super) fn failure(message: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
