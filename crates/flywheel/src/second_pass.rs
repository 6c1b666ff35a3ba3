//! The constants of a matrix's second pass, which `docs/format.md` defines.
//!
//! The second pass's weights and inputs lie on the other side of the true values from the first's, so that the two
//! products' rounding errors cancel in their weighted mean.

/// How many times the first pass's rounding error the second one moves a value the other way.
pub const OVERSHOOT: f32 = 7.0;
/// The first pass's part in the mean. The second's is in its scales.
pub const FIRST_SHARE: f32 = OVERSHOOT / (OVERSHOOT + 1.0);
/// Brings a moved input back within int8.
pub const HEADROOM: f32 = 31.0 / 32.0;
