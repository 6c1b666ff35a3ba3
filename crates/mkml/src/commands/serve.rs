use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use mkml_server::{Server, ServerConfig};
use mkml_store::Store;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::flags::{AccessArgs, BattleArgs, MODEL_HELP, ServiceArgs};
use crate::runtime::block_on;
use crate::submissions::seconds;
use crate::{logging, restart};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP, env = "MKML_MODEL", required_unless_present = "submission")]
    model: Option<String>,
    /// The address to listen on
    #[arg(long, env = "MKML_HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on. 0 picks a free one
    #[arg(long, env = "MKML_PORT", default_value = "8080", value_parser = port)]
    port: u16,
    #[command(flatten)]
    access: AccessArgs,
    /// Let web pages from these origins call the server (CORS), or from any with '*'
    #[arg(long, env = "MKML_ALLOWED_ORIGINS", value_name = "URL", num_args = 1.., value_delimiter = ',', value_parser = origin)]
    allowed_origins: Vec<String>,
    /// How to write logs
    #[arg(long, env = "MKML_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"])]
    pub log_format: String,
    /// How long a client may idle, take to send a request, or leave its answer unread
    #[arg(long, env = "MKML_CLIENT_TIMEOUT", value_name = "SECONDS", default_value = "75", value_parser = seconds)]
    client_timeout: Duration,
    /// Memory for all requests together, from their bodies to their answers. Past it, they wait or get 429 [default: 768MiB]
    #[arg(long, env = "MKML_REQUEST_MEMORY", value_name = "SIZE", value_parser = request_memory)]
    request_memory: Option<usize>,
    /// How the local target ties a server's life to its own, and learns its address.
    #[arg(long, hide = true)]
    until_stdin_closes: bool,
    /// How `submit` learns, before any Job runs, whether a pod would take its settings.
    #[arg(long, hide = true)]
    check_settings: bool,
    #[command(flatten)]
    service: ServiceArgs,
    /// Open the routes that load and unload fine-tunes while the server runs
    #[arg(long, env = "MKML_ENABLE_LORA", value_parser = BoolishValueParser::new(), help_heading = "Fine-tunes")]
    enable_lora: bool,
    /// Serve the fine-tunes that the NAME.json files of this folder or s3:// prefix describe, and follow its changes
    #[arg(long, env = "MKML_LORA_STORE", value_name = "STORE", help_heading = "Fine-tunes")]
    lora_store: Option<PathBuf>,
    /// Answer to the names that `mkml promote` keeps in this folder or s3:// prefix. `submit` and `deploy` set it
    #[arg(long, env = "MKML_NAME_STORE", value_name = "STORE", help_heading = "Fine-tunes")]
    name_store: Option<PathBuf>,
    #[command(flatten)]
    battles: BattleArgs,
}

/// Beside a Service named mkml, Kubernetes sets `MKML_PORT` to its address. That is no wish of the user's.
fn port(text: &str) -> Result<u16> {
    if text.starts_with("tcp://") { Ok(8080) } else { Ok(text.parse()?) }
}

fn request_memory(text: &str) -> Result<usize> {
    let bytes = text.parse::<ByteSize>().map_err(anyhow::Error::msg)?.0 as usize;
    let least = ServerConfig::MIN_REQUEST_MEMORY;
    ensure!((least..=1 << 40).contains(&bytes), "expected at least {} MiB, and at most 1 TiB", least >> 20);
    Ok(bytes)
}

/// As a browser spells it, or else it would never match.
fn origin(text: &str) -> Result<String> {
    if text == "*" {
        return Ok(text.into());
    }
    let advice = "an origin is a scheme and a host, as in https://example.com or http://localhost:3000";
    let url = reqwest::Url::parse(text).context(advice)?;
    ensure!(url.has_host() && matches!(url.path(), "" | "/") && !text.contains(['*', '@', '?', '#']), advice);
    Ok(format!("{}://{}", url.scheme(), url.authority()))
}

pub fn run(args: Args) -> Result<()> {
    let Args { model, host, port, mut service, .. } = args;
    service.lora.expects_more = args.enable_lora || args.lora_store.is_some();
    ensure!(service.lora.expects_any() || !args.battles.has_log(), "--battle-log needs fine-tunes to compare");
    if args.check_settings {
        return service.check();
    }
    let lora_store = args.lora_store.as_deref().map(Store::open).transpose().context("--lora-store")?;
    let mut config = ServerConfig {
        commit: env!("MKML_COMMIT"),
        api_key: args.access.key()?,
        client_timeout: args.client_timeout,
        allowed_origins: args.allowed_origins,
        has_lora_routes: args.enable_lora,
        name_store: args.name_store.as_deref().map(Store::open).transpose().context("--name-store")?,
        ..ServerConfig::default()
    };
    config.request_memory = args.request_memory.unwrap_or(config.request_memory);
    if service.lora.expects_any() {
        config.arena = args.battles.arena()?.map(Into::into).inspect_err(|reason| tracing::warn!("{reason}"));
    }
    let server = Server::new(config);
    if service.openai_ignores_submission() {
        tracing::info!(
            "/v1/chat/completions ignores the submission's parameters, and is best of 1 unless a request says otherwise. \
             --openai-uses-submission applies them, and the reward model"
        );
    }
    logging::never_block(server.dropped_log_line_counter());
    block_on(async {
        let port = restart::kept_port().unwrap_or(port);
        let listener = TcpListener::bind((&*host, port)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {host}:{port}. Choose another --host or --port"))?;
        if args.enable_lora {
            args.access.check_lora_routes(listener.local_addr()?.ip())?;
        }
        let (drain, told_to_drain) = oneshot::channel();
        let signals = signals(drain)?;
        let url = format!("http://{}", listener.local_addr()?);
        tracing::info!("listening on {url}");
        restart::keep_port(listener.local_addr()?.port());
        if args.until_stdin_closes && restart::kept_port().is_none() {
            crate::output::print(url)?;
        }

        // A thread of its own, so that a signal during a long load need not wait for it.
        let (sender, loaded) = oneshot::channel();
        thread::spawn(move || drop(sender.send(service.start(model.as_deref()))));
        let failure = async {
            let catalog = loaded.await.context("loading panicked")??;
            server.provide(catalog, lora_store).await;
            tracing::info!("ready");
            std::future::pending().await
        };
        tokio::select! {
            failure = failure => failure,
            () = signals => Err(anyhow!("interrupted again, so the requests in flight were dropped")),
            () = server.clone().run(listener, shutdown(told_to_drain, args.until_stdin_closes)) => Ok(()),
        }
    })
}

/// Asks for a drain at SIGTERM or Ctrl-C, and ends at a Ctrl-C after that.
fn signals(drain: oneshot::Sender<()>) -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        let _ = drain.send(());
        interrupt.recv().await;
    })
}

async fn shutdown(told_to_drain: oneshot::Receiver<()>, watches_stdin: bool) {
    let (sender, closed) = oneshot::channel();
    if watches_stdin {
        thread::spawn(|| drop(sender.send(io::copy(&mut io::stdin(), &mut io::sink()))));
    }
    tokio::select! {
        _ = told_to_drain => {}
        Ok(_) = closed => {}
    }
    tracing::info!("finishing the requests in flight. Ctrl-C ends them at once");
}
