//! Quantizes matrices on the card, with the kernels of `kernels/encode`.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use mkml_flywheel::layout::{BLOCK_COLUMNS, ROW_MULTIPLE, TILE_ROWS};
use mkml_flywheel::{Matrix, Role};
use mkml_kernels::encode as kernels;
use mkml_model::encode::{DAMPING, FEEDBACK_COLUMNS, FOUR_BIT_RANGE, Feedback, FloatRows, MatrixQuantizer};
use mkml_model::{Buffer, Result};

use crate::Cuda;
use crate::driver::{Address, Kernel, Memory, Stream};
use crate::frame::is_bf16;
use crate::variant::Variant;

const RUN_ROWS: usize = 128;
/// The blocks of `hessian.cu` in a span.
const HESSIAN_BLOCKS: usize = (FEEDBACK_COLUMNS / 64).pow(2);

/// As in `floats.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Rows {
    pub values: Address,
    pub count: u32,
    pub columns: u32,
    pub is_bf16: u32,
    pub padding: u32,
}

impl Rows {
    fn size(self) -> [usize; 2] {
        [self.count as usize, self.columns as usize]
    }
}

/// Grows to the largest size asked of it, and loses its contents when it does.
#[derive(Default)]
struct Scratch(Option<Memory>);

impl Scratch {
    fn at_least(&mut self, stream: &Stream, bytes: usize) -> Result<Address> {
        if self.0.as_ref().is_some_and(|memory| memory.bytes < bytes) {
            stream.synchronize()?;
            self.0 = None;
        }
        let memory = self.0.take();
        Ok(self.0.insert(memory.map_or_else(|| Memory::new(stream.context, bytes), Ok)?).address)
    }
}

#[derive(Default)]
struct Scratches {
    weights: Scratch,
    inputs: Scratch,
    gains: Scratch,
    token_weights: Scratch,
    rotated: Scratch,
    factors: Scratch,
    results: Scratch,
}

pub struct CudaQuantizer {
    normalize: Arc<Kernel>,
    column_squares: Arc<Kernel>,
    transform: Arc<Kernel>,
    hessian: Arc<Kernel>,
    factor: Arc<Kernel>,
    round_bytes: Arc<Kernel>,
    round_nibbles: Arc<Kernel>,
    scratch: Scratches,
    weights: Rows,
    inputs: Rows,
}

pub(crate) fn variants() -> [Variant; 7] {
    [
        Variant::new(kernels::NORMALIZE, 256, &[]),
        Variant::new(kernels::COLUMN_SQUARES, 64, &[("RUN_ROWS", RUN_ROWS)]),
        Variant::new(kernels::TRANSFORM, 64, &[]),
        Variant::new(kernels::HESSIAN, 256, &[]),
        Variant::new(kernels::FACTOR, FEEDBACK_COLUMNS, &[]),
        Variant::new(kernels::ROUND_ROWS, ROW_MULTIPLE, &[("BITS", 8)]),
        Variant::new(kernels::ROUND_ROWS, ROW_MULTIPLE, &[("BITS", 4)]),
    ]
}

impl CudaQuantizer {
    pub fn new(Cuda { gpu, .. }: &Cuda) -> Result<Self> {
        gpu.prepare(&variants())?;
        let [normalize, column_squares, transform, hessian, factor, round_bytes, round_nibbles] =
            variants().map(|variant| gpu.kernel(&variant));
        Ok(Self {
            normalize: normalize?,
            column_squares: column_squares?,
            transform: transform?,
            hessian: hessian?,
            factor: factor?,
            round_bytes: round_bytes?,
            round_nibbles: round_nibbles?,
            scratch: Scratches::default(),
            weights: Rows::default(),
            inputs: Rows::default(),
        })
    }

    fn column_squares(&mut self, stream: &Stream, rows: Rows) -> Result<Vec<f32>> {
        let [count, columns] = rows.size();
        let runs = count.div_ceil(RUN_ROWS);
        let out = self.scratch.results.at_least(stream, 4 * runs * columns)?;
        let grid = [runs, (columns / 16).div_ceil(self.column_squares.threads())];
        // SAFETY: the arguments are those of column_squares.cu.
        unsafe { self.column_squares.launch(stream, grid, [&rows, &out]) }?;
        let mut sums = vec![0.0; columns];
        for run in stream.download::<f32>(out, runs * columns)?.chunks(columns) {
            sums.iter_mut().zip(run).for_each(|(sum, part)| *sum += part);
        }
        Ok(sums)
    }

    /// Returns the rotated values. Tokens have no `four_bit_rows`, and read `scales` where weights write them.
    fn transform(
        &mut self,
        device: &mut Cuda,
        rows: Rows,
        gains: &[f32],
        four_bit_rows: Option<usize>,
        scales: Address,
    ) -> Result<Address> {
        let (stream, [count, columns]) = (&device.frame.stream, rows.size());
        let rotated = self.scratch.rotated.at_least(stream, 4 * count.next_multiple_of(TILE_ROWS) * columns)?;
        let gains_there = self.scratch.gains.at_least(stream, 4 * columns)?;
        let (are_tokens, narrow) = (u32::from(four_bit_rows.is_none()), four_bit_rows.unwrap_or(0) as u32);
        device.uploader.upload(stream, gains_there, gains)?;
        // SAFETY: the arguments are those of transform.cu.
        unsafe {
            self.transform.launch(
                stream,
                [count, 1],
                [&rows, &gains_there, &are_tokens, &narrow, &FOUR_BIT_RANGE, &scales, &rotated],
            )
        }?;
        Ok(rotated)
    }

