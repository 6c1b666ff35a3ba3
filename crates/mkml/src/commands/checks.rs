//! `stress`, `profile` and `score`.

use anyhow::{Context, Result};
use mkml_pipeline::{Conversations, RunningService};
use mkml_profiler::Client;

use crate::flags::PlanArgs;
use crate::output::Format;
use crate::runtime::interruptibly;
use crate::submissions::{KeyArgs, LookupArgs, SUBMISSION_HELP, ScoringArgs, StressArgs, SubjectArgs};

#[derive(clap::Args)]
pub struct StressCommand {
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    stress: StressArgs,
}

pub fn stress(StressCommand { subject, format, stress }: StressCommand) -> Result<()> {
    let stress = interruptibly(async {
        Ok(match &subject.url {
            Some(url) => subject.endpoint(url)?.stress(&Conversations::built_in_bodies(), stress.options()).await,
            None => subject.service(&subject.lookup().await?).await?.stress(stress.options()).await?,
        })
    })?;
    format.print(&stress, &stress)?;
    Ok(stress.check()?)
}

#[derive(clap::Args)]
pub struct ProfileCommand {
    #[arg(help = SUBMISSION_HELP)]
    submission: String,
    #[command(flatten)]
    store: LookupArgs,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    measuring: PlanArgs,
}

pub fn profile(ProfileCommand { submission, store, key, format, measuring }: ProfileCommand) -> Result<()> {
    let plan = measuring.plan(&[])?;
    let report = interruptibly(async {
        let lookup = store.open().await?;
        Ok(RunningService::reach(&lookup.registry, lookup.find(&submission).await?, key.api_key())
            .await?
            .profile(&plan)
            .await?)
    })?;
    format.print(&report, &report)?;
    measuring.draw(&report)
}

#[derive(clap::Args)]
pub struct ScoreCommand {
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    scoring: ScoringArgs,
}

pub fn score(ScoreCommand { subject, format, scoring }: ScoreCommand) -> Result<()> {
    let scoring = scoring
        .load(scoring.conversations()?)?
        .context("give a --classifier, such as unitary/toxic-bert, and its --unsafe-labels")?;
    let safety = interruptibly(async {
        let Some(url) = &subject.url else {
            return Ok(subject.service(&subject.lookup().await?).await?.score(&scoring).await?);
        };
        // Another model at the same address starts afresh.
        let endpoint = subject.endpoint(url)?;
        let model = Client::connect(endpoint.clone()).await.map(|client| client.model().to_owned()).unwrap_or_default();
        Ok(scoring.run(&endpoint, &format!("{url} {model}")).await?)
    })?;
    format.print(&safety, &safety)
}
