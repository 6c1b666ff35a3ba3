//! One tensor, read a row at a time.

use std::array;
use std::collections::HashMap;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, LazyLock};

use float8::{F8E4M3, F8E5M2};
use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;

use super::content::Content;

static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| array::from_fn(|bits| F8E4M3::from_bits(bits as u8).to_f32()));
static E5M2: LazyLock<[f32; 256]> = LazyLock::new(|| array::from_fn(|bits| F8E5M2::from_bits(bits as u8).to_f32()));

/// Changes a tensor's rows as they are read.
pub(crate) trait RowEdit: Send + Sync + RefUnwindSafe {
    fn apply(&self, row: usize, out: &mut [f32]);

    /// Frees what it keeps while the tensor is in use.
    fn release(&self) {}
}

/// Rows that take the place of a table's own.
struct TrainedRows {
    /// Rows of `values`, by token id.
    places: HashMap<usize, usize>,
    values: Tensor,
}

impl TrainedRows {
    /// False if this token's row is not among them.
    fn read(&self, id: usize, out: &mut [f32]) -> bool {
        let Some(&place) = self.places.get(&id) else { return false };
        self.values.read(place, out);
        true
    }
}

/// A matrix, or a vector, which counts as one row.
#[derive(Clone)]
pub struct Tensor {
    name: String,
    dtype: Dtype,
    dims: Vec<usize>,
    content: Arc<Content>,
    bytes: Range<usize>,
    pub(super) scales: Option<Arc<dyn RowEdit>>,
    pub(crate) update: Option<Arc<dyn RowEdit>>,
    trained_rows: Option<Arc<TrainedRows>>,
}

impl Tensor {
    pub(super) fn new(
        name: String,
        dtype: Dtype,
        dims: Vec<usize>,
        content: &Arc<Content>,
        bytes: Range<usize>,
    ) -> Self {
        Self { name, dtype, dims, content: content.clone(), bytes, scales: None, update: None, trained_rows: None }
    }

    /// `places` gives each token's row of `values`. The table then has `count` rows, and those that its file lacks
    /// must all be among the trained ones.
    pub(crate) fn replace_rows(&mut self, places: HashMap<usize, usize>, values: Self, count: usize) {
        self.dims[0] = count;
        self.trained_rows = Some(TrainedRows { places, values }.into());
    }

    fn is_adapted(&self) -> bool {
        self.update.is_some() || self.trained_rows.is_some()
    }

    /// As its file spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    pub fn is_bf16(&self) -> bool {
        self.dtype == Dtype::BF16 && self.scales.is_none() && !self.is_adapted()
    }

    /// A pickle gives both names of a tied tensor.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.content, &other.content)
            && self.bytes == other.bytes
            && !self.is_adapted()
            && !other.is_adapted()
    }

    pub(super) fn is_fp8(&self) -> bool {
        matches!(self.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
    }

    pub(crate) fn check_readable(&self) -> Result<(), String> {
        let is_float = self.is_fp8() || matches!(self.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32);
        if is_float {
            return Ok(());
        }
        let Self { name, dtype, .. } = self;
        Err(format!(
            "tensor {name} is {dtype}, and must be F32, F16, BF16 or fp8. Start from the unquantized checkpoint"
        ))
    }

    pub fn read(&self, row: usize, out: &mut [f32]) {
        if !self.trained_rows.as_ref().is_some_and(|trained| trained.read(row, out)) {
            self.read_stored(row, out);
        }
        self.update.iter().for_each(|update| update.apply(row, out));
    }

    fn read_stored(&self, row: usize, out: &mut [f32]) {
        fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &stored)| *out = decode(stored));
        }
        let row_bytes = out.len() * self.dtype.bitsize() / 8;
        let bytes = &self.content[self.bytes.clone()][row * row_bytes..][..row_bytes];
        match (self.dtype, bytemuck::try_cast_slice::<_, f16>(bytes)) {
            (Dtype::BF16, _) => convert(bytes, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)),
            (Dtype::F16, Ok(aligned)) => aligned.convert_to_f32_slice(out),
            (Dtype::F16, Err(_)) => convert(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            (Dtype::F8_E4M3 | Dtype::F8_E5M2, _) => {
                let values = if self.dtype == Dtype::F8_E4M3 { &*E4M3 } else { &*E5M2 };
                convert(bytes, out, |[bits]| values[usize::from(bits)]);
            }
            _ => convert(bytes, out, f32::from_le_bytes),
        }
        self.scales.iter().for_each(|scales| scales.apply(row, out));
    }

    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.dims.iter().product()];
        let columns = self.dims.last().map_or(1, |&columns| columns.max(1));
        values.chunks_mut(columns).enumerate().for_each(|(row, out)| self.read(row, out));
        values
    }

    /// A copy that needs its file no longer. An adapter's parts are in memory already.
    pub fn in_memory(&self) -> Self {
        let content = Content::Read(self.content[self.bytes.clone()].into());
        Self { content: content.into(), bytes: 0..self.bytes.len(), ..self.clone() }
    }

    /// Reads it in from disk ahead of its use.
    pub fn fetch(&self) {
        self.content.fetch(self.bytes.clone());
    }

    /// Stops holding it in memory. It can still be read.
    pub fn release(&self) {
        self.content.release(self.bytes.clone());
        self.update.iter().for_each(|update| update.release());
    }
}
