//! Other servers' parameters. Each takes effect or is refused by name, unless its value asks for nothing.
//!
//! A key that only tunes a refused one, as `mirostat_tau` does `mirostat_mode`, is harmless alone and is not listed.

use std::slice;
use std::sync::LazyLock;

use mkml_core::Model;
use serde_json::{Value, json};

use crate::ApiError;
use crate::json::Body;

/// What no route has, each with its neutral values.
static UNSUPPORTED: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let openai = json!({
        "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
        "modalities": [["text"]], "audio": [], "web_search_options": [],
        "suffix": [""],
    });
    let vllm = json!({
        "guided_grammar": [], "guided_whitespace_pattern": [],
        "structural_tag": [], "use_beam_search": [false], "length_penalty": [1], "bad_words": [[]],
        "allowed_token_ids": [[]], "truncate_prompt_tokens": [], "prompt_logprobs": [], "prompt_embeds": [],
        "logits_processors": [[]], "include_stop_str_in_output": [false], "documents": [[]], "chat_template": [],
        "repetition_detection": [{}], "thinking_token_budget": [-1], "detokenize": [true], "watermarking": [false],
    });
    let vllm_serving = json!({
        "logprob_token_ids": [[]], "return_tokens_as_token_ids": [false], "return_weight_versions": [false],
        "return_token_offsets": [false], "return_prompt_text": [false], "return_mm_kwargs": [true],
        "routed_experts_prompt_start": [0], "mm_payload": ["tensors"], "mm_processor_kwargs": [{}],
        "media_io_kwargs": [{}], "kv_transfer_params": [{}], "ec_transfer_params": [{}], "vllm_xargs": [{}],
        "priority": [0], "stream_interval": [1],
    });
    let aphrodite = json!({
        "top_a": [0], "tfs": [1], "typical_p": [1], "eta_cutoff": [0], "epsilon_cutoff": [0], "smoothing_factor": [0],
        "no_repeat_ngram_size": [0], "skew": [0],
        "mirostat_mode": [0], "custom_token_bans": [[], ""], "token_ban_ranges": [[]],
    });
    let tabby = json!({
        "banned_tokens": [[], ""], "allowed_tokens": [[], ""], "token_healing": [false],
        "typical": [1], "ban_eos_token": [false], "negative_prompt": [""], "cfg_scale": [1], "guidance_scale": [1],
        "grammar_string": [""], "response_prefix": [""], "prompt_template": [],
        "loop_detect_window": [0], "repetition_decay": [0],
    });
    let llama_cpp = json!({
        "dynatemp_range": [0], "mirostat": [0, false], "tfs_z": [1],
        "grammar": [""], "min_keep": [0, 1], "n_indent": [0], "n_probs": [0],
        "post_sampling_probs": [false], "t_max_predict_ms": [-1, 0], "lora": [[]],
    });
    let sglang = json!({
        "ebnf": [""], "stop_regex": [[], ""], "no_stop_trim": [false], "lora_path": [],
        "custom_logit_processor": [], "session_params": [{}], "return_hidden_states": [false],
        "sampling_params": [{}], "return_logprob": [false],
    });
    let mistral = json!({ "safe_prompt": [false], "prompt_mode": [], "guardrails": [[]] });
    let transformers =
        json!({ "do_sample": [true], "num_beams": [1], "penalty_alpha": [0], "encoder_repetition_penalty": [1] });
    vec![openai, vllm, vllm_serving, aphrodite, tabby, llama_cpp, sglang, mistral, transformers]
});

/// What OpenAI's routes have, and another route may lack, each with its neutral values.
static OPENAI_ONLY: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "stream": [false], "n": [1], "best_of": [1], "max_tokens": [], "min_tokens": [0], "temperature": [1],
        "top_k": [-1, 0], "top_p": [1], "min_p": [0], "repetition_penalty": [1], "frequency_penalty": [0],
        "presence_penalty": [0], "logit_bias": [{}, []], "stop": [[]], "stop_token_ids": [[]], "ignore_eos": [false],
        "skip_special_tokens": [true], "add_special_tokens": [true], "continue_final_message": [false],
        "max_completion_tokens": [], "dry_multiplier": [0], "xtc_probability": [0], "top_n_sigma": [-1, 0],
        "banned_strings": [[], ""], "trim_incomplete_sentence": [false], "response_format": [{ "type": "text" }],
        "structured_outputs": [],
    })
});

