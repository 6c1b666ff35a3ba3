//! Battles from JSON Lines, or from CSV as any spreadsheet saves it.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::str::FromStr;
use std::sync::LazyLock;

use csv::{ReaderBuilder, StringRecord};
use regex::{Captures, Regex};
use serde::Deserialize;
use serde_json::Value;

use crate::battles::Outcome;
use crate::preferences::BattleText;
use crate::{Battles, Error, Preferences};

const COLUMNS: [&str; 2] = ["winner", "loser"];
/// A title and notes may come before the header.
const HEADER_SEARCH_ROWS: usize = 50;

impl FromStr for Battles {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut reader = Reader::default();
        match reader.read(text)?.pop() {
            Some(damage) => Err(damage),
            None => Ok(reader.battles),
        }
    }
}

/// Gathers the battles of several logs. Of those with the same `battle_id`, the one with the earliest `time` counts,
/// or else the first.
#[derive(Default)]
pub struct Reader {
    battles: Battles,
    counted: HashMap<String, Vote>,
    repeats: u64,
    /// Absent unless they are wanted.
    texts: Option<Vec<BattleText>>,
}

struct Vote {
    /// The winner's and the loser's.
    ids: [Box<str>; 2],
    outcome: Outcome,
    /// Of the winner's reply.
    place: Option<usize>,
    time: Option<f64>,
}

impl Vote {
    fn of_json(line: &Value) -> Result<Self, String> {
        let id =
            |key| line.get(key).map(|id| text_of(id).trim().into()).ok_or_else(|| format!("missing field `{key}`"));
        let rewards = line["winner_reward"].as_f64().zip(line["loser_reward"].as_f64());
        let reward_agrees = rewards.filter(|(winner, loser)| winner != loser).map(|(winner, loser)| winner > loser);
        Ok(Self {
            ids: [id("winner")?, id("loser")?],
            outcome: if is_true(&text_of(&line["tie"])) { Outcome::Tie } else { Outcome::Win { reward_agrees } },
            place: line["winner_place"].as_u64().map(|place| place as usize),
            time: line["time"].as_f64(),
        })
    }

    fn ids(&self) -> [&str; 2] {
        self.ids.each_ref().map(|id| &**id)
    }
}

impl Reader {
    /// One that also keeps the battles' texts, for [`preferences`](Self::preferences).
    pub fn with_texts() -> Self {
        Self { texts: Some(Vec::new()), ..Self::default() }
    }

    /// `None` if no battle's text was read.
    pub fn preferences(self) -> Option<Preferences> {
        let mut preferences = Preferences::default();
        let mut seen = HashSet::new();
        for text in self.texts.filter(|texts| !texts.is_empty())? {
            if seen.insert(text.battle_id.clone()) {
                let winner = self.counted.get(&text.battle_id).and_then(|vote| vote.place);
                preferences.add(text, winner);
            }
        }
        preferences.without_text = self.counted.keys().filter(|&id| !seen.contains(id)).count();
        Some(preferences)
    }

    /// A line that is not JSON, or a last row that is cut short, is left out. Returns what is wrong with those.
    pub fn read(&mut self, text: &str) -> Result<Vec<Error>, Error> {
        let mut lines = text.split(['\n', '\0']).map(str::trim_start).filter(|line| !line.is_empty());
        // The first line may be the damaged one.
        if lines.next().is_none_or(|line| line.starts_with('{'))
            || lines.next().is_some_and(|line| line.starts_with("{\""))
        {
            return self.read_json_lines(&without_nan(text));
        }
        b",;\t|".iter().find_map(|&delimiter| self.read_csv(text, delimiter)).unwrap_or(Err(Error::NoHeader))
    }

    pub fn battles(&self) -> &Battles {
        &self.battles
    }

    /// How many were left out for their `battle_id`.
    pub fn repeats(&self) -> u64 {
        self.repeats
    }

    fn read_json_lines(&mut self, text: &str) -> Result<Vec<Error>, Error> {
        let mut damage = Vec::new();
        let mut rest = text;
        let mut line = 1;
        loop {
            // A power cut can leave zeros in a file.
            let start = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\0');
            line += rest[..rest.len() - start.len()].matches('\n').count() as u64;
            let mut stream = serde_json::Deserializer::from_str(start).into_iter::<Value>();
            let length = match stream.next() {
                None => return Ok(damage),
                Some(Ok(object @ Value::Object(_))) => {
                    self.add_object(object, line)?;
                    stream.byte_offset()
                }
                Some(_) => {
                    damage.push(Error::Line { line, problem: "it is no JSON object".into() });
                    start.find(['\n', '\0']).unwrap_or(start.len())
                }
            };
            line += start[..length].matches('\n').count() as u64;
            rest = &start[length..];
        }
    }

