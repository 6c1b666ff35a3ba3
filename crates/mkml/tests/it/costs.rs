//! What a decode step costs at Mistral-Small-24B's shapes, in the simulator's counts.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::cuda::{NO_OPTIMIZATIONS, launches, on_gpu};
use crate::process::{Invocation, ROOT};

/// Serves one layer, with `changes` to the config. The counters go to the folder.
fn serve(folder: &Path, card: &str, changes: Value) -> Invocation {
    let mut config: Value =
        serde_json::from_slice(&fs::read(format!("{ROOT}/models/mistral-small-24b/config.json")).unwrap()).unwrap();
    (config["num_hidden_layers"], config["vocab_size"]) = (1.into(), 512.into());
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let serve = on_gpu("serve").arg(folder).args(["--random-weights", "--kv-cache-size", "64MB", NO_OPTIMIZATIONS]);
    serve.env("GPUSIM_DEVICE", card).env("GPUSIM_COUNTERS", folder.join("counters"))
}

/// The launches of one decode step of eight candidates.
fn decode_step(card: &str, profile: &str, prompt_tokens: usize, changes: Value) -> Vec<Value> {
    let folder = tempfile::tempdir().unwrap();
    let counters = folder.path().join("counters");
    let server = serve(folder.path(), card, changes).args(["--profile", profile]).listening();
    let at_start = launches(&counters).len();
    let request = json!({ "prompt": vec![1; prompt_tokens], "n": 8, "max_tokens": 2, "ignore_eos": true });
    tokio::runtime::Runtime::new().unwrap().block_on(server.complete(request));
    let step: Vec<_> =
        launches(&counters).into_iter().skip(at_start).filter(|launch| launch["replay"].is_u64()).collect();
    assert!(
        step.iter().all(|launch| launch["replay"] == step[0]["replay"] && launch["bank_conflicts"] == 0),
        "{step:#?}"
    );
    step
}

