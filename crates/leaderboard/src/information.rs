//! Fisher's information for the strengths, which is minus the Hessian: a weighted Laplacian of who has met whom.

use candle_core::{DType, Device, Result, Tensor};
use nalgebra::{Cholesky, DMatrix, DVector};

/// Large enough for a matrix product to run near the processor's peak.
const TILE: usize = 256;
/// Of a residual's squared norm, as a share of the first.
const TOLERANCE: f64 = 1e-20;

pub(crate) struct Information {
    pub diagonal: DVector<f64>,
    pub links: Vec<Edge>,
}

/// An entry below the diagonal, negated.
pub(crate) struct Edge {
    pub row: usize,
    pub column: usize,
    pub weight: f64,
}

impl Information {
    /// By conjugate gradients, whose steps each cost one pass over the links.
    pub fn solve(&self, target: &DVector<f64>) -> DVector<f64> {
        // Lopsided results can round an entry to zero.
        let scaled =
            |residual: &DVector<f64>| residual.zip_map(&self.diagonal, |value, entry| value / entry.max(1e-300));
        let mut solution = DVector::zeros(target.len());
        let mut residual = target.clone();
        let mut direction = scaled(&residual);
        let mut size = residual.dot(&direction);
        let enough = size * TOLERANCE;
        for _ in 0..10 * target.len() {
            let change = self.times(&direction);
            let length = size / direction.dot(&change);
            if size <= enough || !length.is_finite() {
                break;
            }
            solution.axpy(length, &direction, 1.0);
            residual.axpy(-length, &change, 1.0);
            let next = scaled(&residual);
            let earlier = std::mem::replace(&mut size, residual.dot(&next));
            direction = next + direction * (size / earlier);
        }
        solution
    }

    fn times(&self, vector: &DVector<f64>) -> DVector<f64> {
        let mut product = self.diagonal.component_mul(vector);
        for &Edge { row, column, weight } in &self.links {
            product[row] -= weight * vector[column];
            product[column] -= weight * vector[row];
        }
        product
    }

    /// The inverse's diagonal: the squared norms of the columns of L⁻¹, where L is the Cholesky factor.
    pub fn variances(&self) -> Vec<f64> {
        self.tiles().and_then(factorize).and_then(|factor| column_norms(&factor)).expect("the tiles' sizes agree")
    }

    /// The lower triangle, by rows of tiles.
    fn tiles(&self) -> Result<Vec<Vec<Tensor>>> {
        let size = self.diagonal.len();
        let side = |tile: usize| TILE.min(size - tile * TILE);
        let row_of_zeros = |row: usize| Vec::from_iter((0..=row).map(|column| vec![0.0; side(row) * side(column)]));
        let mut tiles = Vec::from_iter((0..size.div_ceil(TILE)).map(row_of_zeros));
        let diagonal = self.diagonal.iter().enumerate().map(|(model, &entry)| (model, model, entry));
        for (row, column, entry) in diagonal.chain(self.links.iter().map(|link| (link.row, link.column, -link.weight)))
        {
            tiles[row / TILE][column / TILE][row % TILE * side(column / TILE) + column % TILE] += entry;
        }
        let tensors = |(row, tiles): (usize, Vec<Vec<f64>>)| {
            tiles.into_iter().map(|values| Tensor::from_vec(values, (side(row), ()), &Device::Cpu)).collect()
        };
        tiles.into_iter().enumerate().map(tensors).collect()
    }
}

/// Gives L, but with each tile on the diagonal inverted.
fn factorize(mut tiles: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
    for row in 0..tiles.len() {
        for column in 0..=row {
            let mut rest = tiles[row][column].clone();
            for (ours, theirs) in tiles[row].iter().zip(&tiles[column]).take(column) {
                rest = (rest - ours.matmul(&theirs.t()?)?)?;
            }
            tiles[row][column] =
                if column < row { rest.matmul(&tiles[column][column].t()?)? } else { inverse_factor(&rest)? };
        }
    }
    Ok(tiles)
}

fn inverse_factor(tile: &Tensor) -> Result<Tensor> {
    let side = tile.dim(0)?;
    let tile = DMatrix::from_row_slice(side, side, &tile.flatten_all()?.to_vec1::<f64>()?);
    // Lopsided results can round a pivot to zero.
    let factor = Cholesky::new_with_substitute(tile, f64::MIN_POSITIVE).expect("the substitute is positive");
    let mut inverse = DMatrix::identity(side, side);
    factor.l_dirty().solve_lower_triangular_unchecked_mut(&mut inverse);
    Tensor::from_slice(inverse.transpose().as_slice(), (side, side), &Device::Cpu)
}

/// By forward substitution, a column of tiles at a time.
fn column_norms(factor: &[Vec<Tensor>]) -> Result<Vec<f64>> {
    let mut norms = Vec::new();
    for first in 0..factor.len() {
        let mut column = vec![factor[first][first].clone()];
        for tiles in &factor[first + 1..] {
            let inverse = &tiles[tiles.len() - 1];
            let mut sum = Tensor::zeros((inverse.dim(0)?, column[0].dim(1)?), DType::F64, &Device::Cpu)?;
            for (tile, known) in tiles[first..].iter().zip(&column) {
                sum = (sum - tile.matmul(known)?)?;
            }
            column.push(inverse.matmul(&sum)?);
        }
        norms.extend(Tensor::cat(&column, 0)?.sqr()?.sum(0)?.to_vec1::<f64>()?);
    }
    Ok(norms)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn solutions_and_variances_over_several_tiles_are_those_of_the_dense_inverse() {
        let size = 2 * TILE + 37;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut information = Information { diagonal: DVector::repeat(size, 0.01), links: Vec::new() };
        let mut dense = DMatrix::zeros(size, size);
        for row in (1..size).cycle().take(5 * size) {
            let link = Edge { row, column: rng.usize(..row), weight: rng.f64() };
            for (one, other) in [(row, link.column), (link.column, row)] {
                information.diagonal[one] += link.weight;
                dense[(one, other)] -= link.weight;
            }
            information.links.push(link);
        }
        dense.set_diagonal(&information.diagonal);
        let inverse = dense.cholesky().unwrap().inverse();
        let target = DVector::from_fn(size, |_, _| rng.f64());
        assert!((information.solve(&target) - &inverse * target).amax() < 1e-6);
        assert!((DVector::from(information.variances()) - inverse.diagonal()).amax() < 1e-9);
    }
}
