//! `/chat` and the routes around it.

use std::fs;

use mkml_chat::{ChatMessage, ChatTemplate, Ending, Variables};
use mkml_loader::{TextEncoder, TokenizerFiles};
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::checkpoint::{BOS, EOS, Fixture, random_tokens};
use crate::http::merged;
use crate::process::{ROOT, Served, mkml};
use crate::real_model;

fn serve(flags: &[&str]) -> (Fixture, Served) {
    let fixture = Fixture::edited(json!({ "max_position_embeddings": 4096 }), |_, _| {});
    let server = Served::start(&fixture.quantized("s0"), flags);
    (fixture, server)
}

pub fn body(extra: Value) -> Value {
    let history = [("You", "Hi"), ("Rook", "Yes?"), ("You", "Tea?")]
        .map(|(sender, message)| json!({ "sender": sender, "message": message }));
    let mut body = json!({ "memory": "A robot.", "prompt": "A bar.", "chat_history": history, "bot_name": "Rook", "user_name": "You", "seed": 1 });
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body
}

#[tokio::test]
async fn chat_formats_by_default_and_ranks_its_candidates_with_blanks_last() {
    let (_fixture, server) = serve(&["--served-model-name", "acme/rook"]);
    // With so many stop words, some replies are blank.
    let stops: Vec<_> = ('A'..='z').map(String::from).collect();
    let request = body(json!({ "generation_params": { "best_of": 24.0, "top_k": null, "stopping_words": stops } }));
    let answer = server.ask("/chat", request.clone()).await;
    assert_eq!(
        answer["model_input"],
        "Rook's Persona: A robot.\n####\nA bar.\n<START>\nYou: Hi\nRook: Yes?\nYou: Tea?\nRook:"
    );
    let candidates = answer["candidates"].as_array().unwrap();
    let order: Vec<_> =
        candidates.iter().map(|candidate| (candidate["text"] == "", -candidate["score"].as_f64().unwrap())).collect();
    assert!(order.len() == 24 && order.is_sorted() && !order[0].0 && order[23].0, "{order:?}");
    assert_eq!([&answer["model_output"], &answer["model_name"]], [&candidates[0]["text"], &json!("acme/rook")]);

    assert_eq!(server.ask("/models/acme/rook/chat", request.clone()).await["candidates"], answer["candidates"]);
    assert_eq!(server.post("/models/other/chat", &request).await.status(), StatusCode::NOT_FOUND);
    let model: Value = server.get("/v1/models/acme/rook").await.json().await.unwrap();
    assert_eq!([&model["name"], &model["ready"]], [&json!("acme/rook"), &json!(true)]);
    let instances = json!({ "instances": [request, { "text": "a", "max_tokens": 3 }] });
    let predictions = server.ask("/v1/models/acme/rook:predict", instances).await["predictions"].clone();
    assert_eq!(
        [&predictions[0]["candidates"], &predictions[1]["responses"][0]["generated_tokens"]],
        [&answer["candidates"], &json!(3)]
    );
}

