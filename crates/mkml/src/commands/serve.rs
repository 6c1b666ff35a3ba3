use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use mkml_server::Server;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::limits::LimitArgs;
use crate::model::{MODEL_HELP, ModelArgs};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP, env = "MKML_MODEL")]
    model: String,
    /// The address to listen on
    #[arg(long, env = "MKML_HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on. 0 picks a free one
    #[arg(long, env = "MKML_PORT", default_value = "8080", value_parser = port)]
    port: u16,
    /// The model's name in requests and responses [default: its source's]
    #[arg(long, env = "MKML_SERVED_MODEL_NAME")]
    served_model_name: Option<String>,
    #[command(flatten)]
    options: ModelArgs,
    #[command(flatten)]
    limits: LimitArgs,
}

/// Beside a Service named mkml, Kubernetes sets `MKML_PORT` to its address. That is no wish of the user's.
fn port(text: &str) -> Result<u16> {
    if text.starts_with("tcp://") { Ok(8080) } else { Ok(text.parse()?) }
}

pub fn run(args: Args) -> Result<()> {
    super::runtime()?.block_on(async {
        let Args { model, host, port, served_model_name, options, limits } = args;
        let listener = TcpListener::bind((&*host, port)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {host}:{port}. Choose another --host or --port"))?;
        let (address, shutdown) = (listener.local_addr()?, shutdown_signal()?);
        tracing::info!("listening on http://{address}");

        // A thread of its own, so that a signal during a long load need not wait for it.
        let (server, (sender, loaded)) = (Arc::<Server>::default(), oneshot::channel());
        thread::spawn(move || {
            sender.send(options.open(&model).and_then(|model| model.start(served_model_name, &limits)))
        });
        let failure = async {
            server.provide(loaded.await.context("loading panicked")??);
            tracing::info!("ready");
            std::future::pending().await
        };
        tokio::select! {
            failure = failure => failure,
            served = server.clone().run(listener, shutdown) => Ok(served?),
        }
    })
}

fn shutdown_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        tracing::info!("finishing the requests in flight");
    })
}
