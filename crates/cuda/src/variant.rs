//! Kernels are compiled for a model's shape. These are all their variants.

use std::fmt;

use mkml_flywheel::Shape;
use mkml_kernels::{self as kernels, Source};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub source: Source,
    pub macros: Vec<(&'static str, usize)>,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Variant {
    /// For a source that takes its block size as a macro.
    pub fn new(source: Source, threads: usize, macros: &[(&'static str, usize)]) -> Self {
        Self { source, macros: [macros, &[("THREADS", threads)]].concat(), threads, shared_bytes: 0 }
    }

    pub fn pipelined(source: Source, threads: usize, shared_bytes: usize, macros: &[(&'static str, usize)]) -> Self {
        Self { source, macros: [macros, &[("SHARED_BYTES", shared_bytes)]].concat(), threads, shared_bytes }
    }

    pub fn name(&self) -> &'static str {
        self.source.file.trim_end_matches(".cu")
    }

    /// Whether it may start before the kernel ahead of it has finished.
    pub fn can_overlap(&self) -> bool {
        self.source.text.contains("await_earlier_kernels()")
    }

    pub fn embed(shape: &Shape) -> Self {
        Self::new(kernels::EMBED, threads_for(shape.hidden, 16, 512), &[("HIDDEN", shape.hidden)])
    }

    pub fn keep_outputs() -> Self {
        Self::new(kernels::KEEP_OUTPUTS, 64, &[])
    }

    pub fn quantize(columns: usize) -> Self {
        Self::new(kernels::QUANTIZE, threads_for(columns, 8, 1024), &[("COLUMNS", columns)])
    }

    pub fn rope(shape: &Shape) -> Self {
        Self::new(kernels::ROPE, 128, &heads(shape))
    }

    pub fn attend(shape: &Shape) -> Self {
        let window = shape.sliding_window.unwrap_or(usize::MAX).min(1 << 30);
        // Three stages of a wide head, or four of a narrow one.
        let shared_bytes = if shape.head_dim == 128 { 48 << 10 } else { 32 << 10 };
        Self::pipelined(kernels::ATTEND, 128, shared_bytes, &[&heads(shape)[..], &[("WINDOW", window)]].concat())
    }

    pub fn merge(shape: &Shape) -> Self {
        let columns = shape.query_width();
        Self::new(kernels::MERGE, threads_for(columns, 8, 512), &[&heads(shape)[..], &[("COLUMNS", columns)]].concat())
    }

    pub fn sample(vocabulary: usize, width: usize) -> Self {
        let macros = vec![("VOCABULARY", vocabulary), ("WIDTH", width)];
        Self { source: kernels::SAMPLE, macros, threads: 1024, shared_bytes: 0 }
    }

    /// All that a device needs for a shape.
    pub fn all(shape: &Shape) -> Vec<Self> {
        let logits = mkml_model::Buffer::Logits.width(shape);
        let others = [Self::embed(shape), Self::keep_outputs(), Self::sample(shape.vocabulary, logits)];
        let attention = [Self::rope(shape), Self::attend(shape), Self::merge(shape)];
        let quantizers = [shape.hidden, shape.query_width(), shape.intermediate].map(Self::quantize);
        let products = crate::product::TILINGS.map(|tiling| tiling.variant());
        products.into_iter().chain(others).chain(attention).chain(quantizers).collect()
    }
}

/// Whole warps, whose threads each take a run of the columns at a time.
fn threads_for(columns: usize, run: usize, most: usize) -> usize {
    (columns / run).next_multiple_of(32).min(most)
}

fn heads(shape: &Shape) -> [(&'static str, usize); 3] {
    [("HEADS", shape.heads), ("KV_HEADS", shape.kv_heads), ("HEAD_DIM", shape.head_dim)]
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.source.file)?;
        self.macros.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

#[cfg(test)]
#[path = "variant_tests.rs"]
mod tests;
