//! The reference device: plain loops that say what each operation means.
//! It also serves processors that have no SIMD kernels.

mod adapter;
mod attention;
mod linear;
mod sampling;

use std::mem;

use mkml_flywheel::{Linear, Matrix, Role, Shape};
use rayon::prelude::*;

use self::attention::AttentionLayer;
use self::linear::Dense;
use crate::{AdapterSlots, AttentionParams, Buffer, Capacity, Device, HostSlots, Result, Sample, Sink, Step};

pub struct Scalar {
    shape: Shape,
    rows: usize,
    buffers: [Vec<f32>; Buffer::ALL.len()],
    attention: Vec<AttentionLayer>,
    adapters: HostSlots,
    samples: Vec<Sample>,
}

impl Scalar {
    pub fn new(shape: &Shape, capacity: Capacity) -> Self {
        let buffers = Buffer::ALL.map(|buffer| vec![0.0; buffer.len(shape, capacity)]);
        let attention = (0..shape.layers).map(|_| AttentionLayer::new(shape)).collect();
        Self { shape: shape.clone(), rows: 0, buffers, attention, adapters: HostSlots::default(), samples: Vec::new() }
    }

    /// Adapters take part if the matrix has a `layer`.
    fn multiply(&mut self, layer: Option<usize>, role: Role, matrix: &Dense) {
        let from = Buffer::input_of(role);
        let to = Buffer::output_of(role);
        let mut outputs = mem::take(&mut self.buffers[to as usize]);
        let inputs = self.buffers[from as usize].par_chunks(from.width(&self.shape)).take(self.rows);
        let epsilon = role.is_normed().then_some(self.shape.norm_epsilon);
        inputs.zip(outputs.par_chunks_mut(to.width(&self.shape))).enumerate().for_each(|(row, (input, out))| {
            let mut products = matrix.multiply(input, epsilon);
            let run = self.adapters.runs().iter().find(|run| run.rows.range().contains(&row));
            if let Some((layer, run)) = layer.zip(run) {
                let factors = self.adapters.adapter(run).factors(&self.shape, layer, role);
                adapter::add_update(factors, input, epsilon, &mut products);
            }
            linear::epilogue(&products, Sink::of(role, &self.shape), out);
            if let Some(products) = matrix.multiply_again(input, epsilon) {
                linear::epilogue(&products, Sink::Add, out);
            }
        });
        self.buffers[to as usize] = outputs;
    }
}

impl Device for Scalar {
    type Matrix = Dense;

    fn describe(&self) -> String {
        format!("CPU, scalar, {} threads", rayon::current_num_threads())
    }

    fn load(&mut self, matrix: &Matrix) -> Result<Dense> {
        Ok(Dense::new(matrix))
    }

    fn load_linear(&mut self, linear: &Linear) -> Result<Dense> {
        Ok(Dense::of_linear(linear))
    }

    fn configure_attention(&mut self, layer: usize, params: &AttentionParams) -> Result<()> {
        self.attention[layer].params = params.clone();
        Ok(())
    }

    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.attention.iter_mut().for_each(|layer| layer.allocate_kv(&self.shape, blocks));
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
        self.adapters.begin_step();
        operations(self)
    }

    fn embed(&mut self, step: &Step, table: &Dense) -> Result<()> {
        let residual = self.buffers[Buffer::Residual as usize].chunks_mut(self.shape.hidden);
        step.rows.iter().zip(residual).for_each(|(row, out)| table.look_up(row.token, out));
        Ok(())
    }

    fn linear(&mut self, role: Role, matrix: &Dense) -> Result<()> {
        self.multiply(None, role, matrix);
        Ok(())
    }

    fn adapted_linear(&mut self, layer: usize, role: Role, matrix: &Dense) -> Result<()> {
        self.multiply(Some(layer), role, matrix);
        Ok(())
    }

    fn attend(&mut self, step: &Step, layer: usize) -> Result<()> {
        let [_, qkv, attended, ..] = &mut self.buffers;
        self.attention[layer].attend(&self.shape, step, qkv, attended);
        Ok(())
    }

    fn keep_outputs(&mut self, step: &Step) -> Result<()> {
        for buffer in [Buffer::Residual, Buffer::Attended] {
            let width = buffer.width(&self.shape);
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
        let width = Buffer::Logits.width(&self.shape);
        let row = |output: u32| &logits[output as usize * width..][..self.shape.vocabulary];
        self.samples = step.draws.par_iter().map(|draw| sampling::sample(row(draw.output), draw, step)).collect();
        Ok(())
    }

    fn samples(&mut self) -> Result<&[Sample]> {
        Ok(&self.samples)
    }

    fn read(&mut self, buffer: Buffer, rows: usize) -> Result<Vec<f32>> {
        Ok(self.buffers[buffer as usize][..rows * buffer.width(&self.shape)].into())
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        self.buffers[buffer as usize][..values.len()].copy_from_slice(values);
        Ok(())
    }
}
