//! What other servers' clients send, and the defaults that a model's own files give.

use std::fs;

use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::checkpoint::{BOS, Fixture};
use crate::http::{merged, serve};
use crate::lora_serving::{EVERY_MATRIX, fine_tune};
use crate::process::{Served, mkml};

const CHAT: &str = "/v1/chat/completions";
const PLAIN: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";

fn with_template(template: &str) -> Fixture {
    let fixture = Fixture::new();
    fs::write(fixture.source().join("chat_template.jinja"), template).unwrap();
    fixture
}

fn hello(extra: Value) -> Value {
    merged(&json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 12, "seed": 1 }), &extra)
}

async fn chunks(server: &Served, route: &str, body: Value) -> Vec<Value> {
    let events = server.post(route, merged(&body, &json!({ "stream": true }))).await.text().await.unwrap();
    events.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
}

/// The prompt that the template made of a request.
async fn prompt_of(server: &Served, extra: Value) -> Value {
    let answer = server.ask(CHAT, merged(&hello(extra), &json!({ "return_token_ids": true }))).await;
    server.ask("/detokenize", json!({ "tokens": answer["prompt_token_ids"] })).await["prompt"].take()
}

#[tokio::test]
async fn thinking_is_switched_under_any_of_its_names_and_a_request_wins_over_the_server() {
    // As SmolLM3's template does, it gives the variable a default of its own.
    let switch = "{% if enable_thinking is not defined %}{% set enable_thinking = true %}{% endif %}";
    let fixture = with_template(&format!("{switch}{{{{ mood }}}}:{{{{ 'on' if enable_thinking else '</think>' }}}}"));
    let server = Served::start(&fixture.quantized("s0"), &[]);
    let quiet = Served::start(&fixture.path("s0"), &[r#"--default-chat-template-kwargs={"enable_thinking": false}"#]);
    for (extra, usual, by_flag) in [
        (json!({}), ":on", ":</think>"),
        (json!({ "enable_thinking": false }), ":</think>", ":</think>"),
        (json!({ "reasoning_effort": "none" }), ":</think>", ":</think>"),
        (json!({ "reasoning_effort": "high" }), ":on", ":on"),
        (json!({ "template_vars": { "thinking": true, "unread": 1 } }), ":on", ":on"),
        (json!({ "chat_template_kwargs": { "mood": "wry" } }), "wry:on", "wry:</think>"),
    ] {
        assert_eq!([prompt_of(&server, extra.clone()).await, prompt_of(&quiet, extra).await], [usual, by_flag]);
    }
    let spelled = hello(json!({ "chat_template_kwargs": { "mood": "<s>" }, "return_token_ids": true }));
    assert!(!server.ask(CHAT, spelled).await["prompt_token_ids"].as_array().unwrap().contains(&json!(BOS)));

    for (extra, expected) in [
        (json!({ "chat_template_kwargs": { "enable_thinkng": false } }), "Did you mean enable_thinking?"),
        (json!({ "chat_template_kwargs": { "messages": [] } }), "chat_template_kwargs.messages cannot be set"),
        (json!({ "chat_template_kwargs": { "enable_thinking": "no" } }), "must be true or false"),
        (json!({ "enable_thinking": true, "chat_template_kwargs": { "enable_thinking": false } }), "another value"),
        (json!({ "include_reasoning": false }), "include_reasoning is not supported"),
    ] {
        let message = server.refusal(CHAT, hello(extra)).await;
        assert!(message.contains(expected), "{message}");
    }
    let raw = json!({ "prompt": "a", "enable_thinking": false });
    assert!(server.refusal("/v1/completions", raw).await.starts_with("enable_thinking is not supported on this route"));
    let typo = mkml("serve").arg(fixture.path("s0")).args(["--port=0", r#"--default-chat-template-kwargs={"mod": 1}"#]);
    assert!(typo.fails().contains("--default-chat-template-kwargs: mod is not read"));
}

#[tokio::test]
async fn a_switch_that_the_template_lacks_is_neutral_only_if_it_asks_for_what_the_model_does() {
    for (template, thinks) in [(PLAIN.into(), false), (format!("{PLAIN}<think>"), true)] {
        let fixture = with_template(&template);
        let server = Served::start(&fixture.quantized("s0"), &[]);
        for (extra, is_neutral) in [
            (json!({ "enable_thinking": true }), thinks),
            (json!({ "chat_template_kwargs": { "enable_thinking": false } }), !thinks),
            (json!({ "reasoning_effort": "none" }), !thinks),
            (json!({ "reasoning_effort": "low" }), false),
        ] {
            let status = server.post(CHAT, hello(extra.clone())).await.status();
            assert_eq!(status, if is_neutral { StatusCode::OK } else { StatusCode::BAD_REQUEST }, "{extra}");
        }
    }
}

#[tokio::test]
async fn reasoning_and_text_parts_reach_a_template_in_the_form_that_it_takes() {
    let by_key = "{% for m in messages %}({{ m.reasoning_content }}){{ m.content }}{% endfor %}";
    let by_part = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}\
        {{ '(' ~ p.thinking ~ ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}{% endfor %}";
    let text = |text: &str| json!({ "type": "text", "text": text });
    let user = json!({ "role": "user", "content": [text("a"), text("b")] });
    for (template, expected) in [(by_key, "()a\nb(why)c"), (by_part, "ab(why)c")] {
        let fixture = with_template(template);
        let server = Served::start(&fixture.quantized("s0"), &[]);
        for mut assistant in [
            json!({ "content": "c", "reasoning_content": "why" }),
            json!({ "content": [text("c")], "reasoning": "why" }),
            json!({ "content": [{ "type": "thinking", "thinking": "why" }, text("c")] }),
            json!({ "content": [{ "type": "thinking", "thinking": [text("why")] }, text("c")] }),
            json!({ "content": [{ "type": "reasoning", "text": "why" }, text("c")] }),
        ] {
            assistant["role"] = "assistant".into();
            assert_eq!(prompt_of(&server, json!({ "messages": [user, assistant] })).await, expected, "{assistant}");
        }
    }
}

#[tokio::test]
async fn a_models_generation_config_gives_what_a_request_leaves_out_and_a_fine_tunes_is_its_own() {
    let fixture = with_template(PLAIN);
    let file = json!({ "temperature": 0.6, "top_k": 3, "max_new_tokens": 5, "top_p": 7 });
    fs::write(fixture.source().join("generation_config.json"), file.to_string()).unwrap();
    let tuned = fine_tune(&fixture, "tuned", 4, EVERY_MATRIX);
    fs::write(tuned.join("generation_config.json"), r#"{"top_k": 2}"#).unwrap();
    let module = format!("--lora-modules=tuned={}", tuned.display());
    let server = Served::start(&fixture.quantized("s0"), &[&module]);
    let without = Served::start(&fixture.path("s0"), &[&module, "--generation-config=vllm"]);
    assert!(server.log.contains("temperature 0.6, top_k 3, max_tokens 5"), "{}", server.log);
    assert!(server.log.contains("not followed where top_p must be"), "{}", server.log);

    for (route, request) in
        [(CHAT, hello(json!({ "n": 8 }))), ("/v1/completions", json!({ "prompt": "a", "seed": 1, "n": 8 }))]
    {
        let choices =
            async |server: &Served, extra| server.ask(route, merged(&request, &extra)).await["choices"].take();
        for (asked, spelled_out) in [
            (json!({}), json!({ "temperature": 0.6, "top_k": 3 })),
            (json!({ "top_k": 9 }), json!({ "temperature": 0.6, "top_k": 9 })),
            (json!({ "model": "tuned" }), json!({ "model": "tuned", "top_k": 2 })),
        ] {
            let actual = choices(&server, asked.clone()).await;
            assert_eq!(actual, choices(&without, spelled_out).await);
            assert_ne!(actual, choices(&without, asked).await);
        }
    }
    let unbounded = hello(json!({ "max_tokens": null, "ignore_eos": true }));
    assert_eq!(server.ask(CHAT, unbounded).await["usage"]["completion_tokens"], 5);
}

#[tokio::test]
async fn vllms_keys_for_ids_and_usage_take_effect_and_its_others_are_refused() {
    let fixture = with_template(PLAIN);
    let server = Served::start(&fixture.quantized("s0"), &[]);
    let options = json!({ "include_usage": true, "continuous_usage_stats": true });
    let asked =
        json!({ "return_token_ids": true, "request_id": "mine", "ignore_eos": true, "stream_options": options });
    let completion = merged(&asked, &json!({ "prompt": "ab", "max_tokens": 3 }));
    let answer = server.complete(completion.clone()).await;
    assert!(
        answer["id"] == "cmpl-mine" && answer["choices"][0]["prompt_token_ids"] == json!([BOS, 97, 98]),
        "{answer}"
    );
    let streamed = chunks(&server, "/v1/completions", completion).await;
    let counts = Vec::from_iter(streamed.iter().map(|chunk| chunk["usage"]["total_tokens"].clone()));
    assert_eq!(counts, [3, 4, 5, 6, 6]);
    assert_eq!(streamed[0]["choices"][0]["prompt_token_ids"], json!([BOS, 97, 98]));
    let streamed = chunks(&server, CHAT, hello(asked)).await;
    assert_eq!(streamed[0]["prompt_token_ids"], json!(b"user: Hi\nassistant:".to_vec()));
    assert!(streamed[1..].iter().all(|chunk| chunk["prompt_token_ids"].is_null() && chunk["id"] == "chatcmpl-mine"));

    let refused = json!({
        "watermarking": true, "logprob_token_ids": [1], "return_tokens_as_token_ids": true, "priority": 1,
        "return_weight_versions": true, "return_token_offsets": true, "return_prompt_text": true, "stream_interval": 4,
        "routed_experts_prompt_start": 1, "mm_payload": "none", "mm_processor_kwargs": { "a": 1 }, "vllm_xargs": { "a": 1 },
        "media_io_kwargs": { "a": {} }, "kv_transfer_params": { "a": 1 }, "ec_transfer_params": { "a": 1 },
    });
    for (name, value) in refused.as_object().unwrap() {
        assert_eq!(server.refusal(CHAT, hello(json!({ name: value }))).await, format!("{name} is not supported"));
    }
}

/// The keys and values are those that a fresh SillyTavern 1.19 sends.
#[tokio::test]
async fn sillytaverns_defaults_are_accepted_for_each_kind_of_back_end() {
    let (_fixture, server) = serve(&[]);
    let effective = json!({
        "prompt": "abc", "max_tokens": 20, "seed": 3, "temperature": 1, "top_p": 0.95, "min_p": 0.01, "top_k": 0,
        "repetition_penalty": 1.1,
    });
    let for_all = json!({
        "model": "", "max_new_tokens": 20, "typical_p": 1, "typical": 1, "frequency_penalty": 0, "presence_penalty": 0,
        "skew": 0, "min_tokens": 0, "add_bos_token": true, "smoothing_factor": 0, "smoothing_curve": 1,
        "dry_allowed_length": 2, "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": "[\":\"]",
        "dry_penalty_last_n": 0, "max_tokens_second": 0, "stopping_strings": [], "stop": [], "truncation_length": 8192,
    });
    let for_all = merged(
        &for_all,
        &json!({
            "ban_eos_token": false, "skip_special_tokens": true, "include_reasoning": true, "top_a": 0, "tfs": 1,
            "mirostat_mode": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "custom_token_bans": "", "banned_strings": [],
            "xtc_threshold": 0.1, "xtc_probability": 0, "nsigma": 0, "top_n_sigma": 0, "min_keep": 0,
            "adaptive_target": -0.01, "adaptive_decay": 0.9, "sampler_seed": 3,
        }),
    );
    let for_most = json!({
        "rep_pen": 1.1, "rep_pen_range": 0, "repetition_penalty_range": 0, "guidance_scale": 1, "negative_prompt": "",
        "repeat_penalty": 1.1, "repeat_last_n": 0, "n_predict": 20, "num_predict": 20, "num_ctx": 8192, "mirostat": 0,
        "ignore_eos": false, "rep_pen_slope": 1,
    });
    let priority = ["temperature", "dynamic_temperature", "top_k", "top_p", "typical_p", "tfs", "min_p", "mirostat"];
    let ooba = json!({
        "min_length": 0, "num_beams": 1, "length_penalty": 1, "early_stopping": false, "sampler_priority": priority,
        "epsilon_cutoff": 0, "eta_cutoff": 0, "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0,
        "penalty_alpha": 0, "temperature_last": true, "do_sample": true,
    });
    let tabby = json!({ "repetition_decay": 0, "temperature_last": true, "speculative_ngram": false, "n": 1 });
    let kobold = json!({ "sampler_order": [6, 0, 1, 3, 4, 2, 5], "trim_stop": true, "dry_sequence_breakers": [":"] });
    let samplers = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"];
    let llama_cpp = json!({ "samplers": samplers, "logit_bias": [], "grammar": "", "cache_prompt": true });
    let mancer = json!({ "epsilon_cutoff": 0, "eta_cutoff": 0, "dynatemp_mode": 0, "custom_token_bans": [] });
    let vllm = json!({ "n": 1, "ignore_eos": false, "spaces_between_special_tokens": true });
    let aphrodite = json!({
        "temperature_last": true, "early_stopping": false, "include_stop_str_in_output": false, "eta_cutoff": 0,
        "custom_token_bans": [], "no_repeat_ngram_size": 0, "spaces_between_special_tokens": true,
    });
    let expected = server.complete(effective.clone()).await["choices"].take();
    let sent = |own: &Value| merged(&merged(&effective, &for_all), own);
    for own in [&ooba, &tabby, &kobold, &llama_cpp, &mancer]
        .map(|own| merged(&for_most, own))
        .iter()
        .chain([&vllm, &aphrodite])
    {
        assert_eq!(server.complete(sent(own)).await["choices"], expected, "{own}");
    }

    for (name, own) in [
        ("samplers", merged(&llama_cpp, &json!({ "temperature": 2 }))),
        ("sampler_order", json!({ "sampler_order": [5, 6, 0, 1, 3, 4, 2] })),
        ("adaptive_target", json!({ "adaptive_target": 0.5 })),
        ("repeat_last_n", json!({ "repeat_last_n": 0 })),
    ] {
        assert_eq!(server.refusal("/v1/completions", sent(&own)).await, format!("{name} is not supported"));
    }
}

#[tokio::test]
async fn a_model_that_the_server_lacks_gets_404_on_every_route() {
    let fixture = with_template(PLAIN);
    let server = Served::start(&fixture.quantized("s0"), &[]);
    let chat = json!({ "bot_name": "A", "user_name": "B", "generation_params": { "max_output_tokens": 1 } });
    for (route, request) in [
        ("/chat", &chat),
        ("/models/tiny/chat", &chat),
        ("/generate", &json!({ "text": "a", "max_tokens": 1 })),
        ("/v1/completions", &json!({ "prompt": "a" })),
        (CHAT, &hello(json!({}))),
        ("/tokenize", &json!({ "prompt": "a" })),
        ("/detokenize", &json!({ "tokens": [1] })),
        ("/v1/models/tiny:predict", &json!({ "instances": [chat] })),
    ] {
        server.ask(route, merged(request, &json!({ "model": "tiny" }))).await;
        let response = server.post(route, merged(request, &json!({ "model": "other" }))).await;
        assert_eq!(response.status(), StatusCode::NOT_FOUND, "{route}");
        assert_eq!(response.json::<Value>().await.unwrap()["error"]["code"], "model_not_found");
    }
    let inside = json!({ "instances": [merged(&chat, &json!({ "model": "other" }))] });
    assert_eq!(server.post("/v1/models/tiny:predict", inside).await.status(), StatusCode::NOT_FOUND);
}

#[tokio::test]
async fn only_requests_with_the_same_salt_share_cached_prompts_on_any_route() {
    let fixture = with_template(PLAIN);
    let server = Served::start(&fixture.quantized("s0"), &[]);
    let chat = |letter: &str| {
        let params = json!({ "best_of": 1, "max_output_tokens": 1 });
        json!({ "bot_name": "A", "user_name": "B", "memory": letter.repeat(70), "generation_params": params })
    };
    let mut hits = 0;
    for (route, request) in [
        ("/chat", chat("a")),
        ("/v1/models/tiny:predict", json!({ "instances": [chat("b")] })),
        ("/generate", json!({ "text": "c".repeat(70), "max_tokens": 1 })),
        ("/v1/completions", json!({ "prompt": "d".repeat(70) })),
        (CHAT, hello(json!({ "messages": [{ "role": "user", "content": "e".repeat(70) }] }))),
    ] {
        for (salt, is_cached) in [(Some("one"), false), (Some("two"), false), (None, false), (Some("one"), true)] {
            server.ask(route, merged(&request, &json!({ "cache_salt": salt }))).await;
            let metrics = server.get("/metrics").await.text().await.unwrap();
            let total = metrics.lines().find_map(|line| line.strip_prefix("mkml_cached_prompt_tokens_total "));
            let earlier = std::mem::replace(&mut hits, total.unwrap().parse::<usize>().unwrap());
            assert!(
                if is_cached { hits >= earlier + 64 } else { hits == earlier },
                "{route} {salt:?}: {earlier}, {hits}"
            );
        }
        assert!(server.refusal(route, merged(&request, &json!({ "cache_salt": "" }))).await.contains("cache_salt"));
    }
}
