//! Where quantized models and compiled kernels are kept.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

pub fn folder() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let standard = || Some(variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?.join("mkml"));
    variable("MKML_CACHE").or_else(standard).context("there is no home folder to cache in. Set MKML_CACHE")
}
