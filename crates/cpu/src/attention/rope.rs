//! Rotary position embedding.

use mkml_model::Row;

pub(super) struct Rope {
    pub frequencies: Vec<f32>,
    /// For each row of the step, its cosines and then its sines.
    angles: Vec<f32>,
}

impl Rope {
    pub fn new(frequencies: &[f32], max_rows: usize) -> Self {
        Self { frequencies: frequencies.into(), angles: vec![0.0; max_rows * 2 * frequencies.len()] }
    }

    pub fn turn_to(&mut self, rows: &[Row]) {
        for (row, angles) in rows.iter().zip(self.angles.chunks_exact_mut(2 * self.frequencies.len())) {
            let (cosines, sines) = angles.split_at_mut(self.frequencies.len());
            for ((frequency, cos), sin) in self.frequencies.iter().zip(cosines).zip(sines) {
                (*sin, *cos) = (row.position as f32 * frequency).sin_cos();
            }
        }
    }

    #[inline(always)]
    pub fn angles(&self, row: usize) -> &[f32] {
        &self.angles[row * 2 * self.frequencies.len()..][..2 * self.frequencies.len()]
    }

    #[inline(always)]
    pub fn apply(&self, row: usize, head: &[f32], out: &mut [f32]) {
        let half = self.frequencies.len();
        let (cosines, sines) = self.angles(row).split_at(half);
        let ((xs, ys), (low, high)) = (head[..2 * half].split_at(half), out[..2 * half].split_at_mut(half));
        for i in 0..half {
            low[i] = xs[i] * cosines[i] - ys[i] * sines[i];
            high[i] = ys[i] * cosines[i] + xs[i] * sines[i];
        }
    }
}
