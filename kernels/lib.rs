//! The CUDA sources, which NVRTC compiles at run time. Each file's opening comment lists the macros that it needs.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Without its extension, also the name of the file's kernel.
    pub file: &'static str,
    pub text: &'static str,
}

macro_rules! source {
    ($file:literal $(in $folder:literal)?) => {
        Source { file: $file, text: include_str!(concat!($($folder, "/",)? $file)) }
    };
}

/// Every header that a source may include.
pub const INCLUDES: &[Source] = &[
    source!("activation.cuh"),
    source!("adapter.cuh"),
    source!("expand.cuh"),
    source!("floats.cuh" in "encode"),
    source!("gemm.cuh"),
    source!("hopper.cuh"),
    source!("prefetch.cuh"),
    source!("ptx.cuh"),
    source!("quantize.cuh"),
    source!("reduce.cuh"),
    source!("rope.cuh"),
    source!("rotate.cuh"),
    source!("shrink.cuh"),
    source!("step.cuh"),
];

/// Every kernel that a step may launch.
pub const DECODER: &[Source] =
    &[ACTIVATE, ATTEND, EMBED, KEEP_OUTPUTS, MERGE, MULTIPLY, MULTIPLY_WGMMA, QUANTIZE, ROPE, SAMPLE];

pub const ACTIVATE: Source = source!("activate.cu");
pub const ATTEND: Source = source!("attend.cu");
pub const EMBED: Source = source!("embed.cu");
pub const KEEP_OUTPUTS: Source = source!("keep_outputs.cu");
pub const MERGE: Source = source!("merge.cu");
pub const MULTIPLY: Source = source!("multiply.cu");
pub const MULTIPLY_WGMMA: Source = source!("multiply_wgmma.cu");
pub const PEAK_BANDWIDTH: Source = source!("peak_bandwidth.cu");
pub const PEAK_MMA: Source = source!("peak_mma.cu");
pub const PEAK_WGMMA: Source = source!("peak_wgmma.cu");
pub const QUANTIZE: Source = source!("quantize.cu");
pub const ROPE: Source = source!("rope.cu");
pub const SAMPLE: Source = source!("sample.cu");

/// The kernels of `mkml quantize`.
pub mod encode {
    use super::Source;

    pub const COLUMN_SQUARES: Source = source!("column_squares.cu" in "encode");
    pub const FACTOR: Source = source!("factor.cu" in "encode");
    pub const HESSIAN: Source = source!("hessian.cu" in "encode");
    pub const NORMALIZE: Source = source!("normalize.cu" in "encode");
    pub const ROUND_ROWS: Source = source!("round_rows.cu" in "encode");
    pub const TRANSFORM: Source = source!("transform.cu" in "encode");
}
