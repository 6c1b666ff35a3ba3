//! Hashes of all that decides an output, by which a rerun knows that the output is finished.

use mkml_flywheel::Profile;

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
