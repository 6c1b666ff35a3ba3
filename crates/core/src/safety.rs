//! A classifier that keeps unsafe replies from users.

use anyhow::{Context, Result, ensure};
use mkml_scorer::{Judge, Policy};

use crate::backend::Backend;
use crate::sources::open_source;

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct SafetyOptions {
    /// A text classifier: a repo, or a checkpoint's folder or prefix.
    pub model: Option<String>,
    pub policy: Policy,
    /// A reply is flagged from this probability on. A half by default.
    pub threshold: Option<f32>,
}

pub(crate) struct SafetyModel {
    pub judge: Judge,
    threshold: f32,
}

impl SafetyOptions {
    pub(crate) fn load(&self, backend: &Backend) -> Result<Option<SafetyModel>> {
        let Some(name) = &self.model else { return Ok(None) };
        let threshold = self.threshold.unwrap_or(0.5);
        ensure!(threshold > 0.0 && threshold <= 1.0, "the safety threshold must be above 0 and at most 1");
        let open =
            || anyhow::Ok(Judge::open(&open_source(name, &Default::default())?, &self.policy, backend.host_kernels())?);
        let judge = open().with_context(|| format!("cannot use the safety model {name}"))?;
        tracing::info!("a reply is withheld from a probability of {threshold} by {judge}");
        Ok(Some(SafetyModel { judge, threshold }))
    }
}

impl SafetyModel {
    pub async fn flags(&self, texts: Vec<String>) -> std::result::Result<Vec<bool>, mkml_scorer::Error> {
        let probabilities = self.judge.unsafe_probabilities(texts).await?;
        Ok(probabilities.into_iter().map(|probability| probability >= self.threshold).collect())
    }
}
