//! Finds where a reply that was cut short last ended a sentence.

const ENDINGS: &str = ".!?…。！？";
/// Chinese and Japanese put no space after a sentence.
const UNSPACED_ENDINGS: &str = "。！？";
/// Each opening mark, with its closing one. Asterisks enclose an action in role-play.
const PAIRS: [(char, char); 8] =
    [('"', '"'), ('*', '*'), ('“', '”'), ('«', '»'), ('(', ')'), ('[', ']'), ('「', '」'), ('『', '』')];
/// These also serve as apostrophes or within words, so they only count straight after an ending.
const UNPAIRED_CLOSINGS: &str = "'’_";
const ABBREVIATIONS: [&str; 10] = ["Mr", "Mrs", "Ms", "Dr", "St", "Prof", "Capt", "vs", "e.g", "i.e"];

/// A place where a sentence ends, and the marks that would close what is still open there, innermost last.
struct Boundary {
    end: usize,
    open: Vec<char>,
}

/// The text up to its last whole sentence, or `None` if it has none.
///
/// A cut within a quotation or an action would leave that open. So it goes back to before that, unless over half of the
/// text would be lost. Then it adds the closing marks.
pub(crate) fn whole_sentences(text: &str) -> Option<String> {
    let boundaries = boundaries(text);
    let last = boundaries.last()?;
    let closed = boundaries.iter().rfind(|boundary| boundary.open.is_empty() && 2 * boundary.end >= last.end);
    let Boundary { end, open } = closed.unwrap_or(last);
    Some(text[..*end].chars().chain(open.iter().rev().copied()).collect())
}

fn boundaries(text: &str) -> Vec<Boundary> {
    let mut boundaries = Vec::new();
    let mut open = Vec::new();
    let mut has_words = false;
    // The mark that has ended a sentence, if only closing marks have followed.
    let mut ending = None;
    for (at, letter) in text.char_indices() {
        let (before, after) = (&text[..at], &text[at + letter.len_utf8()..]);
        let closes = open.last() == Some(&letter)
            && !before.ends_with(char::is_whitespace)
            && !opens_again(before, letter, &open);
        if closes {
            open.pop();
            ending = ending.or((letter == '*' && is_a_whole_action(before)).then_some(letter));
        } else if let Some(&(_, closing)) = PAIRS.iter().find(|&&(opening, _)| opening == letter) {
            // A mark before a space opens nothing: it is a bullet, or closes what the prompt opened.
            if !after.starts_with(char::is_whitespace) && (!after.is_empty() || before.ends_with(char::is_whitespace)) {
                open.push(closing);
                ending = None;
            }
        } else if ENDINGS.contains(letter) {
            ending = (letter != '.' || !ends_in_an_abbreviation(before)).then_some(letter);
        } else if !UNPAIRED_CLOSINGS.contains(letter) && !PAIRS.iter().any(|&(_, closing)| closing == letter) {
            ending = None;
        }
        has_words |= letter.is_alphabetic();
        let is_apart = after.chars().next().is_none_or(char::is_whitespace);
        if has_words
            && ending.is_some_and(|ending| is_apart || UNSPACED_ENDINGS.contains(ending))
            && !goes_on(after, letter)
        {
            boundaries.push(Boundary { end: at + letter.len_utf8(), open: open.clone() });
        }
    }
    boundaries
}

/// Whether an asterisk is the second of an opening `**`.
fn opens_again(before: &str, letter: char, open: &[char]) -> bool {
    let run = before.trim_end_matches('*');
    letter == '*'
        && run.len() < before.len()
        && open.ends_with(&['*'])
        && run.chars().next_back().is_none_or(char::is_whitespace)
}

/// Whether the text that an asterisk closes stands alone, and is not a stressed word within a sentence.
fn is_a_whole_action(before: &str) -> bool {
    let opening = before.trim_end_matches('*').rfind('*').unwrap_or(0);
    let earlier = before[..opening].trim_end_matches('*').trim_end_matches(' ');
    !earlier.ends_with(|letter: char| letter.is_alphanumeric() || letter == ',')
}

/// As in `"Run!" she said`.
fn goes_on(after: &str, last: char) -> bool {
    "\"”»".contains(last) && after.trim_start_matches(' ').starts_with(char::is_lowercase)
}

/// Or in a list's number.
fn ends_in_an_abbreviation(before: &str) -> bool {
    let line = before.rsplit('\n').next().unwrap_or_default().trim_start();
    let word = line.rsplit(|letter: char| !letter.is_alphabetic() && letter != '.').next().unwrap_or_default();
    ABBREVIATIONS.contains(&word) || (!line.is_empty() && line.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cut_reply_goes_back_to_its_last_whole_sentence() {
        for (cut, whole) in [
            ("He left. He was a master of", Some("He left.")),
            ("Whole already!", Some("Whole already!")),
            ("Really?! Well... I", Some("Really?! Well...")),
            (r#"She said, "Go home." Then she"#, Some(r#"She said, "Go home.""#)),
            ("“Go home.” Then", Some("“Go home.”")),
            ("He said 'no.' Then", Some("He said 'no.'")),
            (r#"It rains all day. "Run!" she"#, Some("It rains all day.")),
            (r#"It rains all day. ""#, Some("It rains all day.")),
            ("*smiles* Welcome to", Some("*smiles*")),
            ("Hello. *waves.* *sits do", Some("Hello. *waves.*")),
            ("Hello there. *", Some("Hello there.")),
            ("**Stop.** Or", Some("**Stop.**")),
            ("I know. It is *very* much", Some("I know.")),
            ("A long time passes by. *He nods. Then he", Some("A long time passes by.")),
            ("Hi. *She climbs the long stairs. Then she", Some("Hi. *She climbs the long stairs.*")),
            (r#"*She says "Look. There"#, Some(r#"*She says "Look."*"#)),
            (r#"done." And then"#, Some(r#"done.""#)),
            ("Yes. Ask Dr. Ash about 3.5", Some("Yes.")),
            ("Do this.\n1. Boil\n2.", Some("Do this.")),
            ("你好。我是", Some("你好。")),
            ("「你好。」我是", Some("「你好。」")),
            ("He was a master of", None),
            ("... and", None),
            ("", None),
        ] {
            assert_eq!(super::whole_sentences(cut).as_deref(), whole, "{cut}");
        }
    }
}