    fn add_object(&mut self, object: Value, line: u64) -> Result<(), Error> {
        let refuse = |problem| Error::Line { line, problem };
        if object.get("replies").is_none() || object.get("winner").is_some() {
            return self.add(Vote::of_json(&object).map_err(refuse)?, &text_of(&object["battle_id"]), || line);
        }
        if let Some(texts) = &mut self.texts {
            texts.push(BattleText::deserialize(object).map_err(|cause| refuse(cause.to_string()))?);
        }
        Ok(())
    }

    /// `None` if no header shows with this delimiter.
    fn read_csv(&mut self, text: &str, delimiter: u8) -> Option<Result<Vec<Error>, Error>> {
        let mut reader =
            ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let columns = reader.records().take(HEADER_SEARCH_ROWS).find_map(|row| Columns::of(&row.ok()?))?;
        let mut row = StringRecord::new();
        // Reading text from memory cannot fail.
        while reader.read_record(&mut row).unwrap_or(false) {
            let ids = columns.ids.map(|column| cell(&row, column));
            // A header comes again where files were joined.
            if ids == ["", ""] || ids.iter().zip(COLUMNS).all(|(id, name)| id.eq_ignore_ascii_case(name)) {
                continue;
            }
            let rest = text[row.position().map_or(0, |at| at.byte() as usize)..].trim_start_matches(['\r', '\n']);
            let before = &text[..text.len() - rest.len()];
            let line = || 1 + before.matches('\n').count().max(before.matches('\r').count()) as u64;
            let [battle_id, time, tie] = columns.optional.map(|at| at.map_or("", |at| cell(&row, at)));
            let outcome = if is_true(tie) { Outcome::Tie } else { Outcome::Win { reward_agrees: None } };
            let vote = Vote { ids: ids.map(Into::into), outcome, place: None, time: time.parse().ok() };
            if let Err(error) = self.add(vote, battle_id, line) {
                return Some(if is_unfinished(rest) { Ok(vec![error]) } else { Err(error) });
            }
        }
        Some(Ok(Vec::new()))
    }

    fn add(&mut self, vote: Vote, battle_id: &str, line: impl FnOnce() -> u64) -> Result<(), Error> {
        let ids = vote.ids();
        if let Some((_, column)) = ids.iter().zip(COLUMNS).find(|(id, _)| id.is_empty() || id.contains(['\r', '\n'])) {
            return Err(Error::Line { line: line(), problem: format!("{column} must be a submission id") });
        }
        if let Some(counted) = self.counted.get(battle_id) {
            self.repeats += 1;
            if vote.time.zip(counted.time).is_none_or(|(ours, theirs)| ours >= theirs) {
                return Ok(());
            }
            self.battles.remove(counted.ids(), counted.outcome);
        }
        self.battles.add(ids, vote.outcome, 1);
        if !battle_id.is_empty() {
            self.counted.insert(battle_id.into(), vote);
        }
        Ok(())
    }
}

/// Whether the rest of a log is one line, which its writer has yet to end.
fn is_unfinished(rest: &str) -> bool {
    !rest.trim_start().contains(['\r', '\n'])
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become null.
fn without_nan(text: &str) -> Cow<'_, str> {
    static STRING_OR_NAN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\\n\x00]|\\[^\n\x00])*"|NaN|-?Infinity"#).expect("it is tested"));
    if !text.contains("NaN") && !text.contains("Infinity") {
        return text.into();
    }
    STRING_OR_NAN
        .replace_all(text, |found: &Captures| if found[0].starts_with('"') { &found[0] } else { "null" }.to_owned())
}