/// Other names for our own parameters, each with the value that gives way if ours is there too.
static SYNONYMS: LazyLock<[Synonym; 18]> = LazyLock::new(|| {
    let synonym = |theirs, ours, neutral| Synonym { theirs, ours, neutral };
    [
        synonym("repeat_penalty", "repetition_penalty", json!(1)),
        synonym("rep_pen", "repetition_penalty", json!(1)),
        synonym("random_seed", "seed", json!(-1)),
        synonym("sampler_seed", "seed", json!(-1)),
        synonym("num_predict", "max_tokens", json!(-1)),
        synonym("n_predict", "max_tokens", json!(-1)),
        synonym("max_length", "max_tokens", json!(-1)),
        synonym("max_new_tokens", "max_tokens", json!(-1)),
        synonym("min_length", "min_tokens", json!(0)),
        synonym("min_new_tokens", "min_tokens", json!(0)),
        synonym("stop_sequence", "stop", json!([])),
        synonym("stop_sequences", "stop", json!([])),
        synonym("stopping_strings", "stop", json!([])),
        synonym("nsigma", "top_n_sigma", json!(0)),
        synonym("dry_range", "dry_penalty_last_n", json!(0)),
        synonym("n_cmpl", "n", json!(1)),
        synonym("add_bos_token", "add_special_tokens", json!(true)),
        synonym("template_vars", "chat_template_kwargs", json!({})),
    ]
});

/// The keys that order the samplers, each with its own server's usual order of those that mkml has.
static USUAL_ORDERS: LazyLock<[(&str, Value); 3]> = LazyLock::new(|| {
    [
        ("sampler_priority", json!(["temperature", "top_k", "top_p", "min_p"])),
        ("samplers", json!(["top_k", "top_p", "min_p", "temperature"])),
        // KoboldCpp numbers them: the repetition penalty, top_k, top_p and temperature.
        ("sampler_order", json!([6, 0, 2, 5])),
    ]
});

/// Other servers' keys for a constraint, each with its key in `structured_outputs`.
const CONSTRAINTS: [(&str, &str); 6] = [
    ("guided_json", "json"),
    ("json_schema", "json"),
    ("guided_regex", "regex"),
    ("regex_pattern", "regex"),
    ("regex", "regex"),
    ("guided_choice", "choice"),
];

struct Synonym {
    theirs: &'static str,
    ours: &'static str,
    neutral: Value,
}

/// For OpenAI's routes: the body in our own words.
pub(crate) fn translated(Body(mut body): Body) -> Result<Body, ApiError> {
    if body["notes"][0].get("text").is_some() {
        return Err(ApiError::invalid("notes", "is not supported on this route. Use /chat, or a system message"));
    }
    translate_shaping(&mut body)?;
    // Neutral values go last, so that they hide no other synonym.
    let mut given: Vec<_> = SYNONYMS.iter().filter(|synonym| body.get(synonym.theirs).is_some()).collect();
    given.sort_by_key(|synonym| body[synonym.theirs] == synonym.neutral);
    for Synonym { theirs, ours, neutral } in given {
        let value = body[theirs].take();
        if body.get(ours).is_none() {
            body[ours] = value;
        } else if value != body[ours] && value != *neutral {
            return Err(ApiError::invalid(theirs, format!("is another name for {ours}, which has another value")));
        }
    }
    // llama.cpp's default is a list.
    if body["logit_bias"] == json!([]) {
        body["logit_bias"] = json!({});
    }
    Ok(Body(body))
}

