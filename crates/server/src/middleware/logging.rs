//! Gives each request its log entry, and each response the headers that come of that entry.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;

use crate::metrics::request_log::RequestLog;
use crate::server::Server;

pub(crate) async fn keep(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    // The route's pattern, since a path is users' text.
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str);
    let record = Arc::new(RequestLog::new(route, request.headers(), server.metrics.clone()));
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;
    record.stamp(&mut response);
    response
}
