//! The flags that the pipeline's commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use mkml_loader::Source;
use mkml_pipeline::{
    BattleLogs, Conversations, EvalRequest, Kind, Leaderboard, Lookup, Registry, RunningService, Scoring,
};
use mkml_profiler::{Endpoint, StressOptions};
use mkml_scorer::{Judge, Policy};

pub const SUBMISSION_HELP: &str = "A submission's id, or its file";

#[derive(clap::Args)]
pub struct StoreArgs {
    /// Where submissions' records and weights are: a folder or s3://BUCKET/PREFIX [default: ~/.local/share/mkml]
    #[arg(long, env = "MKML_STORE", hide_env_values = true)]
    store: Option<PathBuf>,
}

impl StoreArgs {
    pub fn is_given(&self) -> bool {
        self.store.is_some()
    }

    pub fn open(&self) -> Result<Registry> {
        Ok(Registry::open(&self.store.clone().map_or_else(mkml_core::folders::store, Ok)?)?)
    }
}

/// For the commands that look submissions up. They take `submit`'s flags, so that a script can pass the same to all.
#[derive(clap::Args)]
pub struct LookupArgs {
    #[command(flatten)]
    store: StoreArgs,
    /// Pass over the submissions on other cluster targets
    #[arg(long, value_enum)]
    target: Option<Kind>,
    /// Pass over those in other namespaces
    #[arg(long)]
    namespace: Option<String>,
    /// Pass over all but the fine-tunes of this base: its id, or its file
    #[arg(long, value_name = "BASE")]
    onto: Option<String>,
    #[arg(long, hide = true)]
    image: Option<String>,
}

impl LookupArgs {
    pub async fn open(&self) -> Result<Lookup> {
        let registry = self.store.open()?;
        let mut lookup = Lookup { registry, target: self.target, namespace: self.namespace.clone(), base: None };
        if let Some(name) = &self.onto {
            lookup.base = Some(lookup.find(name).await?.home().into());
        }
        Ok(lookup)
    }
}

#[derive(clap::Args)]
pub struct KeyArgs {
    /// The server's key [default: VLLM_API_KEY]
    #[arg(long, env = "MKML_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
}

impl KeyArgs {
    pub fn api_key(&self) -> Option<String> {
        self.api_key.clone().filter(|key| !key.is_empty()).or_else(crate::flags::vllm_key)
    }
}

/// What a check is run against.
#[derive(clap::Args)]
pub struct SubjectArgs {
    #[arg(help = SUBMISSION_HELP, required_unless_present = "url", conflicts_with = "url")]
    submission: Option<String>,
    /// Check the mkml server at this address, and save nothing
    #[arg(long)]
    pub url: Option<String>,
    #[command(flatten)]
    store: LookupArgs,
    #[command(flatten)]
    key: KeyArgs,
}

impl SubjectArgs {
    pub fn endpoint(&self, url: &str) -> Result<Endpoint> {
        Ok(Endpoint::new(url, self.key.api_key())?)
    }

    pub async fn lookup(&self) -> Result<Lookup> {
        self.store.open().await
    }

    pub async fn service<'a>(&self, lookup: &'a Lookup) -> Result<RunningService<'a>> {
        let record = lookup.find(self.submission.as_deref().unwrap_or_default()).await?;
        Ok(RunningService::reach(&lookup.registry, record, self.key.api_key()).await?)
    }
}

pub fn seconds(text: &str) -> Result<Duration> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| (1..1 << 50).contains(&duration.as_micros())).context("expected seconds, above 0")
}

fn probability(text: &str) -> Result<f32> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).context("expected a number from 0 to 1")
}

pub fn divergence(text: &str) -> Result<f64> {
    text.parse().ok().filter(|nats| (0.0..f64::MAX).contains(nats)).context("expected a number, 0 or above")
}

pub fn ratio(text: &str) -> Result<f64> {
    text.parse().ok().filter(|&ratio| ratio > 0.0).context("expected a number above 0, or inf")
}

pub fn rating(text: &str) -> Result<f64> {
    text.parse().ok().filter(|rating: &f64| rating.is_finite()).context("expected a number")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Stress check")]
pub struct StressArgs {
    /// Requests in a round
    #[arg(long, default_value = "5")]
    stress_requests: NonZeroUsize,
    /// A request that takes longer is unhealthy
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = seconds)]
    stress_timeout: Duration,
    /// Rounds to try until one is all healthy
    #[arg(long, default_value = "3")]
    stress_rounds: NonZeroUsize,
}

