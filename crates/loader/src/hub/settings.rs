//! The variables of `huggingface_hub`, with the meanings that it gives them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use reqwest::Url;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People write a huge number for "never", which a clock cannot add.
const LONGEST_TIMEOUT: Duration = Duration::from_hours(24 * 365);

pub(super) struct Settings {
    pub endpoint: Url,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// How long the hub may take to describe a file.
    pub etag_timeout: Timeout,
    /// How long a transfer may stall.
    pub download_timeout: Timeout,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timeout {
    pub variable: &'static str,
    pub duration: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Self, String> {
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        Ok(Self {
            endpoint: endpoint()?,
            token: token(),
            cache: cache.unwrap_or_else(|| home().join("hub")),
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

fn endpoint() -> Result<Url, String> {
    let text = text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    match Url::parse(text.trim_end_matches('/')) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
        // The value is not shown, since it may hold a password.
        _ => Err(format!("HF_ENDPOINT must be an address such as {DEFAULT_ENDPOINT}")),
    }
}

fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let mut files = path("HF_TOKEN_PATH").into_iter().chain([home().join("token")]);
    let variable = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
    variable.or_else(|| files.find_map(|file| trimmed(&fs::read_to_string(file).ok()?)))
}

fn home() -> PathBuf {
    let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"))
}

fn timeout(variable: &'static str) -> Result<Timeout, String> {
    let text = text(variable).unwrap_or_else(|| "0".into());
    let duration = match text.parse::<f64>() {
        Ok(0.0) => DEFAULT_TIMEOUT,
        Ok(seconds) if seconds > 0.0 => Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT.as_secs_f64())),
        _ => return Err(format!("{variable} is {text:?}, and must be a number of seconds")),
    };
    Ok(Timeout { variable, duration })
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|flag| ["1", "true", "yes", "on"].contains(&&*flag.to_lowercase()))
}

fn text(variable: &str) -> Option<String> {
    trimmed(&env::var(variable).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// A `.env` file or a pod's manifest has no shell to expand a leading `~`.
fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map(|rest| user_home().join(rest)).unwrap_or(path))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}
