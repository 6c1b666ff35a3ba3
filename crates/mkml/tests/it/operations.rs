//! A server that runs unattended: clients that leave or stall, overload, and signals.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use reqwest::StatusCode;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::checkpoint::{Fixture, random_tokens};
use crate::http::serve;
use crate::process::{Served, mkml};

const IDLE: [&str; 3] = ["mkml_requests_running 0.0\n", "mkml_requests_waiting 0.0\n", "mkml_kv_cache_usage 0.0\n"];

/// Runs for longer than any test.
pub fn endless() -> Value {
    json!({ "prompt": "a", "max_tokens": 500_000, "ignore_eos": true })
}

/// A connection on which `text` has been sent.
pub async fn connect(server: &Served, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

pub async fn send(server: &Served, body: Value) -> TcpStream {
    send_to(server, "/v1/completions", body).await
}

pub async fn send_to(server: &Served, route: &str, body: Value) -> TcpStream {
    let body = body.to_string();
    connect(server, &format!("POST {route} HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n{body}", body.len())).await
}

fn send_signal(child: &std::process::Child, signal: i32) {
    // SAFETY: the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(child.id() as i32, signal) };
}

#[tokio::test]
async fn a_long_prefill_holds_up_neither_probes_nor_short_prompts_and_ends_when_its_client_leaves() {
    let (_fixture, server) = serve(&["--kv-cache-size", "600MB", "--threads", "1"]);
    let long = send(&server, json!({ "prompt": random_tokens(400_000, 1), "max_tokens": 1 })).await;
    server.reports(&["mkml_requests_running 1.0\n"]).await;
    for probe in ["/health", "/health/live"] {
        assert_eq!(server.get(probe).await.status(), StatusCode::OK);
    }
    server.complete(json!({ "prompt": "short", "max_tokens": 3, "ignore_eos": true })).await;
    server.reports(&["vllm:num_requests_running 1.0\n", "mkml_generated_tokens_total 3\n"]).await;
    drop(long);
    server.reports(&IDLE).await;
}

#[tokio::test]
async fn a_request_that_does_not_fit_yet_waits_and_one_that_leaves_the_queue_frees_its_place() {
    let (_fixture, server) = serve(&["--kv-cache-size", "600MB", "--threads", "1"]);
    let running = send(&server, endless()).await;
    server.reports(&["mkml_requests_running 1.0\n"]).await;
    let leaving = send(&server, endless()).await;
    server.reports(&["vllm:num_requests_waiting 1.0\n"]).await;
    drop(leaving);
    server.reports(&["mkml_requests_waiting 0.0\n", "mkml_requests_running 1.0\n"]).await;

    let waiting =
        server.complete(json!({ "prompt": "a", "max_tokens": 200_000, "logit_bias": { "97": 100 }, "stop": "a" }));
    let make_room = async {
        server.reports(&["mkml_requests_waiting 1.0\n"]).await;
        drop(running);
    };
    assert_eq!(tokio::join!(waiting, make_room).0["choices"][0]["finish_reason"], "stop");
    server.reports(&IDLE).await;
}

#[tokio::test]
async fn clients_that_stall_are_dropped_and_hold_nothing() {
    let (_fixture, server) = serve(&["--client-timeout", "1", "--kv-cache-size", "600MB", "--threads", "1"]);
    let answer = async |sent: &str| {
        let (mut stream, mut answer) = (connect(&server, sent).await, String::new());
        timeout(Duration::from_secs(120), stream.read_to_string(&mut answer)).await.expect("it should close").unwrap();
        answer
    };
    let half_a_body = "POST /chat HTTP/1.1\r\nhost: x\r\ncontent-length: 100\r\n\r\n{";
    let (silent, _, late) = tokio::join!(answer(""), answer("POST /chat HT"), answer(half_a_body));
    assert!(silent.is_empty() && late.starts_with("HTTP/1.1 408") && late.contains("--client-timeout"), "{late}");

    let flood =
        json!({ "prompt": "a", "n": 8, "max_tokens": 60_000, "ignore_eos": true, "stream": true, "logprobs": 20 });
    let _unread = send(&server, flood).await;
    server.reports(&[r#"completions",status="499"} 1"#]).await;
    server.reports(&IDLE).await;
}

#[tokio::test]
async fn unfinished_bodies_hold_no_more_than_their_limit_and_give_it_back() {
    let (_fixture, server) = serve(&[]);
    let nearly_whole =
        format!("POST /chat HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n{}", 4 << 20, " ".repeat((4 << 20) - 1));
    let mut stalled = Vec::new();
    for _ in 0..32 {
        stalled.push(connect(&server, &nearly_whole).await);
    }
    server.reports(&[&format!("mkml_request_memory_bytes {}", 128 << 20)]).await;
    let ask = || server.post("/tokenize", json!({ "prompt": "x".repeat(99) }));
    assert_eq!(ask().await.status(), StatusCode::TOO_MANY_REQUESTS);
    server.reports(&[r#"status="429""#]).await;
    drop(stalled);
    let recovery = async { while ask().await.status() != StatusCode::OK {} };
    tokio::time::timeout(Duration::from_secs(60), recovery).await.expect("the memory comes back");
}

#[tokio::test]
async fn a_full_queue_gets_429_and_clients_that_leave_free_their_places() {
    let (_fixture, server) =
        serve(&["--max-num-seqs", "1", "--max-queued-requests", "1", "--kv-cache-size", "600MB", "--threads", "1"]);
    // One runs and one waits, so the first answer is the third's refusal.
    let send = || server.post("/v1/completions", endless());
    let refusal = tokio::select! { a = send() => a, b = send() => b, c = send() => c };
    assert_eq!(refusal.status(), StatusCode::TOO_MANY_REQUESTS);
    assert_eq!(refusal.headers()["retry-after"], "1");
    assert_eq!(server.get("/health").await.status(), StatusCode::OK);

    let served_again = async {
        while server.post("/v1/completions", json!({ "prompt": "a" })).await.status() != StatusCode::OK {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(120), served_again).await.expect("the abandoned requests should have been cancelled");
}

#[tokio::test]
async fn sigterm_finishes_what_was_accepted_and_exits_cleanly() {
    let (_fixture, mut server) = serve(&["--max-num-seqs", "1", "--max-queued-requests", "1", "--threads", "1"]);
    let send = async || {
        let response =
            server.post("/v1/completions", json!({ "prompt": "a", "max_tokens": 6000, "ignore_eos": true })).await;
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            send_signal(&server.child, libc::SIGTERM);
            while server.get("/health").await.status() == StatusCode::OK {}
            assert_eq!(server.get("/health/live").await.status(), StatusCode::OK);
        }
        response.json::<Value>().await.unwrap()["usage"]["completion_tokens"].as_u64()
    };
    let answers: [_; 3] = tokio::join!(send(), send(), send()).into();
    assert!(answers.contains(&None) && answers.contains(&Some(6000)), "{answers:?}");
    assert!(server.child.wait().unwrap().success());
}

#[tokio::test]
async fn a_second_ctrl_c_ends_a_drain_at_once() {
    let (_fixture, mut server) = serve(&["--kv-cache-size", "600MB", "--threads", "1"]);
    let _running = send(&server, endless()).await;
    server.reports(&["mkml_requests_running 1.0\n"]).await;
    send_signal(&server.child, libc::SIGINT);
    while server.get("/health").await.status() == StatusCode::OK {}
    assert!(server.child.try_wait().unwrap().is_none());
    send_signal(&server.child, libc::SIGINT);
    assert!(!server.child.wait().unwrap().success());
    assert!(server.later_lines.iter().any(|line| line.contains("the requests in flight were dropped")));
}

#[tokio::test]
async fn a_log_that_nobody_reads_loses_lines_and_holds_up_neither_requests_nor_sigterm() {
    let fixture = Fixture::new();
    let mut child = mkml("serve").arg(fixture.quantized("s0")).args(["--port", "0"]).spawn_with_log();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let url = log.find_map(|line| Some(line.split_once("listening on ")?.1.to_owned())).unwrap();
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(120)).build().unwrap();
    let get = async |route: &str| client.get(format!("{url}{route}")).send().await.unwrap().text().await.unwrap();
    assert!(get("/metrics").await.contains("mkml_dropped_log_lines_total 0\n"));
    for _ in 0..2000 {
        get("/nowhere").await;
    }
    assert!(!get("/metrics").await.contains("mkml_dropped_log_lines_total 0\n"));
    send_signal(&child, libc::SIGTERM);
    assert!(child.wait().unwrap().success());
}
