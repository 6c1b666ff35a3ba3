//! `promote` and `rollback` on the local target. The cluster's are in `tests/test_cluster.py`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use serde_json::{Value, json};

use crate::lora_submit::Deployment;
use crate::pipeline::Desk;
use crate::reward::classifier;

fn add_fine_tune(desk: &Desk, id: &str, seed: u64, base: &str) {
    let file = desk.submission(id, json!({ "model_repo": desk.peft(id, seed) }));
    desk.submit_onto(&file, base).args(["--id", id, "--no-eval"]).succeeds();
}

fn promote(desk: &Desk, id: &str, share: &str) {
    desk.keyed("promote").args([id, "--as", "prod", "--share", share]).succeeds();
}

/// The id of the model that answers this user as `prod`.
fn answering(server: &Deployment, user: usize) -> Value {
    let params = json!({ "best_of": 1, "max_output_tokens": 1 });
    let body = json!({ "model": "prod", "user": user.to_string(), "bot_name": "A", "user_name": "B", "generation_params": params });
    let (status, mut answer) = server.post("chat", body);
    assert_eq!(status, 200, "{answer}");
    answer["submission_id"].take()
}

#[test]
fn a_name_moves_on_every_replica_with_no_failed_request_and_holds_its_models_up() {
    let desk = Desk::new();
    let servers = [desk.deploy_base("base", &["--enable-lora"]), desk.deploy_base("base", &[])];
    add_fine_tune(&desk, "old", 1, "base");
    add_fine_tune(&desk, "new", 2, "base");
    let refusal = |arguments: &[&str]| desk.keyed(arguments[0]).args(&arguments[1..]).fails();
    assert!(refusal(&["promote", "new", "--as=prod", "--share=0.1"]).contains("Promote one --as prod first"));
    assert!(refusal(&["promote", "new", "--as=old"]).contains("already answers to old"));
    assert!(refusal(&["rollback", "prod"]).contains("nothing has been promoted"));
    promote(&desk, "base", "1");

    let is_over = AtomicBool::new(false);
    let everywhere = || servers.each_ref().map(|server| answering(server, 0));
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            (0..).take_while(|_| !is_over.load(Relaxed)).for_each(|user| _ = answering(&servers[user % 2], user))
        });
        let changes = scope.spawn(|| {
            assert_eq!(everywhere(), ["base"; 2]);
            promote(&desk, "old", "1");
            assert_eq!(everywhere(), ["old"; 2]);

            let users = |server| Vec::from_iter((0..100).map(|user| answering(server, user) == "new"));
            promote(&desk, "new", "0.2");
            let early = users(&servers[0]);
            assert!((8..35).contains(&early.iter().filter(|&&is_new| is_new).count()) && users(&servers[1]) == early);
            promote(&desk, "new", "0.6");
            assert!(early.iter().zip(users(&servers[0])).all(|(&was_new, is_new)| is_new || !was_new));
            assert!(refusal(&["deactivate", "old"]).contains("the name prod points at old"));
            assert!(refusal(&["teardown", "new"]).contains("the name prod points at new"));

            // A rerun leaves nothing more to undo.
            (0..2).for_each(|_| promote(&desk, "new", "1"));
            desk.keyed("deactivate").arg("old").succeeds();
            assert!(refusal(&["rollback", "prod"]).contains("old is not deployed"));
            desk.keyed("deploy").arg("old").succeeds();
            let pointer = desk.keyed("rollback").arg("prod").json();
            assert_eq!(pointer["shares"], json!({ "new": 0.6, "old": 0.4 }));
        });
        let outcome = changes.join();
        is_over.store(true, Relaxed);
        outcome.and(traffic.join()).unwrap();
    });

    let status = desk.mkml("status").arg("base").json();
    assert!(status["names"]["prod"]["history"][4]["undone"].is_u64(), "{status}");
    assert!(desk.mkml("status").succeeds().0.contains("as prod (60%)"));
    let file = desk.submission("prod", json!({ "model_repo": desk.peft("prod", 3) }));
    assert!(desk.submit_onto(&file, "base").fails().contains("prod is a promoted name"));

    let file = desk.submission("other", json!({ "model_repo": desk.peft("other", 3) }));
    assert!(desk.submit_onto(&file, "base").arg("--id=prod").fails().contains("prod is a promoted name"));
    let battle = |user: usize| json!({ "models": ["prod", "new"], "user": user, "bot_name": "A", "user_name": "B" });
    assert!((0..8).all(|user| servers[0].post("battle", battle(user)).0 == 200));

    let restarted = desk.deploy_base("base", &[]);
    assert!((0..20).all(|user| answering(&restarted, user) == answering(&servers[0], user)));
    desk.keyed("rollback").args(["prod", "--remove"]).succeeds();
    assert!(restarted.lacks("prod"));
    desk.keyed("teardown").args(["old", "new", "base"]).succeeds();
    assert!(!desk.in_store("base/names.json").exists());
}

