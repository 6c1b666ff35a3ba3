//! Tests that need NVIDIA's compilers or the simulator.

mod graphs;
mod hazards;
mod host_cache;
mod layout;
mod sass;
