//! The stated limits on a request: real use is within them, and a refusal names the one that was passed.

use std::fs;

use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::chat::body;
use crate::checkpoint::Fixture;
use crate::process::Served;

const TEMPLATE: &str = "{% for m in messages %}\
    {% if m.content == 'spin' %}{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}\
    {% elif m.content == 'flood' %}{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}\
    {% elif loop.last %}{{ m.content }}{% endif %}{% endfor %}";

#[tokio::test]
async fn what_is_at_a_limit_is_answered_and_what_is_past_it_is_refused_by_name() {
    let fixture = Fixture::new();
    fs::write(fixture.source().join("chat_template.jinja"), TEMPLATE).unwrap();
    let server = Served::start(&fixture.quantized("s0"), &["--max-num-seqs", "8", "--max-queued-requests", "4"]);
    let history =
        |count: usize| body(json!({ "chat_history": vec![json!({ "sender": "Ann", "message": "Hi" }); count] }));
    let messages = |count: usize, content: &str| json!({ "messages": vec![json!({ "role": "user", "content": content }); count], "max_tokens": 1 });
    let with = |key: &str, value: Value| json!({ "prompt": "a", "max_tokens": 1, key: value });
    let at_and_past = |make: &dyn Fn(usize) -> Value, limit: usize| [limit, limit + 1].map(make);
    let template = |text: String| body(json!({ "formatter": { "prompt_template": text } }));
    let echo = |tokens: usize| json!({ "prompt": vec![vec![1; tokens]; 4], "max_tokens": 0, "echo": true, "n": 8, "logprobs": 20 });
    let cases = [
        ("/chat", at_and_past(&|count| template("{prompt}".repeat(count)), 32), "32 placeholders"),
        ("/chat", at_and_past(&|bytes| template("x".repeat(bytes)), 16_384), "16384 bytes"),
        (
            "/chat",
            at_and_past(&|bytes| body(json!({ "user_name": "x".repeat(bytes) })), 256),
            "user_name may have up to 256 bytes",
        ),
        ("/v1/completions", [echo(9), echo(1561)], "the limit is 1048576"),
        (
            "/v1/completions",
            at_and_past(&|count| with("stop_token_ids", json!(vec![1; count])), 16_384),
            "up to 16384 tokens",
        ),
        ("/chat", at_and_past(&history, 10_000), "chat_history has 10001 messages, and the limit is 10000"),
        ("/v1/chat/completions", at_and_past(&|count| messages(count, "Hi"), 10_000), "the limit is 10000"),
        ("/v1/chat/completions", [messages(1, "Hi"), messages(1, "spin")], "the limit of 2000000 steps"),
        ("/v1/chat/completions", [messages(1, "Hi"), messages(1, "flood")], "the limit of 8 MiB"),
        ("/v1/completions", at_and_past(&|count| with("stop", json!(vec!["x"; count])), 64), "up to 64 words"),
        ("/v1/completions", at_and_past(&|bytes| with("stop", "x".repeat(bytes).into()), 1024), "1 to 1024 bytes"),
        ("/v1/completions", at_and_past(&|count| with("best_of", count.into()), 8), "8, the server's --max-num-seqs"),
        (
            "/v1/completions",
            at_and_past(&|count| with("prompt", json!(vec!["a"; count])), 4),
            "4, the server's --max-queued",
        ),
        (
            "/v1/completions",
            at_and_past(&|count| with("prompt", json!(vec![1; count])), 2047),
            "the context's 2048 tokens",
        ),
        ("/v1/completions", at_and_past(&|count| with("max_tokens", count.into()), 2046), "the context's 2048 tokens"),
    ];
    for (route, [within, beyond], expected) in cases {
        server.ask(route, within).await;
        let message = server.refusal(route, beyond).await;
        assert!(message.contains(expected), "{message}");
    }

    let heavy = reqwest::Client::builder()
        .no_proxy()
        .build()
        .unwrap()
        .get(&server.url)
        .header("x-padding", "x".repeat(65 << 10));
    assert_eq!(heavy.send().await.unwrap().status(), StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);

    let padded =
        |bytes: usize| server.post("/v1/completions", format!("{}{}", r#"{"prompt":"a"}"#, " ".repeat(bytes - 14)));
    assert_eq!(padded(4 << 20).await.status(), StatusCode::OK);
    let refusal = padded((4 << 20) + 1).await;
    assert_eq!(refusal.status(), StatusCode::PAYLOAD_TOO_LARGE);
    assert!(refusal.text().await.unwrap().contains("the limit of 4 MiB"));
}
