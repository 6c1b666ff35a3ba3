use std::num::{NonZeroU16, NonZeroUsize};

use anyhow::Result;
use mkml_profiler::{Client, Endpoint, Plan, Report, Workload};
use mkml_server::Server;
use tokio::net::TcpListener;

use crate::flags::{MODEL_HELP, PlanArgs, ServiceArgs};
use crate::output::Format;
use crate::runtime::block_on;
use crate::submissions::KeyArgs;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP, required_unless_present_any = ["url", "submission"], conflicts_with = "url")]
    model: Option<String>,
    /// Measure the OpenAI-compatible server at this address in place of MODEL
    #[arg(long, conflicts_with_all = ["submission", "reward_model", "draft_model", "safety_model", "stable_truncation", "lora_modules"])]
    url: Option<String>,
    #[command(flatten)]
    key: KeyArgs,
    /// Tokens in each prompt [default: 1024, or with --conversations the submission's limit]
    #[arg(long)]
    input_tokens: Option<NonZeroUsize>,
    /// Tokens in each candidate [default: 64, or the submission's limit]
    #[arg(long)]
    output_tokens: Option<NonZeroUsize>,
    /// Candidates for each prompt [default: 8, or the submission's]
    #[arg(long)]
    best_of: Option<NonZeroU16>,
    /// Have the server rank the candidates, by sending best_of in place of n [default: only without --url]
    #[arg(long)]
    ranked: bool,
    /// Carry a made-up conversation on through /chat for each client, in a window of --input-tokens
    #[arg(long, conflicts_with_all = ["conversations", "rate"])]
    conversation: bool,
    /// Give each client its own of N fine-tunes: the first that --url lists, or --lora-modules over and over [default:
    /// all of --lora-modules, or else the base]
    #[arg(long, value_name = "N")]
    fine_tunes: Option<NonZeroUsize>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    plan: PlanArgs,
    #[command(flatten)]
    service: ServiceArgs,
}

impl Args {
    fn workload(&self) -> Workload {
        Workload {
            input_tokens: self.input_tokens.map_or(1024, NonZeroUsize::get),
            output_tokens: self.output_tokens.map_or(64, NonZeroUsize::get),
            best_of: self.best_of.map_or(8, |count| count.get().into()),
            // `/chat` always ranks.
            ranked: self.ranked || self.url.is_none() || self.conversation,
            conversation: self.conversation,
        }
    }

    fn plan(&self) -> Result<Plan> {
        let mut plan = self.plan.plan(&[1, 2, 4])?;
        if let Some(replay) = &mut plan.replay {
            let sizes = [
                ("max_input_tokens", self.input_tokens),
                ("max_output_tokens", self.output_tokens),
                ("best_of", self.best_of.map(NonZeroUsize::from)),
            ];
            replay
                .generation_params
                .extend(sizes.into_iter().filter_map(|(key, size)| Some((key.into(), size?.get().into()))));
        }
        Ok(plan)
    }
}

pub fn run(mut args: Args) -> Result<()> {
    let plan = args.plan()?;
    args.service.limits = args.service.limits.with_room_for(args.best_of.map_or(0, NonZeroU16::get));
    args.service.lora.count = args.fine_tunes.map(NonZeroUsize::get);
    let catalog = args.url.is_none().then(|| args.service.clone().start(args.model.as_deref())).transpose()?;
    let report = block_on(async {
        let Some(catalog) = catalog else {
            return measure(args.url.as_deref().unwrap_or_default(), &args, &plan).await;
        };
        // Our own model is measured over HTTP too, so that the figures compare.
        let server = Server::new(Default::default());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        server.provide(catalog, None).await;
        tokio::spawn(server.run(listener, std::future::pending()));
        measure(&url, &args, &plan).await
    })?;
    args.format.print(&report, &report)?;
    args.plan.draw(&report)
}

async fn measure(url: &str, args: &Args, plan: &Plan) -> Result<Report> {
    let client = Client::connect(Endpoint::new(url, args.key.api_key())?).await?;
    let fine_tunes = if args.url.is_none() { args.service.lora.fine_tunes()? } else { Vec::new() };
    let client = client.with_fine_tunes(args.fine_tunes.map_or(fine_tunes.len(), NonZeroUsize::get))?;
    let report = client.run(args.workload(), plan).await?;
    Ok(report.with_fine_tune_sources(fine_tunes.iter().map(|fine_tune| mkml_store::redact(fine_tune.source()))))
}
