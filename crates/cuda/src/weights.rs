//! A matrix on the card, in the layout that it has on disk.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::cast_slice;
use mkml_flywheel::Matrix;
use mkml_model::Result;

use crate::driver::{Address, Memory, Stream};
use crate::transfer::Uploader;

const ALIGNMENT: usize = 256;

pub struct GpuMatrix {
    pub(crate) rows: usize,
    pub(crate) four_bit_rows: usize,
    pub(crate) columns: usize,
    pub(crate) gains: Address,
    pub(crate) lookup_gains: Address,
    pub(crate) scales: Address,
    /// Null if there are none.
    pub(crate) biases: Address,
    pub(crate) nibbles: Address,
    pub(crate) headers: Address,
    pub(crate) bytes: Address,
    pub(crate) second_pass: Option<Box<GpuMatrix>>,
    /// One allocation for all, since the driver rounds each up to 2 MB.
    memory: Arc<Memory>,
    stream: Arc<Stream>,
}

impl GpuMatrix {
    pub(crate) fn upload(matrix: &Matrix, stream: &Arc<Stream>, uploader: &mut Uploader) -> Result<Self> {
        let Matrix { gains, lookup_gains, scales, biases, nibbles, headers, bytes, .. } = matrix;
        let parts: [&[u8]; 7] = [
            cast_slice(gains),
            cast_slice(lookup_gains),
            cast_slice(scales),
            cast_slice(biases),
            nibbles,
            headers,
            bytes,
        ];
        let sizes = parts.map(|part| part.len().next_multiple_of(ALIGNMENT));
        let memory = Memory::new(stream.context, sizes.iter().sum())?;
        let places = std::array::from_fn(|index| memory.address + sizes[..index].iter().sum::<usize>() as Address);
        places.into_iter().zip(parts).try_for_each(|(to, part)| uploader.upload(stream, to, part))?;
        let [gains, lookup_gains, scales, biases, nibbles, headers, bytes] = places;
        let biases = if matrix.biases.is_empty() { 0 } else { biases };
        let (rows, four_bit_rows, columns) = (matrix.rows(), matrix.four_bit_rows(), matrix.columns());
        Ok(Self {
            rows,
            four_bit_rows,
            columns,
            gains,
            lookup_gains,
            scales,
            biases,
            nibbles,
            headers,
            bytes,
            second_pass: None,
            memory: memory.into(),
            stream: stream.clone(),
        })
    }

    /// The nibbles, or else the bytes.
    pub(crate) fn leading_codes(&self) -> Range<Address> {
        if self.four_bit_rows > 0 {
            self.nibbles..self.nibbles + (self.four_bit_rows * self.columns / 2) as Address
        } else {
            self.bytes..self.bytes + (self.rows * self.columns) as Address
        }
    }

    /// Tells whether it is still there.
    pub(crate) fn watch(&self) -> Weak<Memory> {
        Arc::downgrade(&self.memory)
    }
}

impl Drop for GpuMatrix {
    fn drop(&mut self) {
        // Queued kernels may still read it. A failure here is met again by the next call.
        let _ = self.stream.synchronize();
    }
}
