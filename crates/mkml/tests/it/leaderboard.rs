//! The leaderboard, and the rule that acts on it.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::pipeline::Desk;

/// Records as the pipeline leaves them, and battles in which `base` beats `weak` and `kept` nine times in ten.
fn league() -> (Desk, PathBuf) {
    let desk = Desk::new();
    for (id, protected, tokens) in [("base", false, 64), ("weak", false, 64), ("kept", true, 64), ("new", false, 80)] {
        let submission = json!({ "model_repo": "acme/tiny", "generation_params": { "max_output_tokens": tokens } });
        let mut record = crate::format::record();
        for (key, value) in [
            ("submission_id", id.into()),
            ("protected", protected.into()),
            ("submission", submission),
            ("placement", Value::Null),
            ("state", "deployed".into()),
        ] {
            record[key] = value;
        }
        let folder = desk.fixture.path("store").join(id);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("record.json"), record.to_string()).unwrap();
    }
    let results = [
        ("base,weak", 90),
        ("weak,base", 10),
        ("base,kept", 90),
        ("kept,base", 10),
        ("base,new", 9),
        ("new,base", 1),
        ("=1+1,base", 2),
    ];
    let battles = desk.fixture.path("battles.csv");
    fs::write(
        &battles,
        "winner,loser\n".to_owned() + &results.map(|(pair, count)| format!("{pair}\n").repeat(count)).concat(),
    )
    .unwrap();
    (desk, battles)
}

#[test]
fn rows_join_ratings_with_records_in_every_format() {
    let (desk, battles) = league();
    let leaderboard = || desk.mkml("leaderboard").arg(&battles).args(["--anchor", "base", "--anchor-rating", "1300"]);
    let (rows, record) = (leaderboard().json(), crate::format::record());
    let row = |id: &str| rows.as_array().unwrap().iter().find(|row| row["submission_id"] == id).unwrap();
    assert_eq!([&rows[0]["submission_id"], &rows[0]["celo_rating"]], [&json!("base"), &json!(1300.0)]);
    let weak = row("weak");
    assert!((weak["celo_rating"].as_f64().unwrap() - (1300.0 - 400.0 * 9f64.log10())).abs() < 0.01, "{weak}");
    assert!(
        weak["num_battles"] == 100
            && weak["num_wins"] == 10
            && weak["win_ratio"] == 0.1
            && weak["status"] == "deployed"
    );
    assert!(
        weak["family_friendly_score"].is_f64()
            && weak["family_friendly_score"] == record["safety"]["family_friendly_score"]
    );
    assert!(weak["throughput_3p7s"].is_f64() && weak["throughput_3p7s"] == record["profile"]["throughput_3p7s"]);
    assert!(row("new")["celo_rating_low"].as_f64() < weak["celo_rating_low"].as_f64());
    assert_eq!(
        [&row("new")["ineligible_reason"], &weak["ineligible_reason"]],
        [&json!("max_output_tokens!=64"), &Value::Null]
    );
    assert!(row("=1+1")["unrated_reason"] == "unbeaten" && row("=1+1")["celo_rating"].is_null());

    let csv = leaderboard().arg("--csv").succeeds().0;
    assert!(csv.starts_with("submission_id,num_battles,") && csv.contains("\n'=1+1,2,2,1.0,,"), "{csv}");
    assert!(leaderboard().succeeds().0.lines().nth(1).unwrap().starts_with("base "));
}

#[test]
fn deactivating_shows_its_plan_first_and_spares_the_protected_and_the_new() {
    let (desk, battles) = league();
    let rule = || {
        desk.mkml("deactivate").arg("--underperforming").arg(&battles).args([
            "--anchor",
            "base",
            "--below",
            "900",
            "--min-battles",
            "100",
        ])
    };
    let column = |rows: Value, key: &str| Value::from_iter(rows.as_array().unwrap().iter().map(|row| row[key].clone()));
    let statuses = || column(desk.mkml("status").json(), "status");
    assert_eq!(column(rule().json(), "submission_id"), json!(["weak"]));
    assert_eq!(statuses(), json!(["deployed", "protected", "deployed", "deployed"]));
    assert!(rule().arg("--yes").succeeds().1.contains("kept meets the rule, but is protected"));
    assert_eq!(statuses(), json!(["deployed", "protected", "deployed", "inactive"]));
}

