//! Where a submission's weights are. They are stored once, with the first that needed them, and go with their last user.
//!
//! Their owner's record lists the others that use them. Each claim and release is one update of that record, so none can
//! claim weights that are about to be deleted.

use std::fs;
use std::path::Path;

use mkml_loader::TokenizerFiles;
use mkml_store::Store;
use serde_json::json;

use crate::record::{Shared, SourceRole};
use crate::sources::{Names, finished_at};
use crate::turns::{Manner, in_turn};
use crate::{Error, Record, Registry, Result, Status, Target, fail};

/// A hash of all that decides its weights. `None` if that is not known.
fn recipe(record: &Record, target: &Target) -> Result<Option<String>> {
    let names = Names::of(record, target)?;
    let base = record.sources.get(&SourceRole::Base).map(|pin| pin.version());
    let is_base_unknown = names.base.is_some() && base.is_none() && !record.is_fine_tune();
    let Some(model) = record.sources.get(&SourceRole::Model).filter(|_| !is_base_unknown) else { return Ok(None) };
    let onto = record.base_id().map(|id| json!([id, names.base, target.loras.max_lora_rank]));
    // The name too, since a server takes its own from the weights.
    let inputs = json!([model.name, model.version(), base, names.pattern, onto]);
    let profile = record.settings()?.profile.filter(|_| onto.is_none()).unwrap_or_default();
    Ok(Some(mkml_quantizer::recipe(&inputs.to_string(), profile, mkml_quantizer::TEXT)))
}

/// Decides where a record's weights are to be, unless it has some. It changes nothing.
pub(crate) async fn find_weights(registry: &Registry, record: &mut Record, target: &Target) -> Result<()> {
    let may_keep = match &record.weights {
        Some(Shared::Of(owner)) => registry.read(owner).await?.is_some_and(|lender| lender.can_lend()),
        _ => true,
    };
    if may_keep && registry.has_weights(record).await? {
        return Ok(());
    }
    record.weights = None;
    // A source that has no pin is out of this command's reach.
    let is_readable = record.sources.contains_key(&SourceRole::Model) && !record.is_fine_tune();
    if is_readable && finished_at(record.repo()).await?.is_some() {
        return take_finished_weights(registry, record).await;
    }
    record.recipe = recipe(record, target)?;
    if record.recipe.is_none() {
        return Ok(());
    }
    for other in registry.all().await? {
        if other.recipe == record.recipe && other.can_lend() && registry.has_weights(&other).await? {
            record.weights = Some(Shared::Of(other.submission_id));
            break;
        }
    }
    Ok(())
}

async fn take_finished_weights(registry: &Registry, record: &mut Record) -> Result<()> {
    let repo = record.repo().to_owned();
    if let Some(key) = ["revision", "base", "tokenizer_pattern"].iter().find(|&key| record.submission[key].is_string())
    {
        return fail(format!("{key} cannot take effect, since {repo} is quantized already. Leave it out"));
    }
    record.weights = Some(finished_weights(registry, &repo).await?);
    record.recipe = None;
    let profile = registry.manifest(record).await?.map(|manifest| manifest.profile);
    match record.settings()?.profile.zip(profile) {
        Some((asked, stored)) if asked != stored => {
            fail(format!("profile {asked} cannot take effect, since {repo} is {stored} already. Leave it out"))
        }
        _ => Ok(()),
    }
}

/// Whose the weights in a folder or prefix are.
pub(crate) async fn finished_weights(registry: &Registry, location: &str) -> Result<Shared> {
    let location = canonical(Store::open(Path::new(location))?);
    let id = location.rsplit('/').nth(1).unwrap_or_default();
    let is_ours = canonical(registry.own_weights(id)) == location && registry.read(id).await?.is_some();
    Ok(if is_ours { Shared::Of(id.into()) } else { Shared::At(location) })
}

/// Puts what [`find_weights`] decided in the stored record, and has the owner keep the weights.
pub(crate) async fn claim_weights(registry: &Registry, stored: Record, found: &Record) -> Result<Record> {
    let id = &found.submission_id;
    let mut record = stored;
    if record.weights != found.weights || record.recipe != found.recipe {
        return_weights(registry, &record).await?;
        let place = |record: &mut Record| {
            record.weights = found.weights.clone();
            record.recipe = found.recipe.clone();
        };
        record = registry.note(id, place).await?;
    }
    let Some(Shared::Of(owner)) = &record.weights else { return Ok(record) };
    let claim = |lender: &mut Record| {
        if !lender.can_lend() {
            return Err(Error::WeightsGone(owner.clone()));
        }
        lender.lent_to.insert(id.clone());
        Ok(())
    };
    registry.update(owner, claim).await?;
    Ok(record)
}

/// For a submission that is torn down. The weights are deleted if it was their last user.
pub(crate) async fn release_weights(registry: &Registry, record: &Record) -> Result<()> {
    return_weights(registry, record).await?;
    discard_own_weights(registry, &registry.note(&record.submission_id, Record::release_weights).await?).await
}

/// Unless another submission uses them.
pub(crate) async fn discard_own_weights(registry: &Registry, record: &Record) -> Result<()> {
    let id = &record.submission_id;
    if record.lent_to.is_empty() {
        return Ok(registry.own_weights(id).remove_weights(TokenizerFiles::NAMES).await?);
    }
    let users = Vec::from_iter(record.lent_to.iter().map(String::as_str)).join(", ");
    tracing::info!("the weights of {id} stay until their last user is torn down: {users}");
    Ok(())
}

async fn return_weights(registry: &Registry, record: &Record) -> Result<()> {
    let Some(Shared::Of(owner)) = &record.weights else { return Ok(()) };
    if registry.read(owner).await?.is_none() {
        return Ok(());
    }
    let lender = registry.note(owner, |lender| _ = lender.lent_to.remove(&record.submission_id)).await?;
    let is_unused = |lender: &Record| matches!(lender.state(), Status::Torndown | Status::Failed) && !lender.can_lend();
    if !is_unused(&lender) {
        return Ok(());
    }
    // In the owner's turn, since a command may be taking the weights up again.
    let discard = async {
        let Some(lender) = registry.read(owner).await?.filter(is_unused) else { return Ok(()) };
        discard_own_weights(registry, &lender).await
    };
    in_turn(registry, owner, Manner::Steadfast, Box::pin(discard)).await
}

/// A folder has many spellings.
fn canonical(store: Store) -> String {
    match &store {
        Store::Folder(path) => fs::canonicalize(path).map_or(store.clone(), Store::Folder).to_string(),
        Store::Bucket(_) => store.to_string(),
    }
}
