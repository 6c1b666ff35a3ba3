//! Puts a fine-tune in its base's LoRA store, and takes it out.

use std::time::Duration;

use mkml_store::Store;
use serde_json::{Value, json};

use super::base::capacity_of;
use super::{Base, Servers};
use crate::local::{Log, Server, Variables};
use crate::record::check_id;
use crate::{Error, Record, Registry, Result, Stage, Status, cannot, fail};

impl Base<'_> {
    /// Every server of the base loads it from here on. This waits for none.
    pub async fn publish(&self) -> Result<()> {
        let claim = |base: &mut Record| {
            self.check_vacancy(base)?;
            base.fine_tunes.insert(self.name.clone(), self.fine_tune_id.clone());
            Ok(())
        };
        self.registry.update(self.id(), claim).await?;
        let fine_tune = self.registry.find(&self.fine_tune_id).await?;
        self.write_entry(&self.registry.lora_store(self.id()), &fine_tune).await?;
        // That command may have looked for the entry before it was there.
        match self.registry.find(&self.fine_tune_id).await?.state {
            Status::Pending | Status::Deployed => Ok(()),
            state => fail(format!("another command has made it {state} meanwhile")),
        }
    }

    /// Lets the fine-tune into battles and blends. If the fine-tune is published, this waits until every server has.
    pub async fn admit(&self, timeout: Duration) -> Result<()> {
        if self.set_awaits_gate(false).await? { self.await_loaded(timeout).await } else { Ok(()) }
    }

    /// Returns whether that has changed a published entry.
    pub async fn set_awaits_gate(&self, awaits_gate: bool) -> Result<bool> {
        if self.registry.find(&self.fine_tune_id).await?.awaits_gate == awaits_gate {
            return Ok(false);
        }
        self.registry.note(&self.fine_tune_id, |record| record.awaits_gate = awaits_gate).await?;
        let is_published = self.registry.find(self.id()).await?.fine_tunes.get(&self.name) == Some(&self.fine_tune_id);
        if is_published {
            self.publish().await?;
        }
        Ok(is_published)
    }

    /// Returns once no server answers to its name, and no Job makes it. `cluster_is_gone` leaves the waiting out.
    pub async fn withdraw(&self, fine_tune: &Record, cluster_is_gone: bool) -> Result<()> {
        let holder = self.record.fine_tunes.get(&self.name);
        if holder.is_none_or(|holder| *holder == self.fine_tune_id) {
            self.registry.lora_store(self.id()).remove(&self.entry_name()).await?;
        }
        let holds_name = |base: &Record| base.fine_tunes.get(&self.name) == Some(&self.fine_tune_id);
        if !cluster_is_gone && !fine_tune.seconds.contains_key(&Stage::Quantize) {
            self.remove_job().await?;
        }
        if !holds_name(&self.record) {
            return Ok(());
        }
        if !cluster_is_gone && self.record.state == Status::Deployed {
            self.await_unloaded().await?;
        }
        let release = |base: &mut Record| {
            if holds_name(base) {
                base.fine_tunes.remove(&self.name);
            }
        };
        self.registry.note(self.id(), release).await.map(drop)
    }

    /// A local server for the checks, with this fine-tune alone, which no other server learns of.
    pub(super) async fn start_server(&self, fine_tune: &Record) -> Result<Server> {
        let folder = tempfile::tempdir().map_err(cannot("make a temporary folder"))?;
        let lora_store = Store::open(folder.path())?;
        self.write_entry(&lora_store, fine_tune).await?;
        let mut model = vec![self.registry.weights(&self.record)?.to_string()];
        model.extend(capacity_of(&self.record)?.flags(&lora_store));
        let mut server = Server::start(&self.record, model, 0, &Variables::new(), Log::Hidden).await?;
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
        if fine_tune.awaits_gate {
            entry["awaits_gate"] = true.into();
        }
        lora_store.update(&self.entry_name(), |_| Ok::<_, Error>(format!("{entry:#}\n").into_bytes())).await
    }
}

impl Registry {
    /// For a base that is torn down: the entries of its records go, and those that a user wrote stay.
    pub(crate) async fn remove_entries(&self, base: &str) -> Result<()> {
        let lora_store = self.lora_store(base);
        for file in lora_store.files().await?.unwrap_or_default() {
            let content = lora_store.read(&file.name).await?.unwrap_or_default();
            let entry: Value = serde_json::from_slice(&content).unwrap_or_default();
            let Some(id) = entry["submission_id"].as_str().filter(|id| check_id(id).is_ok()) else { continue };
            let onto = self.read(id).await?.and_then(|record| record.onto);
            if onto.is_some_and(|onto| onto.base == base && file.name == entry_name(&onto.name)) {
                lora_store.remove(&file.name).await?;
            }
        }
        lora_store.remove_if_empty();
        Ok(())
    }
}

fn entry_name(fine_tune: &str) -> String {
    format!("{fine_tune}.json")
}
