//! Downloads, from a stand-in hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::checkpoint::Fixture;
use crate::process::{Invocation, mkml};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";
const CUT: Mishap = |body| body.truncate(9000);
const FLIPPED: Mishap = |body| body[9000] ^= 1;

type Mishap = fn(&mut Vec<u8>);

/// Serves a folder as the gated repo `acme/tiny`, at `v1` and `refs/pr/1`. Weights come from a CDN on another port.
#[derive(Default)]
struct Hub {
    cdn_url: String,
    folder: PathBuf,
    commit: String,
    requests: Vec<Request>,
    /// Each befalls one download of the weights, the last one first.
    mishaps: Vec<Mishap>,
    /// Whether a body that was cut short leaves its connection open.
    stalls: bool,
    /// This many HEADs get no answer.
    stalled_heads: usize,
    stalled: Vec<TcpStream>,
    /// As a mirror, which sends every file to the CDN, and gives no size in the redirect.
    is_mirror: bool,
    ignores_ranges: bool,
    /// The headers of a 429 that every request gets for `LIMIT`, from the first.
    limit_headers: Option<&'static str>,
    limited_until: Option<Instant>,
    /// The status that every request gets.
    refusal: Option<u16>,
}

const LIMIT: Duration = Duration::from_secs(2);

struct Request {
    is_head: bool,
    is_to_cdn: bool,
    path: String,
    headers: Vec<String>,
}

