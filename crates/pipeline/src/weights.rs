//! Where a submission's weights are. They are stored once, with the first that needed them, and go with their last user.
//!
//! Their owner's record lists the others that use them. Each claim and release is one update of that record, so none can
//! claim weights that are about to be deleted.

use std::fs;
use std::path::Path;

use mkml_flywheel::Manifest;
use mkml_loader::Companions;
use mkml_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::sources::{Names, Role};
use crate::{Record, Registry, Result, Stage, Status, Target, fail};

/// Weights that are not in the submission's own folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Shared {
    /// The id of their owner.
    Of(String),
    /// A folder or prefix that `model_repo` names. It is not the store's to delete.
    At(String),
}

/// The manifest's bytes, if `name` is a flywheel folder or prefix.
pub(crate) async fn finished_at(name: &str) -> Result<Option<Vec<u8>>> {
    let store = Store::open(Path::new(name))?;
    if matches!(&store, Store::Folder(path) if !path.is_dir()) {
        return Ok(None);
    }
    Ok(store.read(Manifest::FILE).await?)
}

impl Record {
    /// Whether `model_repo` is no checkpoint, but weights that were quantized before.
    pub(crate) fn names_finished_weights(&self) -> bool {
        self.weights.is_some() && self.recipe.is_none()
    }

    /// Once it has let go of them, those in its folder are only there for others.
    pub(crate) fn keeps_weights(&self) -> bool {
        self.state != Status::Torndown || self.seconds.contains_key(&Stage::Quantize)
    }

    fn can_lend(&self) -> bool {
        self.weights.is_none() && (self.seconds.contains_key(&Stage::Quantize) || !self.lent_to.is_empty())
    }

    /// A hash of all that decides its weights. `None` if that is not known.
    fn recipe(&self, target: &Target) -> Result<Option<String>> {
        let names = Names::of(self, target)?;
        let base = self.sources.get(&Role::Base).map(|pin| pin.version());
        let is_base_unknown = names.base.is_some() && base.is_none() && !self.is_fine_tune();
        let Some(model) = self.sources.get(&Role::Model).filter(|_| !is_base_unknown) else { return Ok(None) };
        let onto = self.base_id().map(|id| json!([id, names.base, target.loras.max_lora_rank]));
        // The name too, since a server takes its own from the weights.
        let inputs = json!([model.name, model.version(), base, names.pattern, onto]);
        let profile = self.settings()?.profile.filter(|_| onto.is_none()).unwrap_or_default();
        Ok(Some(mkml_quantizer::recipe(&inputs.to_string(), profile, mkml_quantizer::TEXT)))
    }
}

impl Registry {
    /// A fine-tune's are its adapter.
    pub(crate) fn weights(&self, record: &Record) -> Result<Store> {
        Ok(match &record.weights {
            None => self.own_weights(&record.submission_id),
            Some(Shared::Of(owner)) => self.own_weights(owner),
            Some(Shared::At(location)) => Store::open(Path::new(location))?,
        })
    }

    fn own_weights(&self, id: &str) -> Store {
        self.folder(id).child("weights")
    }

    pub(crate) async fn has_weights(&self, record: &Record) -> Result<bool> {
        let weights = self.weights(record)?;
        Ok(weights.holds_model().await? || weights.holds_adapter().await?)
    }

    pub(crate) async fn manifest(&self, record: &Record) -> Result<Option<Manifest>> {
        let weights = self.weights(record)?;
        let Some(content) = weights.read(Manifest::FILE).await? else { return Ok(None) };
        Ok(Some(Manifest::parse(&content, Path::new(&format!("{weights}/{}", Manifest::FILE)))?))
    }

    /// Decides where a record's weights are to be, unless it has some. It changes nothing.
    pub(crate) async fn find_weights(&self, record: &mut Record, target: &Target) -> Result<()> {
        if self.has_weights(record).await? {
            return Ok(());
        }
        record.weights = None;
        // A source that has no pin is out of this command's reach.
        let is_readable = record.sources.contains_key(&Role::Model) && !record.is_fine_tune();
        if is_readable && finished_at(record.repo()).await?.is_some() {
            return self.take_finished_weights(record).await;
        }
        record.recipe = record.recipe(target)?;
        if record.recipe.is_none() {
            return Ok(());
        }
        for other in self.all().await? {
            if other.recipe == record.recipe && other.can_lend() && self.has_weights(&other).await? {
                record.weights = Some(Shared::Of(other.submission_id));
                break;
            }
        }
        Ok(())
    }

