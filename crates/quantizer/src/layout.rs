//! Which of a matrix's rows a profile stores in 4 bits.

use mkml_flywheel::{MatrixId, Profile, Role, Shape};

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

pub(crate) fn matrix_bytes(shape: &Shape, profile: Profile, id: MatrixId) -> u64 {
    let rows = shape.rows(id.role());
    let columns = shape.columns(id.role());
    let narrow = four_bit_rows(shape, profile, id.role());
    ((rows - narrow) * columns + narrow * columns * 17 / 32 + (rows + columns) * size_of::<f32>()) as u64
}
