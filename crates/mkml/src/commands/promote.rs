//! `promote` and `rollback`.

use anyhow::{Context, Result};
use mkml_pipeline::StableName;

use crate::output::Format;
use crate::runtime::{block_on, interruptibly};
use crate::submissions::{KeyArgs, LookupArgs, SUBMISSION_HELP};

#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    store: LookupArgs,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct PromoteArgs {
    #[arg(help = SUBMISSION_HELP)]
    submission: String,
    /// What requests give as `model`
    #[arg(long = "as", value_name = "NAME")]
    name: String,
    /// Its part of the name's traffic, from 0 to 1. The name's other models share the rest
    #[arg(long, default_value = "1", value_parser = share)]
    share: f64,
    #[command(flatten)]
    common: Common,
}

fn share(text: &str) -> Result<f64> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).context("expected a number from 0 to 1")
}

pub fn promote(PromoteArgs { submission, name, share, common }: PromoteArgs) -> Result<()> {
    let api_key = common.key.api_key();
    let pointer = interruptibly(async {
        let lookup = common.store.open().await?;
        let record = lookup.find(&submission).await?;
        let name = StableName::beside(&lookup.registry, api_key.as_deref(), &record, &name);
        Ok(name.promote(&record.submission_id, share).await?)
    })?;
    common.format.print(&pointer, &pointer)
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// A name that `mkml promote` has given
    name: String,
    /// Stop answering to the name, so that its models can be taken down
    #[arg(long)]
    remove: bool,
    #[command(flatten)]
    common: Common,
}

pub fn rollback(RollbackArgs { name, remove, common }: RollbackArgs) -> Result<()> {
    let api_key = common.key.api_key();
    let pointer = block_on(async {
        let lookup = common.store.open().await?;
        let name = StableName::find(&lookup, api_key.as_deref(), &name).await?;
        anyhow::Ok(if remove { name.remove().await? } else { name.roll_back().await? })
    })?;
    common.format.print(&pointer, &pointer)
}
