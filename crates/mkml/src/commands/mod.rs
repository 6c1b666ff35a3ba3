pub mod bench;
pub mod eval;
pub mod generate;
pub mod inspect;
pub mod quantize;
pub mod selftest;
pub mod serve;

/// The engine and the device have threads of their own, so HTTP needs few.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()
}

fn read_text(path: &std::path::Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(path)
        .map_err(|e| anyhow::anyhow!("cannot read {} as UTF-8 text: {e}", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).into())
}