#[tokio::test]
async fn chat_names_what_is_wrong_in_its_own_words() {
    let (_fixture, server) = serve(&[]);
    let cases = [
        (
            json!({ "generation_params": { "temprature": 1 } }),
            "generation_params.temprature is not a known key. Did you mean temperature?",
        ),
        (json!({ "generation_params": { "top_p": 2 } }), "generation_params.top_p must be from 0 to 1"),
        (
            json!({ "generation_params": { "max_input_tokens": 20 } }),
            "generation_params.max_input_tokens leaves 20 tokens",
        ),
        (
            json!({ "generation_params": { "max_output_tokens": 5000 } }),
            "generation_params.max_output_tokens leaves 0 tokens",
        ),
        (json!({ "formatter": { "bot_template": "{bot}: {message}" } }), "formatter.bot_template has {bot}"),
        (json!({ "chat_history": [{ "sender": "a" }] }), "chat_history[0].message is required"),
        (json!({ "bot_name": null }), "bot_name is required"),
        (json!({ "generation_params": { "colour": 1 } }), "generation_params.colour is not a known key. The keys are"),
        (
            json!({ "formatter": { "bot_template": "{bot_name}: {message\n" } }),
            "formatter.bot_template has \"{message\"",
        ),
        (json!({ "formatter": { "memory_template": "memory}\n" } }), "formatter.memory_template has \"memory}\""),
        (
            json!({ "formatter": { "user_template": "{user_name}: {{message}}" } }),
            "formatter.user_template lacks {message}",
        ),
        (json!({ "history": [["Hi", "Hello"]] }), "history holds turns"),
        (json!({ "History": { "internal": [["Hi", "Hello"]] } }), "History holds turns"),
        (json!({ "history": "You: Hi" }), "history holds turns"),
        (json!({ "message": "Hi" }), "message holds turns"),
        (json!({ "conversation": "You: Hi" }), "conversation holds turns"),
        (json!({ "contents": [{ "role": "user", "parts": [{ "text": "Hi" }] }] }), "contents holds turns"),
        (json!({ "messages": [{ "role": "user", "content": "Hi" }] }), "messages holds turns"),
        (json!({ "log": [{ "from": "human", "value": "Hi" }] }), "log holds turns"),
        (json!({ "chatHistory": [] }), "chatHistory is not a known key. Did you mean chat_history?"),
        (json!({ "promt": "A bar." }), "promt is not a known key. Did you mean prompt?"),
        (json!({ "generation_parameters": {} }), "generation_parameters is not a known key. Did you mean"),
        (json!({ "max_output_tokens": 3 }), "max_output_tokens belongs in generation_params"),
    ];
    for (extra, expected) in cases {
        let message = server.refusal("/chat", body(extra)).await;
        assert!(message.starts_with(expected), "{message}");
    }
    let message = server
        .refusal(
            "/v1/models/tiny:predict",
            json!({ "instances": [body(json!({})), { "text": "a", "num_samples": 0 }] }),
        )
        .await;
    assert!(message.starts_with("instances[1].num_samples"), "{message}");
    assert!(
        server
            .refusal("/v1/completions", json!({ "prompt": "a", "stream": true, "best_of": 2 }))
            .await
            .starts_with("best_of")
    );
    assert!(
        server
            .refusal("/v1/chat/completions", json!({ "messages": [{ "role": "user", "content": "a" }] }))
            .await
            .contains("no chat template")
    );
}

#[tokio::test]
async fn harmless_keys_and_templates_are_accepted() {
    let (_fixture, server) = serve(&[]);
    let harmless = json!({
        "user": "u", "user_id": 1, "bot_id": 2, "conversation_id": "c", "prompt_id": 3, "mode": "chat", "tags": ["a"],
        "metadata": { "text": "a" }, "generation_id": 4, "attachments": [{ "text": "a" }], "history": [],
        "conversation": "c-17", "chat": { "id": 3 }, "turns": 2,
        "formatter": { "user_template": "", "bot_template": "{\"message\": \"{message}\"} {{memory}}\n" },
    });
    let answer = server.ask("/chat", body(harmless)).await;
    assert!(answer["model_input"].as_str().unwrap().ends_with("<START>\n{\"message\": \"Yes?\"} {memory}\nRook:"));
}

