use std::path::PathBuf;

use anyhow::Result;

use crate::output::{Format, print};
use crate::runtime::block_on;
use crate::submissions::{AnchorArgs, LookupArgs};

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines or CSV, with each battle's winner and loser: files, folders, s3:// prefixes, or - for standard input
    /// [default: the votes in the store]
    battles: Vec<PathBuf>,
    #[command(flatten)]
    anchor: AnchorArgs,
    #[command(flatten)]
    store: LookupArgs,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let lookup = block_on(args.store.open())?;
    let leaderboard = block_on(args.anchor.leaderboard(&args.battles, &lookup))?;
    if args.csv { print(leaderboard.csv().trim_end()) } else { args.format.print(&leaderboard, &leaderboard) }
}
