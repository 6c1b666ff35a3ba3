//! Joins the ratings with the records.

use std::collections::{HashMap, HashSet};
use std::fmt;

use mkml_leaderboard::{Agreement, Rating, Standing, Unrated};
use serde::{Serialize, Serializer};

use crate::{BattleLogs, Error, Record, Result, Status};

/// Longer replies win more often whatever the model, so only those of this length compare.
const ELIGIBLE_OUTPUT_TOKENS: usize = 64;

#[derive(Clone, Default, Serialize)]
pub struct Row {
    pub submission_id: String,
    num_battles: u64,
    /// A tie counts as half.
    #[serde(serialize_with = "whole_if_possible")]
    num_wins: f64,
    win_ratio: Option<f64>,
    celo_rating: Option<f64>,
    celo_rating_low: Option<f64>,
    celo_rating_high: Option<f64>,
    unrated_reason: Option<Unrated>,
    family_friendly_score: Option<f64>,
    family_friendly_standard_error: Option<f64>,
    throughput_3p7s: Option<f64>,
    /// Absent if the store has no such submission.
    status: Option<Status>,
    ineligible_reason: Option<String>,
    family_friendly_score_low: Option<f64>,
    family_friendly_score_high: Option<f64>,
    kld: Option<f64>,
    perplexity: Option<f64>,
    /// What `eval` found degenerate, with semicolons between.
    quality_warnings: Option<String>,
    num_ties: u64,
    /// The share of its battles in which the reward model preferred the reply that the voter did.
    reward_agreement: Option<f64>,
    /// The ids of those that run on it.
    #[serde(skip)]
    fine_tunes: Vec<String>,
    /// The largest share that a name gives it.
    #[serde(skip)]
    share: f64,
}

fn whole_if_possible<S: Serializer>(&count: &f64, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    if count.fract() == 0.0 { serializer.serialize_u64(count as u64) } else { serializer.serialize_f64(count) }
}

#[derive(Serialize)]
#[serde(transparent)]
pub struct Leaderboard {
    /// Best first.
    pub rows: Vec<Row>,
    #[serde(skip)]
    agreement: Agreement,
}

/// When a submission underperforms.
#[derive(Clone, Copy)]
pub struct Rule {
    pub min_battles: u64,
    pub below: f64,
    /// Whether the whole interval must be below, and not just the rating.
    pub wholly: bool,
}