#[tokio::test]
async fn a_sender_is_the_bot_or_the_user_by_name_or_role_and_anyone_else_keeps_their_name() {
    let (_fixture, server) = serve(&[]);
    let senders = ["ROOK", "Assistant", "bot", "you", "User", "human", "Mira"];
    let history = senders.map(|sender| json!({ "sender": sender, "message": "m" }));
    for (user_template, expected) in [
        ("{user_name}: {message}|", "Rook: m|Rook: m|Rook: m|You: m|You: m|You: m|Mira: m|"),
        ("> {message}|", "Rook: m|Rook: m|Rook: m|> m|> m|> m|> Mira: m|"),
    ] {
        let formatter = json!({ "user_template": user_template, "bot_template": "{bot_name}: {message}|" });
        let answer = server.ask("/chat", body(json!({ "chat_history": history, "formatter": formatter }))).await;
        assert!(answer["model_input"].as_str().unwrap().ends_with(&format!("<START>\n{expected}Rook:")), "{answer}");
    }
    let named_bot = body(json!({ "user_name": "Bot", "chat_history": [{ "sender": "bot", "message": "m" }] }));
    assert!(server.ask("/chat", named_bot).await["model_input"].as_str().unwrap().ends_with("\nBot: m\nRook:"));
}

#[tokio::test]
async fn every_submission_in_models_serves_and_a_faulty_one_is_refused_at_the_start() {
    let fixture = Fixture::edited(json!({ "max_position_embeddings": 4096 }), |_, _| {});
    let (model, long) = (
        fixture.quantized("q4"),
        vec![json!({ "sender": "You", "message": "forty bytes of chat, more or less, here" }); 90],
    );
    let endings = [
        ("l40s-long-context", "\n####\nRook:"),
        ("l40s-chatml", "assistant\nRook:"),
        ("a100-plain", "here\nRook:"),
        ("laptop", "\nRook:"),
    ];
    for (name, ending) in endings {
        let file = format!("{ROOT}/models/{name}.json");
        let params = serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap()["generation_params"].clone();
        let answer =
            Served::start(&model, &["--submission", &file]).ask("/chat", body(json!({ "chat_history": long }))).await;
        let share = answer["usage"]["prompt_tokens"].as_f64().unwrap() / params["max_input_tokens"].as_f64().unwrap();
        assert!(answer["model_input"].as_str().unwrap().ends_with(ending) && (0.6..=1.0).contains(&share), "{answer}");
        assert_eq!(json!(answer["candidates"].as_array().unwrap().len()), params["best_of"]);
    }

    let file = fixture.path("submission.json");
    let with = |key: &str, value: Value| {
        fs::write(&file, json!({ "model_repo": model, key: value }).to_string()).unwrap();
        mkml("serve").arg("--submission").arg(&file)
    };
    assert_eq!(with("model_name", "mine".into()).listening().ask("/chat", body(json!({}))).await["model_name"], "mine");
    assert!(
        with("reward_rep", "x".into())
            .arg("--port=0")
            .fails()
            .contains("reward_rep is not a known key. Did you mean reward_repo?")
    );
    let slip = || with("formatter", json!({ "bot_template": "{bot_name}: {message\n" }));
    assert!(slip().arg("--port=0").fails().contains("formatter.bot_template has"));
    let of_a_record = slip().arg("--submission-id=stored").listening().ask("/chat", body(json!({}))).await;
    assert!(of_a_record["model_input"].as_str().unwrap().contains("Rook: {message\n"), "{of_a_record}");
    assert!(
        with("generation_params", json!({ "best_of": 999 }))
            .arg("--port=0")
            .fails()
            .contains("generation_params.best_of must be")
    );
}

#[tokio::test]
async fn generate_cuts_its_input_and_ends_only_at_the_tokens_given() {
    let (_fixture, server) = serve(&[]);
    let ask = async |text: &str, extra: Value| {
        let mut body =
            json!({ "text": text, "max_tokens": 400, "num_samples": 8, "seed": 1, "temperature": 5, "top_k": 0 });
        body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        server.ask("/generate", body).await
    };
    let each = |answer: &Value, key: &str| {
        answer["responses"].as_array().unwrap().iter().map(|sample| sample[key].clone()).collect::<Vec<_>>()
    };
    let (cut, short) = (ask("long ago", json!({ "max_input_tokens": 4 })).await, ask("ago", json!({})).await);
    assert_eq!((&cut["prompt_tokens"], each(&cut, "text")), (&json!(4), each(&short, "text")));
    assert_eq!(each(&short, "generated_tokens"), [400; 8]);
    assert!([&short["created"], &each(&short, "finished")[0], &short["finished"]].map(Value::as_f64).is_sorted());
    assert!(each(&ask("ago", json!({ "eos_token_ids": [EOS] })).await, "finish_reason").contains(&"stop".into()));
}