    async fn take_finished_weights(&self, record: &mut Record) -> Result<()> {
        let repo = record.repo().to_owned();
        if let Some(key) =
            ["revision", "base", "tokenizer_pattern"].iter().find(|&key| record.submission[key].is_string())
        {
            return fail(format!("{key} cannot take effect, since {repo} is quantized already. Leave it out"));
        }
        let location = canonical(Store::open(Path::new(&repo))?);
        let id = location.rsplit('/').nth(1).unwrap_or_default();
        let is_ours = canonical(self.own_weights(id)) == location && self.read(id).await?.is_some();
        record.weights = Some(if is_ours { Shared::Of(id.into()) } else { Shared::At(location) });
        record.recipe = None;
        let profile = self.manifest(record).await?.map(|manifest| manifest.profile);
        match record.settings()?.profile.zip(profile) {
            Some((asked, stored)) if asked != stored => {
                fail(format!("profile {asked} cannot take effect, since {repo} is {stored} already. Leave it out"))
            }
            _ => Ok(()),
        }
    }

    /// Puts what [`find_weights`](Self::find_weights) decided in the stored record, and has the owner keep the weights.
    pub(crate) async fn claim_weights(&self, stored: Record, found: &Record) -> Result<Record> {
        let id = &found.submission_id;
        let mut record = stored;
        if record.weights != found.weights || record.recipe != found.recipe {
            self.return_weights(&record).await?;
            let place = |record: &mut Record| {
                record.weights = found.weights.clone();
                record.recipe = found.recipe.clone();
            };
            record = self.note(id, place).await?;
        }
        let Some(Shared::Of(owner)) = &record.weights else { return Ok(record) };
        let claim = |lender: &mut Record| {
            if !lender.can_lend() {
                return fail(format!("the weights of {owner} are unfinished, or being deleted. Try again"));
            }
            lender.lent_to.insert(id.clone());
            Ok(())
        };
        self.update(owner, claim).await?;
        Ok(record)
    }

    /// For a submission that is torn down. The weights are deleted if it was their last user.
    pub(crate) async fn release_weights(&self, record: &Record) -> Result<()> {
        self.return_weights(record).await?;
        let release = |record: &mut Record| {
            record.weights = None;
            record.seconds.retain(|&stage, _| stage > Stage::Upload);
        };
        self.discard_own_weights(&self.note(&record.submission_id, release).await?).await
    }

    /// Unless another submission uses them.
    pub(crate) async fn discard_own_weights(&self, record: &Record) -> Result<()> {
        let id = &record.submission_id;
        if record.lent_to.is_empty() {
            return Ok(self.own_weights(id).remove_weights(Companions::NAMES).await?);
        }
        let users = Vec::from_iter(record.lent_to.iter().map(String::as_str)).join(", ");
        tracing::info!("the weights of {id} stay until their last user is torn down: {users}");
        Ok(())
    }

    async fn return_weights(&self, record: &Record) -> Result<()> {
        let Some(Shared::Of(owner)) = &record.weights else { return Ok(()) };
        if self.read(owner).await?.is_none() {
            return Ok(());
        }
        let lender = self.note(owner, |lender| _ = lender.lent_to.remove(&record.submission_id)).await?;
        if matches!(lender.state, Status::Torndown | Status::Failed) && !lender.can_lend() {
            self.discard_own_weights(&lender).await?;
        }
        Ok(())
    }
}

/// A folder has many spellings.
fn canonical(store: Store) -> String {
    match &store {
        Store::Folder(path) => fs::canonicalize(path).map_or(store.clone(), Store::Folder).to_string(),
        Store::Bucket(_) => store.to_string(),
    }
}
