//! A start on the simulator, while one of the GPU's optimizations fails.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cuda::{launches, on_gpu};
use crate::process::{Invocation, ROOT, Served};

const RESTART: &str = "starting again";

/// A two-layer model on a card that has checked nothing yet.
struct Machine {
    card: &'static str,
    folder: TempDir,
}

impl Machine {
    fn new(card: &'static str) -> Self {
        let machine = Self { card, folder: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap() };
        let tiny = fs::read(format!("{ROOT}/models/tiny/config.json")).unwrap();
        let mut config: Value = serde_json::from_slice(&tiny).unwrap();
        config["num_hidden_layers"] = 2.into();
        // The head has more block tiles than any of the small checks launches.
        config["vocab_size"] = 2048.into();
        fs::write(machine.path("config.json"), config.to_string()).unwrap();
        fs::create_dir(machine.path("kernels")).unwrap();
        link_compiled_kernels(&shared_kernels(), &machine.path("kernels"));
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn serve(&self, disabled: &str) -> Invocation {
        let serve = on_gpu("serve").arg(self.folder.path()).args(["--random-weights", "--max-num-batched-tokens=8"]);
        let serve = serve.env("GPUSIM_DEVICE", self.card).env("MKML_CACHE", self.folder.path());
        serve.env("MKML_NO_AUTOTUNE", "0").args(["--gpu-disable", disabled])
    }

    async fn assert_answers_as_the_baseline(&self, server: &Served) {
        let request = json!({ "prompt": [1, 2, 3], "n": 2, "max_tokens": 4, "seed": 1, "logprobs": 0 });
        let baseline = self.serve("kernel-overlap,run-ahead").env("MKML_NO_AUTOTUNE", "1");
        let baseline = baseline.env("MKML_CACHE", env!("CARGO_TARGET_TMPDIR")).listening();
        assert_eq!(server.complete(request.clone()).await["choices"], baseline.complete(request).await["choices"]);
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        link_compiled_kernels(&self.path("kernels"), &shared_kernels());
    }
}

fn shared_kernels() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels")
}

/// Saves compiling them again. Tuning and verdicts stay behind.
fn link_compiled_kernels(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).into_iter().flatten().flatten() {
        if entry.path().extension().is_some_and(|kind| kind == "cubin" || kind == "ptx") {
            let _ = fs::hard_link(entry.path(), to.join(entry.file_name()));
        }
    }
}

/// Asserts that the server dropped this optimization and no other, and returns the warning.
fn only_drop<'a>(server: &'a Served, optimization: &str) -> &'a str {
    let warnings = Vec::from_iter(server.log.lines().filter(|line| line.contains("WARN doing without")));
    assert!(warnings.len() == 1 && warnings[0].contains(&format!("without {optimization},")), "{}", server.log);
    warnings[0]
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn an_error_drops_its_optimization_which_stays_dropped_until_its_entry_is_deleted() {
    let machine = Machine::new("h100");
    let serve = || machine.serve("deep-stages").env("MKML_NO_AUTOTUNE", "1");
    let server = serve().env("GPUSIM_FAIL", "error@overlap").listening();
    assert!(only_drop(&server, "kernel-overlap").contains("CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"));
    assert!(!server.log.contains(RESTART), "{}", server.log);
    machine.assert_answers_as_the_baseline(&server).await;

    let later = serve().env("GPUSIM_FAIL", "trap@overlap").listening();
    assert!(!later.log.contains(RESTART), "{}", later.log);
    fs::remove_file(only_drop(&later, "kernel-overlap").split_once("delete ").unwrap().1).unwrap();
    assert!(!serve().listening().log.contains("doing without"));
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_hang_drops_its_optimization_and_a_new_process_takes_over_the_port() {
    let machine = Machine::new("a100");
    let server = machine.serve("prefetch").env("GPUSIM_FAIL", "hang@shared:100").arg("--step-timeout=5").listening();
    assert!(only_drop(&server, "deep-stages").contains("has not finished after 5s"));
    assert_eq!(server.log.matches(RESTART).count(), 1, "{}", server.log);
    machine.assert_answers_as_the_baseline(&server).await;
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_trap_drops_its_optimization_even_where_nothing_can_be_remembered() {
    let machine = Machine::new("h100");
    let serve = machine.serve("wgmma,deep-stages").env("MKML_NO_AUTOTUNE", "1").env("MKML_CACHE", "/dev/null/cache");
    let server = serve.env("GPUSIM_FAIL", "trap@overlap").listening();
    assert!(only_drop(&server, "kernel-overlap").ends_with("CUDA_ERROR_LAUNCH_FAILED"));
    assert_eq!(server.log.matches(RESTART).count(), 1, "{}", server.log);
    machine.assert_answers_as_the_baseline(&server).await;
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn wrong_sums_are_found_on_small_inputs_at_the_full_shape_and_in_a_variant_for_adapters() {
    let cases = [
        ("wrong@wgmma", "a kernel disagrees with the scalar reference"),
        ("wrong@wgmma+blocks:8", "failed in head, 8 tokens"),
        ("wrong@wgmma+bf16.bf16", "product with adapters"),
    ];
    let machine = Machine::new("h100");
    for (fault, cause) in cases {
        let serve = machine.serve("deep-stages,prefetch").args(["--lora-modules", "other=random:16"]);
        let server = serve.env("GPUSIM_FAIL", fault).listening();
        let warning = only_drop(&server, "wgmma");
        assert!(warning.contains(cause), "{warning}");
        machine.assert_answers_as_the_baseline(&server).await;
        fs::remove_file(warning.split_once("delete ").unwrap().1).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
async fn a_second_start_runs_one_short_check_which_notices_a_new_fault() {
    let machine = Machine::new("h100");
    let serve = || machine.serve("deep-stages").args(["--profile", "s0"]);
    let count_launches = |name: &str, serve: Invocation| {
        let server = serve.env("GPUSIM_COUNTERS", machine.path(name)).listening();
        assert!(!server.log.contains("WARN"), "{}", server.log);
        launches(&machine.path(name)).len()
    };
    let [first, second] = ["first", "second"].map(|name| count_launches(name, serve()));
    println!("the first start made {first} launches, and the second {second}");
    assert!(first > 1000 && (20..100).contains(&second));
    let untuned = || serve().env("MKML_NO_AUTOTUNE", "1");
    assert!(count_launches("other driver", untuned().env("GPUSIM_CUDA_VERSION", "13010")) > 300);

    let server = serve().env("GPUSIM_FAIL", "trap@wgmma").listening();
    assert!(server.log.contains("checking every kernel again"), "{}", server.log);
    only_drop(&server, "wgmma");
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn a_wrong_baseline_ends_the_start_and_costs_no_optimization() {
    let machine = Machine::new("h100");
    let log = machine.serve("prefetch").env("GPUSIM_FAIL", "wrong@m16n8k32").args(["--port", "0"]).fails();
    assert!(log.contains("disagrees with the scalar reference") && !log.contains("doing without"), "{log}");
}

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn an_nvrtc_that_is_too_old_for_wgmma_is_named() {
    let generate = on_gpu("generate").arg(format!("{ROOT}/models/tiny")).args(["--random-weights", "--prompt=a"]);
    let generate = generate.arg("--max-tokens=2").env("GPUSIM_DEVICE", "h100").env("GPUSIM_NVRTC", "12.0");
    let (_, log) = generate.env("LD_LIBRARY_PATH", "").through([&format!("{ROOT}/scripts/with-gpusim")]).succeeds();
    assert!(log.contains("WARN doing without wgmma, which needs NVRTC 12.4"), "{log}");
}
