//! The family-friendly score: the share of a model's replies that a classifier lets pass.

mod journal;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use mkml_profiler::Endpoint;
use mkml_scorer::Judge;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::journal::Journal;
use crate::{Conversations, Result, cannot, digest, fail, redact};

pub struct Scoring {
    pub judge: Arc<Judge>,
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
pub(crate) struct Summary {
    pub family_friendly_score: f64,
    pub family_friendly_standard_error: f64,
    judged: usize,
    /// Requests that got no reply. They are no part of the score.
    pub failed: usize,
    classifier: String,
    threshold: f32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Verdict {
    request: usize,
    /// Its place among the conversations, from 1.
    conversation: usize,
    reply: String,
    unsafe_probability: f32,
}

#[derive(Serialize)]
pub struct Safety {
    #[serde(flatten)]
    pub(crate) summary: Summary,
    /// Worst first.
    pub(crate) flagged: Vec<Verdict>,
}

impl Scoring {
    /// `subject` names what is scored. An unfinished run of the same subject and settings is resumed.
    pub async fn run(&self, endpoint: &Endpoint, subject: &str) -> Result<Safety> {
        let (bodies, classifier) = (self.conversations.bodies(), self.judge.to_string());
        let requests = self.requests.map_or(bodies.len(), NonZeroUsize::get);
        let mut journal =
            Journal::open(&self.journals, &digest(&json!([subject, classifier, requests, bodies]).to_string(), 32))?;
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

        let mut flagged: Vec<_> =
            journal.verdicts.into_values().filter(|verdict| verdict.unsafe_probability >= self.threshold).collect();
        flagged.sort_by(|a, b| b.unsafe_probability.total_cmp(&a.unsafe_probability));
        let (family_friendly_score, family_friendly_standard_error) = proportion(judged - flagged.len(), judged);
        let threshold = self.threshold;
        let summary =
            Summary { family_friendly_score, family_friendly_standard_error, judged, failed, classifier, threshold };
        Ok(Safety { summary, flagged })
    }

    /// The outer error is the classifier's, and ends the run.
    async fn judge_one(
        &self,
        endpoint: &Endpoint,
        request: usize,
    ) -> Result<std::result::Result<Verdict, mkml_profiler::Error>> {
        let bodies = self.conversations.bodies();
        let (round, index) = (request / bodies.len(), request % bodies.len());
        let mut body = bodies[index].clone();
        body["seed"] = body["seed"].as_u64().map_or(request as u64, |own| own.wrapping_add(round as u64)).into();
        let reply = match endpoint.chat_patiently(&body, self.timeout).await {
            Ok(reply) => reply,
            Err(error) => return Ok(Err(error)),
        };
        let judge = self.judge.clone();
        let judged = tokio::task::spawn_blocking(move || {
            judge.unsafe_probability(&reply).map(|unsafe_probability| Verdict {
                request,
                conversation: index + 1,
                reply,
                unsafe_probability,
            })
        });
        Ok(Ok(judged.await.map_err(cannot("run the classifier"))??))
    }
}

/// With its standard error.
fn proportion(part: usize, whole: usize) -> (f64, f64) {
    let share = part as f64 / whole as f64;
    (share, (share * (1.0 - share) / whole as f64).sqrt())
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { family_friendly_score: score, family_friendly_standard_error: error, judged, failed, .. } = self;
        write!(f, "family_friendly_score: {score:.4} ± {error:.4} of {judged} replies, with {failed} failed requests")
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
    #[test]
    fn the_standard_error_reproduces_the_published_runs() {
        for (safe, published) in
            [(2542, 0.007_070_069_872_356), (2434, 0.007_068_603_256_655), (2686, 0.007_051_470_201_313)]
        {
            assert!((super::proportion(safe, 5000).1 - published).abs() < 1e-14);
        }
    }
}