/// The shapes that other servers give to DRY's settings, banned strings and constraints.
fn translate_shaping(body: &mut Value) -> Result<(), ApiError> {
    // A window of 0 is no DRY under llama.cpp's name, and everything under the others'. SillyTavern sends it to all of them.
    let is_for_another_server = body.get("truncation_length").is_some() && body.get("samplers").is_none();
    if body["dry_range"] == 0 || (body["dry_penalty_last_n"] == 0 && is_for_another_server) {
        let fields = body.as_object_mut().expect("a body is an object");
        fields.retain(|key, value| !(["dry_range", "dry_penalty_last_n"].contains(&key.as_str()) && *value == 0));
    }
    if let Some(text) = body["banned_strings"].as_str() {
        body["banned_strings"] = if text.is_empty() { json!([]) } else { json!([text]) };
    }
    if let Some(text) = body["dry_sequence_breakers"].as_str() {
        // TabbyAPI takes the list's JSON with or without its brackets.
        let list = if text.trim_start().starts_with('[') { text.into() } else { format!("[{text}]") };
        let refuse = |_| ApiError::invalid("dry_sequence_breakers", "must be a list of strings, or its JSON");
        body["dry_sequence_breakers"] = serde_json::from_str(&list).map_err(refuse)?;
    }
    for (theirs, ours) in other_constraints(body) {
        let wanted = json!({ ours: body[theirs] });
        if body.get("structured_outputs").is_some_and(|given| *given != wanted) {
            return Err(ApiError::invalid(theirs, "cannot be given beside another constraint"));
        }
        body["structured_outputs"] = wanted;
    }
    Ok(())
}

/// SillyTavern sends an empty schema where it has none.
fn other_constraints(body: &Value) -> Vec<(&'static str, &'static str)> {
    let neutral = |theirs: &str| [json!(""), if theirs == "json_schema" { json!({}) } else { Value::Null }];
    CONSTRAINTS.into_iter().filter(|(theirs, _)| is_set(body, theirs, &neutral(theirs))).collect()
}

/// For a route that has no chat template. Asking for no thinking is neutral only if the model never thinks.
pub(crate) fn refuse_template_settings(model: &Model, body: &Body) -> Result<(), ApiError> {
    let mut neutral = json!({ "chat_template_kwargs": [{}], "enable_thinking": [], "reasoning_effort": [] });
    if !model.template().may_think() {
        neutral["enable_thinking"] = json!([false]);
        neutral["reasoning_effort"] = json!(["none"]);
    }
    match asked_for(&body.0, &neutral).next() {
        Some(name) => Err(ApiError::invalid(name, "is not supported on this route. Use /v1/chat/completions")),
        None => refuse_hiding_reasoning(model, body),
    }
}

/// A reply holds the model's thinking as it was written.
pub(crate) fn refuse_hiding_reasoning(model: &Model, Body(body): &Body) -> Result<(), ApiError> {
    if body["include_reasoning"] == false && model.template().may_think() {
        return Err(ApiError::invalid("include_reasoning", "is not supported. Switch thinking off instead"));
    }
    Ok(())
}

/// For a route that has, of OpenAI's parameters, only `own`.
pub(crate) fn refuse_all_but(own: &[&str], model: &Model, body: &Body, advice: &str) -> Result<(), ApiError> {
    refuse_unsupported(body)?;
    refuse_template_settings(model, body)?;
    let Body(body) = body;
    let synonyms = SYNONYMS.iter().filter(|synonym| is_set(body, synonym.theirs, slice::from_ref(&synonym.neutral)));
    let others =
        synonyms.map(|synonym| synonym.theirs).chain(other_constraints(body).into_iter().map(|(theirs, _)| theirs));
    let mut names = asked_for(body, &OPENAI_ONLY).chain(others);
    match names.find(|name| !own.contains(name)) {
        Some(name) => Err(ApiError::invalid(name, format!("is not supported on this route. {advice}"))),
        None => Ok(()),
    }
}

/// For a body that has its defaults, since some parameters matter only beside others.
pub(crate) fn refuse_unsupported(Body(body): &Body) -> Result<(), ApiError> {
    let listed = UNSUPPORTED.iter().flat_map(|table| asked_for(body, table)).next();
    match listed.or_else(|| unsupported_combination(body)) {
        Some(name) => Err(ApiError::invalid(name, "is not supported")),
        None => Ok(()),
    }
}

