//! Keeps secrets out of what is printed and stored.

use std::sync::LazyLock;

/// Whether a variable of this name is likely to hold one.
pub fn is_secret(name: &str) -> bool {
    let name = format!("_{}", name.to_ascii_uppercase());
    let endings = ["_KEY", "_KEY_BASE64", "_KEY_ID", "_TOKEN", "_SECRET", "_PASSWORD"];
    // That only names a key.
    !name.ends_with("_KMS_KEY_ID") && endings.iter().any(|ending| name.ends_with(ending))
}

/// Hides this process's secrets, which a server's error may quote back, and the credentials in any URL.
pub fn redact(text: &str) -> String {
    static SECRETS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        // A shorter value would match ordinary words.
        variables.filter(|(name, value)| is_secret(name) && value.len() >= 8).collect()
    });
    let text = SECRETS.iter().fold(text.to_owned(), |text, (name, value)| text.replace(value, &format!("<{name}>")));
    let mut pieces = text.split("://");
    let first = pieces.next().unwrap_or_default();
    let without_credentials = |rest: &str| {
        let authority = rest.split(['/', ' ', '"', '\n']).next().unwrap_or_default();
        format!("://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
    };
    first.to_owned() + &pieces.map(without_credentials).collect::<String>()
}
