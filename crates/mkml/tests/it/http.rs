//! The routes, through a real client.

use reqwest::{Client, Method, StatusCode};
use serde_json::{Value, json};

use crate::checkpoint::{BOS, EOS, Fixture, random_tokens};
use crate::process::{Served, mkml};

pub fn serve(flags: &[&str]) -> (Fixture, Served) {
    let fixture = Fixture::edited(json!({ "max_position_embeddings": 1_024_000 }), |_, _| {});
    let server = Served::start(&fixture.quantized("s0"), flags);
    (fixture, server)
}

fn choices(answer: &Value) -> impl Iterator<Item = &Value> {
    answer["choices"].as_array().unwrap().iter()
}

#[tokio::test]
async fn tokenizing_gives_exactly_one_bos_and_round_trips() {
    let (_fixture, server) = serve(&["--served-model-name", "bot"]);
    for prompt in ["hé", "<s>hé", "<s><s>hé"] {
        assert_eq!(
            server.ask("/tokenize", json!({ "prompt": prompt })).await,
            json!({ "tokens": [BOS, 104, 195, 169], "count": 4 })
        );
    }
    let text = "naïve 你好\r\n\t</s> and more than eight tokens";
    let plain = server.ask("/tokenize", json!({ "prompt": text, "add_special_tokens": false })).await;
    assert_eq!(server.ask("/detokenize", plain).await["prompt"], text);
    assert_eq!(server.get("/v1/models").await.json::<Value>().await.unwrap()["data"][0]["id"], "bot");
}

#[tokio::test]
async fn best_of_returns_the_likeliest_candidates_and_counts_them_all() {
    let (_fixture, server) = serve(&[]);
    let ask = |n: usize| {
        server.complete(json!({ "prompt": "Hi", "n": n, "best_of": 6, "max_tokens": 9, "seed": -3, "logprobs": 0, "ignore_eos": true, "top_p": null }))
    };
    let (all, best) = (ask(6).await, ask(2).await);
    let total = |choice: &Value| {
        choice["logprobs"]["token_logprobs"].as_array().unwrap().iter().map(|p| p.as_f64().unwrap()).sum()
    };
    let mut totals: Vec<f64> = choices(&all).map(total).collect();
    totals.sort_by(|a, b| b.total_cmp(a));
    assert_eq!(choices(&best).map(total).collect::<Vec<_>>(), totals[..2]);
    assert_eq!([&best["usage"]["prompt_tokens"], &best["usage"]["completion_tokens"]], [3, 54]);
}

#[tokio::test]
async fn replies_end_at_stop_words_end_tokens_and_named_special_tokens() {
    let (_fixture, server) = serve(&[]);
    let first = async |mut body: Value, favoured: &[u32]| {
        body["logit_bias"] = favoured.iter().map(|token| (token.to_string(), 100)).collect();
        (body["prompt"], body["return_token_ids"], body["seed"]) = ("x".into(), true.into(), 1.into());
        server.complete(body).await["choices"][0].clone()
    };
    let free = first(json!({ "max_tokens": 60, "temperature": 3 }), &[97, 98]).await;
    let stopped = first(json!({ "max_tokens": 60, "temperature": 3, "stop": ["zz", "ab"] }), &[97, 98]).await;
    let cut = free["text"].as_str().unwrap().find("ab").unwrap();
    assert_eq!(stopped["text"], free["text"].as_str().unwrap()[..cut]);
    assert_eq!(stopped["token_ids"].as_array().unwrap().len(), cut + 2);
    assert_eq!([&free["finish_reason"], &stopped["finish_reason"]], ["length", "stop"]);

    assert_eq!(first(json!({}), &[EOS]).await["token_ids"], json!([EOS]));
    let ignoring = first(json!({ "ignore_eos": true, "max_tokens": 2 }), &[EOS]).await;
    assert_eq!([&ignoring["token_ids"], &ignoring["text"]], [&json!([EOS, EOS]), &json!("")]);
    assert_eq!(first(json!({ "stop": "<s>" }), &[BOS]).await["token_ids"], json!([BOS]));
    // The model has this id, and the tokenizer does not.
    assert!(
        first(json!({}), &[EOS + 1]).await["token_ids"]
            .as_array()
            .unwrap()
            .iter()
            .all(|id| id.as_u64() <= Some(EOS.into()))
    );
}

