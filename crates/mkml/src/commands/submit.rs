//! `submit`, and the commands that run its first stages alone.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mkml_pipeline::{Checks, DryRun, Gate, Kind, Lookup, Manifests, Record, Registry, Target, Thresholds};

use crate::output::{Format, print};
use crate::runtime::{block_on, interruptibly, interruption};
use crate::submissions::{
    KeyArgs, LookupArgs, SUBMISSION_HELP, ScoringArgs, StoreArgs, StressArgs, divergence, ratio, seconds,
};

#[derive(clap::Args)]
struct Common {
    /// A submission file, or the id of a version to run again as it was
    file: PathBuf,
    /// Its id [default: the model's name, and a hash of the file's settings]
    #[arg(long)]
    id: Option<String>,
    /// Run it as an adapter on the servers of this submission, given by its id or its file
    #[arg(long, value_name = "BASE")]
    onto: Option<String>,
    /// Print the cluster's objects as YAML, or a fine-tune's steps, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    format: Format,
}

impl Common {
    fn record(&self) -> Result<Record> {
        let lookup = Lookup::new(self.store.open()?);
        let base = self.onto.as_ref().map(|name| block_on(lookup.find(name))).transpose()?;
        Ok(match self.stored_id() {
            Some(id) => block_on(Lookup { base: base.map(|base| base.home().into()), ..lookup }.find(id))?,
            None => Record::for_file(&self.file, self.id.as_deref(), base.as_ref())?,
        })
    }

    fn stored_id(&self) -> Option<&str> {
        self.file.to_str().filter(|name| self.id.is_none() && !name.contains(['.', '/']) && !self.file.is_file())
    }

    fn print_dry_run(&self, target: &Target, with_job: bool) -> Result<()> {
        let record = self.record()?;
        if self.stored_id().is_none() {
            record.check_templates()?;
        }
        if record.is_fine_tune() {
            let plan = block_on(DryRun::new(&self.store.open()?, target, &record))?;
            if self.stored_id().is_none() {
                tracing::info!("this is the file's first version, unpinned. For a submitted version, give its id");
            }
            return self.format.print(&plan, &plan);
        }
        ensure!(
            target.kind != Kind::Local,
            "--dry-run prints a cluster's objects, and needs --target kubernetes or kserve"
        );
        let manifests = Manifests::new(&self.store.open()?, target, &record)?;
        block_on(manifests.check(&record, with_job))?;
        if self.stored_id().is_none() {
            tracing::info!("these are the file's first version, unpinned. For a submitted version, give its id");
        }
        print(manifests.yaml(with_job)?.trim_end())
    }
}

#[derive(clap::Args)]
pub struct SubmitArgs {
    #[command(flatten)]
    common: Common,
    /// Leave the latency profile out
    #[arg(long)]
    no_profile: bool,
    /// Leave the eval stage out
    #[arg(long)]
    no_eval: bool,
    /// Fail, and deploy nothing, if the KL divergence from the checkpoint is above this
    #[arg(long, value_name = "NATS", value_parser = divergence, conflicts_with = "no_eval")]
    max_kld: Option<f64>,
    /// Fail if the perplexity is over this many times the base's or the checkpoint's
    #[arg(long, value_name = "X", value_parser = ratio, default_value_t = Thresholds::default().max_perplexity_ratio, conflicts_with = "no_eval")]
    max_perplexity_ratio: f64,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    stress: StressArgs,
    #[command(flatten)]
    scoring: ScoringArgs,
}

pub fn submit(args: SubmitArgs) -> Result<()> {
    let SubmitArgs { common, no_profile, no_eval, max_kld, max_perplexity_ratio, mut target, stress, scoring } = args;
    target.api_key = common.key.api_key();
    if common.dry_run {
        return common.print_dry_run(&target, true);
    }
    let (registry, record) = (common.store.open()?, common.record()?);
    let conversations = scoring.conversations()?;
    let checks = Checks {
        stress: stress.options(),
        profile: !no_profile,
        scoring: scoring.load(conversations.clone())?,
        gate: (!no_eval).then_some(Gate { conversations, thresholds: Thresholds { max_kld, max_perplexity_ratio } }),
    };
    let record = interruptibly(async { Ok(mkml_pipeline::submit(&registry, &target, &record, &checks).await?) })?;
    common.format.print(&record.to_json(), &record)
}

#[derive(clap::Args)]
pub struct DeployArgs {
    #[command(flatten)]
    common: Common,
    /// Return once a cluster has its objects, or the store a fine-tune's entry. `mkml wait` does the rest
    #[arg(long)]
    no_wait: bool,
    /// The local target's port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    #[command(flatten)]
    target: Target,
}

pub fn deploy(DeployArgs { common, no_wait, port, mut target }: DeployArgs) -> Result<()> {
    // It may serve for days, and copies its server's log.
    crate::logging::never_block(|| {});
    target.api_key = common.key.api_key();
    if common.dry_run {
        return common.print_dry_run(&target, false);
    }
    let (registry, record) = (common.store.open()?, common.record()?);
    let record = match target.kind {
        Kind::Local if !record.is_fine_tune() => block_on(serve(&registry, &target, &record, port))?,
        _ => interruptibly(async { Ok(mkml_pipeline::deploy(&registry, &target, &record, !no_wait).await?) })?,
    };
    common.format.print(&record.to_json(), &record)
}

/// One interruption drains the server, and a second ends it at once.
async fn serve(registry: &Registry, target: &Target, record: &Record, port: u16) -> Result<Record> {
    let twice = async {
        interruption()?.await;
        interruption()?.await;
        bail!("interrupted again, so the requests in flight are lost")
    };
    tokio::select! {
        record = mkml_pipeline::serve(registry, target, record, port, interruption()?) => Ok(record?),
        interrupted = twice => interrupted,
    }
}

#[derive(clap::Args)]
pub struct WaitArgs {
    #[arg(help = SUBMISSION_HELP)]
    submission: String,
    /// How long it may take
    #[arg(long, value_name = "SECONDS", default_value = "1800", value_parser = seconds)]
    timeout: Duration,
    #[command(flatten)]
    store: LookupArgs,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    format: Format,
}

pub fn wait(args: WaitArgs) -> Result<()> {
    let lookup = block_on(args.store.open())?;
    let id = block_on(lookup.find(&args.submission))?.submission_id;
    let record = block_on(mkml_pipeline::wait(&lookup.registry, args.key.api_key().as_deref(), &id, args.timeout))?;
    args.format.print(&record.to_json(), &record)
}

#[derive(clap::Args)]
pub struct RegisterArgs {
    /// The release's name, which becomes the submission's id
    release: String,
    /// Its namespace [default: the context's]
    #[arg(long, env = "MKML_NAMESPACE")]
    namespace: Option<String>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long)]
    context: Option<String>,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    format: Format,
}

pub fn register(RegisterArgs { release, namespace, context, store, format }: RegisterArgs) -> Result<()> {
    let record = block_on(mkml_pipeline::register(&store.open()?, &release, context, namespace))?;
    format.print(&record.to_json(), &record)
}
