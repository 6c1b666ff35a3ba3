//! Turns a checkpoint into flywheel matrices.
//!
//! Calibration text goes through the model as it is being quantized. Each matrix is encoded from the input
//! that reaches it, written out, and then run to give the next one's input. So every weight is encoded once,
//! and one matrix is in memory at a time.

mod calibration;
mod encode;
mod rows;
mod transform;

use mkml_flywheel::{MatrixId, Profile, Role, Shape, Writer};
use mkml_loader::Checkpoint;
use mkml_model::{Buffer, Device};

pub use self::calibration::{CAPACITY, TEXT};
use self::rows::Rows;
use self::transform::{Inputs, Transform};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Format(#[from] mkml_flywheel::Error),
    #[error(transparent)]
    Device(#[from] mkml_model::Error),
    #[error("tensor {tensor} has a value in row {row} that is not finite. Check the training run that saved it")]
    NotFinite { tensor: String, row: usize },
    #[error("the activations that reach {0} overflow f32. Check the training run that saved this checkpoint")]
    Overflow(MatrixId),
    #[error("the calibration text is {0} tokens long, and needs at least {min}", min = calibration::MIN_TOKENS)]
    ShortCalibration(usize),
}

type Result<T> = std::result::Result<T, Error>;

/// Rises whenever the same input would be encoded differently, so that cached outputs are made again.
const REVISION: u32 = 1;

/// A hash of all that decides the output.
pub fn recipe(source_fingerprint: &str, profile: Profile, calibration: &str) -> String {
    let inputs = format!("{REVISION} {profile} {source_fingerprint:?} {calibration:?}");
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(inputs.as_bytes()))
}

/// The shape that [`quantize`] needs its device built for, with [`CAPACITY`]. All layers take turns in one.
pub fn device_shape(shape: &Shape) -> Shape {
    Shape { layers: 1, ..shape.clone() }
}

/// Adds every matrix to `writer`, telling `finished` of each.
pub fn quantize(
    mut device: impl Device,
    checkpoint: &Checkpoint,
    profile: Profile,
    calibration: &str,
    writer: &mut Writer,
    mut finished: impl FnMut(MatrixId),
) -> Result<()> {
    let shape = &checkpoint.shape;
    let step = calibration::begin(&mut device, checkpoint, calibration)?;
    for id in MatrixId::all(shape) {
        let (role, rows) = (id.role(), Rows::new(checkpoint, id));
        let column_rms = rows.column_rms()?;
        let transform = if id == MatrixId::Embedding {
            Transform::rotation(shape.hidden)
        } else {
            let values = device.read(Buffer::input_of(role), step.rows.len())?;
            let inputs = Inputs::new(values, shape.columns(role), rows.norm()?, shape.norm_epsilon);
            Transform::fit(inputs, &column_rms).ok_or(Error::Overflow(id))?
        };
        let matrix = encode::matrix(&rows, &transform, four_bit_rows(shape, profile, role), id.is_table(shape));
        writer.add_matrix(id, &matrix)?;
        if let MatrixId::Layer(..) = id {
            let loaded = device.load(&matrix)?;
            device.execute(&step, false, |device| {
                device.linear(role, &loaded)?;
                if role == Role::Qkv { device.attend(&step, 0) } else { Ok(()) }
            })?;
        }
        finished(id);
    }
    Ok(())
}

/// How many of a matrix's leading rows a profile stores in 4 bits. Values and the head lose most by it.
pub fn four_bit_rows(shape: &Shape, profile: Profile, role: Role) -> usize {
    match (profile, role) {
        (Profile::S0, _) | (_, Role::Head) => 0,
        (Profile::Q4, Role::Qkv) => shape.query_width() + shape.kv_width(),
        (Profile::Q4, _) => shape.rows(role),
    }
}

/// About how large a profile's shards will be.
pub fn expected_bytes(shape: &Shape, profile: Profile) -> u64 {
    let bytes = |role| {
        let (rows, columns, narrow) = (shape.rows(role), shape.columns(role), four_bit_rows(shape, profile, role));
        (rows - narrow) * columns + narrow * columns * 17 / 32 + (rows + columns) * size_of::<f32>()
    };
    MatrixId::all(shape).map(|id| bytes(id.role()) as u64).sum()
}