#[tokio::test]
async fn a_cache_hit_gives_the_same_bits_and_scoring_a_prompt_bypasses_it() {
    let (fixture, server) = serve(&[]);
    let uncached = Served::start(&fixture.path("s0"), &["--no-prefix-cache"]);
    let request = |length: usize, echo: bool| json!({ "prompt": random_tokens(200, 1)[..length], "n": 2, "seed": 1, "logprobs": 2, "echo": echo });
    for (length, echo, cached) in
        [(100, false, 0), (200, false, 96), (192, false, 160), (200, false, 192), (200, true, 0)]
    {
        let (ours, theirs) =
            (server.complete(request(length, echo)).await, uncached.complete(request(length, echo)).await);
        assert_eq!(ours["choices"], theirs["choices"]);
        assert_eq!(
            [&ours, &theirs].map(|answer| &answer["usage"]["prompt_tokens_details"]["cached_tokens"]),
            [cached, 0]
        );
    }
    let metrics = server.get("/metrics").await.text().await.unwrap();
    for line in [
        "mkml_cached_prompt_tokens_total 448",
        "mkml_prompt_tokens_total 892",
        "mkml_queue_seconds_count 5",
        "vllm:num_requests_running 0",
    ] {
        assert!(metrics.contains(line), "{line} in {metrics}");
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M; scripts/test runs it"]
fn stable_truncation_keeps_most_of_a_long_conversation_cached_and_the_window_full() {
    // Counts of tokens, and no timing. One candidate of one token keeps it short.
    let flags = [
        "--conversation",
        "--batch-sizes=1",
        "--requests=26",
        "--best-of=1",
        "--output-tokens=1",
        "--stable-truncation",
    ];
    let level = mkml("bench").arg(real_model::MODEL).args(flags).json()["latencies"][0].clone();
    assert!(level["cached_share"].as_f64() >= Some(0.7) && level["window_fill"].as_f64() >= Some(0.8), "{level}");
}

#[tokio::test]
async fn a_key_guards_all_but_the_open_routes_and_logs_hold_no_text() {
    let fixture = Fixture::new();
    let mut server =
        mkml("serve").arg(fixture.quantized("q4")).env("MKML_API_KEY", "sesame").arg("--log-format=json").listening();
    let schema: Value = server.get("/openapi.json").await.json().await.unwrap();
    for (path, methods) in schema["paths"].as_object().unwrap() {
        let path = path.replace("{name}", "tiny");
        let response =
            if methods["post"].is_object() { server.post(&path, "{}").await } else { server.get(&path).await };
        assert_eq!(
            response.status().as_u16(),
            if path.starts_with("/health") || path == "/metrics" || path == "/version" { 200 } else { 401 },
            "{path}"
        );
    }
    for (key, status) in [("sesam", 401), ("sesame", 200)] {
        server.api_key = Some(key);
        assert_eq!(server.post("/chat", body(json!({}))).await.status().as_u16(), status);
    }
    let mut lines = server
        .later_lines
        .iter()
        .inspect(|line| assert!(["Rook", "Tea", "sesam"].iter().all(|secret| !line.contains(secret))));
    let answered = lines.find(|line| line.contains(r#""route":"/chat","status":200"#)).unwrap();
    assert!(serde_json::from_str::<Value>(&answered).unwrap()["prompt_tokens"] == 80 && !server.log.contains("sesam"));
}

#[tokio::test]
async fn a_stream_that_is_abandoned_is_cancelled_and_counted_apart() {
    let (_fixture, server) = serve(&[]);
    let stream = |tokens: usize| {
        server.post(
            "/v1/completions",
            json!({ "prompt": "a", "n": 8, "max_tokens": tokens, "stream": true, "ignore_eos": true }),
        )
    };
    assert!(stream(2).await.text().await.unwrap().ends_with("data: [DONE]\n\n"));
    drop(stream(4000).await);
    let expected = [
        r#"completions",status="200"} 1"#,
        r#"completions",status="499"} 1"#,
        "mkml_kv_cache_usage 0.0\n",
        "mkml_generated_tokens_total 16\n",
    ];
    server.reports(&expected).await;
}

#[tokio::test]
async fn extreme_but_legal_parameters_give_an_answer() {
    let (_fixture, server) = serve(&[]);
    let cases = json!([
        { "temperature": 1e-45 }, { "temperature": 1e300 }, { "top_p": 0 }, { "top_p": 1e-30 }, { "min_p": 1 }, { "top_k": i64::MAX },
        { "repetition_penalty": 1e-30 }, { "repetition_penalty": 1e38 }, { "seed": u64::MAX }, { "seed": i64::MIN },
        { "frequency_penalty": -2, "presence_penalty": -2, "temperature": 1e-9 }, { "stop": null, "n": null, "logit_bias": null },
    ]);
    for mut case in cases.as_array().unwrap().clone() {
        (case["prompt"], case["logprobs"], case["ignore_eos"]) = ("aab".into(), 1.into(), true.into());
        let logprobs = server.complete(case.clone()).await["choices"][0]["logprobs"]["token_logprobs"].clone();
        assert_eq!(logprobs.as_array().unwrap().iter().filter(|logprob| logprob.is_f64()).count(), 16, "{case}");
    }
}

#[tokio::test]
async fn a_sentencepiece_continuation_keeps_its_leading_space_and_a_new_message_has_none() {
    let fixture = Fixture::new();
    let tokenizer = json!({
        "version": "1.0",
        "normalizer": { "type": "Sequence", "normalizers": [{ "type": "Prepend", "prepend": "▁" }, { "type": "Replace", "pattern": { "String": " " }, "content": "▁" }] },
        "decoder": { "type": "Sequence", "decoders": [
            { "type": "Replace", "pattern": { "String": "▁" }, "content": " " }, { "type": "ByteFallback" }, { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] },
        "model": { "type": "BPE", "vocab": { "▁": 0, "e": 1, "▁e": 2 }, "merges": [["▁", "e"]] },
    });
    fs::write(fixture.source().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(fixture.source().join("chat_template.jinja"), "{{ messages[-1].content }}").unwrap();
    let server = Served::start(&fixture.quantized("q4"), &[]);
    let messages = json!([{ "role": "assistant", "content": "e" }]);
    let request = json!({ "prompt": "e", "messages": messages, "max_tokens": 2, "logit_bias": { "2": 100 } });
    assert_eq!(server.complete(request.clone()).await["choices"][0]["text"], " e e");
    for (is_continued, expected) in [(false, "e e"), (true, " e e")] {
        let request = merged(&request, &json!({ "continue_final_message": is_continued }));
        let answer = server.ask("/v1/chat/completions", request.clone()).await;
        assert_eq!(answer["choices"][0]["message"]["content"], expected);

        let stream = server.post("/v1/chat/completions", merged(&request, &json!({ "stream": true }))).await;
        let stream = stream.text().await.unwrap();
        let chunks = stream.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
        let text: String =
            chunks.map(|chunk| chunk["choices"][0]["delta"]["content"].as_str().unwrap().to_owned()).collect();
        assert_eq!(text, expected);
    }
}

#[tokio::test]
async fn a_chat_starts_and_ends_as_its_template_and_its_request_say() {
    let fixture = Fixture::new();
    let template = "{% for m in messages %}{{ m.role[0] + ':' }}{{ m.content | trim if m.name else m.content }}</s>{% endfor %}\
        {% if add_generation_prompt %}a:{% endif %}";
    fs::write(fixture.source().join("chat_template.jinja"), template).unwrap();
    let server = Served::start(&fixture.quantized("s0"), &[]);
    let user = json!({ "role": "user", "content": "Hi" });
    let begun = |extra: Value| json!([user, merged(&json!({ "role": "assistant", "content": "So</s> " }), &extra)]);
    let bytes = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
    let turn = [bytes("u:Hi"), vec![EOS]].concat();
    let cases = [
        (json!({}), vec![turn.clone(), bytes("a:")]),
        (json!({ "add_special_tokens": true }), vec![vec![BOS], turn.clone(), bytes("a:")]),
        (json!({ "add_generation_prompt": false }), vec![turn.clone()]),
        (
            json!({ "messages": begun(json!({})), "continue_final_message": true }),
            vec![turn.clone(), bytes("a:So</s> ")],
        ),
        (json!({ "messages": begun(json!({ "prefix": true, "name": "trimmed" })) }), vec![turn, bytes("a:So</s>")]),
    ];
    let request = json!({ "messages": [user], "max_tokens": 1, "temperature": 0, "logprobs": true });
    for (extra, ids) in cases {
        // Equal prompts give equal bits.
        let chat = server.ask("/v1/chat/completions", merged(&request, &extra)).await;
        let plain = server.complete(merged(&request, &json!({ "prompt": ids.concat(), "logprobs": 0 }))).await;
        assert_eq!(chat["usage"]["prompt_tokens"], ids.concat().len(), "{extra}");
        assert_eq!(
            chat["choices"][0]["logprobs"]["content"][0]["logprob"],
            plain["choices"][0]["logprobs"]["token_logprobs"][0]
        );
    }
    let refused = [
        (json!({ "continue_final_message": true, "add_generation_prompt": true }), "add_generation_prompt"),
        (json!({ "messages": begun(json!({ "prefix": true, "role": "user" })) }), "messages[1].prefix"),
    ];
    for (extra, field) in refused {
        assert!(server.refusal("/v1/chat/completions", merged(&request, &extra)).await.starts_with(field));
    }
}

#[test]
fn a_template_has_pythons_methods_tests_and_operators() {
    let fixture = Fixture::new();
    let cases = [
        ("text.rsplit('i', 1)[0]", "H"),
        ("' a  b c '.rsplit(maxsplit=1) | join('|')", " a  b|c"),
        ("text.rpartition('H')[2] ~ text.removesuffix('i') ~ '-7'.zfill(4)", "iH-007"),
        ("\"they're\".title()", "They'Re"),
        ("'éaéa'.find('a', 2)", "3"),
        (
            "{'b': 'é', 'a': 1} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))",
            r#"{"a":1,"b":"\u00e9"}"#,
        ),
        ("tools is iterable", "False"),
        ("text is sequence", "True"),
        ("'%s: %02d' % (text, 7) ~ '%s%%' % messages[0].role | upper ~ 7 % 4", "Hi: 07USER%3"),
    ];
    for (expression, expected) in cases {
        let source = format!("{{% set text = messages[0].content %}}{{{{ {expression} }}}}");
        fs::write(fixture.source().join("chat_template.jinja"), source).unwrap();
        let tokenizer_files = TokenizerFiles::in_folder(&fixture.source()).unwrap();
        let encoder = TextEncoder::new(&tokenizer_files).unwrap();
        let message = ChatMessage::new("user", "Hi");
        let rendered = ChatTemplate::of(&tokenizer_files, &encoder).unwrap().render(
            vec![message],
            Ending::GenerationPrompt,
            &Variables::default(),
            &encoder,
        );
        assert_eq!(rendered.unwrap().as_str(), expected, "{expression}");
    }
}