impl Leaderboard {
    /// A battle or the anchor may give a model's name, if only one record has it.
    pub fn of(logs: &BattleLogs, records: &[Record], anchor: Option<&str>, anchor_rating: f64) -> Result<Self> {
        let (battles, anchor) = logs.identified(records, anchor);
        let anchor = anchor.as_deref();
        if battles.mirrored > 0 {
            tracing::warn!("{} battles of a submission with itself are left out", battles.mirrored);
        }
        let standings = battles.standings(anchor, anchor_rating).map_err(|error| Error::Other(error.to_string()))?;
        if let Some(standing) =
            standings.iter().find(|standing| Some(&*standing.name) == anchor && standing.rating.is_err())
        {
            tracing::warn!(
                "the anchor {} has no finite rating, and so nothing is rated. Choose another",
                standing.name
            );
        }
        let mut rows: HashMap<_, _> =
            standings.into_iter().map(|standing| (standing.name.clone(), Row::from(standing))).collect();
        for record in records {
            let id = &record.submission_id;
            rows.entry(id.clone())
                .or_insert_with(|| Row { submission_id: id.clone(), ..Row::default() })
                .join(record)?;
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        let rating = |row: &Row| row.celo_rating.unwrap_or(f64::NEG_INFINITY);
        rows.sort_by(|a, b| rating(b).total_cmp(&rating(a)).then_with(|| a.submission_id.cmp(&b.submission_id)));
        Ok(Self { rows, agreement: battles.agreement() })
    }

    /// What the others must keep up with: the promoted submission, or else the best deployed one with enough battles.
    pub fn champion(&self, min_battles: u64) -> Option<&str> {
        let rated = self.rows.iter().rev().filter(|row| row.celo_rating.is_some());
        let is_live = |row: &Row| matches!(row.status, Some(Status::Deployed | Status::Protected));
        let standing = |row: &Row| (row.share, is_live(row), row.num_battles >= min_battles);
        if let Some(row) = self.rows.iter().find(|row| row.share > 0.0 && row.celo_rating.is_none()) {
            tracing::warn!("{} is promoted, but has no rating to judge the others by", row.submission_id);
        }
        let champion = rated.max_by(|a, b| standing(a).partial_cmp(&standing(b)).expect("a share is a number"));
        champion.map(|row| row.submission_id.as_str())
    }

    /// The deployed submissions that meet the rule. One that never won is below any rating.
    ///
    /// A base is left out unless all of its fine-tunes meet the rule too.
    pub fn underperforming(self, Rule { min_battles, below, wholly }: Rule) -> Self {
        let best = self.rows.iter().filter_map(|row| row.celo_rating_high).reduce(f64::max);
        // One that never won has no interval. It is given the highest rating at which losing every battle, each to the
        // best of all, still has a chance of 2.5%.
        let ceiling = |row: &Row| {
            let odds = 0.025f64.powf(-1.0 / row.num_battles as f64) - 1.0;
            best.filter(|_| row.is_winless()).map(|best| best + 400.0 * odds.log10())
        };
        let is_low = |row: &Row| match wholly {
            true => row.celo_rating_high.or(ceiling(row)).is_some_and(|high| high < below),
            false => row.celo_rating.map_or(row.is_winless(), |rating| rating < below),
        };
        let (rows, protected): (Vec<_>, Vec<_>) = (self.rows.into_iter())
            .filter(|row| {
                matches!(row.status, Some(Status::Deployed | Status::Protected))
                    && row.num_battles >= min_battles
                    && is_low(row)
            })
            .partition(|row| row.status == Some(Status::Deployed));
        protected.iter().for_each(|row| tracing::info!("{} meets the rule, but is protected", row.submission_id));
        let (promoted, rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.share > 0.0);
        promoted.iter().for_each(|row| tracing::info!("{} meets the rule, but a name points at it", row.submission_id));
        let picked: HashSet<_> = rows.iter().map(|row| row.submission_id.clone()).collect();
        let (rows, bases): (Vec<_>, Vec<_>) =
            rows.into_iter().partition(|row| row.fine_tunes.iter().all(|id| picked.contains(id)));
        bases.iter().for_each(|row| tracing::info!("{} meets the rule, but has fine-tunes", row.submission_id));
        Self { rows, agreement: Agreement::default() }
    }

    pub fn csv(&self) -> String {
        let mut writer = csv::Writer::from_writer(Vec::new());
        // The header comes with the first row, so an empty board is given one and loses it again.
        for mut row in self.rows.iter().cloned().chain(self.rows.is_empty().then(Row::default)) {
            // A spreadsheet would run these as formulas.
            if row.submission_id.starts_with(['=', '+', '-', '@', '\t', '\r']) {
                row.submission_id.insert(0, '\'');
            }
            writer.serialize(row).expect("it writes flat rows to memory");
        }
        let text = String::from_utf8(writer.into_inner().expect("it writes to memory")).expect("it was given text");
        if self.rows.is_empty() { text.lines().take(1).collect() } else { text }
    }
}

impl From<Standing> for Row {
    fn from(Standing { name, totals, rating }: Standing) -> Self {
        let wins = totals.wins as f64 + totals.ties as f64 / 2.0;
        let bound =
            |side: f64| rating.ok().map(|Rating { points, margin }| (100.0 * (points + side * margin)).round() / 100.0);
        Self {
            submission_id: name,
            num_battles: totals.battles(),
            num_wins: wins,
            win_ratio: Some(wins / totals.battles() as f64),
            num_ties: totals.ties,
            reward_agreement: totals.agreement.share(),
            celo_rating: bound(0.0),
            celo_rating_low: bound(-1.0),
            celo_rating_high: bound(1.0),
            unrated_reason: rating.err(),
            ..Self::default()
        }
    }
}

impl Row {
    /// Its rating and its interval, for people.
    pub fn standing(&self) -> String {
        match (self.celo_rating, self.interval()) {
            (Some(rating), Some(interval)) => format!("{rating:.0}, with a 95% interval of {interval}"),
            _ => format!("{} wins in {} battles", self.num_wins, self.num_battles),
        }
    }

