//! Turns a checkpoint into flywheel matrices. `docs/quantization.md` explains the method.

mod calibration;
mod calibrator;
mod extraction;
mod host;
mod job;
mod rows;
mod second_pass;
mod transform;

use mkml_flywheel::{MatrixId, Profile, Role, Shape};

pub use self::calibration::{CAPACITY, TEXT, Windows};
pub use self::calibrator::Calibrator;
pub use self::extraction::Extraction;
pub use self::host::HostEncoder;
pub use self::job::Job;
pub use self::rows::Rows;
use self::second_pass::Chooser;
pub use self::second_pass::expects_second_pass;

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
    #[error(
        "tensor {tensor} has {magnitude:e} in row {row}, too large to square. Check the training run that saved it"
    )]
    Huge { tensor: String, row: usize, magnitude: f32 },
    #[error("the weights of {0} are not finite, or too large to square. Check the training run that saved them")]
    UnfitWeights(MatrixId),
    #[error("the activations that reach {0} overflow f32. Check the training run that saved this checkpoint")]
    Overflow(MatrixId),
    #[error("the calibration text is {0} tokens long, and needs at least {min}", min = calibration::MIN_TOKENS)]
    ShortCalibration(usize),
    #[error(
        "its change to {tensor} has a rank above {max_rank}. That rank leaves {left_percent:.3}% of the weights' norm, \
         which their rounding to {precision} does not explain. Quantize it whole, or raise --max-lora-rank if it is a \
         LoRA of a higher rank"
    )]
    HighRank { tensor: String, max_rank: usize, left_percent: f64, precision: String },
    #[error(
        "its change to {tensor} shows no low rank. At {percent:.4}% of the weights' norm, it is a slight full \
         fine-tune, or a LoRA that rounding to {precision} has all but erased. Quantize it whole, or give its PEFT adapter"
    )]
    FaintChange { tensor: String, percent: f64, precision: String },
    #[error(
        "its {tensor} is not the base's: {how}. An adapter holds only low-rank changes to the seven projections. \
         Quantize it whole"
    )]
    Changed { tensor: String, how: String },
}

type Result<T> = std::result::Result<T, Error>;

/// Rises whenever the same input would be encoded differently, so that cached outputs are made again.
const REVISION: u32 = 6;
/// The same for adapter folders.
const ADAPTER_REVISION: u32 = 1;

/// A hash of all that decides the output.
pub fn recipe(source_fingerprint: &str, profile: Profile, calibration: &str) -> String {
    hash(REVISION, source_fingerprint, profile, calibration)
}

/// What [`recipe`] gave in the release that wrote flywheel format 1.
pub fn format_1_recipe(source_fingerprint: &str, profile: Profile, calibration: &str) -> String {
    hash(2, source_fingerprint, profile, calibration)
}

/// A hash of all that decides an adapter folder.
pub fn adapter_recipe(source_fingerprint: &str, base_fingerprint: &str, max_rank: u16) -> String {
    let inputs = format!("{ADAPTER_REVISION} {source_fingerprint:?} {base_fingerprint:?} {max_rank}");
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(inputs.as_bytes()))
}

fn hash(revision: u32, source_fingerprint: &str, profile: Profile, calibration: &str) -> String {
    let inputs = format!("{revision} {profile} {source_fingerprint:?} {calibration:?}");
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(inputs.as_bytes()))
}

/// How many of a matrix's leading rows a profile stores in 4 bits. Values and the head lose most by it. Keys come next,
/// and where heads share them they are few enough to be spared too.
pub fn four_bit_rows(shape: &Shape, profile: Profile, role: Role) -> usize {
    match (profile, role) {
        (Profile::S0, _) | (_, Role::Head) => 0,
        (Profile::Q4, Role::Qkv) if shape.heads_per_kv() > 1 => shape.query_width(),
        (Profile::Q4, Role::Qkv) => shape.query_width() + shape.kv_width(),
        (Profile::Q4, _) => shape.rows(role),
    }
}

/// About how large a profile's shards will be.
pub fn expected_bytes(shape: &Shape, profile: Profile) -> u64 {
    let passes = |id| if expects_second_pass(shape, profile, id) { 2 } else { 1 };
    MatrixId::all(shape).map(|id| passes(id) * matrix_bytes(shape, profile, id)).sum()
}

/// The same, with as many second passes as could be chosen.
pub fn most_bytes(shape: &Shape, profile: Profile) -> u64 {
    let first_passes: u64 = MatrixId::all(shape).map(|id| matrix_bytes(shape, profile, id)).sum();
    let second_passes = Chooser::new(shape, profile)
        .map_or(0, |chooser| chooser.room_bytes() + matrix_bytes(shape, profile, MatrixId::Head));
    first_passes + second_passes
}

fn matrix_bytes(shape: &Shape, profile: Profile, id: MatrixId) -> u64 {
    let rows = shape.rows(id.role());
    let columns = shape.columns(id.role());
    let narrow = four_bit_rows(shape, profile, id.role());
    ((rows - narrow) * columns + narrow * columns * 17 / 32 + (rows + columns) * size_of::<f32>()) as u64
}
