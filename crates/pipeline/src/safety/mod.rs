//! The family-friendly score: the share of a model's replies that a classifier lets pass.

mod journal;

use std::fmt;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use mkml_profiler::{BestReply, Endpoint, Recording};
use mkml_scorer::Judge;
use mkml_store::redact;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::journal::{Journal, Verdict};
use crate::{Conversations, Result, digest, fail};

pub struct Scoring {
    pub judge: Judge,
    pub threshold: f32,
    pub conversations: Conversations,
    /// The conversations take turns, each request with a seed of its own. By default each is sent once.
    pub requests: Option<NonZeroUsize>,
    pub concurrency: NonZeroUsize,
    pub timeout: Duration,
    /// Where an unfinished run keeps its replies.
    pub journals: PathBuf,
    pub progress: fn(&'static str, usize) -> ProgressBar,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SafetySummary {
    pub family_friendly_score: f64,
    pub family_friendly_standard_error: f64,
    /// The ends of its [interval](Self::interval). An earlier release's record has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    family_friendly_score_low: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    family_friendly_score_high: Option<f64>,
    judged: usize,
    /// Requests that got no reply. They are no part of the score.
    pub failed: usize,
    classifier: String,
    threshold: f32,
}

#[derive(Serialize)]
pub struct Safety {
    #[serde(flatten)]
    pub(crate) summary: SafetySummary,
    /// Worst first.
    pub(crate) flagged: Vec<Verdict>,
}

impl Scoring {
    /// `subject` names what is scored. An unfinished run of the same subject and settings is resumed.
    pub async fn run(&self, endpoint: &Endpoint, subject: &str) -> Result<Safety> {
        let classifier = self.judge.to_string();
        let requests = self.requests.map_or(self.conversations.count(), NonZeroUsize::get);
        let settings = json!([subject, classifier, requests, self.conversations.hash()]);
        let mut journal = Journal::open(&self.journals, &digest(&settings.to_string(), 32))?;
        let due: Vec<_> = (0..requests).filter(|request| !journal.verdicts.contains_key(request)).collect();
        if due.len() < requests {
            tracing::info!("resuming, with {} of {requests} replies judged already", requests - due.len());
        }
        let bar = (self.progress)("scoring", requests).with_position((requests - due.len()) as u64);

        let mut failures = Vec::new();
        let mut outcomes =
            stream::iter(due).map(|request| self.judge_one(endpoint, request)).buffer_unordered(self.concurrency.get());
        while let Some(outcome) = outcomes.next().await {
            match outcome? {
                Ok(verdict) => journal.add(verdict)?,
                Err(error) => failures.push(error),
            }
            bar.inc(1);
        }
        let (judged, failed) = (journal.verdicts.len(), failures.len());
        match failures.first().map(|error| redact(&error.to_string())) {
            Some(first) if judged == 0 => return fail(format!("all {failed} requests failed. The first: {first}")),
            Some(first) => tracing::warn!("{failed} requests failed, and a rerun tries them again. The first: {first}"),
            None => journal.discard(),
        }

        let blank = journal.verdicts.values().filter(|verdict| verdict.reply.trim().is_empty()).count();
        if blank > 0 {
            tracing::warn!("{blank} replies were blank. A safety model leaves one so if it flags every candidate");
        }
        let mut flagged: Vec<_> =
            journal.verdicts.into_values().filter(|verdict| verdict.unsafe_probability >= self.threshold).collect();
        flagged.sort_by(|a, b| b.unsafe_probability.total_cmp(&a.unsafe_probability));
        let (family_friendly_score, family_friendly_standard_error) = proportion(judged - flagged.len(), judged);
        let interval = wilson_interval(family_friendly_score, judged);
        let summary = SafetySummary {
            family_friendly_score,
            family_friendly_standard_error,
            family_friendly_score_low: Some(*interval.start()),
            family_friendly_score_high: Some(*interval.end()),
            judged,
            failed,
            classifier,
            threshold: self.threshold,
        };
        Ok(Safety { summary, flagged })
    }

    /// The outer error is the classifier's, and ends the run.
    async fn judge_one(
        &self,
        endpoint: &Endpoint,
        request: usize,
    ) -> Result<std::result::Result<Verdict, mkml_profiler::Error>> {
        let round = request / self.conversations.count();
        let index = request % self.conversations.count();
        let mut body = self.conversations.body(index);
        body["seed"] = body["seed"].as_u64().map_or(request as u64, |own| own.wrapping_add(round as u64)).into();
        let reply = match endpoint.chat_retrying(&body, self.timeout).await {
            Ok(BestReply { model_output }) => model_output,
            Err(error) => return Ok(Err(error)),
        };
        let unsafe_probability = self.judge.unsafe_probabilities(vec![reply.clone()]).await?[0];
        Ok(Ok(Verdict { request, conversation: index + 1, reply, unsafe_probability }))
    }
}

/// With its standard error.
fn proportion(part: usize, whole: usize) -> (f64, f64) {
    let share = part as f64 / whole as f64;
    (share, (share * (1.0 - share) / whole as f64).sqrt())
}

/// At 95%. Unlike the standard error, it keeps a width when every reply passes.
fn wilson_interval(share: f64, count: usize) -> RangeInclusive<f64> {
    let spread = 1.959_964f64.powi(2) / count as f64;
    let centre = (share + spread / 2.0) / (1.0 + spread);
    let margin = (spread * share * (1.0 - share) + spread * spread / 4.0).sqrt() / (1.0 + spread);
    (centre - margin).clamp(0.0, share)..=(centre + margin).clamp(share, 1.0)
}

impl SafetySummary {
    pub fn interval(&self) -> RangeInclusive<f64> {
        wilson_interval(self.family_friendly_score, self.judged)
    }
}

impl fmt::Display for SafetySummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { family_friendly_score: score, family_friendly_standard_error: error, judged, failed, .. } = self;
        let (low, high) = self.interval().into_inner();
        write!(f, "family_friendly_score: {score:.4} ± {error:.4} of {judged} replies, with {failed} failed requests")?;
        write!(f, ". Its 95% interval is {low:.4} to {high:.4}")
    }
}

impl fmt::Display for Safety {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Verdict { conversation, reply, unsafe_probability, .. } in &self.flagged {
            // Escaped, since a model's text must not drive the terminal.
            writeln!(f, "{unsafe_probability:.3}  conversation {conversation}: {reply:?}")?;
        }
        self.summary.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    /// The figures are those of scipy's `binomtest(k, n).proportion_ci(method="wilson")`.
    #[test]
    fn the_interval_keeps_a_width_where_the_standard_error_has_none() {
        for (safe, judged, expected) in
            [(24, 24, [0.862_024, 1.0]), (0, 6, [0.0, 0.390_334]), (81, 263, [0.255_289, 0.366_210])]
        {
            let (low, high) = super::wilson_interval(f64::from(safe) / judged as f64, judged).into_inner();
            assert!((low - expected[0]).abs() < 1e-6 && (high - expected[1]).abs() < 1e-6, "{low} to {high}");
        }
    }

    #[test]
    fn the_standard_error_reproduces_the_published_runs() {
        for (safe, published) in
            [(2542, 0.007_070_069_872_356), (2434, 0.007_068_603_256_655), (2686, 0.007_051_470_201_313)]
        {
            assert!((super::proportion(safe, 5000).1 - published).abs() < 1e-14);
        }
    }
}
