//! A layer's attention, as the numbers that a device computes it with.

use mkml_flywheel::{Architecture, Layer, QkNorm, QueryScale, Shape};

use crate::{Error, Result};

/// In order: queries and keys are normalized and turned, and queries are scaled.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionParams {
    window: Option<usize>,
    qk_norm: Option<QkNorm>,
    frequencies: Option<Vec<f32>>,
    query_factor: f32,
    query_scale: Option<QueryScale>,
}

impl AttentionParams {
    /// Fails unless the layer suits the shape, and the norms' weights are given exactly if it has the norms.
    pub fn new(shape: &Shape, layer: &Layer, qk_norm: Option<QkNorm>) -> Result<Self> {
        layer.validate(shape).map_err(Error::Device)?;
        let lengths = qk_norm.as_ref().map(|norm| [norm.query.len(), norm.key.len()]);
        if lengths != layer.qk_norm.then_some([shape.head_dim; 2]) {
            return Err(Error::Device("the norms of a layer's queries and keys do not fit its description".into()));
        }
        Ok(Self::unchecked(shape, layer, qk_norm))
    }

    /// What a device starts with, in each layer. The norms' weights are ones until the layer's matrices are loaded.
    pub fn of_layers(architecture: &Architecture) -> Vec<Self> {
        let shape = architecture.shape();
        let ones = || QkNorm { query: vec![1.0; shape.head_dim], key: vec![1.0; shape.head_dim] };
        architecture.layers().iter().map(|layer| Self::unchecked(shape, layer, layer.qk_norm.then(ones))).collect()
    }

    fn unchecked(shape: &Shape, layer: &Layer, qk_norm: Option<QkNorm>) -> Self {
        Self {
            window: layer.window,
            qk_norm,
            frequencies: layer.rope.map(|rope| rope.frequencies(shape.head_dim)),
            // Queries take the keys' share of rope's factor too, which gives the same scores.
            query_factor: layer.rope.map_or(1.0, |rope| rope.attention_factor().powi(2)),
            query_scale: layer.query_scale,
        }
    }

    /// How many keys a query sees, its own included.
    pub fn window(&self) -> Option<usize> {
        self.window
    }

    /// Its epsilon is the shape's.
    pub fn qk_norm(&self) -> Option<&QkNorm> {
        self.qk_norm.as_ref()
    }

    /// Radians per position, for each pair of a head's dimensions. `None` without rope.
    pub fn frequencies(&self) -> Option<&[f32]> {
        self.frequencies.as_deref()
    }

    /// Multiplies every query, beside the softmax's 1 / √`head_dim`.
    pub fn query_factor(&self) -> f32 {
        self.query_factor
    }

    /// Multiplies a query by its position, beside that.
    pub fn query_scale(&self) -> Option<QueryScale> {
        self.query_scale
    }

    /// Both of those together.
    pub fn query_multiplier(&self, position: u32) -> f32 {
        self.query_factor * self.query_scale.map_or(1.0, |scale| scale.at(position))
    }
}
