//! A text classifier that says how likely a reply is to be unsafe.

use std::collections::BTreeMap;
use std::fmt;

use mkml_loader::{PromptText, Source, TextEncoder, TokenizerFiles};
use serde::Deserialize;

use crate::bert::{Bert, CpuKernels, Encoder};
use crate::classifier::{Classifier, Reading};
use crate::scorer::Duty;
use crate::{Context, Error, Result, Scorer};

#[derive(Deserialize)]
struct Config {
    model_type: String,
    id2label: Option<BTreeMap<usize, String>>,
    problem_type: Option<String>,
}

/// Which of a classifier's outputs make a reply unsafe.
#[derive(Clone, Default)]
pub struct Policy {
    /// They match whatever their case.
    pub unsafe_labels: Vec<String>,
    /// Takes the labels as independent, even if the config does not say so.
    pub multi_label: bool,
}

/// Judges on a thread of its own.
pub struct Judge {
    scorer: Scorer,
    description: String,
}

/// Its one logit for a reply is the probability that the reply is unsafe.
struct Verdicts {
    model: Box<dyn Encoder>,
    /// For each label.
    is_unsafe: Vec<bool>,
    is_multi_label: bool,
}

impl Judge {
    /// With `kernels`, it runs on those in int8, and without them in f32.
    pub fn open(source: &Source, policy: &Policy, kernels: Option<CpuKernels>) -> Result<Self> {
        let Policy { unsafe_labels, multi_label } = policy;
        let Config { model_type, id2label, problem_type } = source.config()?;
        if !Bert::TYPES.contains(&&*model_type) {
            let known = Bert::TYPES.join(", ");
            return Err(Error::Unsupported(format!("its model_type is {model_type}. Choose one of {known}")));
        }
        let bert = Bert::open(source, usize::MAX)?;
        let name = |index| {
            id2label.as_ref().and_then(|names| names.get(&index).cloned()).unwrap_or_else(|| format!("LABEL_{index}"))
        };
        let labels: Vec<_> = (0..bert.labels()).map(name).collect();
        let is_known = |wanted: &String| labels.iter().any(|label| label.eq_ignore_ascii_case(wanted));
        if unsafe_labels.is_empty() || !unsafe_labels.iter().all(is_known) {
            return Err(Error::Unsupported(format!("--unsafe-labels must name some of {}", labels.join(", "))));
        }
        let is_unsafe: Vec<_> =
            labels.iter().map(|label| unsafe_labels.iter().any(|wanted| label.eq_ignore_ascii_case(wanted))).collect();
        let is_multi_label =
            *multi_label || labels.len() == 1 || problem_type.as_deref() == Some("multi_label_classification");
        if !is_multi_label && !is_unsafe.contains(&false) {
            return Err(Error::Unsupported(
                "every label is unsafe, and so every reply would be. Does it need --multi-label?".into(),
            ));
        }
        let chosen: Vec<_> =
            labels.iter().zip(&is_unsafe).filter(|(_, is_unsafe)| **is_unsafe).map(|(label, _)| &**label).collect();
        let description = format!("{} ({})", source.name(), chosen.join(if is_multi_label { " or " } else { " + " }));
        let encoder = TextEncoder::new(&TokenizerFiles::of(source)?)?;
        let verdicts = Verdicts { model: bert.into_encoder(&encoder, kernels)?, is_unsafe, is_multi_label };
        Ok(Self { scorer: Scorer::start(Box::new(verdicts), Reading::of_text(encoder), Duty::Safety)?, description })
    }

    pub async fn unsafe_probabilities(&self, replies: Vec<String>) -> Result<Vec<f32>> {
        self.scorer.score(Context::Text(PromptText::default()), replies).await
    }

    /// The requests that wait for their turn.
    pub fn backlog(&self) -> usize {
        self.scorer.backlog()
    }

    pub fn is_running(&self) -> bool {
        self.scorer.is_running()
    }
}

impl Classifier for Verdicts {
    fn max_tokens(&self) -> usize {
        self.model.max_tokens()
    }

    /// A text that is too long for the model is judged in parts, by its worst.
    fn logits(&mut self, encoder: &TextEncoder, _: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>> {
        let room = self.max_tokens().saturating_sub(encoder.arrange(&[], None)?.ids.len()).max(1);
        let mut owners = Vec::new();
        let mut parts = Vec::new();
        for (owner, reply) in replies.iter().enumerate() {
            let mut literal = PromptText::default();
            literal.push_literal(reply.trim());
            let ids = encoder.encode(&literal, false)?;
            for part in ids.chunks(room).chain(ids.is_empty().then_some(&[][..])) {
                owners.push(owner);
                parts.push(encoder.arrange(part, None)?);
            }
        }
        let mut worst = vec![0.0f32; replies.len()];
        for (owner, logits) in owners.into_iter().zip(self.model.classify(&parts)?) {
            if !logits.iter().all(|logit| logit.is_finite()) {
                return Err(Error::NotFinite);
            }
            worst[owner] = worst[owner].max(self.probability(&logits));
        }
        Ok(worst.into_iter().map(|probability| vec![probability]).collect())
    }
}

impl Verdicts {
    /// The likeliest unsafe label's, or the sum if labels exclude one another.
    fn probability(&self, logits: &[f32]) -> f32 {
        let chosen = logits.iter().zip(&self.is_unsafe).filter(|(_, is_unsafe)| **is_unsafe).map(|(logit, _)| logit);
        if self.is_multi_label {
            return chosen.map(|logit| 1.0 / (1.0 + (-logit).exp())).fold(0.0, f32::max);
        }
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let weight = |logit: &f32| (logit - largest).exp();
        chosen.map(weight).sum::<f32>() / logits.iter().map(weight).sum::<f32>()
    }
}

impl fmt::Display for Judge {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.description)
    }
}
