//! What findings must show for a submission to pass.

use mkml_eval::Quality;

use crate::{Result, fail};

#[derive(Clone, Copy)]
pub struct Thresholds {
    /// In nats, from the checkpoint.
    pub max_kld: Option<f64>,
    /// Over the checkpoint's perplexity, and over the base's.
    pub max_perplexity_ratio: f64,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { max_kld: None, max_perplexity_ratio: 10.0 }
    }
}

impl Thresholds {
    pub(super) fn check(&self, quality: &Quality) -> Result<()> {
        match (self.max_kld, quality.figures.kld) {
            (Some(most), Some(kld)) if kld.is_nan() || kld > most => {
                return fail(format!("its KL divergence from the checkpoint is {kld:.5}, above --max-kld {most}"));
            }
            (Some(_), None) => {
                return fail("--max-kld needs a checkpoint to compare with, and its weights name none on the hub");
            }
            _ => {}
        }
        if let Some(excess) = quality.perplexity_excess(self.max_perplexity_ratio) {
            return fail(format!("{excess}. Check the training run, or raise --max-perplexity-ratio"));
        }
        if quality.is_every_sample_degenerate() {
            return fail(
                "every sample reply is degenerate: blank, or one token repeated. `mkml status` shows the samples. \
                 Check the training run and the formatter",
            );
        }
        Ok(())
    }
}
