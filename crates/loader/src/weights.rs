//! A decoder's tensors, each in its place.

use mkml_flywheel::Shape;

use crate::tensors::{EMBEDDING, HEAD};
use crate::{Result, Tensor, Tensors};

/// The tensors of a decoder layer.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOut,
    MlpNorm,
    Gate,
    Up,
    Down,
}

/// Names and dimensions, in the order of [`Part`].
fn parts(shape: &Shape) -> [(&'static str, Vec<usize>); 9] {
    let Shape { hidden, intermediate, .. } = *shape;
    [
        ("input_layernorm", vec![hidden]),
        ("self_attn.q_proj", vec![shape.query_width(), hidden]),
        ("self_attn.k_proj", vec![shape.kv_width(), hidden]),
        ("self_attn.v_proj", vec![shape.kv_width(), hidden]),
        ("self_attn.o_proj", vec![hidden, shape.query_width()]),
        ("post_attention_layernorm", vec![hidden]),
        ("mlp.gate_proj", vec![intermediate, hidden]),
        ("mlp.up_proj", vec![intermediate, hidden]),
        ("mlp.down_proj", vec![hidden, intermediate]),
    ]
}

pub struct Weights {
    pub embedding: Tensor,
    pub final_norm: Tensor,
    /// The embedding again, if the head is tied.
    pub head: Tensor,
    layers: Vec<Vec<Tensor>>,
}

impl Weights {
    /// Checks every tensor's name, type and dimensions. The tensors have the last word on vocabulary and tying.
    ///
    /// A classifier brings its own head.
    pub fn with_head(mut tensors: Tensors, shape: &mut Shape, head: Option<Tensor>) -> Result<Self> {
        shape.tied_head &=
            tensors.get(HEAD).is_none_or(|head| tensors.get(EMBEDDING).is_some_and(|table| table.is_same_as(head)));
        if let Some(&rows) = tensors.get(EMBEDDING).and_then(|tensor| tensor.dims().first()) {
            shape.vocabulary = rows;
        }
        shape.validate().map_err(|problem| tensors.source.error(problem))?;

        let table = [shape.vocabulary, shape.hidden];
        let embedding = tensors.take(&format!("model.{EMBEDDING}"), &table)?;
        let head =
            head.or(shape.tied_head.then(|| embedding.clone())).map_or_else(|| tensors.take(HEAD, &table), Ok)?;
        let final_norm = tensors.take("model.norm.weight", &[shape.hidden])?;
        let layer = |layer| {
            parts(shape)
                .iter()
                .map(|(part, dims)| tensors.take(&format!("model.layers.{layer}.{part}.weight"), dims))
                .collect()
        };
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        // Older checkpoints store rope's frequencies.
        tensors.finish(|name| name == HEAD || name.ends_with("inv_freq"))?;
        Ok(Self { embedding, final_norm, head, layers })
    }

    pub fn part(&self, layer: usize, part: Part) -> &Tensor {
        &self.layers[layer][part as usize]
    }
}
