//! Banned strings, grammars and the stage before ranking, through the server. A byte is a token.

use serde_json::{Value, json};

use crate::chat::body;
use crate::checkpoint::{EOS, Fixture, random_tokens};
use crate::cuda::on_gpu;
use crate::determinism::under_load;
use crate::drafts::similar;
use crate::http::merged;
use crate::process::{Invocation, Served, mkml};
use crate::reward::classifier;

fn serve() -> (Fixture, Served) {
    let fixture = Fixture::new();
    let server = Served::start(&fixture.quantized("q4"), &[]);
    (fixture, server)
}

/// A `logit_bias` that leaves little else.
fn favouring(letters: &str) -> Value {
    letters.bytes().map(|byte| (byte.to_string(), 100)).collect()
}

fn texts(choices: &Value) -> Vec<&str> {
    choices.as_array().unwrap().iter().map(|choice| choice["text"].as_str().unwrap()).collect()
}

/// The text and the count of tokens that a stream gives each choice.
async fn streamed(server: &Served, request: &Value) -> Vec<(String, usize)> {
    let request = merged(request, &json!({ "stream": true }));
    let mut choices = vec![(String::new(), 0); request["n"].as_u64().unwrap() as usize];
    let events = server.post("/v1/completions", request).await.text().await.unwrap();
    for chunk in events.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok()) {
        let choice = &chunk["choices"][0];
        let (text, tokens) = &mut choices[choice["index"].as_u64().unwrap() as usize];
        *text += choice["text"].as_str().unwrap();
        *tokens += choice["logprobs"]["tokens"].as_array().map_or(0, Vec::len);
    }
    choices
}

#[tokio::test]
async fn no_reply_has_a_banned_string_in_any_case_and_no_stream_shows_what_is_taken_back() {
    let (_fixture, server) = serve();
    let plain = json!({
        "prompt": "Hi", "n": 8, "max_tokens": 60, "seed": 1, "logprobs": 1, "temperature": 3, "logit_bias": favouring("abAB .é"),
    });
    let banned = ["aba", "b B", "É", "...", "ba."];
    let has_one = |text: &&str| banned.iter().any(|phrase| text.to_lowercase().contains(&phrase.to_lowercase()));
    assert!(texts(&server.complete(plain.clone()).await["choices"]).iter().all(has_one));

    for stop in [json!([]), json!(["abb", ". "])] {
        let request = merged(&plain, &json!({ "banned_strings": banned, "stop": stop }));
        let choices = server.complete(request.clone()).await["choices"].take();
        assert!(!texts(&choices).iter().any(has_one), "{choices}");
        let whole = choices.as_array().unwrap().iter().map(|choice| {
            (choice["text"].as_str().unwrap().to_owned(), choice["logprobs"]["tokens"].as_array().unwrap().len())
        });
        let whole = Vec::from_iter(whole);
        assert!(stop != json!([]) || whole.iter().all(|&(_, tokens)| tokens == 60), "{choices}");
        assert_eq!(streamed(&server, &request).await, whole);
    }
}

#[tokio::test]
async fn a_reply_after_rewinds_has_the_log_probabilities_of_its_own_tokens() {
    let (_fixture, server) = serve();
    let request = json!({
        "prompt": "Hi", "max_tokens": 70, "seed": 2, "logprobs": 0, "temperature": 3, "logit_bias": favouring("abcd"),
        "banned_strings": ["abc", "aaaa", "bb"],
    });
    let choice = server.complete(request).await["choices"][0].take();
    let forced = json!({ "prompt": "Hi", "max_tokens": 70, "logprobs": 0, "guided_choice": [choice["text"]] });
    let logprobs = &choice["logprobs"]["token_logprobs"];
    assert_eq!(logprobs.as_array().unwrap().len(), 70);
    assert_eq!(server.complete(forced).await["choices"][0]["logprobs"]["token_logprobs"], *logprobs);
}

