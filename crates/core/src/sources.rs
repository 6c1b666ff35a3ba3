//! Opens a checkpoint wherever it is: on the hub, in a folder or in S3.

use std::path::Path;

use anyhow::{Result, ensure};
use mkml_flywheel::AdapterManifest;
use mkml_loader::{Source, SourceOptions};
use mkml_store::Store;

use crate::cache::locks;
use crate::runtime::block_on;

pub fn open_source(name: &str, options: &SourceOptions) -> Result<Source> {
    ensure!(options.revision.is_none() || !is_url(name), "--revision applies to hub repos, and this is an S3 prefix");
    let _delay = (is_url(name) || options.base.as_deref().is_some_and(is_url)).then(locks::delay_pruning);
    let base = options.base.as_deref().map(fetch).transpose()?;
    let local = fetch(name)?;
    base.iter().chain([&local]).for_each(|folder| locks::hold(Path::new(folder)));
    if Path::new(&local).join(AdapterManifest::FACTORS_FILE).exists() {
        return Err(mkml_flywheel::Error::AdapterAlone { path: name.into() }.into());
    }
    Ok(Source::open(&local, &SourceOptions { base, ..options.clone() })?)
}

pub(crate) fn is_url(name: &str) -> bool {
    name.contains("://")
}

/// The name that the loader knows it by: for a prefix in S3, its copy in the cache.
pub(crate) fn fetch(name: &str) -> Result<String> {
    if !is_url(name) {
        return Ok(name.into());
    }
    let Store::Bucket(bucket) = Store::open(Path::new(name))? else { return Ok(name.into()) };
    tracing::info!("fetching {bucket}");
    let cache = crate::folders::cache()?.join(crate::folders::CHECKPOINTS);
    let folder = block_on(|| bucket.download_checkpoint(&cache))?;
    Ok(folder.to_string_lossy().into())
}
