//! Puts a fine-tune in its base's LoRA store, and takes it out.

use std::time::Duration;

use mkml_store::Store;
use serde_json::{Value, json};

use super::base::{ServingBase, capacity_of};
use super::replicas::Servers;
use crate::link::Link;
use crate::local::{LocalServer, Log, Variables};
use crate::record::{Lease, check_id};
use crate::{Error, Record, Registry, Result, Stage, Status, cannot, fail};

impl ServingBase<'_> {
    /// Every server of the base loads it from here on. This waits for none.
    pub async fn publish(&self) -> Result<()> {
        let claim = |base: &mut Record| {
            self.check_vacancy(base)?;
            base.fine_tunes.insert(self.name.clone(), self.fine_tune_id.clone());
            Ok(())
        };
        self.registry.update(self.record.home(), claim).await?;
        let fine_tune = self.registry.get(&self.fine_tune_id).await?;
        self.write_entry(&self.lora_store(), &fine_tune).await
    }

    /// Lets the fine-tune into battles and blends. If the fine-tune is published, this waits until every server has.
    pub async fn admit(&self, timeout: Duration) -> Result<()> {
        if self.set_awaits_gate(false).await? { self.await_loaded(timeout).await } else { Ok(()) }
    }

    /// Returns whether that has changed a published entry.
    pub async fn set_awaits_gate(&self, awaits_gate: bool) -> Result<bool> {
        if self.registry.get(&self.fine_tune_id).await?.awaits_gate == awaits_gate {
            return Ok(false);
        }
        self.registry.note(&self.fine_tune_id, |record| record.awaits_gate = awaits_gate).await?;
        let is_published = self.registry.get(self.id()).await?.fine_tunes.get(&self.name) == Some(&self.fine_tune_id);
        if is_published {
            self.publish().await?;
        }
        Ok(is_published)
    }

    /// Returns once no server answers to its name, and no Job makes it. `cluster_is_gone` leaves the waiting out.
    pub async fn withdraw(&self, fine_tune: &Record, cluster_is_gone: bool) -> Result<()> {
        let holds_name = |base: &Record| base.fine_tunes.get(&self.name) == Some(&self.fine_tune_id);
        let lora_store = self.lora_store();
        // A name that the base does not hold for this fine-tune may be another's by now, or a user's.
        if holds_name(&self.record) || owner_of(&lora_store, &self.entry_name()).await? == self.fine_tune_id {
            lora_store.remove(&self.entry_name()).await?;
        }
        if !cluster_is_gone && !fine_tune.has_finished(Stage::Quantize) {
            self.remove_job().await?;
        }
        if !holds_name(&self.record) {
            return Ok(());
        }
        for version in self.versions().filter(|it| !cluster_is_gone && it.record.state() == Status::Deployed) {
            version.await_unloaded().await?;
        }
        let release = |base: &mut Record| {
            if holds_name(base) {
                base.fine_tunes.remove(&self.name);
            }
        };
        self.registry.note(self.record.home(), release).await.map(drop)
    }

    /// For a check of `fine_tune`. Unless that is live, a local base is started for it.
    pub async fn reach(&self, fine_tune: &Record) -> Result<Link> {
        let id = &self.fine_tune_id;
        let is_local = self.record.placement.is_none();
        let is_live = fine_tune.state() == Status::Deployed && self.record.state() == Status::Deployed;
        if is_live && (!is_local || self.record.servers.iter().any(Lease::is_here)) {
            return self.link().await;
        }
        if is_local && self.registry.has_weights(fine_tune).await? && self.registry.has_weights(&self.record).await? {
            return Ok(Link::Local(self.start_server(fine_tune, &Variables::new()).await?.into()));
        }
        if self.record.state() != Status::Deployed && fine_tune.state() != Status::Torndown {
            return fail(format!(
                "{}, the base of {id}, is {}. Run `mkml deploy` first",
                self.id(),
                self.record.state()
            ));
        }
        fail(format!("{id} is {}. Run `mkml deploy` first", fine_tune.state()))
    }

    /// A local server for the checks, with this fine-tune alone, which no other server learns of.
    pub async fn start_server(&self, fine_tune: &Record, variables: &Variables) -> Result<LocalServer> {
        let folder = tempfile::tempdir().map_err(cannot("make a temporary folder"))?;
        let lora_store = Store::open(folder.path())?;
        self.write_entry(&lora_store, fine_tune).await?;
        let mut model = vec![self.registry.weights(&self.record)?.to_string()];
        model.extend(capacity_of(&self.record)?.flags(&lora_store));
        let mut server = LocalServer::start(&self.record, model, 0, variables, Log::Hidden).await?;
        server.keep(folder);
        server.ready().await?;
        // It has tried before it is ready.
        self.await_loaded_by(Servers::Child(&server.url), Duration::ZERO).await?;
        Ok(server)
    }

    pub(super) fn entry_name(&self) -> String {
        entry_name(&self.name)
    }

    async fn write_entry(&self, lora_store: &Store, fine_tune: &Record) -> Result<()> {
        let mut entry = json!({
            "lora_name": self.name,
            "lora_path": self.adapter.to_string(),
            "submission_id": self.fine_tune_id,
            "submission": fine_tune.whole_submission(),
        });
        // It was the base's at the time, and a later version of the base may have another.
        entry["submission"].as_object_mut().and_then(|keys| keys.shift_remove("reward_repo"));
        if fine_tune.awaits_gate {
            entry["awaits_gate"] = true.into();
        }
        lora_store.update(&self.entry_name(), |_| Ok::<_, Error>(format!("{entry:#}\n").into_bytes())).await
    }
}

