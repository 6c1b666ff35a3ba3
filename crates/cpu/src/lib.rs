//! The CPU back end: [`Device`](mkml_model::Device) in SIMD and threads, for x86-64.
//!
//! Other processors use [`mkml_model::Scalar`].
#![cfg(target_arch = "x86_64")]

mod arena;
mod attention;
mod bidirectional;
mod choice;
mod device;
mod gemm;
mod memory;
mod pool;
mod sampling;
mod simd;

pub use bidirectional::Bidirectional;
pub use device::Cpu;
pub use gemm::CpuMatrix;
pub use simd::Isa;
