use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use mkml_pipeline::{Comparing, Conversations, Variation};

use crate::output::{Format, progress};
use crate::runtime::interruptibly;
use crate::submissions::{KeyArgs, LookupArgs, ratio, seconds};

#[derive(clap::Args)]
pub struct Args {
    /// Submissions' ids or files. The others are held against the first
    #[arg(required = true)]
    submissions: Vec<String>,
    /// A chat log [default: 24 built-in ones]
    #[arg(long, value_name = "FILE")]
    conversations: Option<PathBuf>,
    /// Take only so many from its start
    #[arg(long, value_name = "N", requires = "conversations")]
    limit: Option<NonZeroUsize>,
    /// Run each with every one of these values for a key of generation_params or formatter. May be given several times
    #[arg(long, value_name = "KEY=V1,V2")]
    vary: Vec<Variation>,
    /// The sequence classifier that picks and judges every winner [default: the submissions' own]
    #[arg(long, env = "MKML_REWARD_MODEL", value_name = "SOURCE")]
    reward_model: Option<String>,
    /// The first conversation's seed. Each next one has one more
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Requests in flight
    #[arg(long, default_value = "8")]
    concurrency: NonZeroUsize,
    /// A request that takes longer fails the run
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    reply_timeout: Duration,
    /// What the server costs in an hour, for the cost of a thousand requests
    #[arg(long, value_name = "PRICE", value_parser = ratio)]
    price_per_hour: Option<f64>,
    /// Draw the winner's reward against the number of candidates, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    store: LookupArgs,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let read = |path| Conversations::read(path, args.limit.map_or(usize::MAX, NonZeroUsize::get));
    let comparing = Comparing {
        conversations: args.conversations.as_deref().map_or_else(|| Ok(Conversations::built_in()), read)?,
        variations: args.vary,
        reward_model: args.reward_model,
        seed: args.seed,
        concurrency: args.concurrency,
        timeout: args.reply_timeout,
        api_key: args.key.api_key(),
        progress,
    };
    let mut comparison =
        interruptibly(async { Ok(comparing.run(&args.store.open().await?, &args.submissions).await?) })?;
    args.price_per_hour.into_iter().for_each(|price| comparison.set_price(price));
    args.format.print(&comparison, &comparison)?;
    let Some(path) = args.plot else { return Ok(()) };
    fs::write(&path, comparison.plot()?).with_context(|| format!("cannot write {}", path.display()))
}