/// For a base that is torn down: the entries of its records go, and those that a user wrote stay.
pub(crate) async fn remove_entries(registry: &Registry, base: &str) -> Result<()> {
    let lora_store = registry.lora_store(base);
    for file in lora_store.files().await?.unwrap_or_default() {
        let id = owner_of(&lora_store, &file.name).await?;
        if check_id(&id).is_err() {
            continue;
        }
        let onto = registry.read(&id).await?.and_then(|record| record.onto);
        if onto.is_some_and(|onto| onto.base == base && file.name == entry_name(&onto.name)) {
            lora_store.remove(&file.name).await?;
        }
    }
    lora_store.remove_if_empty();
    Ok(())
}

/// Points a base's entries at the adapters where they are now, since the store may have been moved.
pub(crate) async fn relocate_entries(registry: &Registry, base: &Record) -> Result<()> {
    let lora_store = registry.lora_store(base.home());
    for (name, id) in &base.fine_tunes {
        let Some(fine_tune) = registry.read(id).await? else { continue };
        let path = registry.weights(&fine_tune)?.to_string();
        // An entry that is right, or has gone meanwhile, is left as it is.
        let relocate = |content: Option<&[u8]>| {
            let entry = content.and_then(|content| serde_json::from_slice::<Value>(content).ok());
            let mut entry =
                entry.filter(|entry| entry["submission_id"] == **id && entry["lora_path"] != path).ok_or(None)?;
            entry["lora_path"] = path.as_str().into();
            Ok(format!("{entry:#}\n").into_bytes())
        };
        if let Err(Some(error)) = lora_store.update::<Option<mkml_store::Error>>(&entry_name(name), relocate).await {
            return Err(error.into());
        }
    }
    Ok(())
}

/// An entry's `submission_id`, or else nothing.
async fn owner_of(lora_store: &Store, file: &str) -> Result<String> {
    let entry: Value = serde_json::from_slice(&lora_store.read(file).await?.unwrap_or_default()).unwrap_or_default();
    Ok(entry["submission_id"].as_str().unwrap_or_default().into())
}

fn entry_name(fine_tune: &str) -> String {
    format!("{fine_tune}.json")
}
