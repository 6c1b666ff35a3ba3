//! Tells the binary which commit it is built from.

use std::env;
use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}

fn commit_of_checkout() -> Option<String> {
    // A copy of the source may lie within some other repository.
    if !Path::new("../../.git").exists() {
        return None;
    }
    // A commit changes the log of HEAD, and a checkout HEAD itself.
    for name in ["HEAD", "logs/HEAD"] {
        let path = git(&["rev-parse", "--git-path", name])?;
        if Path::new(&path).exists() {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    git(&["rev-parse", "HEAD"])
}

fn main() {
    println!("cargo::rerun-if-env-changed=MKML_COMMIT");
    let given = env::var("MKML_COMMIT").ok().filter(|commit| !commit.is_empty());
    let commit = given.or_else(commit_of_checkout).unwrap_or_else(|| "unknown".into());
    println!("cargo::rustc-env=MKML_COMMIT={commit:.12}");
}