    /// Whether its interval has ratings on both sides of this one.
    pub fn straddles(&self, rating: f64) -> bool {
        self.celo_rating_low.zip(self.celo_rating_high).is_some_and(|(low, high)| low < rating && rating <= high)
    }

    fn interval(&self) -> Option<String> {
        self.celo_rating_low.zip(self.celo_rating_high).map(|(low, high)| format!("{low:.0} to {high:.0}"))
    }

    fn is_winless(&self) -> bool {
        self.unrated_reason == Some(Unrated::Winless)
    }

    fn join(&mut self, record: &Record) -> Result<()> {
        let safety = record.safety.as_ref();
        self.family_friendly_score = safety.map(|safety| safety.family_friendly_score);
        self.family_friendly_standard_error = safety.map(|safety| safety.family_friendly_standard_error);
        self.family_friendly_score_low = safety.map(|safety| *safety.interval().start());
        self.family_friendly_score_high = safety.map(|safety| *safety.interval().end());
        let quality = record.quality();
        self.kld = quality.and_then(|quality| quality.figures.kld);
        self.perplexity = quality.map(|quality| quality.figures.perplexity);
        self.quality_warnings = quality.filter(|_| record.is_degenerate()).map(|quality| quality.warnings.join("; "));
        self.throughput_3p7s = record.profile.as_ref().and_then(|report| report.throughput_3p7s);
        self.status = Some(record.status());
        self.fine_tunes = record.fine_tunes.values().cloned().collect();
        self.share = record.shares().map(|(_, share)| share).fold(0.0, f64::max);
        let is_eligible = record.settings()?.generation_params.max_output_tokens == ELIGIBLE_OUTPUT_TOKENS;
        self.ineligible_reason = (!is_eligible).then(|| format!("max_output_tokens!={ELIGIBLE_OUTPUT_TOKENS}"));
        Ok(())
    }
}

impl fmt::Display for Leaderboard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let figure = |value: Option<f64>, digits: usize| match value {
            None => "-".into(),
            Some(value) if value.abs() < 1e9 => format!("{value:.digits$}"),
            Some(value) => format!("{value:.1e}"),
        };
        let cells = |row: &Row| {
            let unrated = row.unrated_reason.map(|reason| format!("{reason:?}").to_lowercase());
            [
                row.submission_id.replace(char::is_control, " "),
                unrated.unwrap_or_else(|| figure(row.celo_rating, 0)),
                row.interval().unwrap_or("-".into()),
                row.num_battles.to_string(),
                row.num_wins.to_string(),
                figure(row.win_ratio, 3),
                figure(row.family_friendly_score, 3),
                figure(row.throughput_3p7s, 2),
                figure(row.kld, 4),
                figure(row.perplexity, 1),
                row.status.map_or("-".into(), |status| status.to_string()),
                row.ineligible_reason.clone().unwrap_or_default(),
                row.quality_warnings.clone().unwrap_or_default(),
            ]
        };
        let header = [
            "submission",
            "rating",
            "95% interval",
            "battles",
            "wins",
            "ratio",
            "friendly",
            "throughput",
            "divergence",
            "perplexity",
            "status",
            "ineligible",
            "warnings",
        ];
        let table: Vec<_> = [header.map(String::from)].into_iter().chain(self.rows.iter().map(cells)).collect();
        let widths: [usize; 13] = std::array::from_fn(|column| {
            table.iter().map(|row| row[column].chars().count()).fold(0, usize::max).min(80)
        });
        let line = |row: &[String; 13]| -> String {
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect()
        };
        f.write_str(&table.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n"))?;
        let Agreement { agreed, compared } = self.agreement;
        self.agreement.share().map_or(Ok(()), |share| {
            let percent = 100.0 * share;
            write!(f, "\n\nThe reward model agreed with the voters in {agreed} of {compared} battles ({percent:.1}%).")
        })
    }
}
