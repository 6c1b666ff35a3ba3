//! Kernels are compiled for a model's shape. These are all their variants.

use std::fmt;

use mkml_flywheel::{Activation, Architecture, Role, Shape};
use mkml_kernels::{self as kernels, Source};
use mkml_model::{AttentionParams, Buffer};

use crate::frame::is_bf16;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub source: Source,
    pub macros: Vec<(&'static str, usize)>,
    pub threads: usize,
    pub shared_bytes: usize,
    /// Whether it may start before the kernels ahead of it have finished.
    pub overlaps: bool,
    is_for_one_architecture: bool,
}

impl Variant {
    /// For a source that knows its own block size.
    fn plain(source: Source, threads: usize, macros: &[(&'static str, usize)]) -> Self {
        Self {
            source,
            macros: macros.into(),
            threads,
            shared_bytes: 0,
            overlaps: false,
            is_for_one_architecture: false,
        }
    }

    /// For a source that takes its block size as a macro.
    pub fn new(source: Source, threads: usize, macros: &[(&'static str, usize)]) -> Self {
        Self::plain(source, threads, &[macros, &[("THREADS", threads)]].concat())
    }

    pub fn pipelined(source: Source, threads: usize, shared_bytes: usize, macros: &[(&'static str, usize)]) -> Self {
        Self { shared_bytes, ..Self::plain(source, threads, &[macros, &[("SHARED_BYTES", shared_bytes)]].concat()) }
    }

    /// Declares that the kernel calls `await_earlier_kernels` before it touches what they do. The simulator checks it.
    pub fn overlapping(self) -> Self {
        Self { overlaps: true, ..self }
    }

    /// Declares that it has instructions which later architectures lack.
    pub fn for_one_architecture(self) -> Self {
        Self { is_for_one_architecture: true, ..self }
    }

    /// The same GEMM or quantizing, for a step in which some rows have adapters.
    pub fn adapting(mut self) -> Self {
        self.macros.iter_mut().filter(|(name, _)| *name == "ADAPTS").for_each(|(_, value)| *value = 1);
        self
    }

    /// As in `sm_89` or `sm_90a`.
    pub fn target(&self, architecture: u32) -> String {
        format!("{architecture}{}", if self.is_for_one_architecture { "a" } else { "" })
    }

    pub fn name(&self) -> &'static str {
        self.source.file.trim_end_matches(".cu")
    }

    pub fn embed(shape: &Shape) -> Self {
        Self::new(kernels::EMBED, threads_for(shape.hidden, 16, 512), &[("HIDDEN", shape.hidden)])
    }

    pub fn activate(shape: &Shape) -> Self {
        Self::new(kernels::ACTIVATE, 256, &[("IS_GATED", (shape.activation == Activation::Swiglu).into())])
    }

    pub fn keep_outputs() -> Self {
        Self::new(kernels::KEEP_OUTPUTS, 64, &[])
    }

    pub fn quantize(shape: &Shape, role: Role) -> Self {
        let columns = shape.columns(role);
        let macros = [("COLUMNS", columns), ("IS_BF16", is_bf16(Buffer::input_of(role)).into()), ("ADAPTS", 0)];
        Self::new(kernels::QUANTIZE, threads_for(columns, 8, 1024), &macros).overlapping()
    }

    /// `SHRINK_SPLITS` in `shrink.cuh`.
    pub fn shrink_splits(shape: &Shape, role: Role) -> usize {
        shape.columns(role).div_ceil(Self::quantize(shape, role).threads)
    }

    pub fn rope(shape: &Shape, params: &AttentionParams) -> Self {
        Self::new(kernels::ROPE, 256, &rope_macros(shape, params)).overlapping()
    }

    pub fn attend(shape: &Shape, params: &AttentionParams) -> Self {
        let scales_queries = params.query_factor() != 1.0 || params.query_scale().is_some();
        let mut macros = rope_macros(shape, params);
        macros.push(("WINDOW", params.window().unwrap_or(usize::MAX).min(1 << 30)));
        macros.push(("SCALES_QUERIES", scales_queries.into()));
        // Three stages of a wide head, or four of a narrow one.
        let shared_bytes = if shape.head_dim == 128 { 48 << 10 } else { 32 << 10 };
        Self::pipelined(kernels::ATTEND, 128, shared_bytes, &macros).overlapping()
    }

    pub fn merge(shape: &Shape) -> Self {
        let columns = shape.query_width();
        Self::new(kernels::MERGE, threads_for(columns, 8, 512), &[&heads(shape)[..], &[("COLUMNS", columns)]].concat())
            .overlapping()
    }

    pub fn sample(shape: &Shape) -> Self {
        Self::plain(kernels::SAMPLE, 1024, &[("VOCABULARY", shape.vocabulary), ("WIDTH", Buffer::Logits.width(shape))])
    }

    /// All that a device needs for a model, beside its GEMMs.
    pub fn for_model(architecture: &Architecture) -> Vec<Self> {
        let shape = architecture.shape();
        let mut variants = vec![Self::sample(shape), Self::merge(shape)];
        for params in AttentionParams::of_layers(architecture) {
            if !variants.contains(&Self::attend(shape, &params)) {
                variants.extend([Self::attend(shape, &params), Self::rope(shape, &params)]);
            }
        }
        variants.extend(Role::LAYER.map(|role| Self::quantize(shape, role)));
        variants.extend([Self::embed(shape), Self::keep_outputs()]);
        variants
    }
}

/// Whole warps, whose threads each take a run of the columns at a time.
fn threads_for(columns: usize, run: usize, most: usize) -> usize {
    (columns / run).next_multiple_of(32).min(most)
}

fn heads(shape: &Shape) -> [(&'static str, usize); 3] {
    [("HEADS", shape.heads), ("KV_HEADS", shape.kv_heads), ("HEAD_DIM", shape.head_dim)]
}

/// Those of `rope.cuh`.
fn rope_macros(shape: &Shape, params: &AttentionParams) -> Vec<(&'static str, usize)> {
    let options =
        [("HAS_ROPE", params.frequencies().is_some().into()), ("HAS_QK_NORM", params.qk_norm().is_some().into())];
    [&heads(shape)[..], &options].concat()
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.source.file)?;
        self.macros.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
