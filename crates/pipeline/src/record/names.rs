//! A record's part in the names that `mkml promote` gives.

use mkml_store::{Promotion, Shares};

use super::Record;

impl Record {
    /// The id under which the names of its servers are kept.
    pub(crate) fn names_home(&self) -> &str {
        self.base_id().unwrap_or(self.home())
    }

    /// The names that point at it, each with its share.
    pub(crate) fn shares(&self) -> impl Iterator<Item = (&String, f64)> {
        self.promotions.current().filter_map(|(name, shares)| Some((name, *shares.get(self.home())?)))
    }

    /// All of a base's names, or those that have ever pointed at a fine-tune.
    pub(super) fn histories(&self) -> impl Iterator<Item = (&String, &Vec<Promotion>)> {
        let has_it = |promotion: &Promotion| promotion.shares.contains_key(&self.submission_id);
        self.promotions.names.iter().filter(move |(_, history)| !self.is_fine_tune() || history.iter().any(has_it))
    }
}

/// Nothing for the whole.
pub(crate) fn percent(share: f64) -> String {
    if share < 1.0 { format!(" ({}%)", (1e4 * share).round() / 100.0) } else { String::new() }
}

pub(crate) fn describe_shares(shares: Option<&Shares>) -> String {
    let each = Vec::from_iter(shares.into_iter().flatten().map(|(id, &share)| format!("{id}{}", percent(share))));
    if each.is_empty() { "nothing".into() } else { each.join(", ") }
}
