//! Each kernel at SmolLM2-1.7B's shape. `thrpt` is its share of the ceiling that its name ends with.

mod ceilings;
mod share;

use std::thread;
use std::time::Duration;

use criterion::{Criterion, SamplingMode};
use fastrand::Rng;
use mkml_cpu::{Cpu, Isa};
use mkml_flywheel::{Architecture, MatrixId, Role, Shape};
use mkml_model::typical::{CANDIDATES, PROMPT_TOKENS, REQUEST_BLOCKS, decode, prefill};
use mkml_model::{Buffer, Capacity, Device, Result, Step, kv_block_bytes, random};

use crate::ceilings::Ceilings;
use crate::share::Share;

const CAPACITY: Capacity = Capacity { rows: PROMPT_TOKENS, outputs: CANDIDATES, context: 2 * PROMPT_TOKENS };

struct Bench {
    criterion: Criterion<Share>,
    ceilings: Ceilings,
    shape: Shape,
    cpu: Cpu,
}

fn main() -> Result<()> {
    let widths = |shape| Shape { hidden: 2048, intermediate: 8192, kv_heads: 32, head_dim: 64, ..shape };
    let model =
        Architecture::mistral_small().resized(|shape| Shape { layers: 24, vocabulary: 49_152, ..widths(shape) });
    let shape = model.shape().clone();
    let (isa, threads) =
        (Isa::available().next().expect("AVX2"), thread::available_parallelism().map_or(1, usize::from));
    let (mut cpu, ceilings) = (Cpu::new(&model, CAPACITY, isa, threads)?, Ceilings::measure(threads));
    let [bytes, int8] = [ceilings.bytes, ceilings.int8_operations].map(|rate| rate / 1e9);
    println!("{}: {bytes:.1} GB/s, {int8:.0} int8 GOP/s", cpu.describe());

    let mut rng = Rng::with_seed(1);
    cpu.allocate_kv(REQUEST_BLOCKS)?;
    for buffer in Buffer::ALL {
        cpu.write(buffer, &random::floats(&mut rng, buffer.len(&shape, CAPACITY), 2.0))?;
    }
    let criterion = Criterion::default().sample_size(10).warm_up_time(Duration::from_secs(1));
    let mut bench = Bench { criterion: criterion.with_measurement(Share).configure_from_args(), ceilings, shape, cpu };
    bench.attention_and_sampling();
    bench.products(&mut rng, "q4")?;
    bench.products(&mut rng, "s0")
}

impl Bench {
    fn attention_and_sampling(&mut self) {
        let (Shape { layers, vocabulary, .. }, width, ceilings) =
            (self.shape.clone(), self.shape.query_width(), self.ceilings);
        let (prefill, decode) = (prefill(), decode(1));
        let every_layer = |cpu: &mut Cpu, step: &Step| (0..layers).try_for_each(|layer| cpu.attend(step, layer));
        let operations = layers * 2 * PROMPT_TOKENS * PROMPT_TOKENS * width;
        // An instruction multiplies half as many 16-bit integers as bytes.
        let floor = 2.0 * operations as f64 / ceilings.int8_operations;
        self.time("prefill attention, of int16", &prefill, floor, every_layer);
        let bytes = REQUEST_BLOCKS * kv_block_bytes(&self.shape);
        self.time("decode attention, of bandwidth", &decode, bytes as f64 / ceilings.bytes, every_layer);
        let bytes = CANDIDATES * vocabulary * size_of::<f32>();
        self.time("sampling, of bandwidth", &decode, bytes as f64 / ceilings.bytes, |cpu, step| cpu.sample(step));
    }

    /// Each product's time includes quantizing its input.
    fn products(&mut self, rng: &mut Rng, profile: &str) -> Result<()> {
        let (mut layers, mut bytes, mut weights) = (Vec::from_iter((0..self.shape.layers).map(|_| Vec::new())), 0, 0);
        for role in Role::LAYER {
            let matrix =
                random::matrix(rng, &self.shape, role, if profile == "q4" { self.shape.rows(role) } else { 0 });
            (bytes, weights) = (bytes + matrix.size_bytes(), weights + matrix.rows() * matrix.columns());
            for layer in &mut layers {
                layer.push((role, self.cpu.load(&matrix)?));
            }
        }
        let through = |count: usize| {
            let layers = &layers[..count];
            move |cpu: &mut Cpu, _: &Step| {
                layers.iter().flatten().try_for_each(|(role, matrix)| cpu.linear(MatrixId::of(*role, 0), matrix))
            }
        };
        let floor = (2 * PROMPT_TOKENS * weights) as f64 / self.ceilings.int8_operations;
        self.time(&format!("{profile} prefill products, of int8"), &prefill(), floor, through(1));
        let floor = (layers.len() * bytes) as f64 / self.ceilings.bytes;
        self.time(&format!("{profile} 8-row products, of bandwidth"), &decode(1), floor, through(layers.len()));
        Ok(())
    }

    fn time(&mut self, name: &str, step: &Step, floor_seconds: f64, work: impl Fn(&mut Cpu, &Step) -> Result<()>) {
        let mut group = self.criterion.benchmark_group("cpu");
        group.sampling_mode(SamplingMode::Flat).throughput(Share::of(floor_seconds)).bench_function(name, |bencher| {
            bencher.iter(|| self.cpu.execute(step, false, |cpu| work(cpu, step)).expect("the CPU does not fail"));
        });
    }
}
