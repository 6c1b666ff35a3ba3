//! The folders on this machine that records need.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::record::Shared;
use crate::{Registry, Result, Status};

/// Each canonical path with the id of a record that names it. A record that cannot be read is an error.
pub async fn local_paths(registry: &Registry) -> Result<Vec<(PathBuf, String)>> {
    let mut paths = Vec::new();
    for id in registry.root().children().await? {
        let Some(record) = registry.read(&id).await? else { continue };
        if record.state() == Status::Torndown && !record.keeps_weights() {
            continue;
        }
        let keys = record.submission.as_object().into_iter().flat_map(|keys| keys.values()).filter_map(Value::as_str);
        let pins = record.sources.values().map(|pin| pin.name.as_str());
        let weights = if let Some(Shared::At(location)) = &record.weights { Some(location.as_str()) } else { None };
        let found = keys.chain(pins).chain(weights).filter_map(|name| fs::canonicalize(name).ok());
        paths.extend(found.map(|path| (path, id.clone())));
    }
    Ok(paths)
}