#[tokio::test]
async fn every_candidate_matches_its_pattern_or_is_one_of_the_choices() {
    let (_fixture, server) = serve();
    let ask = async |constraint: Value| {
        let request = merged(&json!({ "prompt": "Hi", "n": 16, "max_tokens": 40, "seed": 1 }), &constraint);
        let choices = server.complete(request).await["choices"].take();
        assert!(choices.as_array().unwrap().iter().all(|choice| choice["finish_reason"] == "stop"), "{choices}");
        Vec::from_iter(texts(&choices).into_iter().map(String::from))
    };
    for pattern in [r"^[0-9]{3}-(é|你)[a-c]{1,4}$", r#"[a-z/]{2}\."x"#] {
        let whole = regex::Regex::new(&format!("^(?:{pattern})$")).unwrap();
        let replies = ask(json!({ "structured_outputs": { "regex": pattern } })).await;
        assert!(replies.iter().all(|reply| whole.is_match(reply)), "{replies:?}");
        assert_eq!(ask(json!({ "guided_regex": pattern })).await, replies);
    }
    let choices = ["yes", "yes/no", "a|b (c)", " né-e #1"];
    let mut replies = ask(json!({ "guided_choice": choices, "temperature": 9 })).await;
    replies.sort();
    replies.dedup();
    assert!(replies.len() > 2 && replies.iter().all(|reply| choices.contains(&reply.as_str())), "{replies:?}");
}

#[tokio::test]
async fn json_that_was_cut_short_loses_to_json_that_is_whole() {
    let (_fixture, server) = serve();
    let schema = json!({ "type": "array", "items": { "enum": [null, 7] }, "minItems": 1 });
    let format = json!({ "type": "json_schema", "json_schema": { "name": "list", "schema": schema } });
    let params = json!({ "best_of": 24, "max_output_tokens": 9, "temperature": 9, "response_format": format });
    let answer = server.ask("/chat", body(json!({ "generation_params": params }))).await;
    let candidates = answer["candidates"].as_array().unwrap();
    let are_cut = Vec::from_iter(candidates.iter().map(|candidate| candidate["finish_reason"] == "length"));
    assert!(are_cut.is_sorted() && !are_cut[0] && are_cut[23], "{answer}");
    for (text, is_cut) in texts(&answer["candidates"]).into_iter().zip(are_cut) {
        assert_eq!(serde_json::from_str::<Vec<Option<u8>>>(text).is_err(), is_cut, "{text}");
    }
}

