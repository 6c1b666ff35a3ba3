//! Downloads, from a stand-in hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::checkpoint::Fixture;
use crate::process::{Invocation, mkml};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

type Mishap = fn(&mut Vec<u8>);

/// Serves `folder` as the gated repo `acme/tiny`, at tag `v1`. Returns its URL, and the files asked for.
///
/// `mishaps` each befall one download of the weights.
fn hub(folder: PathBuf, mut mishaps: Vec<Mishap>) -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, asked) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (url, log) = (format!("http://{}", listener.local_addr().unwrap()), asked.clone());
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let file = ["v1", COMMIT]
                .iter()
                .find_map(|revision| path.strip_prefix(&format!("/acme/tiny/resolve/{revision}/")));
            log.lock().unwrap().extend(file.map(String::from));
            let (status, mut body) = match file.and_then(|file| fs::read(folder.join(file)).ok()) {
                _ if !head.iter().any(|line| line.ends_with("Bearer secret")) => (401, Vec::new()),
                Some(body) => (200, body),
                None => (404, Vec::new()),
            };
            let (etag, length) =
                (String::from_iter(Sha256::digest(&body).iter().map(|byte| format!("{byte:02x}"))), body.len());
            let headers =
                format!("x-repo-commit: {COMMIT}\r\netag: \"{etag}\"\r\ncontent-length: {length}\r\nconnection: close");
            write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n").unwrap();
            if head[0].starts_with("GET") {
                if let Some(mishap) = mishaps.pop_if(|_| path.ends_with(".safetensors")) {
                    mishap(&mut body);
                }
                stream.write_all(&body).unwrap();
            }
        }
    });
    (url, asked)
}

fn inspect(fixture: &Fixture, url: &str, token: &str) -> Invocation {
    let isolated = mkml("inspect").env("HF_HUB_CACHE", fixture.path("hub")).env("MKML_CACHE", fixture.path("cache"));
    isolated
        .env("HF_ENDPOINT", url)
        .env("NO_PROXY", "127.0.0.1")
        .env("HF_HUB_OFFLINE", "0")
        .env("HF_TOKEN", token)
        .arg("acme/tiny")
}

#[test]
fn a_repo_is_pinned_downloaded_and_quantized_once() {
    let fixture = Fixture::new();
    let (url, asked) = hub(fixture.source(), Vec::new());
    assert!(inspect(&fixture, &url, "wrong").args(["--revision", "v1"]).fails().contains("HF_TOKEN"));
    assert!(inspect(&fixture, &url, "secret").args(["--revision", "v2"]).fails().contains("revision"));

    let tagged = || inspect(&fixture, &url, "secret").args(["--revision", "v1"]);
    assert_eq!(tagged().json()["source_commit"], COMMIT);
    assert!(fixture.path("hub/models--acme--tiny/snapshots").join(COMMIT).join("model.safetensors").exists());
    asked.lock().unwrap().clear();
    assert!(tagged().env("HF_HUB_OFFLINE", "1").succeeds().1.contains("already quantized"));
    assert!(asked.lock().unwrap().is_empty());
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let fixture = Fixture::edited(json!({ "attention_bias": true }), |_, _| {});
    let (url, asked) = hub(fixture.source(), Vec::new());
    assert!(inspect(&fixture, &url, "secret").args(["--revision", "v1"]).fails().contains("attention_bias"));
    assert!(asked.lock().unwrap().iter().all(|file| !file.contains("safetensors")));
}

#[test]
fn a_cut_or_corrupt_download_is_made_again_and_never_kept() {
    let (fixture, cut, flipped): (_, Mishap, Mishap) =
        (Fixture::new(), |body| body.truncate(9000), |body| body[9000] ^= 1);
    let (url, _) = hub(fixture.source(), vec![flipped, cut, flipped, flipped, cut, cut]);
    let inspect = || inspect(&fixture, &url, "secret").args(["--revision", "v1"]);
    let error = inspect().fails();
    assert!(error.contains("cannot download model.safetensors") && error.contains("SHA-256"), "{error}");
    assert_eq!(inspect().succeeds().1.matches("downloading model.safetensors again").count(), 2);
    let kept = fixture.path("hub/models--acme--tiny/snapshots").join(COMMIT).join("model.safetensors");
    assert!(fs::read(kept).unwrap() == fs::read(fixture.source().join("model.safetensors")).unwrap());
}
