//! Asks each of a base's servers what it has loaded.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::StatusCode;
use serde::Deserialize;

use crate::cluster::{Cluster, PodAnswer};
use crate::{Registry, Result, Status, cannot, fail};

const ROUTE: &str = "/v1/lora_store";
const TIMEOUT: Duration = Duration::from_secs(10);

/// Which servers of a base to ask.
#[derive(Clone, Copy)]
pub(crate) enum Servers<'a> {
    /// Those that are ready.
    Pods(&'a Cluster),
    /// Those on this machine that its record lists.
    Leased,
    /// A child of this command, by its address.
    Child(&'a str),
}

impl<'a> Servers<'a> {
    pub fn of(cluster: Option<&'a Cluster>) -> Self {
        cluster.map_or(Self::Leased, Self::Pods)
    }
}

#[derive(Deserialize)]
struct Report {
    /// Paths, by name.
    loaded: BTreeMap<String, String>,
    failed: BTreeMap<String, Failure>,
    #[serde(default)]
    awaiting_gate: Vec<String>,
    /// Why it cannot list the store.
    error: Option<String>,
}

#[derive(Deserialize)]
struct Failure {
    lora_path: String,
    error: String,
}

pub(super) struct Replica {
    /// For people.
    pub label: String,
    /// Or why there is none.
    report: std::result::Result<Report, String>,
}

/// How one server stands with one fine-tune. The texts name the server.
pub(super) enum Standing {
    Loaded,
    Failed(String),
    Absent,
    Unknown(String),
}

impl Replica {
    /// Fails on what no waiting would mend.
    fn new(label: String, answer: PodAnswer, base: &str) -> Result<Self> {
        let report = match answer {
            PodAnswer::Given(StatusCode::OK, body) => {
                Ok(serde_json::from_slice(&body).map_err(cannot(format_args!("read what {label} has loaded")))?)
            }
            PodAnswer::Given(StatusCode::UNAUTHORIZED, _) => {
                return fail(format!("{label} wants its API key. Give --api-key, or set MKML_API_KEY"));
            }
            PodAnswer::Given(StatusCode::NOT_FOUND, _) => {
                return fail(format!(
                    "{label} was not started to take fine-tunes. Restart it with `mkml deploy {base}`"
                ));
            }
            PodAnswer::Given(status, _) => Err(format!("{label} answers with {status}")),
            PodAnswer::Missing(cause) => Err(format!("{label} does not answer: {cause}")),
        };
        Ok(Self { label, report })
    }

    /// Whether the server keeps this fine-tune out of battles and blends.
    pub fn holds_back(&self, name: &str) -> bool {
        self.report.as_ref().is_ok_and(|report| report.awaiting_gate.iter().any(|held| held == name))
    }

    /// It goes by the path too, since the name may have been another fine-tune's a moment ago.
    pub fn standing(&self, name: &str, path: &str) -> Standing {
        let label = &self.label;
        let report = match &self.report {
            Ok(report) => report,
            Err(trouble) => return Standing::Unknown(trouble.clone()),
        };
        if report.loaded.get(name).is_some_and(|loaded| loaded == path) {
            return Standing::Loaded;
        }
        if let Some(failure) = report.failed.get(name).filter(|failure| failure.lora_path == path) {
            return Standing::Failed(format!("{label} reports: {}", failure.error));
        }
        match &report.error {
            Some(outage) => Standing::Unknown(format!("{label} cannot list the store: {outage}")),
            None => Standing::Absent,
        }
    }
}

pub(super) async fn replicas(
    registry: &Registry,
    api_key: Option<&str>,
    base: &str,
    servers: Servers<'_>,
) -> Result<Vec<Replica>> {
    let answers = ask_each(registry, api_key, base, servers, ROUTE).await?;
    answers.into_iter().map(|(label, answer)| Replica::new(label, answer, base)).collect()
}

/// Each server's label, and its answer to a GET.
pub(crate) async fn ask_each(
    registry: &Registry,
    api_key: Option<&str>,
    base: &str,
    servers: Servers<'_>,
    route: &str,
) -> Result<Vec<(String, PodAnswer)>> {
    match servers {
        Servers::Pods(cluster) => {
            let ask = async |pod: String| {
                cluster.ask_pod(&pod, route, api_key, TIMEOUT).await.map(|answer| (format!("the pod {pod}"), answer))
            };
            join_all(cluster.ready_pods().await?.into_iter().map(ask)).await.into_iter().collect()
        }
        Servers::Leased => {
            let record = registry.read(base).await?.ok_or_else(|| registry.unknown(base))?;
            if record.state() != Status::Deployed {
                return fail(format!("the base {base} has stopped"));
            }
            let mut answers = Vec::new();
            for lease in record.servers.iter().filter(|lease| lease.is_here()) {
                answers.push((format!("the server at {lease}"), ask(api_key, &lease.url, route).await?));
            }
            if answers.is_empty() {
                return fail(format!("the base {base} has no server on this machine. Run this where it has one"));
            }
            Ok(answers)
        }
        Servers::Child(url) => Ok(vec![(format!("the server at {url}"), ask(api_key, url, route).await?)]),
    }
}

async fn ask(api_key: Option<&str>, url: &str, route: &str) -> Result<PodAnswer> {
    // It is on loopback, and reading the system's certificates would take longer than the request.
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build();
    let mut request = client.map_err(cannot("make an HTTP client"))?.get(format!("{url}{route}")).timeout(TIMEOUT);
    if let Some(key) = api_key {
        request = request.bearer_auth(key);
    }
    let answer = async {
        let response = request.send().await?;
        reqwest::Result::Ok(PodAnswer::Given(response.status(), response.bytes().await?.into()))
    };
    Ok(answer.await.unwrap_or_else(|error| PodAnswer::Missing(error.to_string())))
}
