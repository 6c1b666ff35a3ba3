//! How large a profile's shards will be.

use mkml_flywheel::{MatrixId, Profile, Shape};

use crate::layout::matrix_bytes;
use crate::second_pass::{Chooser, expects_second_pass};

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
