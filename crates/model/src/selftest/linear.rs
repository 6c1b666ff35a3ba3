//! Checks of matrix products, embedding lookup and row selection.

use half::bf16;
use mkml_flywheel::layout::ROW_MULTIPLE;
use mkml_flywheel::{Activation, Matrix, MatrixId, Role};

use super::harness::{CAPACITY, Check, Pair, plain_step, relative_error};
use crate::{Buffer, Device, Result, Step, random};

/// On both sides of every kernel's token tiling.
const ROW_COUNTS: [usize; 7] = [1, 3, 8, 13, 31, 45, 131];

pub(super) fn products<D: Device>(pair: &mut Pair<D>) -> Result<Vec<Check>> {
    products_at(pair, if pair.is_quick { &[45] } else { &ROW_COUNTS })
}

pub(super) fn products_at<D: Device>(pair: &mut Pair<D>, row_counts: &[usize]) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for role in Role::ALL {
        let matrix = mixed_matrix(pair, role);
        checks.push(compare(pair, role, &matrix, row_counts, "")?);
    }
    // A kernel may lay a wholly 4-bit matrix out in its own way, so the longest rows come again as one.
    let matrix = random::matrix(&mut pair.rng, &pair.shape, Role::Down, pair.shape.rows(Role::Down));
    checks.push(compare(pair, Role::Down, &matrix, row_counts, ", all 4-bit")?);
    Ok(checks)
}

pub(super) fn second_passes<D: Device>(pair: &mut Pair<D>) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    // A start checks what its model can use. Only GPT-2, the one model with GELU, has second passes in every role.
    let checks_every_role = !pair.is_quick || pair.shape.activation == Activation::Gelu;
    for role in Role::ALL.into_iter().filter(|role| checks_every_role || role.may_store_second_pass()) {
        let mut matrix = mixed_matrix(pair, role);
        matrix.second_pass = Some(random::second_pass(&mut pair.rng, &matrix));
        let row_counts: &[usize] = if pair.is_quick { &[5] } else { &[5, 45, 131] };
        checks.push(compare(pair, role, &matrix, row_counts, ", with a second pass")?);
    }
    Ok(checks)
}

pub(super) fn with_biases<D: Device>(pair: &mut Pair<D>, role: Role) -> Result<Check> {
    let mut matrix = mixed_matrix(pair, role);
    matrix.biases = random::floats(&mut pair.rng, matrix.rows(), 1.0).into();
    compare(pair, role, &matrix, &[13], ", with biases")
}

/// Half its rows are 4-bit, so that one product covers both precisions and their boundary.
fn mixed_matrix<D>(pair: &mut Pair<D>, role: Role) -> Matrix<'static> {
    let four_bit_rows = (pair.shape.rows(role) / 2).next_multiple_of(ROW_MULTIPLE);
    random::matrix(&mut pair.rng, &pair.shape, role, four_bit_rows)
}

/// A [`mixed_matrix`], with a second pass if a stored one may have that.
pub(super) fn with_second_pass<D>(pair: &mut Pair<D>, role: Role) -> Matrix<'static> {
    let mut matrix = mixed_matrix(pair, role);
    matrix.second_pass = role.may_store_second_pass().then(|| random::second_pass(&mut pair.rng, &matrix));
    matrix
}

fn compare<D: Device>(
    pair: &mut Pair<D>,
    role: Role,
    matrix: &Matrix,
    row_counts: &[usize],
    remark: &str,
) -> Result<Check> {
    let rows = matrix.rows();
    let columns = matrix.columns();
    let input = Buffer::input_of(role);
    let output = Buffer::output_of(role);
    let ours = pair.device.load(matrix)?;
    let theirs = pair.reference.load(matrix)?;
    let row_counts = if rows * columns > 1 << 22 { &[3] } else { row_counts };
    let mut error = 0.0f32;
    for &count in row_counts {
        let step = plain_step(&vec![0; count]);
        let mut values = random::floats(&mut pair.rng, count * columns, 2.0);
        if count > 2 {
            values[..columns].fill(0.0);
            values[columns + 5] = 1e6;
        }
        if pair.device.holds_bf16(input) {
            values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
        }
        let before = random::floats(&mut pair.rng, count * output.width(&pair.shape), 1.0);
        let mut actual = product(pair.device, &step, role, &ours, [(input, &values), (output, &before)])?;
        let expected = product(&mut pair.reference, &step, role, &theirs, [(input, &values), (output, &before)])?;
        if pair.device.holds_bf16(output) {
            actual.iter_mut().zip(&expected).for_each(|(actual, &expected)| *actual = unrounded(*actual, expected));
        }
        error = error.max(relative_error(&actual, &expected, output.width(&pair.shape)));
    }
    // A norm's sum of squares and SiLU's exponential are rounded differently by each device. Nothing else is.
    let tolerance = if role.is_normed() { 2e-5 } else { 0.0 };
    Ok(Check { name: format!("{role} product, {rows} × {columns}{remark}"), error, tolerance })
}

/// Of the values that round to this bf16, the nearest to `expected`.
fn unrounded(rounded: f32, expected: f32) -> f32 {
    if !rounded.is_finite() {
        return rounded;
    }
    let bits = rounded.to_bits();
    let towards_zero = f32::from_bits(if rounded == 0.0 { bits } else { bits - 0x8000 });
    let away = f32::from_bits(bits + 0x8000);
    expected.clamp(towards_zero.min(away), towards_zero.max(away))
}

fn product<D: Device>(
    device: &mut D,
    step: &Step,
    role: Role,
    matrix: &D::Matrix,
    contents: [(Buffer, &[f32]); 2],
) -> Result<Vec<f32>> {
    contents.into_iter().try_for_each(|(buffer, values)| device.write(buffer, values))?;
    device.execute(step, false, |device| device.linear(MatrixId::of(role, 0), matrix))?;
    device.read(Buffer::output_of(role), step.rows.len())
}

pub(super) fn lookups<D: Device>(pair: &mut Pair<D>) -> Result<Vec<Check>> {
    let table = random::matrix(&mut pair.rng, &pair.shape, Role::Head, 0);
    let last = pair.shape.vocabulary as u32 - 1;
    let tokens: Vec<u32> = [0, last].into_iter().chain((2..CAPACITY.rows).map(|_| pair.rng.u32(..=last))).collect();
    let mut step = plain_step(&tokens);
    step.outputs = vec![0, 1, 3, 4, 40, 41, tokens.len() as u32 - 1];
    let attended = random::floats(&mut pair.rng, tokens.len() * pair.shape.query_width(), 1.0);

    fn kept<D: Device>(device: &mut D, step: &Step, table: D::Matrix, attended: &[f32]) -> Result<[Vec<f32>; 2]> {
        device.write(Buffer::Attended, attended)?;
        device.execute(step, false, |device| device.embed(step, &table).and_then(|()| device.keep_outputs(step)))?;
        Ok([device.read(Buffer::Residual, step.outputs.len())?, device.read(Buffer::Attended, step.outputs.len())?])
    }
    let ours = pair.device.load(&table)?;
    let theirs = pair.reference.load(&table)?;
    let actual = kept(pair.device, &step, ours, &attended)?;
    let expected = kept(&mut pair.reference, &step, theirs, &attended)?;
    let check = |name: &str, index: usize, width| Check {
        name: name.into(),
        error: relative_error(&actual[index], &expected[index], width),
        tolerance: 0.0,
    };
    Ok(vec![
        check("embedding lookup", 0, pair.shape.hidden),
        check("output row selection", 1, pair.shape.query_width()),
    ])
}
