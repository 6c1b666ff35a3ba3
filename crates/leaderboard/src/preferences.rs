//! The texts of battles, joined with their votes.

use serde::{Deserialize, Serialize};

/// A line that `--battle-log-text` writes. Its lists are in the order of the replies.
#[derive(Deserialize)]
pub(crate) struct BattleText {
    pub battle_id: String,
    model_inputs: [String; 2],
    replies: [String; 2],
    spells_special_token: bool,
}

/// As TRL's trainers take it.
#[derive(Serialize)]
pub struct Pair {
    /// What the winning model read.
    prompt: String,
    chosen: String,
    rejected: String,
}

/// The pairs of a log, and how many of its battles give none.
#[derive(Default)]
pub struct Preferences {
    pub pairs: Vec<Pair>,
    /// A tie, no vote, equal replies or a blank one.
    pub undecided: usize,
    /// Votes from a server that kept none.
    pub without_text: usize,
    /// A trainer would take such text for the token itself.
    pub with_special_tokens: usize,
}

impl Preferences {
    /// `winner` is the better reply's place.
    pub(crate) fn add(&mut self, text: BattleText, winner: Option<usize>) {
        let BattleText { model_inputs, replies, .. } = &text;
        let has_two_replies = replies[0] != replies[1] && !replies.contains(&String::new());
        match winner.filter(|&place| place < 2 && has_two_replies) {
            None => self.undecided += 1,
            Some(_) if text.spells_special_token => self.with_special_tokens += 1,
            Some(winner) => {
                let prompt = model_inputs[winner].clone();
                // A reply has lost the space that the model wrote after the bot's name.
                let space = if prompt.ends_with(':') { " " } else { "" };
                let [chosen, rejected] = [winner, 1 - winner].map(|place| format!("{space}{}", replies[place]));
                self.pairs.push(Pair { prompt, chosen, rejected });
            }
        }
    }
}
