//! Reaches a Service from outside its cluster, through the API server's proxy.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, Request, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use kube::Client;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::Cluster;
use super::api::refused;
use super::names::{SERVICE, service_name};
use crate::{Result, cannot};

/// A loopback address that leads to the Service, until it is dropped.
pub(crate) struct Tunnel {
    pub url: String,
    _task: JoinSet<std::io::Result<()>>,
}

impl Cluster {
    pub async fn tunnel(&self) -> Result<Tunnel> {
        let listener = TcpListener::bind("127.0.0.1:0").await.map_err(cannot("listen on loopback"))?;
        let url = format!("http://{}", listener.local_addr().map_err(cannot("listen on loopback"))?);
        // Only these paths, since what goes through carries the user's credentials for the cluster.
        let routes = axum::Router::new().route("/v1/models", get(forward)).route("/v1/completions", post(forward));
        let routes = routes.route("/chat", post(forward)).with_state((self.proxy.clone(), self.proxy_path()));
        Ok(Tunnel { url, _task: JoinSet::from_iter([axum::serve(listener, routes).into_future()]) })
    }

    /// What keeps the Service from answering, if anything does.
    pub(super) async fn probe(&self) -> Result<Option<String>> {
        let request =
            Request::get(self.proxy_path() + "/health").body(Vec::new()).map_err(cannot("address the Service"))?;
        let cause = match tokio::time::timeout(Duration::from_secs(10), self.proxy.request_text(request)).await {
            Ok(Ok(_)) => return Ok(None),
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
                return Err(refused("reach", SERVICE)(kube::Error::Api(status)));
            }
            Ok(Err(kube::Error::Api(status))) => status.message,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "no answer came".into(),
        };
        Ok(Some(format!("a pod is ready, but the API server does not reach it: {cause}")))
    }

    fn proxy_path(&self) -> String {
        let name = service_name(&self.id, self.placement.target);
        format!("/api/v1/namespaces/{}/services/{name}:80/proxy", self.placement.namespace)
    }
}

async fn forward(
    State((client, path)): State<(Client, String)>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    // The API server keeps the Authorization header for itself.
    let key = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    let request = Request::builder().method(method).uri(path + uri.path());
    let request = key.into_iter().fold(request, |request, key| request.header("x-api-key", key));
    let answer = async {
        let response = client.send(request.body(body.into()).map_err(kube::Error::HttpError)?).await?;
        Ok::<_, kube::Error>((response.status(), response.into_body().collect_bytes().await?))
    };
    answer.await.map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string())).into_response()
}
