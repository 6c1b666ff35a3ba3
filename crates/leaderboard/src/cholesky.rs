//! A symmetric positive definite matrix, as L × Lᵀ.

/// The rows of L, each up to the diagonal.
pub(crate) struct Cholesky(Vec<Vec<f64>>);

impl Cholesky {
    /// Takes the matrix's rows, each up to the diagonal.
    pub fn of(rows: Vec<Vec<f64>>) -> Self {
        let mut factor = Self(Vec::new());
        for mut row in rows {
            let (diagonal, left) = row.split_last_mut().expect("a row has its diagonal");
            factor.substitute(0, left);
            *diagonal = (*diagonal - dot(left, left)).max(f64::MIN_POSITIVE).sqrt();
            factor.0.push(row);
        }
        factor
    }

    pub fn solve(&self, values: &mut [f64]) {
        self.substitute(0, values);
        for (index, row) in self.0.iter().enumerate().rev() {
            let solved = values[index] / row[index];
            values[..index].iter_mut().zip(row).for_each(|(value, factor)| *value -= factor * solved);
            values[index] = solved;
        }
    }

    pub fn diagonal_of_inverse(&self, index: usize) -> f64 {
        let mut unit = vec![0.0; self.0.len() - index];
        unit[0] = 1.0;
        self.substitute(index, &mut unit);
        dot(&unit, &unit)
    }

    /// Applies the inverse of L to a vector whose `first` values are zero, and left out.
    fn substitute(&self, first: usize, values: &mut [f64]) {
        for (index, row) in self.0[first..].iter().enumerate() {
            values[index] = (values[index] - dot(&row[first..][..index], &values[..index])) / row[first + index];
        }
    }
}

/// Several running sums let it vectorize.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let sums = a.iter().zip(b).fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
