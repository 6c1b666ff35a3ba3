//! Graphs, on the simulator, where a read of freed memory is a fault.

use std::sync::Arc;

use fastrand::Rng;
use mkml_flywheel::Role;
use mkml_model::{Buffer, Device, random, selftest, typical};

use crate::{Cuda, Gpu};

#[test]
#[ignore = "needs the simulator and NVRTC; scripts/test runs it"]
fn a_graph_is_captured_again_once_its_weights_are_gone() {
    let gpu = Arc::new(Gpu::open(0, None, false).unwrap());
    let shape = &selftest::SHAPE;
    let mut device = Cuda::new(&gpu, &selftest::models()[0], selftest::CAPACITY).unwrap();
    let step = typical::decode(1);
    for seed in [1, 2] {
        let table = device.load(&random::matrix(&mut Rng::with_seed(seed), shape, Role::Head, 0)).unwrap();
        let [replayed, plain] = [true, false].map(|repeatable| {
            device.execute(&step, repeatable, |device| device.embed(&step, &table)).unwrap();
            device.read(Buffer::Residual, step.rows.len()).unwrap()
        });
        assert_eq!(replayed, plain);
    }
}