#[test]
fn by_default_the_rule_judges_against_the_promoted_model_or_else_the_best() {
    let (desk, battles) = league();
    // `weak` has the most battles, and wins 13 of its 63.
    let results = [("weak,base", 6), ("base,weak", 30), ("weak,new", 7), ("new,weak", 20)];
    let rows = results.map(|(pair, count)| format!("{pair}\n").repeat(count)).concat();
    fs::write(&battles, format!("winner,loser\n{rows}")).unwrap();
    let picked = || {
        let rows = desk
            .mkml("deactivate")
            .arg("--underperforming")
            .arg(&battles)
            .args(["--below=980", "--min-battles=20"])
            .json();
        Value::from_iter(rows.as_array().unwrap().iter().map(|row| row["submission_id"].clone()))
    };
    assert_eq!(picked(), json!(["new", "weak"]));
    let names =
        json!({ "format_version": 1, "base": "new", "names": { "prod": [{ "time": 1, "shares": { "new": 1 } }] } });
    fs::write(desk.in_store("new/names.json"), names.to_string()).unwrap();
    assert_eq!(picked(), json!(["weak"]));
}

#[test]
fn logs_are_joined_by_id_or_by_a_name_that_only_one_record_has() {
    let (desk, _) = league();
    let rename = |id: &str, name: &str| {
        let path = desk.fixture.path("store").join(id).join("record.json");
        let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        record["submission"]["model_name"] = name.into();
        fs::write(path, record.to_string()).unwrap();
    };
    for (id, name) in [("weak", "Poète"), ("kept", "twin"), ("new", "twin")] {
        rename(id, name);
    }
    let [live, piped, empty] = ["live.jsonl", "piped.csv", "empty.csv"].map(|name| desk.fixture.path(name));
    let whole = "{\"battle_id\": \"7\", \"winner\": \"Poète\", \"loser\": \"base\", \"reward\": NaN}\n";
    // It ends inside a character.
    fs::write(&live, [whole.as_bytes(), b"{\"winner\": \"Po\xc3"].concat()).unwrap();
    fs::write(&piped, "winner,loser,battle_id\nweak,base,7\nbase,weak,8\ntwin,typo,\n").unwrap();
    fs::write(&empty, "winner,loser\n").unwrap();

    let leaderboard = desk.mkml("leaderboard").arg(&live).arg("-").stdin(&piped).arg(&empty);
    let (rows, log) = leaderboard.args(["--anchor", "Poète", "--json"]).succeeds();
    let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
    let row = |id: &str| rows.iter().find(|row| row["submission_id"] == id).unwrap();
    assert!(row("weak")["num_battles"] == 2 && row("weak")["celo_rating_high"] == 1000.0, "{rows:?}");
    assert!(row("twin")["status"].is_null() && row("kept")["num_battles"] == 0);
    for expected in ["live.jsonl is half-written", "no record in the store: \"typo\"", "names several: kept, new"] {
        assert!(log.contains(expected), "{log}");
    }
    assert!(desk.mkml("leaderboard").arg(&empty).fails().contains("there are no battles in"));
    assert!(row("weak")["family_friendly_score_low"].as_f64() < row("weak")["family_friendly_score_high"].as_f64());
}

#[test]
fn wholly_below_spares_a_result_of_2490_to_2510() {
    let (desk, battles) = league();
    let results = [("weak,base", 2490), ("base,weak", 2510), ("base,new", 5000)];
    let rows = results.map(|(pair, count)| format!("{pair}\n").repeat(count)).concat();
    fs::write(&battles, format!("winner,loser\n{rows}")).unwrap();
    let picked = |flags: &[&str]| {
        let rule = desk.mkml("deactivate").arg("--underperforming").arg(&battles).args(["--anchor=base", "--json"]);
        let (rows, log) = rule.args(flags).succeeds();
        let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
        (Value::from_iter(rows.iter().map(|row| row["submission_id"].clone())), log)
    };
    let (ids, log) = picked(&["--below=1000"]);
    assert!(
        ids == json!(["weak", "new"]) && log.contains("weak has 999, with a 95% interval of 989 to 1008, so"),
        "{log}"
    );
    assert_eq!(picked(&["--below=1000", "--wholly-below"]).0, json!(["new"]));
    // 5,000 losses in a row put it at least 1,252 points down.
    assert_eq!(picked(&["--below=-300", "--wholly-below"]).0, json!([]));
}