/// All that it read, in bytes. Its copies must fill their sectors.
fn bytes_read(launch: &Value) -> f64 {
    let count = |kind: &str, unit: &str| launch[kind][unit].as_f64().unwrap();
    assert_eq!(count("global_copies", "bytes"), 32.0 * count("global_copies", "sectors"), "{launch}");
    32.0 * (count("global_copies", "sectors") + count("global_loads", "sectors"))
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn products_read_each_weight_once_and_give_every_multiprocessor_work() {
    for (card, multiprocessors, profile, passes) in [("l40s", 142, "q4", 1), ("a100", 108, "s0", 2)] {
        // In s0, `attention_out` and the head have a second pass.
        let attention_out = vec![(5120.0, 4096.0); passes];
        let shapes = [vec![(6144.0, 5120.0)], attention_out, vec![(65_536.0, 5120.0), (5120.0, 32_768.0)]].concat();
        let step = decode_step(card, profile, 1, json!({}));
        let products: Vec<_> = step.iter().filter(|launch| launch["kernel"] == "multiply").collect();
        assert_eq!(products.len(), shapes.len() + passes);
        for (index, (launch, (rows, columns))) in products.into_iter().zip(shapes).enumerate() {
            // q4 keeps the 2,048 rows of keys and values in 8 bits.
            let wide_rows = if profile == "s0" {
                rows
            } else if index == 0 {
                2048.0
            } else {
                0.0
            };
            let weights = (wide_rows + (rows - wide_rows) * 4.25 / 8.0) * columns;
            // Each block tile of 128 rows also reads the eight tokens, and its other splits' sums, which L2 holds.
            let tiles = rows / 128.0;
            let other_splits = launch["blocks"].as_f64().unwrap() - tiles;
            let ratio = (bytes_read(launch) - tiles * 8.0 * columns - other_splits * 128.0 * 8.0 * 4.0) / weights;
            println!("{card} {profile}, {rows} × {columns}: {ratio:.4} of the weights, in {} blocks", launch["blocks"]);
            assert!((1.0..1.05).contains(&ratio) && launch["blocks"].as_u64() >= Some(multiprocessors));
        }
    }
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn eight_candidates_read_their_prompt_once_and_a_layer_takes_nine_launches() {
    let step = |layers: usize, tokens: usize| {
        decode_step(
            "a100",
            "q4",
            tokens,
            json!({ "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": layers }),
        )
    };
    let (long, short) = (step(1, 256), step(2, 128));
    assert!(short.len() - long.len() <= 9, "{short:#?}");
    let copied = |step: &[Value]| {
        step.iter().find(|launch| launch["kernel"] == "attend").unwrap()["global_copies"]["bytes"].as_f64().unwrap()
    };
    // Keys and values of 8 heads of 128, in f16.
    let ratio = (copied(&long) - copied(&short)) / (128.0 * 2.0 * 8.0 * 128.0 * 2.0);
    println!("128 more prompt tokens cost {ratio:.3} of their keys and values");
    assert!((1.0..1.05).contains(&ratio));
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn adapters_are_read_once_and_add_one_launch_to_a_layer() {
    // The whole MLP would take the simulator minutes.
    const INTERMEDIATE: f64 = 2048.0;
    let folder = tempfile::tempdir().unwrap();
    let counters = folder.path().join("counters");
    let serve = serve(folder.path(), "l40s", json!({ "intermediate_size": INTERMEDIATE as usize }));
    let serve = serve.args(["--max-num-batched-tokens=16", "--max-lora-rank=32", "--served-model-name=base"]);
    let server = serve.args(["--lora-modules", "small=random:16", "large=random:32"]).listening();
    let generate = |model: &str, n: usize, max_tokens: usize| {
        server.complete(json!({ "model": model, "prompt": [1], "n": n, "max_tokens": max_tokens, "ignore_eos": true }))
    };
    let linear_bytes = |step: &[Value]| {
        let linears = step.iter().filter(|launch| launch["kernel"] == "quantize" || launch["kernel"] == "multiply");
        linears.map(bytes_read).sum::<f64>()
    };
    let largest_graph = |from: usize| {
        let mut steps = BTreeMap::<u64, Vec<Value>>::new();
        for launch in launches(&counters).into_iter().skip(from).filter(|launch| launch["replay"].is_u64()) {
            steps.entry(launch["replay"].as_u64().unwrap()).or_default().push(launch);
        }
        steps.into_values().max_by_key(|step| linear_bytes(step) as u64).unwrap()
    };

    let at_start = launches(&counters).len();
    generate("base", 16, 2).await;
    let plain = largest_graph(at_start);
    // Long enough for both to be in a step, whichever starts first.
    tokio::join!(generate("small", 8, 5), generate("large", 8, 5));
    let adapted = largest_graph(at_start);
    assert_eq!(adapted.len(), plain.len() + 1);
    assert!(adapted.iter().all(|launch| launch["bank_conflicts"] == 0), "{adapted:#?}");

    let ranks = 16.0 + 32.0;
    let a_bytes = 2.0 * ranks * (5.0 * 5120.0 + 4096.0 + INTERMEDIATE);
    let b_bytes = 2.0 * ranks * (6144.0 + 2.0 * 5120.0 + 2.0 * INTERMEDIATE);
    // What L2 holds: the rows again for A, the merged rows and their gains for quantizing, and a group's shrunk values
    // for each 32 rows of B, or each 16 of gate and up. Two loads share each sector of an f32 row, so it counts twice.
    let rows = 16.0 * (8.0 * (2.0 * 5120.0 + 3.0 * 4096.0) + 2.0 * INTERMEDIATE);
    let shrunk = 2.0 * ranks * 8.0 * ((6144.0 + 2.0 * 5120.0) / 32.0 + 2.0 * INTERMEDIATE / 16.0);
    let ratio = (linear_bytes(&adapted) - linear_bytes(&plain) - rows - shrunk) / (a_bytes + b_bytes);
    println!("two adapters cost {ratio:.3} of their bytes");
    assert!((1.0..1.2).contains(&ratio));
}
