//! What can go wrong.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request failed: {0}. Check that the server is up, and its address")]
    Http(String),
    #[error("the request timed out")]
    TimedOut,
    #[error("{route} answered {status}: {body}")]
    Refused { route: String, status: reqwest::StatusCode, body: String },
    #[error("{0}")]
    Unhealthy(String),
    #[error(
        "the server's usage shows {reported} {kind} tokens where {asked} were asked for, so its timings would mislead"
    )]
    Shortfall { kind: &'static str, asked: usize, reported: usize },
    #[error("the server answers requests that have no API key, so --api-key has not taken effect")]
    Open,
    #[error("the server answers 401 to --api-key, so its MKML_API_KEY is another")]
    WrongKey,
    #[error("the server lists no model")]
    NoModel,
    #[error("the server lists no model named {0}")]
    UnknownModel(String),
    #[error("{asked} fine-tunes were asked for, and the server lists {listed}")]
    TooFewFineTunes { asked: usize, listed: usize },
    #[error("the server's queue was full for every request, at {0} a second")]
    AllRefused(f64),
    #[error(
        "the baseline has another workload, so the change would mislead. Give the same conversations, --live and sizes as for {0}"
    )]
    OtherWorkload(String),
    #[error("no conversation was answered by all of them")]
    NothingInCommon,
    #[error("cannot draw the plot: {0}")]
    Plot(String),
}

impl From<reqwest::Error> for Error {
    /// Only the innermost cause says anything.
    fn from(error: reqwest::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        if error.is_timeout() {
            Self::TimedOut
        } else {
            Self::Http(causes.last().map(ToString::to_string).unwrap_or_default())
        }
    }
}
