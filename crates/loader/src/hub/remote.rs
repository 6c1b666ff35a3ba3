//! Requests to the hub's `resolve` route.

use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use regex::Regex;
use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::failure::{Failure, network_failure, root_cause};
use super::settings::{Settings, Timeout};

pub(super) const MAX_REDIRECTS: usize = 20;
pub(super) const USER_AGENT: &str = concat!("mkml/", env!("CARGO_PKG_VERSION"));

/// A file at a revision of a repo.
pub(super) struct Remote<'a> {
    http: &'a Client,
    settings: &'a Settings,
    url: Url,
    /// Where the hub last sent a download. Its other ranges go straight there, since the hub counts requests.
    location: Mutex<Option<Url>>,
}

/// The hub's answer about a file.
pub(super) enum Lookup {
    Found(Metadata),
    /// A 404 that names no commit may be a proxy's.
    Absent {
        is_certain: bool,
    },
}

pub(super) struct Metadata {
    pub commit: String,
    /// A large file's SHA-256, or a small one's git object id.
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) struct Body {
    response: Response,
    timeout: Timeout,
    /// False if the server ignored the range, and sends the whole file.
    pub is_range: bool,
}

pub(super) fn http_client(settings: &Settings) -> Result<Client, Failure> {
    Client::builder()
        .user_agent(USER_AGENT)
        // HTTP/2 would put every range on one connection, whose rate the CDN limits.
        .http1_only()
        // A redirect's own headers describe the file.
        .redirect(Policy::none())
        // On a blocking client this bounds each read, and not the whole transfer.
        .timeout(settings.download_timeout.duration)
        .build()
        .map_err(|error| Failure::Network(root_cause(&error)))
}

impl<'a> Remote<'a> {
    pub fn new(http: &'a Client, settings: &'a Settings, repo: &str, revision: &str, file: &str) -> Self {
        let mut url = settings.endpoint.clone();
        let path = repo.split('/').chain(["resolve", revision, file]);
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(path);
        Self { http, settings, url, location: Mutex::default() }
    }

    pub fn head(&self) -> Result<Lookup, Failure> {
        let response = self.send(self.http, Method::HEAD, &self.url, None)?;
        let commit = header(&response, "x-repo-commit");
        if Failure::means_absent(response.status(), header(&response, "x-error-code")) {
            return Ok(Lookup::Absent { is_certain: commit.is_some() });
        }
        self.check(&response)?;

        let is_name = |text: &&str| is_cache_name(text);
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let own_length = header(&response, "content-length").filter(|_| !response.status().is_redirection());
        let size = header(&response, "x-linked-size").or(own_length);
        Ok(Lookup::Found(Metadata {
            commit: commit.filter(is_name).ok_or(Failure::Malformed("the answer has no valid X-Repo-Commit"))?.into(),
            etag: etag.filter(is_name).ok_or(Failure::Malformed("the answer has no valid ETag"))?.into(),
            // Some mirrors give every HEAD a length of 0.
            size: size.and_then(|size| size.parse().ok()).filter(|&size| size > 0),
        }))
    }

    /// A client with connections, and a thread for them, of its own.
    pub fn another_client(&self) -> Result<Client, Failure> {
        http_client(self.settings)
    }

    pub fn client(&self) -> &Client {
        self.http
    }

    pub fn get(&self, http: &Client, range: Option<&Range<u64>>) -> Result<Body, Failure> {
        let fetch = |url: &Url| {
            let response = self.send(http, Method::GET, url, range)?;
            self.check(&response).map(|()| response)
        };
        let location = self.location().clone();
        let response = match location.as_ref().map(fetch) {
            // A signed address expires.
            None | Some(Err(Failure::Status { .. } | Failure::Withheld(_))) => fetch(&self.url)?,
            Some(outcome) => outcome?,
        };
        *self.location() = Some(response.url().clone()).filter(|url| !self.is_hub(url));
        let is_range = range.is_some() && response.status() == StatusCode::PARTIAL_CONTENT;
        Ok(Body { response, timeout: self.settings.download_timeout, is_range })
    }

    fn location(&self) -> MutexGuard<'_, Option<Url>> {
        self.location.lock()
    }

    /// Follows redirects, a HEAD's only until one describes the file.
    fn send(&self, http: &Client, method: Method, url: &Url, range: Option<&Range<u64>>) -> Result<Response, Failure> {
        let is_head = method == Method::HEAD;
        let timeout = if is_head { self.settings.etag_timeout } else { self.settings.download_timeout };
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let mut request = http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if is_head {
                request = request.timeout(timeout.duration);
            }
            if let Some(range) = range {
                request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(token) = self.settings.token.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.bearer_auth(token);
            }
            let response = request.send().map_err(|error| network_failure(error, timeout))?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let target = header(&response, "location").and_then(|location| url.join(location).ok());
            url = target.ok_or(Failure::Malformed("a redirect leads nowhere"))?;
            let is_described = header(&response, "x-repo-commit").is_some()
                && (header(&response, "x-linked-etag").is_some() || !self.is_hub(&url));
            if is_head && is_described {
                return Ok(response);
            }
        }
        Err(Failure::Malformed("the redirects do not end"))
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.settings.endpoint.origin()
    }

    fn check(&self, response: &Response) -> Result<(), Failure> {
        let status = response.status();
        if status.is_success() || status.is_redirection() {
            return Ok(());
        }
        if status == StatusCode::TOO_MANY_REQUESTS {
            return Err(Failure::RateLimited { reset: rate_limit_reset(response) });
        }
        let [code, message] = ["x-error-code", "x-error-message"].map(|name| header(response, name));
        Err(Failure::of_refusal(status, code, message, self.is_hub(response.url())))
    }
}

impl Body {
    /// Appends up to `most` bytes. What came before a failure stays.
    pub fn read_into(&mut self, bytes: &mut Vec<u8>, most: usize) -> Result<(), Failure> {
        let outcome = self.response.by_ref().take(most as u64).read_to_end(bytes);
        outcome.map(drop).map_err(|error: io::Error| match error.downcast::<reqwest::Error>() {
            Ok(error) => network_failure(error, self.timeout),
            Err(error) => Failure::Network(root_cause(&error)),
        })
    }

    /// The bytes that it will give, if the server says.
    pub fn length(&self) -> Option<u64> {
        self.response.content_length()
    }
}

/// `RateLimit: "resolvers";r=0;t=55` says that no requests remain for 55 s. With some left, another limit was hit.
fn rate_limit_reset(response: &Response) -> Option<Duration> {
    let exhausted = Regex::new(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)").expect("a valid pattern");
    let reset = header(response, "ratelimit").and_then(|limits| Some(exhausted.captures(limits)?.get(1)?.as_str()));
    let seconds = reset.or(header(response, "retry-after"))?;
    seconds.parse().ok().map(Duration::from_secs)
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Whether a commit or an ETag can name a file in the cache.
pub(super) fn is_cache_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}
