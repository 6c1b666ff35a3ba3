//! What is on disk after a quantization that is killed, raced or short of space.

use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::checkpoint::Fixture;
use crate::process::{Invocation, mkml};

fn quantize(fixture: &Fixture, profile: &str) -> Invocation {
    mkml("quantize").arg(fixture.source()).args(["--profile", profile, "--out"]).arg(fixture.path("out"))
}

fn entries(fixture: &Fixture) -> usize {
    fs::read_dir(fixture.path("")).unwrap().count()
}

#[test]
fn a_kill_at_any_moment_leaves_a_whole_output_and_the_next_run_tidies_up() {
    let (fixture, start) = (Fixture::new(), Instant::now());
    quantize(&fixture, "s0").succeeds();
    let (duration, mut litter) = (start.elapsed(), 0);
    for tenths in 0..12 {
        let mut run = quantize(&fixture, "q4").arg("--force").spawn();
        thread::sleep(duration * tenths / 10 + Duration::from_millis(1));
        run.kill().and(run.wait()).unwrap();
        litter += entries(&fixture) - 2;
        assert_eq!(mkml("inspect").arg(fixture.path("out")).json()["shards"], 1);
    }
    quantize(&fixture, "q4").arg("--force").succeeds();
    assert!(litter > 0 && entries(&fixture) == 2);
}

#[test]
fn of_several_runs_at_once_one_does_the_work() {
    let fixture = Fixture::new();
    let logs = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| quantize(&fixture, "q4").succeeds().1)).map(|run| run.join().unwrap())
    });
    assert_eq!(logs.iter().filter(|log| log.contains("already quantized")).count(), 3, "{logs:?}");
    assert_eq!(entries(&fixture), 2);
}

#[test]
fn a_disk_that_is_too_small_is_found_before_any_work() {
    let fixture = Fixture::new();
    let config = r#"{"model_type": "llama", "hidden_size": 65536, "intermediate_size": 65536, "num_hidden_layers": 4096,
                     "num_attention_heads": 512, "vocab_size": 64}"#;
    fs::write(fixture.source().join("config.json"), config).unwrap();
    let error = quantize(&fixture, "s0").fails();
    assert!(error.contains("its disk has") && error.contains("Free some space") && entries(&fixture) == 1, "{error}");
}

#[test]
fn a_write_that_fails_midway_names_the_shard_and_keeps_the_earlier_output() {
    let fixture = Fixture::new();
    quantize(&fixture, "q4").succeeds();
    let limited = quantize(&fixture, "s0").arg("--force").through([
        "bash",
        "-c",
        r#"trap "" XFSZ; ulimit -f 100; exec "$@""#,
        "-",
    ]);
    let error = limited.fails();
    assert!(error.contains("flywheel_model.0.safetensors") && error.contains("choose another --out"), "{error}");
    assert!(mkml("inspect").arg(fixture.path("out")).json()["profile"] == "q4" && entries(&fixture) == 2);
}