impl Request {
    fn read(stream: &TcpStream, is_to_cdn: bool) -> Self {
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let first = lines.next().unwrap();
        let path = first.split(' ').nth(1).unwrap().into();
        Self { is_head: first.starts_with("HEAD"), is_to_cdn, path, headers: lines.collect() }
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

struct Answer {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Answer {
    fn empty(status: u16, headers: &str) -> Self {
        Self { status, headers: headers.into(), body: Vec::new() }
    }
}

impl Hub {
    fn start(self, fixture: &Fixture) -> (String, Arc<Mutex<Self>>) {
        let bind = || TcpListener::bind("127.0.0.1:0").unwrap();
        let url_of = |listener: &TcpListener| format!("http://{}", listener.local_addr().unwrap());
        let front = bind();
        let cdn = bind();
        let url = url_of(&front);
        let hub = Self { cdn_url: url_of(&cdn), folder: fixture.source(), commit: COMMIT.into(), ..self };
        let hub = Arc::new(Mutex::new(hub));
        for (listener, is_cdn) in [(front, false), (cdn, true)] {
            let hub = hub.clone();
            thread::spawn(move || {
                for stream in listener.incoming() {
                    let stream = stream.unwrap();
                    let request = Request::read(&stream, is_cdn);
                    hub.lock().unwrap().serve(request, stream);
                }
            });
        }
        (url, hub)
    }

    fn serve(&mut self, request: Request, mut stream: TcpStream) {
        if request.is_head && self.stalled_heads > 0 {
            self.stalled_heads -= 1;
            self.stalled.push(stream);
            return;
        }
        let Answer { status, headers, mut body } = self.answer(&request);
        let length = body.len();
        write!(stream, "HTTP/1.1 {status} -\r\n{headers}connection: close\r\ncontent-length: {length}\r\n\r\n")
            .unwrap();
        if !request.is_head {
            if let Some(mishap) = self.mishaps.pop_if(|_| status < 300 && request.path.ends_with(WEIGHTS)) {
                mishap(&mut body);
            }
            // A client need not wait for a redirect's body.
            let _ = stream.write_all(&body);
        }
        if self.stalls {
            self.stalled.push(stream);
        }
        self.requests.push(request);
    }

    fn answer(&mut self, request: &Request) -> Answer {
        if request.is_to_cdn {
            // A second hop within the CDN must not get the token back.
            return match request.path.strip_prefix("/signed/") {
                Some(file) => self.content(request, file),
                None => Answer::empty(302, &format!("location: /signed{}\r\n", request.path)),
            };
        }
        if let Some(status) = self.refusal {
            return Answer::empty(status, "");
        }
        if let Some(headers) = self.limit_headers
            && Instant::now() < *self.limited_until.get_or_insert(Instant::now() + LIMIT)
        {
            return Answer::empty(429, headers);
        }
        if request.header("authorization") != Some("Bearer secret") {
            return Answer::empty(401, "x-error-code: GatedRepo\r\nx-error-message: Access is restricted.\r\n");
        }
        let cached = format!("/api/resolve-cache/models/acme/tiny/{}/", self.commit);
        if let Some(file) = request.path.strip_prefix(&cached) {
            let described = etag(&fs::read(self.folder.join(file)).unwrap(), false);
            let answer = self.content(request, file);
            let headers = format!("{}x-repo-commit: {}\r\netag: \"{described}\"\r\n", answer.headers, self.commit);
            return Answer { headers, ..answer };
        }
        let (revision, file) = request.path.strip_prefix("/acme/tiny/resolve/").unwrap().split_once('/').unwrap();
        if !["v1", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
            return Answer::empty(404, "x-error-code: RevisionNotFound\r\n");
        }
        let commit = format!("x-repo-commit: {}\r\n", self.commit);
        let Ok(content) = fs::read(self.folder.join(file)) else {
            return Answer::empty(404, &(commit + "x-error-code: EntryNotFound\r\n"));
        };
        let etag = format!("\"{}\"", etag(&content, file == WEIGHTS));
        if request.header("if-none-match") == Some(&etag) {
            return Answer::empty(304, &commit);
        }
        let to_cdn = format!("location: {}/{file}\r\n", self.cdn_url);
        let (status, headers) = if self.is_mirror {
            (302, format!("{to_cdn}etag: {etag}\r\n"))
        } else if file == WEIGHTS {
            let xet = format!("x-xet-hash: {}\r\n", "0".repeat(64));
            (302, format!("{to_cdn}{xet}x-linked-etag: {etag}\r\nx-linked-size: {}\r\n", content.len()))
        } else {
            (307, format!("location: {cached}{file}\r\nx-linked-etag: {etag}\r\n"))
        };
        Answer { status, headers: commit + &headers, body: b"Found. Redirecting".into() }
    }

    fn content(&self, request: &Request, file: &str) -> Answer {
        let body = fs::read(self.folder.join(file)).unwrap();
        let Some(range) = request.header("range").filter(|_| !self.ignores_ranges) else {
            return Answer { status: 200, headers: String::new(), body };
        };
        let (first, last) = range.strip_prefix("bytes=").unwrap().split_once('-').unwrap();
        let headers = format!("content-range: bytes {first}-{last}/{}\r\n", body.len());
        Answer { status: 206, headers, body: body[first.parse().unwrap()..=last.parse().unwrap()].into() }
    }

    /// Where each transfer of the weights began.
    fn offsets(&self) -> Vec<usize> {
        let transfers = self.requests.iter().filter(|request| request.path == format!("/signed/{WEIGHTS}"));
        let ranges = transfers.map(|request| request.header("range").unwrap());
        ranges.map(|range| range.split(['=', '-']).nth(1).unwrap().parse().unwrap()).collect()
    }
}

/// Weights are in LFS, and small files are git objects.
fn etag(content: &[u8], is_weights: bool) -> String {
    let object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    let hash = if is_weights { Sha256::digest(content).to_vec() } else { Sha1::digest(object).to_vec() };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn inspect_at(revision: &str, fixture: &Fixture, url: &str) -> Invocation {
    mkml("inspect")
        .env("HF_HOME", fixture.path("home"))
        .env("HF_HUB_CACHE", fixture.path("hub"))
        .env("MKML_CACHE", fixture.path("cache"))
        .env("HF_ENDPOINT", url)
        .env("NO_PROXY", "127.0.0.1")
        .env("HF_HUB_OFFLINE", "0")
        .env("HF_TOKEN", "secret")
        .args(["acme/tiny", "--revision", revision])
}

fn inspect(fixture: &Fixture, url: &str) -> Invocation {
    inspect_at("v1", fixture, url)
}

fn cached(fixture: &Fixture, path: &str) -> PathBuf {
    fixture.path("hub/models--acme--tiny").join(path)
}

fn has_the_weights(fixture: &Fixture) -> bool {
    let kept = fs::read(cached(fixture, &format!("snapshots/{COMMIT}/{WEIGHTS}"))).ok();
    kept == Some(fs::read(fixture.source().join(WEIGHTS)).unwrap())
}

#[test]
fn a_repo_is_pinned_downloaded_and_quantized_once() {
    let fixture = Fixture::new();
    let (url, hub) = Hub::default().start(&fixture);
    let error = inspect(&fixture, &url).env("HF_TOKEN", "wrong").fails();
    assert!(error.contains("HF_TOKEN") && error.contains("Access is restricted"), "{error}");
    assert!(inspect_at("v2", &fixture, &url).fails().contains("no revision v2"));
    assert!(inspect(&fixture, &url).env("HF_HUB_OFFLINE", "1").fails().contains("HF_HUB_OFFLINE"));

    assert_eq!(inspect(&fixture, &url).json()["source_commit"], COMMIT);
    assert!(has_the_weights(&fixture));
    hub.lock().unwrap().requests.clear();
    assert!(inspect(&fixture, &url).env("HF_HUB_OFFLINE", "1").succeeds().1.contains("already quantized"));
    assert!(inspect_at(COMMIT, &fixture, &url).succeeds().1.contains("already quantized"));
    assert!(hub.lock().unwrap().requests.is_empty());
}

#[test]
fn the_cache_and_the_stored_token_are_those_of_huggingface_hub() {
    let fixture = Fixture::new();
    let (url, _) = Hub::default().start(&fixture);
    fs::create_dir(fixture.path("home")).unwrap();
    fs::write(fixture.path("home/token"), "secret\n").unwrap();
    let logged_in = || inspect_at("refs/pr/1", &fixture, &url).env("HF_TOKEN", "").env("HF_TOKEN_PATH", "");
    assert!(logged_in().env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").fails().contains("HF_TOKEN"));
    logged_in().env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0").succeeds();

    assert_eq!(fs::read_to_string(cached(&fixture, "refs/refs/pr/1")).unwrap(), COMMIT);
    assert!(cached(&fixture, &format!(".no_exist/{COMMIT}/tekken.json")).exists());
    let sha256 = etag(&fs::read(fixture.source().join(WEIGHTS)).unwrap(), true);
    let target = fs::read_link(cached(&fixture, &format!("snapshots/{COMMIT}/{WEIGHTS}"))).unwrap();
    assert_eq!(target, PathBuf::from("../../blobs").join(&sha256));

    // A link whose blob was deleted.
    fs::remove_file(cached(&fixture, "blobs").join(sha256)).unwrap();
    logged_in().env("MKML_CACHE", fixture.path("another")).succeeds();
    assert!(has_the_weights(&fixture));
}

#[test]
fn a_file_in_xet_comes_by_plain_http_and_the_cdn_gets_no_token() {
    let fixture = Fixture::new();
    let (url, hub) = Hub::default().start(&fixture);
    inspect(&fixture, &url).env("HF_HUB_DISABLE_XET", "1").succeeds();
    let hub = hub.lock().unwrap();
    assert_eq!(hub.offsets(), [0]);
    for request in &hub.requests {
        assert_eq!(request.header("authorization").is_none(), request.is_to_cdn, "{}", request.path);
    }
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let fixture = Fixture::edited(json!({ "attention_bias": true }), |_, _| {});
    let (url, hub) = Hub::default().start(&fixture);
    assert!(inspect(&fixture, &url).fails().contains("attention_bias"));
    assert!(hub.lock().unwrap().requests.iter().all(|request| !request.path.contains("safetensors")));
}

#[test]
fn a_cut_or_corrupt_download_is_made_again_and_never_kept() {
    let fixture = Fixture::new();
    let mishaps = vec![FLIPPED, CUT, FLIPPED, FLIPPED, CUT, CUT];
    let (url, _) = Hub { mishaps, ignores_ranges: true, ..Hub::default() }.start(&fixture);
    let error = inspect(&fixture, &url).fails();
    assert!(error.contains("cannot download model.safetensors") && error.contains("SHA-256"), "{error}");
    assert_eq!(inspect(&fixture, &url).succeeds().1.matches("downloading model.safetensors again").count(), 2);
    assert!(has_the_weights(&fixture));
}

#[test]
fn a_cut_download_goes_on_from_where_it_stopped_even_in_the_next_run() {
    let fixture = Fixture::new();
    let nothing: Mishap = Vec::clear;
    let (url, hub) = Hub { mishaps: [[nothing; 4].as_slice(), &[CUT; 5]].concat(), ..Hub::default() }.start(&fixture);
    assert!(inspect(&fixture, &url).fails().contains("cannot download model.safetensors"));
    assert!(!has_the_weights(&fixture));
    inspect(&fixture, &url).succeeds();
    assert!(has_the_weights(&fixture));
    assert_eq!(hub.lock().unwrap().offsets(), [0, 1, 2, 3, 4, 5, 5, 5, 5, 5].map(|cuts| cuts * 9000));
}

#[test]
fn a_push_that_changes_only_the_weights_is_noticed_and_an_outage_is_named() {
    let fixture = Fixture::new();
    let (url, hub) = Hub::default().start(&fixture);
    assert_eq!(inspect(&fixture, &url).json()["source_commit"], COMMIT);

    let weights = fixture.source().join(WEIGHTS);
    let mut retrained = fs::read(&weights).unwrap();
    retrained.iter_mut().rev().take(4).for_each(|byte| *byte = 0);
    fs::write(weights, retrained).unwrap();
    let pushed = "f".repeat(40);
    hub.lock().unwrap().commit = pushed.clone();
    assert_eq!(inspect(&fixture, &url).json()["source_commit"], *pushed);

    hub.lock().unwrap().refusal = Some(503);
    let (_, log) = inspect(&fixture, &url).env("HF_HUB_OFFLINE", "1").succeeds();
    assert!(log.contains("already quantized") && !log.contains("WARN"), "{log}");
    assert!(inspect(&fixture, &url).succeeds().1.contains("WARN using the cached commit of acme/tiny"));
}

#[test]
fn a_stalled_head_or_body_times_out_by_its_own_variable() {
    let fixture = Fixture::new();
    let (url, _) = Hub { stalled_heads: 1, mishaps: vec![CUT], stalls: true, ..Hub::default() }.start(&fixture);
    let variables = ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"];
    for variable in variables {
        assert!(inspect(&fixture, &url).env(variable, "soon").fails().contains(variable));
    }
    let (_, log) = inspect(&fixture, &url).env(variables[0], "1").env(variables[1], "2").succeeds();
    assert!(log.contains("config.json again: nothing came for 1s (HF_HUB_ETAG_TIMEOUT)"), "{log}");
    assert!(log.contains("at byte 9000: nothing came for 2s (HF_HUB_DOWNLOAD_TIMEOUT)"), "{log}");
    inspect(&fixture, &url).env(variables[0], "1e30").env(variables[1], "1e30").succeeds();
}

fn assert_one_wait_of_3_seconds(limit_headers: &'static str) {
    let fixture = Fixture::new();
    let (url, _) = Hub { limit_headers: Some(limit_headers), ..Hub::default() }.start(&fixture);
    let (_, log) = inspect(&fixture, &url).succeeds();
    assert!(log.matches("the hub is limiting requests").count() == 1 && log.contains("again in 3s"), "{log}");
}

#[test]
fn a_rate_limit_is_waited_out_until_its_window_resets() {
    assert_one_wait_of_3_seconds(
        "ratelimit: \"resolvers\";r=0;t=2\r\nratelimit-policy: \"fixed window\";\"resolvers\";q=3000;w=300\r\n",
    );
}

#[test]
fn retry_after_counts_where_the_window_has_requests_left() {
    assert_one_wait_of_3_seconds("ratelimit: \"resolvers\";r=2998;t=102\r\nretry-after: 2\r\n");
}

#[test]
fn a_redirects_own_length_is_not_taken_for_the_files() {
    let fixture = Fixture::new();
    let (url, _) = Hub { is_mirror: true, ..Hub::default() }.start(&fixture);
    let (_, log) = inspect(&fixture, &url).succeeds();
    assert!(!log.contains("again") && has_the_weights(&fixture), "{log}");
}

#[test]
fn the_older_variables_and_a_home_with_a_tilde_count() {
    let fixture = Fixture::new();
    let (url, hub) = Hub::default().start(&fixture);
    let older = || {
        let inspect = inspect(&fixture, &url).env("HF_TOKEN", "").env("HUGGING_FACE_HUB_TOKEN", "secret");
        inspect.env("HF_HUB_CACHE", "").env("HF_HOME", "~/").env("HOME", fixture.path(""))
    };
    assert!(older().env("TRANSFORMERS_OFFLINE", "1").fails().contains("TRANSFORMERS_OFFLINE"));
    assert!(hub.lock().unwrap().requests.is_empty());
    older().succeeds();
    assert!(has_the_weights(&fixture));
}

#[test]
fn a_cache_as_hf_download_leaves_it_serves_while_the_hub_is_down_or_limiting() {
    let fixture = Fixture::new();
    let (url, hub) = Hub::default().start(&fixture);
    let expected = inspect(&fixture, &url).json();
    fs::remove_dir_all(cached(&fixture, ".no_exist")).unwrap();
    for (status, revision) in [(503, "v1"), (503, COMMIT), (429, "v1"), (429, COMMIT)] {
        hub.lock().unwrap().refusal = Some(status);
        let (summary, log) = inspect_at(revision, &fixture, &url).arg("--json").succeeds();
        assert_eq!(serde_json::from_str::<Value>(&summary).unwrap(), expected);
        assert!(log.contains("WARN using") && !log.contains("Asking for"), "{log}");
    }
    // Without the weights, the cache says nothing of which files the commit has.
    fs::remove_file(cached(&fixture, &format!("snapshots/{COMMIT}/{WEIGHTS}"))).unwrap();
    hub.lock().unwrap().refusal = Some(503);
    assert!(inspect(&fixture, &url).env("MKML_CACHE", fixture.path("another")).fails().contains("503"));
}

#[test]
fn a_large_file_comes_whole_in_ranges_that_are_cut_and_asks_the_hub_once() {
    let fixture = Fixture::edited(json!({ "intermediate_size": 2048 }), |_, _| {});
    let nothing: Mishap = Vec::clear;
    let (url, hub) = Hub { mishaps: vec![CUT, CUT, CUT], ..Hub::default() }.start(&fixture);
    inspect(&fixture, &url).succeeds();
    assert!(has_the_weights(&fixture));
    let mut state = hub.lock().unwrap();
    assert!((0..4).all(|range| state.offsets().contains(&(range << 20))), "{:?}", state.offsets());
    let is_redirected = |request: &&Request| !request.is_head && !request.is_to_cdn && request.path.ends_with(WEIGHTS);
    assert_eq!(state.requests.iter().filter(is_redirected).count(), 1);

    // A later range fails outright, and another arrives damaged.
    state.mishaps = vec![FLIPPED, nothing, |_| {}];
    drop(state);
    fs::remove_dir_all(fixture.path("hub")).unwrap();
    inspect(&fixture, &url).env("MKML_CACHE", fixture.path("another")).succeeds();
    assert!(has_the_weights(&fixture));
}