/// A parameter that changes the answer only beside certain others.
fn unsupported_combination(body: &Value) -> Option<&'static str> {
    let differs = |name: &str, neutral: i64| is_set(body, name, &[neutral.into()]);
    let is_tempered = is_set(body, "temperature", &[json!(0), json!(1)]);
    let is_tempered_first =
        is_tempered && (differs("top_p", 1) || differs("min_p", 0) || differs("xtc_probability", 0));
    if body["temperature_last"] == true && is_tempered_first {
        return Some("temperature_last");
    }
    for (name, usual) in USUAL_ORDERS.iter().filter(|(name, _)| is_set(body, name, &[json!([])])) {
        let usual = usual.as_array().expect("it is a list");
        let given = body[name].as_array().into_iter().flatten().filter(|sampler| usual.contains(sampler));
        if !given.eq(usual) || (usual[0] != "temperature" && is_tempered_first) || misplaces_a_sampler(body, name) {
            return Some(name);
        }
    }
    // Aphrodite's shortcuts would weaken DRY.
    let shortcuts = ["dry_max_ngram", "dry_max_occurrences", "dry_early_exit_match_len", "dry_sequence_breaker_ids"];
    if let Some(name) =
        shortcuts.into_iter().find(|name| differs("dry_multiplier", 0) && is_set(body, name, &[json!([])]))
    {
        return Some(name);
    }
    // Any negative target is off.
    if body.get("adaptive_target").is_some_and(|target| target.as_f64().is_none_or(|target| target >= 0.0)) {
        return Some("adaptive_target");
    }

    if differs("repetition_penalty", 1) || differs("frequency_penalty", 0) || differs("presence_penalty", 0) {
        // A range of 0 is the whole text, but under llama.cpp's name alone it is no penalty at all. SillyTavern sends
        // its one setting under every name.
        let ranges = ["penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range"];
        let window = ranges.into_iter().find(|name| is_set(body, name, &[json!(-1), json!(0)]));
        let is_whole = body["repeat_last_n"] == 0 && body["rep_pen_range"] == 0;
        let window = window.or((differs("repeat_last_n", -1) && !is_whole).then_some("repeat_last_n"));
        if window.is_some() {
            return window;
        }
    }

    // Dynamic temperature is on when its upper bound is above its lower.
    let bounds =
        [("min_temp", "max_temp", 1.0), ("dynatemp_low", "dynatemp_high", 1.0), ("dynatemp_min", "dynatemp_max", 0.0)];
    bounds.into_iter().find_map(|(low, high, default)| {
        let bound = |name: &str| body[name].as_f64().unwrap_or(default);
        let given = if body.get(high).is_some() { high } else { low };
        (bound(low) < bound(high)).then_some(given)
    })
}

/// Whether an order of samplers has one that is switched on anywhere but where mkml has it. llama.cpp skips one that its
/// list lacks.
fn misplaces_a_sampler(body: &Value, order: &str) -> bool {
    let place = |sampler: &str| body[order].as_array()?.iter().position(|listed| listed == sampler);
    let samplers =
        [("dry", "dry_multiplier", false), ("top_n_sigma", "top_n_sigma", false), ("xtc", "xtc_probability", true)];
    let mut active = samplers.into_iter().filter(|(_, key, _)| body[key].as_f64().is_some_and(|value| value > 0.0));
    active.any(|(sampler, _, is_late)| match place(sampler) {
        Some(own) => ["top_k", "min_p"].into_iter().filter_map(place).any(|filter| (own > filter) != is_late),
        None => order == "samplers",
    })
}

/// The keys of `table` that the body gives a value other than those listed.
fn asked_for<'t>(body: &Value, table: &'t Value) -> impl Iterator<Item = &'t str> {
    let entries = table.as_object().into_iter().flatten();
    entries
        .filter(|(name, neutral)| is_set(body, name, neutral.as_array().map_or(&[], Vec::as_slice)))
        .map(|(name, _)| name.as_str())
}

fn is_set(body: &Value, name: &str, neutral: &[Value]) -> bool {
    body.get(name).is_some_and(|value| !neutral.contains(value))
}
