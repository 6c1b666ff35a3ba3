//! `/battle`, `/vote` and blends, and the ids that tie an answer to the leaderboard.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::checkpoint::Fixture;
use crate::http::merged;
use crate::lora_serving::{EVERY_MATRIX, fine_tune};
use crate::pipeline::{Desk, id_of};
use crate::process::{Invocation, ROOT, Served, mkml};

/// The base `base`, and the fine-tunes `left` and `right`, whose replies differ.
fn serve(fixture: &Fixture) -> Invocation {
    let module = |name: &str| {
        if !fixture.path(name).exists() {
            fine_tune(fixture, name, 4, EVERY_MATRIX);
        }
        format!("{name}={}", fixture.path(name).display())
    };
    let serve = mkml("serve").arg(fixture.quantized("s0")).args(["--served-model-name=base", "--threads=1"]);
    serve.args(["--lora-modules", &module("left"), &module("right")]).env("MKML_CACHE", fixture.path("cache"))
}

fn body(changes: Value) -> Value {
    let params = json!({ "best_of": 1, "max_output_tokens": 12, "stopping_words": [] });
    merged(&json!({ "bot_name": "A", "user_name": "B", "seed": 1, "generation_params": params }), &changes)
}

async fn vote(server: &Served, battle: &Value, winner: usize) -> StatusCode {
    server.post("/vote", json!({ "battle_id": battle["battle_id"], "winner": winner })).await.status()
}

