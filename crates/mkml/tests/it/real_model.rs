//! A trained model, from the hub.

use crate::process::{ROOT, mkml};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
#[ignore = "downloads SmolLM2-135M; scripts/test runs it"]
fn a_trained_model_answers_sensibly_in_both_profiles() {
    let prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n";
    for profile in ["q4", "s0"] {
        let flags = ["--profile", profile, "--prompt", prompt, "--best-of", "8", "--seed", "1", "--stop", "."];
        let best = mkml("generate").arg(MODEL).args(flags).json()["candidates"][0].clone();
        assert!(best["text"].as_str().unwrap().contains("Paris") && best["finish_reason"] == "stop", "{best}");
    }
}

/// Without error feedback the divergences are Q4_WITHOUT and S0_WITHOUT.
#[test]
#[ignore = "downloads SmolLM2-135M; scripts/test runs it"]
fn a_trained_model_stays_near_its_checkpoint_in_both_profiles() {
    for (profile, most) in [("q4", 0.0), ("s0", 0.0)] {
        let text = format!("--text={ROOT}/benches/chat-sample.txt");
        let kld = mkml("eval").arg(MODEL).args(["--profile", profile, &text, "--windows=2"]).json()["kld"].take();
        assert!((1e-5..most).contains(&kld.as_f64().unwrap()), "{profile}: {kld}");
    }
}
