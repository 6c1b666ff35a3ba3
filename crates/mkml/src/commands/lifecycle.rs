//! `status`, `protect`, `deactivate` and `teardown`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use mkml_pipeline::{Record, Registry, Rule};
use mkml_store::redact;

use crate::output::Format;
use crate::runtime::block_on;
use crate::submissions::{AnchorArgs, KeyArgs, LookupArgs, SUBMISSION_HELP, rating};

#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    store: LookupArgs,
    #[command(flatten)]
    format: Format,
}

impl Common {
    /// One that fails does not stop the others. Fine-tunes go first, since they hold their bases up.
    fn for_each(
        &self,
        names: &[String],
        act: impl AsyncFn(&Registry, Record) -> Result<Record, mkml_pipeline::Error>,
    ) -> Result<()> {
        let lookup = block_on(self.store.open())?;
        let mut found: Vec<_> = names.iter().map(|name| block_on(lookup.find(name))).collect();
        found.sort_by_key(|record| !record.as_ref().is_ok_and(Record::is_fine_tune));
        let (mut records, mut errors) = (Vec::new(), Vec::new());
        for record in found {
            match block_on(async { act(&lookup.registry, record?).await }) {
                Ok(record) => records.push(record),
                Err(error) => errors.push(redact(&error.to_string())),
            }
        }
        self.list(&records)?;
        ensure!(errors.is_empty(), "{}", errors.join("\n"));
        Ok(())
    }

    fn list(&self, records: &[Record]) -> Result<()> {
        let lines: Vec<_> = records.iter().map(Record::line).collect();
        self.format.print(&records.iter().map(Record::to_json).collect::<Vec<_>>(), lines.join("\n"))
    }
}

#[derive(clap::Args)]
pub struct StatusArgs {
    /// A submission's id, or its file [default: list them all]
    submission: Option<String>,
    #[command(flatten)]
    common: Common,
}

pub fn status(StatusArgs { submission, common }: StatusArgs) -> Result<()> {
    let lookup = block_on(common.store.open())?;
    let Some(name) = submission else {
        let records = block_on(lookup.all())?;
        if records.is_empty() {
            tracing::info!("the store has no submissions");
        }
        return common.list(&records);
    };
    let record = block_on(lookup.find(&name))?;
    common.format.print(&record.to_json(), &record)
}

#[derive(clap::Args)]
pub struct ProtectArgs {
    #[arg(help = SUBMISSION_HELP, required = true)]
    submissions: Vec<String>,
    /// Lift the protection
    #[arg(long)]
    off: bool,
    #[command(flatten)]
    common: Common,
}

pub fn protect(ProtectArgs { submissions, off, common }: ProtectArgs) -> Result<()> {
    common.for_each(&submissions, async |registry, record| {
        mkml_pipeline::protect(registry, &record.submission_id, !off).await
    })
}

#[derive(clap::Args)]
pub struct DeactivateArgs {
    #[arg(help = SUBMISSION_HELP, required_unless_present = "underperforming", conflicts_with = "underperforming")]
    submissions: Vec<String>,
    /// Pick the deployed, unprotected submissions that have --min-battles in these files, or else in the store, and a
    /// rating --below
    #[arg(long, value_name = "BATTLES", requires = "below", num_args = 0..)]
    underperforming: Option<Vec<PathBuf>>,
    /// The rating that a submission must reach
    #[arg(long, value_name = "RATING", requires = "underperforming", value_parser = rating, allow_negative_numbers = true)]
    below: Option<f64>,
    /// Pick only those whose whole 95% interval is below it
    #[arg(long, requires = "below")]
    wholly_below: bool,
    /// With fewer, it is too early to say
    #[arg(long, default_value_t = 5000)]
    min_battles: u64,
    /// Act on what the rule picks. Without this, the plan is only shown
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    anchor: AnchorArgs,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    common: Common,
}

pub fn deactivate(mut args: DeactivateArgs) -> Result<()> {
    if let Some((battles, below)) = args.underperforming.zip(args.below) {
        let lookup = block_on(args.common.store.open())?;
        let min_battles = args.min_battles;
        let leaderboard = block_on(args.anchor.against_champion(&battles, &lookup, min_battles))?;

        let plan = leaderboard.underperforming(Rule { min_battles, below, wholly: args.wholly_below });
        let count = plan.rows.len();
        let measure = if args.wholly_below { "an interval" } else { "a rating" };
        tracing::info!(
            "{count} deployed, unprotected submissions have {min_battles} battles or more, and {measure} below {below}"
        );
        for row in &plan.rows {
            let id = &row.submission_id;
            if row.straddles(below) {
                tracing::warn!("{id} has {}, so it may not be below {below}. --wholly-below spares it", row.standing());
            } else {
                tracing::info!("{id} has {}", row.standing());
            }
        }
        if !args.yes {
            tracing::info!("nothing has been changed. --yes deactivates them");
            return args.common.format.print(&plan, &plan);
        }
        args.submissions = plan.rows.into_iter().map(|row| row.submission_id).collect();
    }
    args.common.for_each(&args.submissions, async |registry, record| {
        mkml_pipeline::deactivate(registry, args.key.api_key().as_deref(), &record.submission_id).await
    })
}

#[derive(clap::Args)]
pub struct TeardownArgs {
    #[arg(help = SUBMISSION_HELP, required = true)]
    submissions: Vec<String>,
    /// Leave its weights in the store
    #[arg(long)]
    keep_weights: bool,
    /// Its cluster no longer exists, so ask nothing of it
    #[arg(long)]
    cluster_is_gone: bool,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    common: Common,
}

pub fn teardown(TeardownArgs { submissions, keep_weights, cluster_is_gone, key, common }: TeardownArgs) -> Result<()> {
    common.for_each(&submissions, async |registry, record| {
        mkml_pipeline::tear_down(
            registry,
            key.api_key().as_deref(),
            &record.submission_id,
            keep_weights,
            cluster_is_gone,
        )
        .await
    })
}
