//! The `…ForSequenceClassification` of any family that mkml serves.

use mkml_flywheel::{MatrixId, Role};
use mkml_loader::{DecoderTensors, Source, Tensors};
use mkml_quantizer::Rows;

use crate::Result;
use crate::causal::{Blueprint, Embedding, FloatLinear, Label, Network};
use crate::classifier::{REWARD_LABELS, Reading, label_count};

const SCORE: &str = "score.weight";

pub(crate) fn open(source: &Source) -> Result<Blueprint> {
    let declared = source.classifier_architecture()?;
    let reading = Reading::of(source)?;
    let mut tensors = Tensors::open(source)?;
    let labels = label_count(tensors.get(SCORE), SCORE, REWARD_LABELS)?;
    let head = tensors.take(SCORE, &[labels, declared.shape().hidden])?;
    let weights = DecoderTensors::new(tensors, &declared, Some(head))?;
    Ok(Blueprint::new(weights.architecture().clone(), Box::new(weights), reading))
}

impl Network for DecoderTensors {
    fn embedding(&self) -> Embedding {
        let table = self.embedding.in_memory();
        Box::new(move |row, out| table.read(row.token as usize, out))
    }

    fn linear(&self, layer: usize, role: Role) -> Result<FloatLinear<'_>> {
        let rows = Rows::new(self.architecture().shape(), self, MatrixId::Layer(layer, role));
        Ok(FloatLinear {
            norm: rows.norm()?,
            biases: rows.biases()?,
            qk_norm: rows.qk_norm()?,
            weights: Box::new(rows),
        })
    }

    fn head(&self) -> Result<Vec<Label>> {
        let norm = self.final_norm.to_vec();
        let label = |row: &[f32]| Label {
            weights: row.iter().zip(&norm).map(|(weight, gain)| weight * gain).collect(),
            bias: 0.0,
        };
        Ok(self.head.to_vec().chunks(norm.len()).map(label).collect())
    }
}
