//! A text classifier that says how likely a reply is to be unsafe.

use std::collections::BTreeMap;
use std::fmt;

use mkml_loader::{PromptText, Source, TextEncoder, TokenizerFiles};
use serde::Deserialize;

use crate::bert::{Bert, FloatBert};
use crate::classifier::Classifier;
use crate::{Error, Result};

#[derive(Deserialize)]
struct Config {
    model_type: String,
    id2label: Option<BTreeMap<usize, String>>,
    problem_type: Option<String>,
}

pub struct Judge {
    model: FloatBert,
    encoder: TextEncoder,
    /// For each label.
    is_unsafe: Vec<bool>,
    is_multi_label: bool,
    description: String,
}

impl Judge {
    /// Labels match whatever their case. Its config says whether it is multi-label, unless `multi_label` insists.
    pub fn open(source: &Source, unsafe_labels: &[String], multi_label: bool) -> Result<Self> {
        let Config { model_type, id2label, problem_type } = source.config()?;
        if !Bert::TYPES.contains(&&*model_type) {
            let known = Bert::TYPES.join(", ");
            return Err(Error::Unsupported(format!("its model_type is {model_type}. Choose one of {known}")));
        }
        let model = FloatBert::new(Bert::open(source, usize::MAX)?)?;
        let name = |index| {
            id2label.as_ref().and_then(|names| names.get(&index).cloned()).unwrap_or_else(|| format!("LABEL_{index}"))
        };
        let labels: Vec<_> = (0..model.bert.labels()).map(name).collect();
        let is_known = |wanted: &String| labels.iter().any(|label| label.eq_ignore_ascii_case(wanted));
        if unsafe_labels.is_empty() || !unsafe_labels.iter().all(is_known) {
            return Err(Error::Unsupported(format!("--unsafe-labels must name some of {}", labels.join(", "))));
        }
        let is_unsafe: Vec<_> =
            labels.iter().map(|label| unsafe_labels.iter().any(|wanted| label.eq_ignore_ascii_case(wanted))).collect();
        let is_multi_label =
            multi_label || labels.len() == 1 || problem_type.as_deref() == Some("multi_label_classification");
        if !is_multi_label && !is_unsafe.contains(&false) {
            return Err(Error::Unsupported(
                "every label is unsafe, and so every reply would be. Does it need --multi-label?".into(),
            ));
        }
        let chosen: Vec<_> =
            labels.iter().zip(&is_unsafe).filter(|(_, is_unsafe)| **is_unsafe).map(|(label, _)| &**label).collect();
        let description = format!("{} ({})", source.name(), chosen.join(if is_multi_label { " or " } else { " + " }));
        Ok(Self {
            model,
            encoder: TextEncoder::new(&TokenizerFiles::of(source)?)?,
            is_unsafe,
            is_multi_label,
            description,
        })
    }

    /// A text that is too long for the model is judged in parts, by its worst.
    pub fn unsafe_probability(&self, text: &str) -> Result<f32> {
        let mut literal = PromptText::default();
        literal.push_literal(text);
        let ids = self.encoder.encode(&literal, false)?;
        let room = self.model.max_tokens().saturating_sub(self.encoder.arrange(&[], None)?.ids.len()).max(1);
        ids.chunks(room).chain(ids.is_empty().then_some(&[][..])).try_fold(0.0, |worst: f32, part| {
            let logits = self.model.forward(&self.encoder.arrange(part, None)?)?;
            logits
                .iter()
                .all(|logit| logit.is_finite())
                .then(|| worst.max(self.probability(&logits)))
                .ok_or(Error::NotFinite)
        })
    }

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