#[tokio::test]
async fn echo_scores_a_prompt_as_generation_did() {
    let (_fixture, server) = serve(&[]);
    let prompt = random_tokens(100, 4);
    let body = json!({ "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 3, "return_token_ids": true });
    let generated = server.complete(body).await["choices"][0].clone();
    let extended = [prompt, vec![generated["token_ids"][0].as_u64().unwrap() as u32]].concat();
    let echoed =
        server.complete(json!({ "prompt": [extended, "é!"], "max_tokens": 0, "echo": true, "logprobs": 3 })).await;
    let [long, short] = [0, 1].map(|index| &echoed["choices"][index]["logprobs"]);
    assert_eq!(long["token_logprobs"][0], Value::Null);
    assert_eq!(long["token_logprobs"][100], generated["logprobs"]["token_logprobs"][0]);
    assert_eq!(long["top_logprobs"][100], generated["logprobs"]["top_logprobs"][0]);
    assert_eq!(long["top_logprobs"][100].as_object().unwrap().len(), 3);
    assert_eq!(short["tokens"], json!(["<s>", "bytes:\\xc3", "bytes:\\xa9", "!"]));
    assert_eq!(short["text_offset"], json!([0, 0, 1, 1]));
    assert_eq!(echoed["choices"][1]["text"], "é!");
}

#[tokio::test]
async fn bad_requests_get_400_with_the_field_named() {
    let (_fixture, server) = serve(&["--kv-cache-size", "256KB", "--max-num-seqs", "8"]);
    assert!(server.log.contains("caps the context at 192 tokens"), "{}", server.log);
    let cases = json!([
        { "prompt": null }, { "prompt": [] }, { "prompt": [1, 270] }, { "prompt": 5 }, { "prompt": vec![1; 193] },
        { "max_tokens": -2 }, { "max_tokens": 191 }, { "max_tokens": u64::MAX }, { "min_tokens": 17 }, { "n": 0 }, { "best_of": 9 },
        { "temperature": -1 }, { "temperature": "hot" }, { "top_p": 1.5 }, { "top_k": -2 }, { "min_p": 2 },
        { "repetition_penalty": 0 }, { "frequency_penalty": 3 }, { "presence_penalty": -3 }, { "logprobs": 21 },
        { "logit_bias": { "270": 1 } }, { "logit_bias": { "a": 1 } }, { "stop": [""] }, { "stop": 3 }, { "seed": 1.5 },
        { "suffix": "x" },
    ]);
    for case in cases.as_array().unwrap() {
        let (field, value) = case.as_object().unwrap().iter().next().unwrap();
        let mut body = json!({ "prompt": "a" });
        body[field] = value.clone();
        let response = server.post("/v1/completions", body).await;
        assert_eq!(response.status(), StatusCode::BAD_REQUEST, "{case}");
        let error = response.json::<Value>().await.unwrap()["error"].clone();
        assert!(error["param"] == **field && error["message"].as_str().unwrap().contains(field), "{case}: {error}");
    }
    let never_fits = json!({ "prompt": "a", "n": 8, "max_tokens": 100 });
    assert!(server.post("/v1/completions", never_fits).await.text().await.unwrap().contains("KV cache"));
    assert_eq!(server.post("/v1/completions", "{").await.status(), StatusCode::BAD_REQUEST);
    assert_eq!(
        server.post("/v1/completions", json!({ "prompt": "a", "model": "other" })).await.status(),
        StatusCode::NOT_FOUND
    );
}

/// `base`, with the keys of `extra` too.
pub fn merged(base: &Value, extra: &Value) -> Value {
    let mut body = base.clone();
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body
}

#[tokio::test]
async fn another_servers_parameter_is_refused_by_name_on_every_route_unless_it_is_neutral() {
    let (_fixture, server) = serve(&[]);
    let refused = json!({
        "top_a": 0.2, "mirostat": 2,
        "grammar_string": "root ::= \"z\"", "ban_eos_token": true, "max_temp": 2, "dynatemp_max": 1, "dynatemp_range": 1,
        "samplers": ["top_k"], "ebnf": "root ::= \"z\"", "no_stop_trim": true, "safe_prompt": true,
        "sampling_params": { "temperature": 0 }, "repetition_detection": { "min_count": 2 }, "loop_detect_window": 4,
        "thinking_token_budget": 1, "do_sample": false,
    });
    let neutral = json!({
        "dry_multiplier": 0.0, "dry_base": 1.75, "xtc_probability": 0, "xtc_threshold": 0.1, "banned_strings": [], "tfs": 1.0,
        "mirostat": 0, "mirostat_tau": 5, "min_temp": 1, "max_temp": 1, "repeat_penalty": 1, "repeat_last_n": 64, "grammar": "",
        "temperature_last": true, "n_predict": -1, "safe_prompt": false, "stream": false, "cache_prompt": true, "user": "ann",
        "logit_bias": [], "allowed_token_ids": [],
    });
    let routes = [
        ("/v1/completions", json!({ "prompt": "a", "max_tokens": 2 })),
        ("/generate", json!({ "text": "a", "max_tokens": 2 })),
        ("/chat", crate::chat::body(json!({}))),
    ];
    for (route, request) in &routes {
        server.ask(route, merged(request, &neutral)).await;
        for (name, value) in refused.as_object().unwrap() {
            let message = server.refusal(route, merged(request, &json!({ name: value }))).await;
            assert_eq!(message, format!("{name} is not supported"));
        }
    }
    for (route, request) in &routes[1..] {
        let elsewhere = json!({
            "stream": true, "min_p": 0.1, "repeat_penalty": 1.1, "dry_multiplier": 0.8, "xtc_probability": 1, "nsigma": 1,
            "banned_strings": ["a"], "regex": "a+",
        });
        for (name, value) in elsewhere.as_object().unwrap() {
            let message = server.refusal(route, merged(request, &json!({ name: value }))).await;
            assert!(message.starts_with(&format!("{name} is not supported on this route")), "{message}");
        }
    }
    let combinations = [
        ("repeat_last_n", json!({ "repeat_last_n": 64, "repeat_penalty": 1.1 })),
        ("temperature_last", json!({ "temperature_last": true, "temperature": 2, "min_p": 0.1 })),
        ("n_predict", json!({ "n_predict": 3 })),
    ];
    for (name, extra) in combinations {
        assert!(server.refusal("/v1/completions", merged(&routes[0].1, &extra)).await.starts_with(name));
    }
}

#[tokio::test]
async fn another_name_for_a_parameter_takes_effect() {
    let (_fixture, server) = serve(&[]);
    let ours =
        json!({ "prompt": "abc", "max_tokens": 30, "seed": 5, "repetition_penalty": 3, "add_special_tokens": false });
    let theirs = json!({ "prompt": "abc", "n_predict": -1, "max_length": 30, "random_seed": 5, "rep_pen": 3, "add_bos_token": false });
    assert_eq!(server.complete(theirs).await["choices"], server.complete(ours).await["choices"]);
}

#[tokio::test]
async fn minus_one_is_a_random_seed_and_all_the_tokens_that_fit() {
    let (_fixture, server) = serve(&["--max-model-len", "64"]);
    let request = json!({ "prompt": ["a", "abc"], "seed": -1, "max_tokens": -1, "ignore_eos": true });
    let answer = server.complete(request.clone()).await;
    assert_eq!(answer["usage"]["total_tokens"], 128);
    assert_ne!(answer["choices"], server.complete(request).await["choices"]);
}

#[tokio::test]
async fn only_a_full_context_has_its_code() {
    let (_fixture, server) = serve(&["--max-model-len", "64"]);
    let cases = [
        (json!({ "prompt": vec![1; 65] }), true),
        (json!({ "prompt": vec![1; 64], "max_tokens": -1 }), true),
        (json!({ "prompt": ["a", "b"], "max_tokens": 63 }), true),
        (json!({ "prompt": "a", "max_tokens": 62, "top_p": 2 }), false),
    ];
    for (request, is_full) in cases {
        let answer: Value = server.post("/v1/completions", request).await.json().await.unwrap();
        let message = answer["error"]["message"].as_str().unwrap();
        assert_eq!(answer["error"]["code"] == "context_length_exceeded", is_full, "{answer}");
        assert_eq!(message.contains("This model's maximum context length is 64 tokens"), is_full);
    }
}

#[tokio::test]
async fn special_tokens_take_room_in_a_reply_only_if_it_shows_them() {
    let (_fixture, server) = serve(&[]);
    let request = json!({ "prompt": "a", "max_tokens": 3, "logprobs": 0, "logit_bias": { BOS.to_string(): 100 } });
    let cases = [
        (json!({}), json!(["", [0, 0, 0]])),
        (json!({ "skip_special_tokens": false }), json!(["<s><s><s>", [0, 3, 6]])),
        (json!({ "skip_special_tokens": false, "stop": "><" }), json!(["<s", [0, 3]])),
        (json!({ "skip_special_tokens": false, "stop_token_ids": [BOS] }), json!(["", [0]])),
    ];
    for (extra, expected) in cases {
        let choice = &server.complete(merged(&request, &extra)).await["choices"][0];
        assert_eq!(json!([choice["text"], choice["logprobs"]["text_offset"]]), expected);
    }
}

#[tokio::test]
async fn only_the_allowed_origins_may_read_answers_and_their_preflights_need_no_key() {
    let (fixture, server) =
        serve(&["--api-key=sesame", "--allowed-origins", "https://A.example:443/", "tauri://localhost"]);
    let client = Client::builder().no_proxy().build().unwrap();
    let send = async |server: &Served, method: Method, origin: &str| {
        let request = client.request(method, format!("{}/chat", server.url)).header("origin", origin);
        let request = request.header("access-control-request-method", "POST");
        request.header("access-control-request-headers", "authorization").send().await.unwrap()
    };
    let preflight = send(&server, Method::OPTIONS, "https://a.example").await;
    assert_eq!(preflight.status(), StatusCode::OK);
    assert_eq!(preflight.headers()["access-control-allow-origin"], "https://a.example");
    assert_eq!(preflight.headers()["access-control-allow-headers"], "authorization");
    let keyless = send(&server, Method::POST, "tauri://localhost").await;
    assert_eq!(keyless.status(), StatusCode::UNAUTHORIZED);
    assert_eq!(keyless.headers()["access-control-allow-origin"], "tauri://localhost");
    assert_eq!(keyless.headers()["access-control-expose-headers"], "retry-after,x-request-id,server-timing");

    let closed = Served::start(&fixture.path("s0"), &[]);
    let open = Served::start(&fixture.path("s0"), &["--allowed-origins=*"]);
    for (server, is_allowed) in [(&server, false), (&closed, false), (&open, true)] {
        let response = send(server, Method::OPTIONS, "https://b.example").await;
        assert_eq!(response.headers().contains_key("access-control-allow-origin"), is_allowed);
    }
    assert!(mkml("serve").args(["x", "--allowed-origins=localhost:3000"]).fails().contains("a scheme and a host"));
}

#[tokio::test]
async fn a_callers_request_id_is_kept_and_its_trace_id_is_logged() {
    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    let (_fixture, server) = serve(&["--log-format=json"]);
    let client = Client::builder().no_proxy().build().unwrap();
    let send = async |id: &str, trace: &str| {
        let request = client.post(format!("{}/generate", server.url)).body(r#"{"text": "a", "max_tokens": 1}"#);
        let request = request
            .header("x-request-id", id.as_bytes())
            .header("traceparent", format!("00-{trace}-00f067aa0ba902b7-01"));
        let response = request.send().await.unwrap();
        let echoed = response.headers()["x-request-id"].to_str().unwrap().to_owned();
        assert_eq!(response.json::<Value>().await.unwrap()["request_id"], echoed);
        let line: Value = serde_json::from_str(&server.later_lines.recv().unwrap()).unwrap();
        let fields = line.get("fields").unwrap_or(&line);
        assert_eq!(fields["request_id"], echoed);
        (echoed, fields["trace_id"].clone())
    };
    assert_eq!(send(r#"edge "7" \n"#, TRACE).await, (r#"edge "7" \n"#.into(), json!(TRACE)));
    for (id, trace) in [("x".repeat(257), "0".repeat(32)), ("".into(), "z".repeat(32)), ("é".into(), "abc".into())] {
        let (own, trace) = send(&id, &trace).await;
        assert!(own.len() == 32 && trace.is_null(), "{own} {trace}");
    }
}

#[tokio::test]
async fn the_command_the_route_and_the_metric_give_one_version_and_commit() {
    let (_fixture, server) = serve(&["--api-key=sesame"]);
    let build: Value = server.get("/version").await.json().await.unwrap();
    let [version, commit] = ["version", "commit"].map(|key| build[key].as_str().unwrap());
    assert_eq!([version, commit], [env!("CARGO_PKG_VERSION"), env!("MKML_COMMIT")]);
    assert_eq!(mkml("--version").succeeds().0, format!("mkml {version} ({commit})\n"));
    server.reports(&[&format!(r#"mkml_build_info{{version="{version}",commit="{commit}"}} 1"#), "mkml_alive 1"]).await;
}