#[tokio::test]
async fn a_constraint_that_cannot_be_enforced_is_refused_by_name() {
    let (_fixture, server) = serve();
    let outputs = |outputs: Value| json!({ "structured_outputs": outputs });
    let cases = [
        (outputs(json!({ "regex": "(a" })), "structured_outputs.regex cannot be enforced"),
        (outputs(json!({ "regex": r"(a)\1" })), "structured_outputs.regex cannot be enforced"),
        (outputs(json!({ "regex": "a".repeat(70_000) })), "structured_outputs.regex has 70000 bytes"),
        (outputs(json!({ "regex": "a?".repeat(30_000) })), "60000 bytes of patterns"),
        (outputs(json!({ "json": { "items": { "pattern": "a?".repeat(30_000) } } })), "60000 bytes of patterns"),
        (json!({ "notes": [{ "text": "It rains." }] }), "notes is not supported on this route"),
        (outputs(json!({ "choice": [] })), "structured_outputs.choice is empty"),
        (outputs(json!({ "grammar": "root ::= x" })), "grammar"),
        (outputs(json!({ "json": { "type": "array", "uniqueItems": true } })), "uniqueItems"),
        (outputs(json!({ "json": { "$ref": "other.json" } })), "structured_outputs.json cannot be enforced"),
        (outputs(json!({ "json": { "type": "integer", "minimum": 2, "maximum": 1 } })), "cannot be enforced"),
        (outputs(json!({ "json": "{" })), "structured_outputs.json is no JSON schema"),
        (outputs(json!({ "regex": "a", "choice": ["a"] })), "cannot be given beside"),
        (json!({ "response_format": { "type": "json_object" }, "guided_regex": "a" }), "cannot be given beside"),
        (json!({ "banned_strings": [""] }), "banned_strings takes up to"),
    ];
    for (keys, expected) in cases {
        let message = server.refusal("/v1/completions", merged(&json!({ "prompt": "Hi" }), &keys)).await;
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn the_longest_chain_of_references_is_compiled_or_refused_and_the_server_lives() {
    let (_fixture, server) = serve();
    for (links, depth) in [(2500, 0), (1500, 1), (55, 100)] {
        let link = |next: usize| {
            (0..depth).fold(json!({ "$ref": format!("#/d/{next}") }), |inner, _| json!({ "items": inner }))
        };
        let chain = Value::from_iter((1..=links).map(link).chain([json!({ "type": "integer" })]));
        let request = json!({ "prompt": "Hi", "guided_json": { "$ref": "#/d/0", "d": chain } });
        assert!([200, 400].contains(&server.post("/v1/completions", request).await.status().as_u16()));
    }
    server.complete(json!({ "prompt": "Hi" })).await;
}

#[tokio::test]
async fn a_request_replaces_a_submissions_setting_under_either_key_and_a_stop_word_may_end_a_match() {
    let fixture = Fixture::new();
    let file = fixture.path("submission.json");
    let params = json!({ "best_of": 2, "structured_outputs": { "choice": ["x"] }, "top_n_sigma": 0.001 });
    std::fs::write(&file, json!({ "model_repo": fixture.quantized("q4"), "generation_params": params }).to_string())
        .unwrap();
    let server = mkml("serve").arg("--submission").arg(file).listening();
    let ask = async |params: Value| {
        server.ask("/chat", body(json!({ "generation_params": params }))).await["candidates"].take()
    };
    let free = json!({ "response_format": { "type": "text" } });
    let greedy = ask(free.clone()).await;
    assert!(greedy[0]["text"] != "x" && greedy[0]["text"] == greedy[1]["text"]);
    let varied = ask(merged(&free, &json!({ "nsigma": 0 }))).await;
    assert_ne!(varied[0]["text"], varied[1]["text"]);
    let both = body(json!({ "generation_params": { "nsigma": 1, "top_n_sigma": 2 } }));
    assert!(server.refusal("/chat", both).await.contains("are one setting"));

    for (regex, finish) in [(r"ab(\ncd)?", "stop"), (r"ab\ncd", "length")] {
        let candidates = ask(json!({ "structured_outputs": { "regex": regex }, "logit_bias": favouring("\n") })).await;
        assert!(candidates[0]["text"] == "ab" && candidates[0]["finish_reason"] == finish, "{candidates}");
    }
}

#[tokio::test]
async fn a_cut_reply_is_trimmed_before_it_is_ranked_and_is_never_left_blank() {
    let (_fixture, server) = serve();
    let ask = async |trims: bool| {
        let params = json!({
            "best_of": 32, "max_output_tokens": 10, "temperature": 5, "logit_bias": favouring("ab! "),
            "trim_incomplete_sentence": trims,
        });
        server.ask("/chat", body(json!({ "generation_params": params }))).await["candidates"].take()
    };
    let [cut, trimmed] = [ask(false).await, ask(true).await];
    let are_unfinished = Vec::from_iter(texts(&trimmed).into_iter().map(|text| !text.ends_with('!')));
    assert!(are_unfinished.is_sorted() && !are_unfinished[0] && are_unfinished[31], "{trimmed}");
    for text in texts(&trimmed) {
        assert!(!text.is_empty() && texts(&cut).iter().any(|whole| whole.starts_with(text)), "{text}");
    }
    assert!(texts(&trimmed).iter().any(|text| !texts(&cut).contains(text)));

    let request = json!({ "prompt": "Hi", "n": 8, "seed": 1, "logit_bias": favouring("ab! "), "temperature": 5 });
    let request = merged(&request, &json!({ "trim_incomplete_sentence": true, "return_token_ids": true }));
    for choice in server.complete(request).await["choices"].as_array().unwrap() {
        assert_eq!(choice["token_ids"], json!(choice["text"].as_str().unwrap().as_bytes()));
    }
    let stream = json!({ "prompt": "Hi", "stream": true, "trim_incomplete_sentence": true });
    assert!(server.refusal("/v1/completions", stream).await.starts_with("trim_incomplete_sentence"));
}

#[tokio::test]
async fn equal_candidates_are_scored_once_and_the_reward_model_picks_among_the_choices() {
    let fixture = Fixture::new();
    let (_kept, reward) = classifier();
    let server = Served::start(&fixture.quantized("q4"), &["--reward-model", reward.to_str().unwrap()]);
    let params = json!({ "best_of": 40, "temperature": 9, "structured_outputs": { "choice": ["x", "y", "z"] } });
    let answer = server.ask("/chat", body(json!({ "generation_params": params }))).await;
    let candidates = answer["candidates"].as_array().unwrap();
    let mut distinct = candidates.clone();
    distinct.dedup();
    assert!(candidates.len() == 40 && distinct.len() == 3, "{answer}");
    assert!(distinct.is_sorted_by(|a, b| a["score"].as_f64() > b["score"].as_f64()));
}

#[tokio::test]
async fn a_note_near_the_end_leaves_the_prompt_before_it_cached() {
    let (_fixture, server) = serve();
    let ask = |text: &str| {
        let keys = json!({ "memory": "m".repeat(200), "notes": [{ "text": text, "depth": 1 }], "generation_params": { "best_of": 1 } });
        server.ask("/chat", body(keys))
    };
    ask("It rains.").await;
    let answer = ask("It snows.").await;
    let input = answer["model_input"].as_str().unwrap();
    assert!(input.ends_with("Rook: Yes?\nIt snows.\nYou: Tea?\nRook:"), "{input}");
    let shared = 1 + input.find("snows").unwrap();
    assert_eq!(answer["usage"]["prompt_tokens_details"]["cached_tokens"], shared - shared % mkml_model::BLOCK_TOKENS);
}

/// One for each kind of processor, and one with all of them.
fn requests() -> [Value; 4] {
    let dry = json!({ "dry_multiplier": 2, "dry_allowed_length": 1, "xtc_probability": 0.5, "top_n_sigma": 3 });
    let banned = json!({ "banned_strings": ["ab", "ccc", "bca"] });
    let regex = json!({ "structured_outputs": { "regex": "[a-c]{5}-[ab]*c?" } });
    let all = merged(&merged(&dry, &banned), &regex);
    let mut bias = favouring("abc");
    bias[EOS.to_string()] = 97.into();
    let shared = json!({
        "prompt": random_tokens(20, 5), "n": 2, "max_tokens": 12, "seed": 3, "logprobs": 1, "logit_bias": bias, "temperature": 2,
    });
    [dry, banned, regex, all].map(|keys| merged(&shared, &keys))
}

async fn assert_same_replies(device: impl Fn(&str) -> Invocation, depths: &[&str]) {
    let (fixture, drafter) = (Fixture::new(), similar(json!({})));
    let (model, draft_model) = (fixture.quantized("q4"), drafter.quantized("q4"));
    let plain = device("serve").arg(&model).listening();
    let mut expected = Vec::new();
    for request in requests() {
        expected.push(plain.complete(request).await["choices"].take());
    }
    let pattern = regex::Regex::new("^[a-c]{5}-[ab]*c?$").unwrap();
    assert!(texts(&expected[2]).into_iter().all(|text| pattern.is_match(text)), "{}", expected[2]);
    assert!(!expected[1..].iter().step_by(2).flat_map(texts).any(|text| text.contains("ab")));

    let drafting = |depth| device("serve").arg(&model).arg("--draft-model").arg(&draft_model).arg(depth).listening();
    for server in [plain].into_iter().chain(depths.iter().map(drafting)) {
        let [a, b, c, d] = requests().map(|request| server.complete(request));
        let (_, a, b, c, d) = tokio::join!(under_load(&server), a, b, c, d);
        assert_eq!([a, b, c, d].map(|mut answer| answer["choices"].take()), *expected);
    }
}

#[tokio::test]
async fn a_seed_gives_the_same_shaped_reply_under_load_and_with_a_drafter() {
    assert_same_replies(mkml, &["--draft-tokens=1", "--draft-tokens=4"]).await;
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn so_it_does_on_the_gpu() {
    assert_same_replies(on_gpu, &["--draft-tokens=2"]).await;
}
