//! The hash in ids, revisions and pins.

/// Hexadecimal. Ids are made of it, so it never changes.
pub(crate) fn digest(text: &str, digits: usize) -> String {
    use sha2::Digest;
    sha2::Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect::<String>()[..digits].into()
}
