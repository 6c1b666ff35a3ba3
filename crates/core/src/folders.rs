//! Where things are kept by default.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The cache's sections.
pub(crate) const MODELS: &str = "models";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const KERNELS: &str = "kernels";
pub const GENERATIONS: &str = "generations";
pub const SCORES: &str = "scores";

/// For quantized models and compiled kernels, which can be made again.
pub fn cache() -> Result<PathBuf> {
    let standard = || standard("XDG_CACHE_HOME", ".cache");
    variable("MKML_CACHE").or_else(standard).context("there is no home folder to cache in. Set MKML_CACHE")
}

pub(crate) fn models() -> Result<PathBuf> {
    Ok(cache()?.join(MODELS))
}

/// For submissions, whose records cannot.
pub fn store() -> Result<PathBuf> {
    standard("XDG_DATA_HOME", ".local/share").context("there is no home folder to keep submissions in. Give --store")
}

fn standard(name: &str, under_home: &str) -> Option<PathBuf> {
    Some(variable(name).or_else(|| Some(env::home_dir()?.join(under_home)))?.join("mkml"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
