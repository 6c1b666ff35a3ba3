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