    fn factor_hessians(
        &mut self,
        device: &mut Cuda,
        Feedback { input_gains, token_weights }: Feedback,
    ) -> Result<Address> {
        let scales = self.scratch.token_weights.at_least(&device.frame.stream, size_of_val(token_weights))?;
        device.uploader.upload(&device.frame.stream, scales, token_weights)?;
        let (rotated, Rows { count, columns, .. }) =
            (self.transform(device, self.inputs, input_gains, None, scales)?, self.inputs);
        let (stream, spans) = (&device.frame.stream, input_gains.len().div_ceil(FEEDBACK_COLUMNS));
        let factors = self.scratch.factors.at_least(stream, 4 * spans * FEEDBACK_COLUMNS.pow(2))?;
        // SAFETY: the arguments are those of hessian.cu and factor.cu.
        unsafe {
            self.hessian.launch(stream, [HESSIAN_BLOCKS, spans], [&rotated, &count, &columns, &factors])?;
            self.factor.launch(stream, [spans, 1], [&factors, &columns, &DAMPING]).map(|()| factors)
        }
    }
}

impl MatrixQuantizer<Cuda> for CudaQuantizer {
    fn take_weights(&mut self, device: &mut Cuda, weights: &dyn FloatRows) -> Result<Vec<f32>> {
        let (stream, count, columns, is_bf16) =
            (&device.frame.stream, weights.rows(), weights.columns(), weights.is_bf16());
        let row_bytes = columns * if is_bf16 { 2 } else { 4 };
        let values = self.scratch.weights.at_least(stream, count * row_bytes)?;
        device.uploader.upload_rows(stream, values, count, row_bytes, |first, out| {
            let mut floats = vec![0.0f32; columns];
            for (row, out) in (first..).zip(out.chunks_mut(row_bytes)) {
                if is_bf16 {
                    weights.read(row, &mut floats);
                    cast_slice_mut(out)
                        .iter_mut()
                        .zip(&floats)
                        .for_each(|(out, value)| *out = (value.to_bits() >> 16) as u16);
                } else {
                    weights.read(row, cast_slice_mut(out));
                }
            }
        })?;
        self.weights =
            Rows { values, count: count as u32, columns: columns as u32, is_bf16: is_bf16.into(), padding: 0 };
        self.column_squares(stream, self.weights)
    }

    fn take_inputs(&mut self, device: &mut Cuda, role: Role, tokens: usize) -> Result<Vec<f32>> {
        let stream = &device.frame.stream;
        let buffer = Buffer::input_of(role);
        let input = Rows {
            values: device.frame.buffer(buffer),
            count: tokens as u32,
            is_bf16: is_bf16(buffer).into(),
            ..self.weights
        };
        let values = self.scratch.inputs.at_least(stream, 4 * tokens * input.columns as usize)?;
        // SAFETY: the arguments are those of normalize.cu.
        unsafe { self.normalize.launch(stream, [tokens, 1], [&input, &values]) }?;
        self.inputs = Rows { values, is_bf16: 0, ..input };
        self.column_squares(stream, self.inputs)
    }

    fn encode(
        &mut self,
        device: &mut Cuda,
        _: &dyn FloatRows,
        gains: &[f32],
        feedback: Option<Feedback>,
        four_bit_rows: usize,
    ) -> Result<Matrix<'static>> {
        let (stream, [rows, columns]) = (device.frame.stream.clone(), self.weights.size());
        let (narrow, wide) = (four_bit_rows * columns, (rows - four_bit_rows) * columns);
        let sizes = [4 * rows, narrow / 2, narrow / BLOCK_COLUMNS, wide];
        let results = self.scratch.results.at_least(&stream, sizes.iter().sum())?;
        let [scales, nibbles, headers, bytes] =
            std::array::from_fn(|index| results + sizes[..index].iter().sum::<usize>() as Address);

        assert!(feedback.is_some() || narrow == 0, "headers are chosen by the Hessians");
        let factors = feedback.map_or(Ok(0), |feedback| self.factor_hessians(device, feedback))?;
        let rotated = self.transform(device, self.weights, gains, Some(four_bit_rows), scales)?;
        let parts = [
            (&self.round_nibbles, four_bit_rows, rotated, nibbles),
            (&self.round_bytes, rows - four_bit_rows, rotated + 4 * narrow as Address, bytes),
        ];
        for (kernel, rows, rotated, codes) in parts {
            let grid = [rows / ROW_MULTIPLE, columns.div_ceil(FEEDBACK_COLUMNS)];
            // SAFETY: the arguments are those of round_rows.cu.
            unsafe { kernel.launch(&stream, grid, [&rotated, &self.weights.columns, &factors, &codes, &headers]) }?;
        }
        Ok(Matrix {
            scales: stream.download(scales, rows)?.into(),
            nibbles: stream.download(nibbles, sizes[1])?.into(),
            headers: stream.download(headers, sizes[2])?.into(),
            bytes: stream.download(bytes, wide)?.into(),
            ..Matrix::default()
        })
    }
}
