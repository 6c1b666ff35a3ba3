//! The page at `/`.

use axum::Router;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("../../playground/index.html")),
    ("/playground.css", "text/css; charset=utf-8", include_str!("../../playground/playground.css")),
    ("/playground.js", SCRIPT, include_str!("../../playground/playground.js")),
    ("/api.js", SCRIPT, include_str!("../../playground/api.js")),
    ("/export.js", SCRIPT, include_str!("../../playground/export.js")),
    ("/settings.js", SCRIPT, include_str!("../../playground/settings.js")),
    ("/storage.js", SCRIPT, include_str!("../../playground/storage.js")),
    ("/view.js", SCRIPT, include_str!("../../playground/view.js")),
];

/// Whatever a model writes, the page runs no other script and reaches no other host.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";

pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, content)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY)], content)))
    })
}