fn is_true(text: &str) -> bool {
    ["true", "yes", "1"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Empty unless it is a string, a number or true.
fn text_of(id: &Value) -> String {
    match id {
        Value::String(id) => id.clone(),
        Value::Bool(true) => id.to_string(),
        Value::Number(id) => id.to_string().trim_end_matches(".0").into(),
        _ => String::new(),
    }
}

struct Columns {
    /// The winner's and the loser's.
    ids: [usize; 2],
    /// `battle_id`, `time` and `tie`.
    optional: [Option<usize>; 3],
}

impl Columns {
    fn of(header: &StringRecord) -> Option<Self> {
        let find = |name: &str| (0..header.len()).find(|&column| cell(header, column).eq_ignore_ascii_case(name));
        Some(Self { ids: [find(COLUMNS[0])?, find(COLUMNS[1])?], optional: ["battle_id", "time", "tie"].map(find) })
    }
}

/// Without its padding, or what a spreadsheet puts around a value to keep it text.
fn cell(row: &StringRecord, column: usize) -> &str {
    let text =
        row.get(column).unwrap_or("").trim_matches(|c: char| c.is_whitespace() || "\u{feff}\u{200b}\u{1a}".contains(c));
    let quoted = text.strip_prefix('=').unwrap_or(text).strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    quoted.or(text.strip_prefix('\'')).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_as_spreadsheets_save_them_read_as_the_clean_one() {
        let clean: Battles = "winner,loser\na,b\nb,c\n".parse().unwrap();
        assert_eq!((clean.names.len(), clean.wins().len()), (3, 2));
        for text in [
            "{\"winner\": \"a\", \"loser\": \"b\", \"at\": 1}\r\n\r\n{\"loser\": \"c\", \"winner\": \"b\"}",
            "sep=;\r\nBattles, March;;\r\n;;\r\n Loser ;note;WINNER\r\nb;\"x;\ny\";a\r\n;;\r\nc\u{a0};;'b\r\n",
            "winner\tloser\ra\tb\r\rwinner\tloser\r\"=\"\"b\"\"\"\tc",
            "winner, loser\n\"a\", \"b\"\nb, c,,\n",
        ] {
            assert_eq!(text.parse::<Battles>().unwrap(), clean, "{text:?}");
        }
    }

    #[test]
    fn a_log_that_is_cut_anywhere_gives_its_whole_lines() {
        let line =
            |id| format!("{{\"battle_id\": {id}, \"winner\": \"NaN\", \"loser\": \"b\", \"x\": [NaN, -Infinity]}}");
        let log = format!("{}\n{}", line(1), line(2));
        for end in line(1).len() + 2..log.len() {
            let mut reader = Reader::default();
            assert!(reader.read(&log[..end]).unwrap()[0].to_string().starts_with("line 2"));
            assert!(reader.read(&log).unwrap().is_empty() && reader.repeats() == 1);
            assert_eq!(reader.battles, "winner,loser\nNaN,b\nNaN,b".parse().unwrap());
            for rest in ["\n", "\0\0\0"] {
                let mut reader = Reader::default();
                assert_eq!(reader.read(&format!("{}{rest}{}", &log[..end], line(3))).unwrap().len(), 1);
                assert_eq!(Vec::from_iter(reader.battles.wins()), [([0, 1], 2.0)]);
            }
        }
        let mut reader = Reader::default();
        assert!(reader.read("battle_id,winner,loser\n7,a,b\n7,b,a\n,a,b\n,a,b\n8,a").unwrap().len() == 1);
        assert_eq!(Vec::from_iter(reader.battles.wins()), [([0, 1], 3.0)]);
    }

    #[test]
    fn the_earliest_vote_counts_whichever_log_is_read_first() {
        let logs =
            [r#"{"battle_id": "x", "winner": "a", "loser": "b", "time": 2}"#, "winner,loser,battle_id,time\nb,a,x,1.5"];
        for order in [[0, 1], [1, 0]] {
            let mut reader = Reader::default();
            order.iter().for_each(|&log| assert!(reader.read(logs[log]).unwrap().is_empty()));
            let winners =
                Vec::from_iter(reader.battles.wins().keys().map(|&[winner, _]| &reader.battles.names[winner]));
            assert_eq!(winners, ["b"]);
        }
    }

    #[test]
    fn a_bad_row_is_named_by_its_line() {
        for (text, expected) in [
            ("winner,loser\r\na,b\r\n\r\nc,\r\n", "line 4: loser must be a submission id"),
            ("{\"winner\": \"a\", \"loser\": \"b\"}\n{\"winner\": null, \"loser\": \"b\"}", "line 2: winner must be"),
            ("{\"winner\": \"a\", \"loser\": \"b\"}\n\n{\"winner\": \"a\"}", "line 3: missing field `loser`"),
            ("first,second\na,b\n", "it has no winner and loser columns"),
        ] {
            let message = text.parse::<Battles>().unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
