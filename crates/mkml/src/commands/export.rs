use std::path::PathBuf;

use anyhow::{Result, ensure};
use mkml_pipeline::BattleLogs;

use crate::output::print;
use crate::runtime::block_on;
use crate::submissions::LookupArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Logs of servers with --battle-log-text: files, folders, s3:// prefixes, or - for standard input [default: the votes
    /// in the store]
    battles: Vec<PathBuf>,
    /// dpo is JSON Lines of `prompt`, `chosen` and `rejected`, which TRL's DPO and reward trainers take
    #[arg(long, default_value = "dpo", value_parser = ["dpo"])]
    format: String,
    #[command(flatten)]
    store: LookupArgs,
}

pub fn run(Args { battles, store, .. }: Args) -> Result<()> {
    let preferences = block_on(async { anyhow::Ok(BattleLogs::preferences(&battles, &store.open().await?).await?) })?;
    tracing::info!(
        "{} pairs. Left out: {} battles with a tie, no vote, equal replies or a blank one, {} without their text, and {} that \
         spell a special token",
        preferences.pairs.len(),
        preferences.undecided,
        preferences.without_text,
        preferences.with_special_tokens
    );
    ensure!(!preferences.pairs.is_empty(), "no battle gives a pair");
    preferences.pairs.iter().try_for_each(|pair| print(serde_json::to_string(pair)?))
}
