//! A trained model, from the hub.

use crate::process::{Invocation, ROOT, mkml};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Each set of kernels rounds in its own way. With one set, and a cache for it, every host compares the same numbers.
pub fn with_avx2(subcommand: &str) -> Invocation {
    mkml(subcommand).arg("--cpu-kernels=avx2").env("MKML_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/avx2"))
}

#[test]
#[ignore = "downloads SmolLM2-135M; scripts/test runs it"]
fn a_trained_model_answers_sensibly_in_both_profiles() {
    let prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n";
    for profile in ["q4", "s0"] {
        let flags = ["--profile", profile, "--prompt", prompt, "--best-of", "8", "--seed", "1", "--stop", "."];
        let best = with_avx2("generate").arg(MODEL).args(flags).json()["candidates"][0].clone();
        assert!(best["text"].as_str().unwrap().contains("Paris") && best["finish_reason"] == "stop", "{best}");
    }
}

/// The divergences are 0.0446 and 0.00172. Without error feedback they are 0.0542 and 0.00200.
/// On fewer windows, a change of rounding moves s0's by as much as the feedback does.
#[test]
#[ignore = "downloads SmolLM2-135M; scripts/test runs it"]
fn a_trained_model_stays_near_its_checkpoint_in_both_profiles() {
    for (profile, most) in [("q4", 0.051), ("s0", 0.00176)] {
        let text = format!("--text={ROOT}/benches/chat-sample.txt");
        let kld = with_avx2("eval").arg(MODEL).args(["--profile", profile, &text, "--windows=8"]).json()["kld"].take();
        assert!((1e-5..most).contains(&kld.as_f64().unwrap()), "{profile}: {kld}");
    }
}
