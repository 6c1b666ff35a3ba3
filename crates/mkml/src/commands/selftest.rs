use anyhow::{Result, ensure};
use mkml_model::{Device, selftest};
use serde_json::json;

use crate::backend::{BackendArgs, with_device};
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run(args: Args) -> Result<()> {
    let backend = args.backend.choose()?;
    let (mut description, mut records, mut lines, mut failed) = (String::new(), Vec::new(), Vec::new(), 0);
    for shape in selftest::shapes() {
        let checks = with_device!(&backend, &shape, selftest::CAPACITY, |mut device| {
            description = device.describe();
            selftest::run(&mut device, &shape)?
        });
        let heads = format!("{} heads of {} on {} KV heads", shape.heads, shape.head_dim, shape.kv_heads);
        lines.push(format!("\n{heads}"));
        for check in checks {
            let (passed, selftest::Check { name, error, tolerance }) = (check.passed(), check);
            failed += usize::from(!passed);
            lines.push(format!(
                "  {:6} {name:40} error {error:.1e}, at most {tolerance:.0e}",
                if passed { "ok" } else { "FAILED" }
            ));
            records.push(
                json!({ "shape": heads, "name": name, "error": error, "tolerance": tolerance, "passed": passed }),
            );
        }
    }
    let table = format!("{description}\n{}\n\n{} checks, {failed} failed", lines.join("\n"), records.len());
    args.format.print(&json!({ "device": description, "checks": records }), table)?;
    ensure!(failed == 0, "{failed} checks failed. Do not serve from this device, and report the output above");
    Ok(())
}
