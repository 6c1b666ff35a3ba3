//! Submissions' ids.

use serde_json::Value;

use crate::digest::digest;
use crate::error::{Result, fail};

/// Leaves room for what Kubernetes and KServe append to a name.
pub(crate) const MAX_ID_BYTES: usize = 40;
const ID_DIGITS: usize = 10;

/// `base` is a fine-tune's.
pub(crate) fn id_for(submission: &Value, base: Option<&str>) -> String {
    let mut tidied = submission.clone();
    mkml_chat::tidy(&mut tidied);
    let settings = format!("{tidied}{}", base.unwrap_or_default());
    format!("{}{}", id_stem(submission), digest(&settings, ID_DIGITS))
}

/// How the file's ids start, whatever it is submitted onto.
pub(crate) fn id_stem(submission: &Value) -> String {
    let name = submission["model_name"].as_str().or(submission["model_repo"].as_str()).unwrap_or_default();
    let name = name.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default().to_ascii_lowercase();
    let words: Vec<_> = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let mut stem = words.join("-");
    if !stem.starts_with(|c: char| c.is_ascii_alphabetic()) {
        stem.insert_str(0, "m-");
    }
    stem.truncate(MAX_ID_BYTES - ID_DIGITS - 1);
    format!("{}-", stem.trim_end_matches('-'))
}

/// An id names a folder and a Service.
pub(crate) fn check_id(id: &str) -> Result<()> {
    let is_plain = id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if is_plain && id.len() <= MAX_ID_BYTES && id.starts_with(char::is_alphabetic) && !id.ends_with('-') {
        return Ok(());
    }
    fail(format!(
        "{id} is not a submission id: up to {MAX_ID_BYTES} lower-case letters, digits and inner hyphens, a letter first"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    proptest::proptest! {
        #[test]
        fn any_name_gives_a_valid_id_of_its_own(name in "\\PC{0,80}|[-_./A9a]{0,60}") {
            let [id, other] = [name.clone(), name.clone() + "_"].map(|repo| id_for(&json!({ "model_repo": repo }), None));
            proptest::prop_assert!(check_id(&id).is_ok() && id != other, "{id}");
        }
    }
}
