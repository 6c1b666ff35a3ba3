//! The routes, through a real client.

use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::checkpoint::{BOS, EOS, Fixture, random_tokens};
use crate::process::Served;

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
        { "max_tokens": -1 }, { "max_tokens": 191 }, { "max_tokens": u64::MAX }, { "min_tokens": 17 }, { "n": 0 }, { "best_of": 9 },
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
