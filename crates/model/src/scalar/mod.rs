//! The reference device: plain loops that say what each operation means.
//! It also serves processors that have no SIMD kernels.

mod adapter;
mod attention;
mod linear;
mod sampling;

use std::mem;

use mkml_flywheel::{Architecture, Matrix, MatrixId, Role};
use rayon::prelude::*;

use self::attention::AttentionLayer;
use self::linear::Dense;
use crate::{AdapterSlots, AttentionParams, Buffer, Capacity, Device, Epilogue, HostSlots, Result, Sample, Step};

pub struct Scalar {
    architecture: Architecture,
    rows: usize,
    buffers: [Vec<f32>; Buffer::ALL.len()],
    attention: Vec<AttentionLayer>,
    adapters: HostSlots,
    samples: Vec<Sample>,
}

impl Scalar {
    pub fn new(architecture: &Architecture, capacity: Capacity) -> Self {
        let buffers = Buffer::ALL.map(|buffer| vec![0.0; buffer.len(architecture.shape(), capacity)]);
        let attention = AttentionParams::of_layers(architecture).into_iter().map(AttentionLayer::new).collect();
        Self {
            architecture: architecture.clone(),
            rows: 0,
            buffers,
            attention,
            adapters: HostSlots::default(),
            samples: Vec::new(),
        }
    }
}

impl Device for Scalar {
    type Matrix = Dense;

    fn describe(&self) -> String {
        format!("CPU, scalar, {} threads", rayon::current_num_threads())
    }

    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn load(&mut self, matrix: &Matrix) -> Result<Dense> {
        Ok(Dense::new(matrix))
    }

    fn configure_attention(&mut self, layer: usize, params: &AttentionParams) -> Result<()> {
        self.attention[layer].params = params.clone();
        Ok(())
    }

    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.attention.iter_mut().for_each(|layer| layer.allocate_kv(self.architecture.shape(), blocks));
        Ok(())
    }

    fn allocate_adapters(&mut self, slots: usize, _: usize) -> Result<()> {
        self.adapters = HostSlots::new(slots);
        Ok(())
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        if self.adapters.count() > 0 { Some(&mut self.adapters) } else { None }
    }

    fn execute(&mut self, step: &Step, _: bool, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.rows = step.rows.len();
        self.adapters.begin_step(step);
        operations(self)
    }

    fn embed(&mut self, step: &Step, table: &Dense) -> Result<()> {
        let residual = self.buffers[Buffer::Residual as usize].chunks_mut(self.architecture.shape().hidden);
        step.rows.iter().zip(residual).for_each(|(row, out)| table.look_up(row.token, out));
        Ok(())
    }

    fn linear(&mut self, id: MatrixId, matrix: &Dense) -> Result<()> {
        let role = id.role();
        let from = Buffer::input_of(role);
        let to = Buffer::output_of(role);
        let mut outputs = mem::take(&mut self.buffers[to as usize]);
        let inputs = self.buffers[from as usize].par_chunks(from.width(self.architecture.shape())).take(self.rows);
        let epsilon = role.is_normed().then_some(self.architecture.shape().norm_epsilon);
        inputs.zip(outputs.par_chunks_mut(to.width(self.architecture.shape()))).enumerate().for_each(
            |(row, (input, out))| {
                let mut products = matrix.multiply(input, epsilon);
                let run = self.adapters.runs().iter().find(|run| run.rows.range().contains(&row));
                if let Some((layer, run)) = id.layer().zip(run) {
                    let factors = self.adapters.adapter(run).factors(self.architecture.shape(), layer, role);
                    adapter::add_update(factors, input, epsilon, &mut products);
                }
                let epilogue = Epilogue::of(role, self.architecture.shape());
                let mut again = matrix.multiply_again(input, epsilon);
                if let Some(again) = again.take_if(|_| role == Role::GateUp) {
                    linear::epilogue(&again, Epilogue::Add, &mut products);
                }
                linear::epilogue(&products, epilogue, out);
                again.inspect(|again| linear::epilogue(again, Epilogue::Add, out));
            },
        );
        self.buffers[to as usize] = outputs;
        Ok(())
    }

    fn attend(&mut self, step: &Step, layer: usize) -> Result<()> {
        let [_, qkv, attended, ..] = &mut self.buffers;
        self.attention[layer].attend(self.architecture.shape(), step, qkv, attended);
        Ok(())
    }

    fn keep_outputs(&mut self, step: &Step) -> Result<()> {
        for buffer in [Buffer::Residual, Buffer::Attended] {
            let width = buffer.width(self.architecture.shape());
            for (to, &from) in step.outputs.iter().enumerate() {
                self.buffers[buffer as usize]
                    .copy_within(from as usize * width..(from as usize + 1) * width, to * width);
            }
        }
        self.rows = step.outputs.len();
        self.adapters.keep_outputs(step);
        Ok(())
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        let logits = &self.buffers[Buffer::Logits as usize];
        let width = Buffer::Logits.width(self.architecture.shape());
        let row = |output: u32| &logits[output as usize * width..][..self.architecture.shape().vocabulary];
        self.samples = step.draws.par_iter().map(|draw| sampling::sample(row(draw.output), draw, step)).collect();
        Ok(())
    }

    fn samples(&mut self) -> Result<&[Sample]> {
        Ok(&self.samples)
    }

    fn read_into(&mut self, buffer: Buffer, rows: usize, out: &mut Vec<f32>) -> Result<()> {
        self.buffers[buffer as usize][..rows * buffer.width(self.architecture.shape())].clone_into(out);
        Ok(())
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        self.buffers[buffer as usize][..values.len()].copy_from_slice(values);
        Ok(())
    }
}
