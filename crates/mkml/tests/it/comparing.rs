//! `compare` and `generate --conversations`, each against what `/chat` answers.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::http::merged;
use crate::pipeline::Desk;
use crate::process::mkml;
use crate::reward::classifier;

fn conversation(number: usize) -> Value {
    json!({ "bot_name": "A", "user_name": "B", "chat_history": [{ "sender": "B", "message": format!("Hello {number}") }] })
}

fn log(desk: &Desk, conversations: impl Iterator<Item = Value>) -> PathBuf {
    let path = desk.fixture.path("chats.jsonl");
    fs::write(&path, String::from_iter(conversations.map(|body| format!("{body}\n")))).unwrap();
    path
}

fn submission(desk: &Desk, name: &str, reward: Option<&PathBuf>) -> PathBuf {
    let params = json!({ "best_of": 4, "max_output_tokens": 6 });
    let keys = json!({ "model_repo": desk.fixture.source(), "profile": "s0", "reward_repo": reward, "generation_params": params });
    desk.submission(name, keys)
}

#[tokio::test]
async fn a_comparison_has_the_rewards_that_chat_gives_and_says_when_it_cannot_decide() {
    let desk = Desk::new();
    let (_kept, reward) = classifier();
    let [judged, plain] =
        [("judged", Some(&reward)), ("plain", None)].map(|(name, reward)| submission(&desk, name, reward));
    let chats = log(&desk, (0..12).map(conversation));
    let compare = || desk.mkml("compare").arg("--conversations").arg(&chats);
    let plot = desk.fixture.path("curve.svg");
    let report = compare().args([&judged, &plain]).args(["--vary=best_of=4,1", "--plot"]).arg(&plot).json();
    let arms = report["arms"].as_array().unwrap();
    let verdicts = Value::from_iter(arms.iter().map(|arm| arm["against_first"]["verdict"].clone()));
    assert_eq!(verdicts, json!([null, "worse", "same", "worse"]), "{report}");
    assert!(fs::read_to_string(plot).unwrap().contains("best_of=4"));

    let server = mkml("serve").arg("--submission").arg(&judged).listening();
    let mut sums = [0.0; 2];
    for number in 0..12 {
        let answer = server.ask("/chat", merged(&conversation(number), &json!({ "seed": number }))).await;
        let scores =
            Vec::from_iter(answer["candidates"].as_array().unwrap().iter().map(|it| it["score"].as_f64().unwrap()));
        sums = [sums[0] + scores.iter().sum::<f64>() / 4.0, sums[1] + scores[0]];
    }
    for (point, sum) in [0, 3].into_iter().zip(sums) {
        assert!((arms[0]["curve"][point]["reward"]["mean"].as_f64().unwrap() - sum / 12.0).abs() < 1e-6, "{report}");
    }

    let few = compare().arg(&judged).args(["--vary=temperature=1,0.5", "--limit=3"]).succeeds().0;
    assert!(few.contains("too few conversations to decide"), "{few}");
    assert!(compare().arg(&plain).fails().contains("Give --reward-model"));
    assert!(compare().arg(&judged).arg("--vary=temprature=1,2").fails().contains("temprature"));
    assert!(compare().arg(&judged).arg("--vary=temperature= ").fails().contains("expected KEY=V1,V2"));
}

#[test]
fn a_base_and_its_fine_tune_are_compared_under_a_reward_model_that_their_servers_lack() {
    let desk = Desk::new();
    let _server = desk.deploy_base("base", &["--enable-lora"]);
    let file = desk.submission("tuned", json!({ "model_repo": desk.peft("tuned", 1) }));
    desk.submit_onto(&file, "base").args(["--no-eval", "--id=tuned"]).succeeds();
    let (_kept, reward) = classifier();
    let chats = log(&desk, (0..3).map(conversation));
    let compare = desk.keyed("compare").arg("base").arg(&file).arg("--conversations").arg(chats);
    let report = compare.arg("--reward-model").arg(&reward).json();
    assert_eq!(report["arms"][1]["against_first"]["verdict"], "undecided", "{report}");
}

#[tokio::test]
async fn a_whole_file_is_answered_as_chat_would_and_an_interrupted_run_goes_on() {
    let desk = Desk::new();
    let (_kept, reward) = classifier();
    let file = submission(&desk, "judged", Some(&reward));
    let model = desk.fixture.quantized("s0");
    let too_long = merged(&conversation(0), &json!({ "generation_params": { "max_input_tokens": 2 } }));
    // Their lines overflow a pipe.
    let chats = log(&desk, (0..200).map(conversation).chain([too_long]));
    let generate = || {
        let flags = [
            "--seed=7".as_ref(),
            "--conversations".as_ref(),
            chats.as_os_str(),
            "--submission".as_ref(),
            file.as_os_str(),
        ];
        mkml("generate").arg(&model).args(flags).env("MKML_CACHE", desk.fixture.path("cache"))
    };
    let (whole, log) = generate().fails_printing();
    let lines = Vec::from_iter(whole.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(lines.len() == 201 && lines[200]["error"].is_string() && log.contains("1 of 201"), "{log}");
    let server = mkml("serve").arg(&model).arg("--submission").arg(&file).listening();
    let answer = server.ask("/chat", merged(&conversation(5), &json!({ "seed": 12 }))).await;
    let as_f32 = |line: &Value| line["candidates"][3]["score"].as_f64().map(|score| score as f32);
    assert!(lines[5]["model_output"] == answer["model_output"] && as_f32(&lines[5]) == as_f32(&answer), "{answer}");

    let mut child = generate().spawn_with_output();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    output.read_line(&mut String::new()).unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    let (resumed, log) = generate().fails_printing();
    assert!(resumed == whole && log.contains("conversations were answered before"), "{log}");
    assert_eq!(fs::read_dir(desk.fixture.path("cache/generations")).unwrap().count(), 0);
    assert!(generate().arg("--temperature=1").fails().contains("cannot be used with"));
}
