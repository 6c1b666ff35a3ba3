//! The CUDA back end, on the simulator that `scripts/with-gpusim` provides.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::checkpoint::{Fixture, random_tokens};
use crate::determinism::{probe, under_load};
use crate::process::{Invocation, ROOT, mkml};
use crate::real_model;
use crate::real_model::with_avx2;

/// An untuned start replays fewer graphs than this.
const AFTER_THE_START: usize = 15;
/// The optimizations of an untuned start. With none, it has no steps to compare, which on a large model take minutes.
pub const NO_OPTIMIZATIONS: &str = "--gpu-disable=kernel-overlap,run-ahead";

pub fn on_gpu(subcommand: &str) -> Invocation {
    assert!(env::var_os("GPUSIM_DRIVER").is_some(), "run this test through scripts/test");
    // The simulator can take minutes over a step.
    mkml(subcommand).env("MKML_DEVICE", "cuda").env("MKML_NO_AUTOTUNE", "1").env("MKML_STEP_TIMEOUT", "3600")
}

/// The simulator's record of each launch.
pub fn launches(counters: &Path) -> Vec<Value> {
    fs::read_to_string(counters).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn tiny(invocation: Invocation) -> Invocation {
    invocation.arg(format!("{ROOT}/models/tiny")).arg("--random-weights")
}

fn generate_tiny() -> Invocation {
    tiny(on_gpu("generate")).args(["--prompt", "hello", "--max-tokens", "3"])
}

fn assert_selftest_passes(invocation: Invocation, device: &str) {
    let counters = tempfile::NamedTempFile::new().unwrap();
    let report = invocation.env("GPUSIM_COUNTERS", counters.path()).json();
    let checks = report["checks"].as_array().unwrap();
    assert!(report["device"].as_str().unwrap().contains(device), "{}", report["device"]);
    assert!(checks.len() > 150 && checks.iter().all(|check| check["passed"] == true));
    let is_hot = |launch: &Value| ["multiply", "multiply_wgmma", "attend"].iter().any(|name| launch["kernel"] == *name);
    assert_eq!(launches(counters.path()).into_iter().filter(is_hot).find(|launch| launch["bank_conflicts"] != 0), None);
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn every_kernel_and_tiling_matches_the_scalar_reference_on_each_card() {
    // The cards differ in their limits and their numbers of multiprocessors, which the quick checks meet too.
    // The A100 has its turn with NVRTC 13.
    for (card, seed, flags) in [("L40S", "1", &[][..]), ("H100", "3", &["--quick"])] {
        let selftest = on_gpu("selftest").args(flags).env("GPUSIM_DEVICE", card).env("GPUSIM_SEED", seed);
        assert_selftest_passes(selftest, &format!("{card} (simulated)"));
    }
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn nvrtc_13_alone_is_enough() {
    let selftest = on_gpu("selftest").arg("--quick").env("LD_LIBRARY_PATH", "").env("GPUSIM_NVRTC", "13");
    let selftest = selftest.env("GPUSIM_DEVICE", "A100").env("GPUSIM_SEED", "2");
    assert_selftest_passes(selftest.through([&format!("{ROOT}/scripts/with-gpusim")]), "NVRTC 13");
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn concurrent_requests_run_as_graphs_and_give_the_bits_that_they_give_alone() {
    let fixture = Fixture::edited(json!({ "sliding_window": 100 }), |_, _| {});
    let (model, counters) = (fixture.quantized("q4"), fixture.path("counters"));
    let server = on_gpu("serve").arg(&model).env("GPUSIM_COUNTERS", &counters).listening();
    let at_start = launches(&counters).len();
    let alone = server.complete(probe()).await["choices"].clone();
    let replays: BTreeSet<_> =
        launches(&counters)[at_start..].iter().filter_map(|launch| launch["replay"].as_u64()).collect();
    assert_eq!(replays.len(), 39, "one graph launch for each token after the first");
    let conflicts = launches(&counters).into_iter().filter(|launch| launch["bank_conflicts"] != 0);
    assert_eq!(conflicts.map(|launch| launch["kernel"].clone()).next(), None);

    let tuned = on_gpu("serve").arg(&model).args(["--max-num-batched-tokens", "33"]).env("MKML_NO_AUTOTUNE", "0");
    let server = tuned.env("GPUSIM_DEVICE", "h100").env("GPUSIM_SEED", "1").listening();
    assert!(server.log.contains("checked the kernels") && server.log.contains("chose the tilings"), "{}", server.log);
    assert_eq!(under_load(&server).await, alone);
    assert!(!server.log.contains("doing without"), "{}", server.log);

    let plain = on_gpu("serve").arg(&model).args(["--gpu-disable", "run-ahead,kernel-overlap"]);
    assert_eq!(plain.env("GPUSIM_DEVICE", "h100").listening().complete(probe()).await["choices"], alone);
}

#[tokio::test]
#[ignore = "needs the simulator, NVRTC and SmolLM2-135M; scripts/test runs it"]
async fn a_trained_model_agrees_with_the_cpu_in_both_profiles() {
    let prompt = "<|im_start|>user\nDescribe the lighthouse.<|im_end|>\n";
    for profile in ["q4", "s0"] {
        let quantized = with_avx2("quantize").args([real_model::MODEL, "--profile", profile]).json();
        let folder = quantized["folder"].as_str().unwrap();
        let flags = ["--prompt", prompt, "--best-of", "8", "--max-tokens", "6", "--seed", "3", "--ignore-eos"];
        let generated = on_gpu("generate").arg(folder).args(flags).arg(NO_OPTIMIZATIONS).json();

        // The CPU scores the GPU's tokens, so that one different draw does not end the comparison.
        let cpu = with_avx2("serve").arg(folder).listening();
        let mut pairs = Vec::new();
        let prompt = cpu.ask("/tokenize", json!({ "prompt": prompt })).await["tokens"].clone();
        for candidate in generated["candidates"].as_array().unwrap() {
            let tokens = [&prompt, &candidate["token_ids"]].map(|ids| ids.as_array().unwrap().clone()).concat();
            let scored = cpu.complete(json!({ "prompt": tokens, "max_tokens": 0, "echo": true, "logprobs": 0 })).await;
            let [ours, theirs] = [&candidate["logprobs"], &scored["choices"][0]["logprobs"]["token_logprobs"]]
                .map(|logprobs| logprobs.as_array().unwrap().iter().rev());
            pairs.extend(ours.zip(theirs).map(|(gpu, cpu)| (gpu.as_f64().unwrap(), cpu.as_f64().unwrap())));
        }
        // Attention rounds differently, and int8 activations magnify that, the more so the less likely a token is.
        let mean = pairs.iter().map(|(gpu, cpu)| (gpu - cpu).abs()).sum::<f64>() / pairs.len() as f64;
        let are_near = pairs.iter().all(|(gpu, cpu)| (gpu - cpu).abs() < 0.12 + 0.04 * cpu.abs());
        assert!(pairs.len() == 48 && mean < 0.05 && are_near, "{profile}: a mean gap of {mean} in {pairs:?}");
    }
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn quantizing_on_the_gpu_is_as_accurate_as_on_the_cpu_and_either_serves_the_other() {
    // The MLP is wider than one span of feedback, and ends within the second.
    let fixture = Fixture::edited(json!({ "intermediate_size": 576 }), |_, _| {});
    let (text, counters) = (fixture.path("text.txt"), fixture.path("counters"));
    fs::write(&text, &mkml_quantizer::TEXT[..1100]).unwrap();
    for profile in ["q4", "s0"] {
        let by_cpu = fixture.quantized(profile);
        let [by_gpu, again] = ["1", "2"].map(|seed| {
            let out = fixture.path(&format!("{profile}-{seed}"));
            let quantize = on_gpu("quantize").arg(fixture.source()).args(["--profile", profile, "--out"]).arg(&out);
            quantize
                .arg("--calibration")
                .arg(fixture.path("calibration.txt"))
                .env("GPUSIM_SEED", seed)
                .env("GPUSIM_COUNTERS", &counters)
                .succeeds();
            out
        });
        assert_eq!(fs::read(by_gpu.join("flywheel.json")).unwrap(), fs::read(again.join("flywheel.json")).unwrap());
        let [expected, ours, theirs] = [(mkml("eval"), &by_cpu), (mkml("eval"), &by_gpu), (on_gpu("eval"), &by_cpu)]
            .map(|(eval, model)| {
                eval.arg(model)
                    .args(["--windows", "2", "--reference"])
                    .arg(fixture.source())
                    .arg("--text")
                    .arg(&text)
                    .json()["kld"]
                    .as_f64()
                    .unwrap()
            });
        println!("{profile}: {expected} on the CPU, {ours} quantized on the GPU, {theirs} served on the GPU");
        assert!(ours < 1.1 * expected && theirs < 1.1 * expected);
    }
    let kernels: BTreeSet<_> = launches(&counters).iter().map(|launch| launch["kernel"].to_string()).collect();
    assert!(["transform", "hessian", "factor", "round_rows"].iter().all(|name| kernels.contains(&format!("{name:?}"))));
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_device_error_fails_the_requests_in_flight_and_the_probes() {
    let server = tiny(on_gpu("serve")).env("GPUSIM_FAIL", format!("replay:{AFTER_THE_START}")).listening();
    assert_eq!(server.get("/health").await.status(), StatusCode::OK);
    let request = || server.post("/v1/completions", json!({ "prompt": random_tokens(9, 1), "max_tokens": 40 }));
    let (first, second) = tokio::join!(request(), request());
    assert!(first.status().is_server_error() && second.status().is_server_error());
    let messages = first.text().await.unwrap() + &second.text().await.unwrap();
    assert!(messages.contains("CUDA_ERROR_LAUNCH_FAILED"), "{messages}");
    for probe in ["/health", "/health/live"] {
        assert_eq!(server.get(probe).await.status(), StatusCode::SERVICE_UNAVAILABLE);
    }
    server.reports(&["mkml_alive 0"]).await;
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_card_that_hangs_fails_the_request_in_flight_and_the_probes() {
    let serve = tiny(on_gpu("serve")).args(["--step-timeout", "3"]);
    let server = serve.env("GPUSIM_FAIL", format!("hang:{AFTER_THE_START}")).listening();
    assert_eq!(server.get("/health/live").await.status(), StatusCode::OK);
    let answer = server.post("/v1/completions", json!({ "prompt": [1], "max_tokens": 40, "ignore_eos": true })).await;
    assert!(answer.status().is_server_error() && answer.text().await.unwrap().contains("--step-timeout"));
    for probe in ["/health", "/health/live"] {
        assert_eq!(server.get(probe).await.status(), StatusCode::SERVICE_UNAVAILABLE);
    }
    server.reports(&["mkml_alive 0"]).await;
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn a_gpu_that_cannot_be_used_gets_the_cause_and_the_remedy() {
    let cases = [
        ("MKML_NVRTC", "/nowhere/libnvrtc.so.12", "cannot load /nowhere/libnvrtc.so.12"),
        ("GPUSIM_DEVICE", "t4", "is sm_75, and the kernels need sm_80 or later"),
        ("MKML_DEVICE", "cuda:1", "there is no cuda:1"),
        ("GPUSIM_MEMORY", "100000", "and 100000 bytes (100.0 kB) are free"),
        ("GPUSIM_FAIL", "allocation:3", "cannot allocate"),
        ("GPUSIM_FAIL", "unknown:1", "failed with error 9999"),
        ("MKML_GPU_DISABLE", "wgma", "possible values: wgmma, deep-stages"),
    ];
    for (variable, value, expected) in cases {
        let message = generate_tiny().env(variable, value).fails();
        assert!(message.contains(expected), "{message}");
    }
    let (_, log) = generate_tiny().env("MKML_DEVICE", "auto").env("GPUSIM_DEVICE", "t4").succeeds();
    assert!(log.contains("WARN using the CPU, although this machine has a GPU") && log.contains("sm_75"), "{log}");
    let too_new = generate_tiny().env("MKML_DEVICE", "auto").env("GPUSIM_CUDA_VERSION", "12080");
    let too_new = too_new.env("LD_LIBRARY_PATH", "").env("GPUSIM_NVRTC", "13");
    let (_, log) = too_new.through([&format!("{ROOT}/scripts/with-gpusim")]).succeeds();
    assert!(log.contains("WARN using the CPU") && log.contains("NVRTC 13 needs driver 580"), "{log}");
    let (_, log) = generate_tiny().env("MKML_DEVICE", "auto").succeeds();
    assert!(log.contains("using the GPU"), "{log}");
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn tilings_are_timed_at_the_first_start_and_a_damaged_cache_is_made_again() {
    let cache = tempfile::tempdir().unwrap();
    let times_tilings = || {
        let serve = tiny(on_gpu("serve")).args(["--max-num-batched-tokens", "16"]).env("MKML_NO_AUTOTUNE", "0");
        serve
            .env("MKML_CACHE", cache.path())
            .env("MKML_LOG", "mkml=debug")
            .listening()
            .log
            .contains("16 tokens: GemmPlan")
    };
    assert_eq!([times_tilings(), times_tilings()], [true, false]);
    for entry in fs::read_dir(cache.path().join("kernels")).unwrap() {
        fs::File::options().write(true).open(entry.unwrap().path()).unwrap().set_len(40).unwrap();
    }
    assert!(times_tilings());
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn tilings_that_were_left_with_the_weights_are_not_timed_again_on_the_same_card() {
    let fixture = Fixture::edited(
        json!({ "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1 }),
        |_, _| {},
    );
    let model = fixture.quantized("s0");
    let times_tilings = |invocation: Invocation, cache: &str| {
        let invocation = invocation.env("MKML_NO_AUTOTUNE", "0").env("MKML_CACHE", fixture.path(cache));
        invocation.env("MKML_LOG", "mkml=debug").succeeds().1.contains("tokens: GemmPlan")
    };
    let quantize = on_gpu("quantize").arg(fixture.source()).args(["--profile", "s0", "--tune", "--out"]).arg(&model);
    assert!(times_tilings(quantize.arg("--force").arg("--calibration").arg(fixture.path("calibration.txt")), "job"));
    assert!(!times_tilings(on_gpu("generate").arg(&model).args(["--prompt", "a", "--max-tokens", "1"]), "pod"));
}
