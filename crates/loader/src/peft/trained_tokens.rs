//! PEFT's `trainable_token_indices`: a few rows of the embedding or the head, trained in full.

use std::collections::{BTreeMap, HashMap};

use super::config::TokenIndices;
use crate::Result;
use crate::tensors::{EMBEDDING, HEAD, Tensor, Tensors, bare};

/// Despite this name, the rows replace the table's and are not added to them.
pub(super) const SUFFIX: &str = ".token_adapter.trainable_tokens_delta";

impl TokenIndices {
    fn of(&self, module: &str) -> Option<&[usize]> {
        match self {
            Self::OfEmbedding(ids) => Some(ids.as_slice()).filter(|_| module == "embed_tokens"),
            Self::ByModule(lists) => {
                lists.iter().find(|(key, _)| module.ends_with(bare(key))).map(|(_, ids)| ids.as_slice())
            }
        }
    }
}

/// A tied head with no rows of its own takes the embedding's.
pub(super) fn attach(
    indices: Option<&TokenIndices>,
    saved: Vec<(String, Tensor)>,
    is_tied: bool,
    base: &mut Tensors,
) -> Result<()> {
    let source = base.source;
    let ids_of = |module: &str| indices.and_then(|indices| indices.of(module));
    let mut saved: BTreeMap<_, _> = saved.into_iter().collect();
    let mut shared = None;
    for table in [EMBEDDING, HEAD] {
        let module = table.trim_end_matches(".weight");
        let values = saved.remove(&format!("{module}{SUFFIX}")).or_else(|| shared.clone());
        let ids = ids_of(module).or_else(|| ids_of("embed_tokens").filter(|_| is_tied));
        match (ids, values) {
            (Some(ids), Some(values)) => {
                shared = Some(values.clone()).filter(|_| is_tied);
                replace(base.by_name.get_mut(table), ids, values).map_err(|problem| source.error(problem))?;
            }
            (None, None) => {}
            _ => {
                return Err(source.error(format!(
                    "trainable_token_indices and the adapter's tensors disagree on whether {module} has trained rows. \
                     Check that they belong together"
                )));
            }
        }
    }
    match saved.values().next() {
        Some(values) => Err(source.error(format!("tensor {} trains tokens of no table in the base", values.name()))),
        None => Ok(()),
    }
}

fn replace(table: Option<&mut Tensor>, ids: &[usize], values: Tensor) -> std::result::Result<(), String> {
    values.check_readable()?;
    let fits = |table: &&mut Tensor| matches!(*table.dims(), [_, width] if values.dims() == [ids.len(), width]);
    let Some(table) = table.filter(fits) else {
        return Err(format!("tensor {} does not fit trainable_token_indices and the base's dimensions", values.name()));
    };
    let places: HashMap<usize, usize> = ids.iter().copied().zip(0..).collect();
    // New tokens need no saved table, if every one of them was trained.
    let mut count = table.dims()[0];
    while places.contains_key(&count) {
        count += 1;
    }
    if let Some(id) = ids.iter().find(|&&id| id > count) {
        return Err(format!(
            "trainable_token_indices has token {id}, but neither the base nor the adapter has a row for token {count}. \
             Save the adapter with save_embedding_layers=True"
        ));
    }
    table.replace_rows(places, values, count);
    Ok(())
}
