//! `LlamaForSequenceClassification` and `MistralForSequenceClassification`.

use mkml_flywheel::{MatrixId, Role};
use mkml_loader::{Companions, Source, Tensors, TextEncoder, Weights};
use mkml_model::Row;
use mkml_quantizer::Rows;

use crate::causal::{Blueprint, Label, Linear, Network};
use crate::{REWARD_LABELS, Result, label_count};

const SCORE: &str = "score.weight";

struct Llama(mkml_flywheel::Shape, Weights);

pub(crate) fn open(source: &Source) -> Result<Blueprint> {
    let (mut shape, encoder) = (source.classifier_shape()?, TextEncoder::new(&Companions::of(source)?)?);
    let mut tensors = Tensors::open(source)?;
    let head = tensors.take(SCORE, &[label_count(tensors.get(SCORE), SCORE, REWARD_LABELS)?, shape.hidden])?;
    let weights = Weights::with_head(tensors, &mut shape, Some(head))?;
    Ok(Blueprint { shape: shape.clone(), network: Box::new(Llama(shape, weights)), encoder })
}

impl Network for Llama {
    fn embed(&self, row: &Row, out: &mut [f32]) {
        self.1.embedding.read(row.token as usize, out);
    }

    fn linear(&self, layer: usize, role: Role) -> Result<Linear<'_>> {
        let rows = Rows::new(&self.0, &self.1, MatrixId::Layer(layer, role));
        Ok(Linear { norm: rows.norm()?, weights: Box::new(rows), biases: Vec::new() })
    }

    fn head(&self) -> Result<Vec<Label>> {
        let norm = self.1.final_norm.to_vec();
        let label = |row: &[f32]| Label {
            weights: row.iter().zip(&norm).map(|(weight, gain)| weight * gain).collect(),
            bias: 0.0,
        };
        Ok(self.1.head.to_vec().chunks(norm.len()).map(label).collect())
    }
}