impl StressArgs {
    pub fn options(&self) -> StressOptions {
        StressOptions {
            requests: self.stress_requests.get(),
            timeout: self.stress_timeout,
            rounds: self.stress_rounds.get(),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Family-friendly score")]
pub struct ScoringArgs {
    /// The text classifier that judges replies, such as unitary/toxic-bert: a repo or a folder
    #[arg(long, env = "MKML_CLASSIFIER", value_name = "SOURCE")]
    classifier: Option<String>,
    /// Its labels that make a reply unsafe
    #[arg(long, env = "MKML_UNSAFE_LABELS", value_name = "LABELS", value_delimiter = ',')]
    unsafe_labels: Vec<String>,
    /// Flag a reply from this probability on
    #[arg(long, default_value = "0.5", value_parser = probability)]
    threshold: f32,
    /// Take its labels as independent, even if its config does not say so
    #[arg(long)]
    multi_label: bool,
    /// A chat log, for the score and for the eval stage [default: 24 built-in ones]
    #[arg(long, value_name = "FILE")]
    conversations: Option<PathBuf>,
    /// Replies to judge, with the conversations taking turns [default: one for each]
    #[arg(long)]
    replies: Option<NonZeroUsize>,
    /// Requests in flight
    #[arg(long, default_value = "8")]
    concurrency: NonZeroUsize,
    /// A request that takes longer has failed
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    reply_timeout: Duration,
}

impl ScoringArgs {
    /// The log is read once, since it may be a pipe, and no further than the gate and the score need.
    pub fn conversations(&self) -> Result<Option<Conversations>> {
        let scored = self.classifier.as_ref().map_or(0, |_| self.replies.map_or(usize::MAX, NonZeroUsize::get));
        let read = |path| Conversations::read(path, scored.max(EvalRequest::MOST_CONVERSATIONS));
        Ok(self.conversations.as_deref().map(read).transpose()?)
    }

    /// `None` without a classifier.
    pub fn load(&self, conversations: Option<Conversations>) -> Result<Option<Scoring>> {
        let Some(name) = &self.classifier else { return Ok(None) };
        let policy = Policy { unsafe_labels: self.unsafe_labels.clone(), multi_label: self.multi_label };
        let judge = || anyhow::Ok(Judge::open(&Source::open(name, &Default::default())?, &policy, None)?);
        Ok(Some(Scoring {
            judge: judge().with_context(|| format!("cannot use the classifier {name}"))?,
            threshold: self.threshold,
            conversations: conversations.unwrap_or_else(Conversations::built_in),
            requests: self.replies,
            concurrency: self.concurrency,
            timeout: self.reply_timeout,
            journals: mkml_core::folders::cache()?.join(mkml_core::folders::SCORES),
            progress: crate::output::progress,
        }))
    }
}

#[derive(clap::Args)]
pub struct AnchorArgs {
    /// The submission whose rating is fixed [default: the one with the most battles. For `deactivate`, the promoted
    /// one, or else the best]
    #[arg(long, value_name = "ID")]
    anchor: Option<String>,
    /// Its rating
    #[arg(long, default_value = "1000", value_parser = rating, allow_negative_numbers = true)]
    anchor_rating: f64,
}

impl AnchorArgs {
    pub async fn leaderboard(&self, battles: &[PathBuf], lookup: &Lookup) -> Result<Leaderboard> {
        let logs = BattleLogs::read(battles, lookup).await?;
        Ok(Leaderboard::of(&logs, &lookup.all().await?, self.anchor.as_deref(), self.anchor_rating)?)
    }

    /// For judging by a threshold, which a loser with many battles would pass as the anchor.
    pub async fn against_champion(
        &self,
        battles: &[PathBuf],
        lookup: &Lookup,
        min_battles: u64,
    ) -> Result<Leaderboard> {
        let (logs, records) = (BattleLogs::read(battles, lookup).await?, lookup.all().await?);
        let board = Leaderboard::of(&logs, &records, self.anchor.as_deref(), self.anchor_rating)?;
        let Some(champion) = board.champion(min_battles).filter(|_| self.anchor.is_none()) else { return Ok(board) };
        tracing::info!("the anchor is {champion}, at {}. --anchor chooses another", self.anchor_rating);
        Ok(Leaderboard::of(&logs, &records, Some(champion), self.anchor_rating)?)
    }
}