fn lines(log: &Path) -> Vec<Value> {
    fs::read_to_string(log).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_battle_is_blind_and_its_vote_goes_to_the_model_that_gave_the_reply() {
    let fixture = Fixture::new();
    let log = fixture.path("votes.jsonl");
    let server = serve(&fixture).arg("--battle-log").arg(&log).arg("--submission-id=base-id").listening();
    let reply_of =
        async |model: &Value| server.ask("/chat", body(json!({ "model": model }))).await["model_output"].clone();
    assert_ne!(reply_of(&json!("left")).await, reply_of(&json!("right")).await);

    let mut orders = BTreeSet::new();
    for round in 0..40 {
        let battle = server.ask("/battle", body(json!({}))).await;
        let keys: Vec<_> = battle.as_object().unwrap().keys().collect();
        assert_eq!(keys, ["battle_id", "replies", "finish_reasons", "truncated", "request_id"]);
        let winner = round % 2;
        let verdict = server.ask("/vote", json!({ "battle_id": battle["battle_id"], "winner": winner })).await;
        assert_eq!(reply_of(&verdict["winner"]).await, battle["replies"][winner]);
        assert!(verdict["models"][1 - winner] == verdict["loser"] && verdict["recorded"] == true, "{verdict}");
        let line = &lines(&log)[round];
        assert!(line["battle_id"] == battle["battle_id"] && line["winner"] == verdict["winner"], "{line}");
        orders.insert(verdict["models"].to_string());
    }
    assert_eq!(Vec::from_iter(orders), [r#"["left","right"]"#, r#"["right","left"]"#]);

    let battle = server.ask("/battle", body(json!({ "models": ["base-id", "left"] }))).await;
    assert_eq!(vote(&server, &battle, 0).await, StatusCode::OK);
    let line = &lines(&log)[40];
    assert_eq!(BTreeSet::from(["winner", "loser"].map(|key| line[key].as_str().unwrap())), ["base-id", "left"].into());
    for (changes, expected) in [
        (json!({ "models": ["base", "base-id"] }), "models names the same model twice"),
        (json!({ "models": ["left"] }), "models must name two"),
        (json!({ "model": "left" }), "model is not supported"),
    ] {
        assert!(server.refusal("/battle", body(changes)).await.starts_with(expected));
    }
    assert_eq!(
        server.post("/battle", body(json!({ "models": ["left", "gone"] }))).await.status(),
        StatusCode::NOT_FOUND
    );
}

#[tokio::test]
async fn a_vote_counts_once_on_any_replica_and_a_forged_or_expired_one_never() {
    let fixture = Fixture::new();
    let votes = fixture.path("votes/");
    let replica = |cache: &str| serve(&fixture).arg("--battle-log").arg(&votes).env("MKML_CACHE", fixture.path(cache));
    let [first, second] = ["one", "two"].map(|cache| replica(cache).listening());
    let battle = first.ask("/battle", body(json!({}))).await;

    let id = battle["battle_id"].as_str().unwrap();
    let changed = |at: usize| format!("{}{}{}", &id[..at], if &id[at..=at] == "A" { "B" } else { "A" }, &id[at + 1..]);
    for forged in (0..id.len()).map(changed).chain([String::new(), format!("{id}="), id[..id.len() - 4].into()]) {
        assert_eq!(vote(&second, &json!({ "battle_id": forged }), 0).await, StatusCode::BAD_REQUEST, "{forged}");
    }
    let stranger = replica("three").env("MKML_BATTLE_SECRET", "another").listening();
    assert_eq!(vote(&stranger, &battle, 0).await, StatusCode::BAD_REQUEST);
    assert_eq!(vote(&second, &battle, 2).await, StatusCode::BAD_REQUEST);

    let cast = || second.ask("/vote", json!({ "battle_id": id, "winner": 0 }));
    let (verdict, repeated) = tokio::join!(cast(), cast());
    assert!(verdict == repeated && vote(&second, &battle, 1).await == StatusCode::CONFLICT, "{verdict} {repeated}");
    // Another replica cannot know, so the leaderboard drops the repeat.
    assert_eq!(vote(&first, &battle, 0).await, StatusCode::OK);
    let rows = mkml("leaderboard").arg(&votes).env("MKML_STORE", fixture.path("store")).json();
    assert!(rows[0]["num_battles"] == 1 && rows[1]["num_battles"] == 1, "{rows}");

    let hasty = replica("four").arg("--battle-lifetime=0.001").listening();
    let battle = hasty.ask("/battle", body(json!({}))).await;
    tokio::time::sleep(Duration::from_millis(5)).await;
    assert_eq!(vote(&hasty, &battle, 0).await, StatusCode::GONE);
}

#[tokio::test]
async fn votes_carry_ties_metadata_and_rewards_and_become_pairs_only_if_the_text_is_kept() {
    let fixture = Fixture::new();
    let (_kept, reward) = crate::reward::classifier();
    let start = |log: &Path| serve(&fixture).arg("--reward-model").arg(&reward).arg("--battle-log").arg(log);
    let [log, plain_log] = ["votes.jsonl", "plain.jsonl"].map(|name| fixture.path(name));
    let server = start(&log).arg("--battle-log-text").listening();
    let metadata = json!({ "user": "ann", "app": null });
    let mut expected = Vec::new();
    let mut agreed = 0;
    for (seed, memory, winner) in
        [(1, "M", json!(0)), (2, "M", json!(1)), (3, "M", json!("tie")), (4, "</s>", json!(1))]
    {
        let chat = body(json!({ "seed": seed, "memory": memory }));
        let battle = server.ask("/battle", chat.clone()).await;
        let vote = json!({ "battle_id": battle["battle_id"], "winner": winner, "metadata": metadata });
        assert_eq!(server.ask("/vote", vote).await["winner"].is_null(), winner == "tie");
        let line = lines(&log).pop().unwrap();
        assert_eq!(line["metadata"], metadata);
        let Some(place) = winner.as_u64().map(|place| place as usize) else { continue };

        let replies = [place, 1 - place].map(|place| battle["replies"][place].as_str().unwrap().to_owned());
        let scores = server.ask("/score", merged(&chat, &json!({ "replies": replies }))).await["scores"].take();
        let [logged, scored] = [[&line["winner_reward"], &line["loser_reward"]], [&scores[0], &scores[1]]]
            .map(|pair| pair.map(|score| score.as_f64().unwrap() as f32));
        assert_eq!(logged, scored);
        agreed += usize::from(scored[0] > scored[1]);
        let [chosen, rejected] = replies.map(|reply| format!(" {reply}"));
        expected
            .push(json!({ "prompt": "A's Persona: M\n####\n\n<START>\nA:", "chosen": chosen, "rejected": rejected }));
    }
    let exported = mkml("export").args(["--format", "dpo"]).arg(&log).succeeds().0;
    let pairs = Vec::from_iter(exported.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(pairs, expected[..2], "the last spells a special token");
    let leaderboard = || mkml("leaderboard").arg(&log).env("MKML_STORE", fixture.path("store"));
    let rows = leaderboard().json();
    assert!(rows[0]["num_battles"] == 4 && rows[0]["num_ties"] == 1, "{rows}");
    assert_eq!(rows[0]["num_wins"].as_f64().unwrap().fract(), 0.5);
    assert!(leaderboard().succeeds().0.contains(&format!("agreed with the voters in {agreed} of 3 battles")));

    let plain = start(&plain_log).listening();
    let battle = plain.ask("/battle", body(json!({ "memory": "a secret" }))).await;
    let too_much = json!({ "battle_id": battle["battle_id"], "winner": 0, "metadata": "a".repeat(5000) });
    assert!(plain.refusal("/vote", too_much).await.starts_with("metadata"));
    assert_eq!(vote(&plain, &battle, 0).await, StatusCode::OK);
    assert!(lines(&plain_log).len() == 1 && !fs::read_to_string(&plain_log).unwrap().contains("secret"));
    assert!(mkml("export").arg(&plain_log).fails().contains("--battle-log-text"));
}

#[tokio::test]
async fn a_vote_that_cannot_be_kept_is_not_counted_and_may_come_again() {
    let fixture = Fixture::new();
    let log = fixture.path("votes.jsonl");
    let server = serve(&fixture).arg("--battle-log").arg(&log).listening();
    let battle = server.ask("/battle", body(json!({}))).await;
    fs::remove_file(&log).unwrap();
    fs::create_dir(&log).unwrap();
    assert_eq!(vote(&server, &battle, 0).await, StatusCode::SERVICE_UNAVAILABLE);
    fs::remove_dir(&log).unwrap();
    fs::write(&log, r#"{"battle_id": "left by a cra"#).unwrap();
    assert!(vote(&server, &battle, 0).await == StatusCode::OK && lines(&log).len() == 1);

    // The key is in the cache, so a restart keeps it.
    let battle = server.ask("/battle", body(json!({}))).await;
    let restarted = serve(&fixture).arg("--battle-log").arg(&log).listening();
    assert!(vote(&restarted, &battle, 0).await == StatusCode::OK && lines(&log).len() == 2);
    let plain = mkml("serve").arg(fixture.quantized("s0")).arg("--battle-log").arg(&log);
    assert!(plain.fails().contains("--battle-log needs fine-tunes"));
}

#[tokio::test]
async fn by_default_every_answered_vote_is_in_the_store_or_battles_are_refused() {
    let fixture = Fixture::new();
    let store = fixture.path("store");
    let server = serve(&fixture).env("MKML_STORE", &store).listening();
    let mut battles = Vec::new();
    for _ in 0..20 {
        battles.push(server.ask("/battle", body(json!({}))).await);
    }
    let statuses = join_all(battles.iter().map(|battle| vote(&server, battle, 0))).await;
    // It is killed outright.
    drop(server);
    let rows = mkml("leaderboard").env("MKML_STORE", &store).json();
    assert!(statuses == [StatusCode::OK; 20] && rows[0]["num_battles"] == 20, "{rows}");

    let under_a_file = serve(&fixture).env("MKML_STORE", fixture.path("s0/flywheel.json/store"));
    let in_the_cache = serve(&fixture).env("XDG_DATA_HOME", fixture.path("cache")).through(["env", "-u", "MKML_STORE"]);
    for (serve, status) in [(under_a_file, StatusCode::SERVICE_UNAVAILABLE), (in_the_cache, StatusCode::NOT_FOUND)] {
        let server = serve.listening();
        server.ask("/chat", body(json!({}))).await;
        let refusal = server.post("/battle", body(json!({}))).await;
        assert!(refusal.status() == status && refusal.text().await.unwrap().contains("--battle-log"));
    }
}

#[tokio::test]
async fn a_blend_draws_by_weight_for_each_turn_and_says_which_answered() {
    let fixture = Fixture::new();
    let server = serve(&fixture).arg("--blend=mix=left:3,right").arg("--enable-lora").listening();
    let turn = |number: usize| body(json!({ "chat_history": [{ "sender": "B", "message": number.to_string() }] }));
    let mut lefts = 0;
    for number in 0..200 {
        let answer = server.ask("/chat", merged(&turn(number), &json!({ "model": "mix" }))).await;
        let again = server.ask("/models/mix/chat", turn(number)).await;
        let alone = server.ask("/chat", merged(&turn(number), &json!({ "model": answer["model_name"] }))).await;
        assert!(answer["blend"] == "mix" && alone["blend"].is_null() && again["model_name"] == answer["model_name"]);
        assert_eq!(answer["candidates"], alone["candidates"]);
        lefts += usize::from(answer["model_name"] == "left");
    }
    // Three standard deviations. The seeds are fixed.
    assert!((132..=168).contains(&lefts), "{lefts}");
    let mut drawn = BTreeSet::new();
    for persona in 0..20 {
        let instance = body(json!({ "memory": persona.to_string() }));
        let predicted = server.ask("/v1/models/mix:predict", json!({ "instances": [instance] })).await;
        let name = server.ask("/models/mix/chat", instance).await["model_name"].to_string();
        assert_eq!(predicted["predictions"][0]["model_name"].to_string(), name);
        drawn.insert(name);
    }
    assert_eq!(drawn.len(), 2);
    let described: Value = server.get("/v1/models/mix").await.json().await.unwrap();
    assert_eq!(described["blend"], json!({ "left": 3.0, "right": 1.0 }));

    let battle = server.ask("/battle", body(json!({ "models": ["mix", "base"] }))).await;
    let verdict = server.ask("/vote", json!({ "battle_id": battle["battle_id"], "winner": 0 })).await;
    assert!(verdict["models"].as_array().unwrap().contains(&json!("mix")), "{verdict}");

    let load = json!({ "lora_name": "mix", "lora_path": fixture.path("left") });
    assert!(server.refusal("/v1/load_lora_adapter", load).await.contains("a blend answers"));
    server.ask("/v1/unload_lora_adapter", json!({ "lora_name": "left" })).await;
    let completion = server.complete(json!({ "model": "mix", "prompt": "a", "max_tokens": 1 })).await;
    assert!(completion["model"] == "right" && completion["blend"] == "mix", "{completion}");

    let tiny = || mkml("serve").arg(format!("{ROOT}/models/tiny")).args(["--random-weights", "--port=0"]);
    for (blend, expected) in [("m=a,typo", "typo, which is not loaded"), ("m=a:0", "above 0"), ("tiny=a", "is taken")] {
        let error = tiny().args(["--blend", blend, "--lora-modules", "a=random:1"]).fails();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn answers_carry_their_request_and_their_submission_whose_id_names_the_model() {
    let fixture = Fixture::new();
    let without_record = Served::start(&fixture.quantized("s0"), &[]).ask("/chat", body(json!({}))).await;
    assert_eq!(without_record.get("submission_id"), Some(&Value::Null));

    let server = Served::start(&fixture.quantized("s0"), &["--submission-id=tiny-123"]);
    let response = server.post("/models/tiny-123/chat", body(json!({}))).await;
    let request_id = response.headers()["x-request-id"].to_str().unwrap().to_owned();
    let answer: Value = response.json().await.unwrap();
    assert!(answer["request_id"] == *request_id && answer["request_id"] != without_record["request_id"]);
    assert!(answer["submission_id"] == "tiny-123" && answer["model_name"] == "tiny", "{answer}");
    assert!(server.later_lines.recv().unwrap().contains(&request_id));
    assert_eq!(server.complete(json!({ "model": "tiny-123", "prompt": "a" })).await["submission_id"], "tiny-123");
}

#[test]
fn votes_on_submitted_fine_tunes_reach_the_leaderboard_under_their_ids() {
    let desk = Desk::new();
    let server = desk.deploy_base("base", &["--enable-lora"]);
    assert!(desk.mkml("leaderboard").fails().contains("the store has no battles"));
    let ids = [("poet", 1), ("bard", 2)].map(|(name, seed)| {
        let file = desk.submission(name, json!({ "model_repo": desk.peft(name, seed) }));
        id_of(&desk.submit_onto(&file, "base").arg("--no-eval").json()).to_owned()
    });
    let (_, answer) = server.chat(&ids[0]);
    assert!(answer["model_name"] == "poet" && answer["submission_id"] == *ids[0], "{answer}");
    for _ in 0..3 {
        let (_, battle) = server.post("battle", body(json!({})));
        assert_eq!(server.post("vote", json!({ "battle_id": battle["battle_id"], "winner": 0 })).0, StatusCode::OK);
    }
    desk.keyed("teardown").arg("base").args(&ids).succeeds();
    let (rows, log) = desk.mkml("leaderboard").arg("--json").succeeds();
    let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
    let fought = rows.iter().filter(|row| row["num_battles"] == 3).map(|row| id_of(row).to_owned());
    assert!(BTreeSet::from_iter(fought) == ids.into() && !log.contains("WARN"), "{rows:?}\n{log}");
}
