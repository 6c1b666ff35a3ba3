//! The CUDA back end: [`Device`](mkml_model::Device) on the kernels of `mkml-kernels`.
//!
//! The driver and NVRTC are found at run time, so building needs neither.

mod adapters;
mod attention;
pub mod bench;
pub mod checks;
mod device;
mod driver;
mod exchange;
mod frame;
mod gemm;
mod gpu;
mod graphs;
mod host_cache;
mod kv_splits;
mod nvrtc;
mod nvrtc_library;
mod optimization;
mod prefetch;
mod quantizer;
mod sampling;
mod tiling;
mod transfer;
mod trials;
mod variant;
mod weights;

pub use device::Cuda;
pub use device::tuning::{step_costs, tune};
pub use gpu::{Gpu, Unusable};
pub use optimization::Optimization;
pub use quantizer::CudaQuantizer;
pub use trials::{Dropped, LostContext};

#[cfg(test)]
mod tests;