#[test]
fn a_base_that_takes_no_fine_tunes_can_have_a_name() {
    let desk = Desk::new();
    let server = desk.deploy_base("base", &[]);
    promote(&desk, "base", "1");
    assert_eq!(answering(&server, 0), "base");
    assert!(desk.keyed("deactivate").arg("base").fails().contains("the name prod points at base"));
    assert!(desk.keyed("rollback").arg("prod").fails().contains("give --remove") && !server.lacks("prod"));
    desk.keyed("rollback").args(["prod", "--remove"]).succeeds();
    assert!(server.lacks("prod"));
}

#[test]
fn a_version_with_another_reward_model_keeps_the_fine_tunes_the_names_and_the_room() {
    let desk = Desk::new();
    let first = desk.deploy_base("base", &["--max-loras=3"]);
    add_fine_tune(&desk, "old", 1, "base");
    promote(&desk, "base", "1");

    let (_kept, reward) = classifier();
    let second = desk.deploy_base("base", &[&format!("--env=MKML_REWARD_MODEL={}", reward.display())]);
    let status = desk.mkml("status").arg("base-v2").json();
    assert!(status["capacity"]["max_loras"] == 3 && status["fine_tunes"]["old"] == "old", "{status}");
    assert!(second.chat("old").1["reward_input"].is_string() && first.chat("old").1["reward_input"].is_null());
    assert_eq!([answering(&first, 0), answering(&second, 0)], ["base", "base-v2"]);

    // While both run, both follow.
    add_fine_tune(&desk, "new", 2, "base-v2");
    promote(&desk, "new", "0.5");
    assert!((0..20).all(|user| (answering(&first, user) == "new") == (answering(&second, user) == "new")));
    desk.keyed("rollback").arg("prod").succeeds();
    promote(&desk, "new", "1");
    assert_eq!([answering(&first, 0), answering(&second, 0)], ["new"; 2]);

    desk.keyed("teardown").arg("base").succeeds();
    assert!(desk.keyed("deactivate").arg("base-v2").fails().contains("is the base of fine-tunes"));
    add_fine_tune(&desk, "newer", 3, "base-v2");
    desk.keyed("deactivate").arg("old").succeeds();
    assert!(second.lacks("old") && !second.lacks("newer") && answering(&second, 0) == "new");
    desk.keyed("rollback").arg("prod").succeeds();
    assert_eq!(answering(&second, 0), "base-v2");
    assert_eq!(desk.mkml("status").arg("new").json()["status"], "deployed");
}

#[test]
fn so_does_a_file_whose_reward_repo_was_edited() {
    let desk = Desk::new();
    let _server = desk.deploy_base("base", &["--max-loras=3"]);
    add_fine_tune(&desk, "old", 1, "base");
    let (_kept, reward) = classifier();
    let keys =
        json!({ "model_repo": desk.fixture.source(), "model_name": "base", "profile": "s0", "reward_repo": reward });
    let (record, _) = desk.submit(&desk.submission("edited", keys), &["--no-eval"]);
    assert!(record["capacity"]["max_loras"] == 3 && record["fine_tunes"]["old"] == "old", "{record}");
}
