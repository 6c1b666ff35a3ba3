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

/// Gives the same text whichever system saved the file.
fn read_text(path: &std::path::Path) -> anyhow::Result<String> {
    Ok(mkml_loader::read_text(path)?.replace("\r\n", "\n"))
}
