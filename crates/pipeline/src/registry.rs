//! The submissions in a store: a folder each, with its record and its weights.

use std::path::Path;

use futures_util::{StreamExt, stream};
use mkml_flywheel::Manifest;
use mkml_store::Store;

use crate::record::Shared;
use crate::{Error, Record, Result, Status, fail};

const FILE: &str = "record.json";
/// Beside the first version's record, once there are more: the id of the one that was submitted last.
const CURRENT: &str = "current";
pub(crate) const READS_AT_ONCE: usize = 32;

#[derive(Clone)]
pub struct Registry {
    store: Store,
}

impl Registry {
    pub fn open(location: &Path) -> Result<Self> {
        Ok(Self { store: Store::open(location)? })
    }

    pub(crate) async fn all(&self) -> Result<Vec<Record>> {
        let mut ids = self.store.children().await?;
        ids.sort();
        let records: Vec<_> = stream::iter(&ids).map(|id| self.read(id)).buffered(READS_AT_ONCE).collect().await;
        let readable = |record: Result<Option<Record>>| match record {
            Err(Error::Unreadable(damage)) => {
                tracing::warn!("{damage}. It is left out");
                None
            }
            record => record.transpose(),
        };
        records.into_iter().filter_map(readable).collect()
    }

    pub(crate) async fn get(&self, id: &str) -> Result<Record> {
        self.read(id).await?.ok_or_else(|| self.unknown(id))
    }

    /// Returns the stored record, if these settings have one already.
    pub(crate) async fn enter(&self, fresh: &Record) -> Result<Record> {
        self.check_is_ours(&fresh.submission_id, &[]).await?;
        self.write(&fresh.submission_id, |stored| match stored {
            Some(stored) if stored.base_id() != fresh.base_id() => {
                let how = stored.base_id().map_or("whole".into(), |base| format!("onto {base}"));
                fail(format!("{} was submitted {how}. Choose another --id", fresh.submission_id))
            }
            Some(stored) if stored.submission != fresh.submission => {
                fail(format!("{} was submitted with other settings. Choose another --id", fresh.submission_id))
            }
            // Another command may have taken this id meanwhile, for other sources.
            Some(stored) => stored.check(&fresh.sources).map(|()| stored),
            None => fresh.check_templates().map(|()| fresh.clone()),
        })
        .await
    }

    /// The record of a Helm release, as `found` describes it but for its weights.
    pub(crate) async fn enter_release(&self, found: &Record) -> Result<Record> {
        // Its pods, or its users, have written these already.
        self.check_is_ours(&found.submission_id, &["battles", "fine-tunes"]).await?;
        self.write(&found.submission_id, |stored| {
            let is_new = stored.is_none();
            let mut record = stored.unwrap_or_else(|| found.clone());
            record.register(found, is_new).map(|()| record)
        })
        .await
    }

    /// A folder that has things in it and no record is somebody else's, and a submission would write among those.
    async fn check_is_ours(&self, id: &str, expected: &[&str]) -> Result<()> {
        let folder = self.folder(id);
        let files = folder.files().await?.unwrap_or_default().into_iter().map(|file| file.name);
        let mut names = Vec::from_iter(files.chain(folder.children().await?));
        // Another command may be writing the record now. It is read after the listing, since it is written first.
        names.retain(|name| *name != format!("{FILE}.partial") && !expected.contains(&name.as_str()));
        match names.iter().min() {
            Some(name) if folder.read(FILE).await?.is_none() => fail(format!(
                "{folder} holds {name}, and no submission's record, so mkml leaves it alone. Choose another --id or --store"
            )),
            _ => Ok(()),
        }
    }

    /// Changes the newest version of a record, so that no other command's change is lost.
    pub(crate) async fn update(&self, id: &str, change: impl Fn(&mut Record) -> Result<()>) -> Result<Record> {
        self.write(id, |stored| {
            let mut record = stored.ok_or_else(|| self.unknown(id))?;
            change(&mut record).map(|()| record)
        })
        .await
    }

    /// [`update`](Self::update), for a change that cannot be refused.
    pub(crate) async fn note(&self, id: &str, change: impl Fn(&mut Record)) -> Result<Record> {
        self.update(id, |record| {
            change(record);
            Ok(())
        })
        .await
    }

    pub(crate) fn folder(&self, id: &str) -> Store {
        self.store.child(id)
    }

    /// Where its servers look for fine-tunes.
    pub(crate) fn lora_store(&self, id: &str) -> Store {
        self.folder(id).child("fine-tunes")
    }

    /// A fine-tune's are its adapter.
    pub(crate) fn weights(&self, record: &Record) -> Result<Store> {
        Ok(match &record.weights {
            None => self.own_weights(&record.submission_id),
            Some(Shared::Of(owner)) => self.own_weights(owner),
            Some(Shared::At(location)) => Store::open(Path::new(location))?,
        })
    }

    pub(crate) fn own_weights(&self, id: &str) -> Store {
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

    pub(crate) fn eval_folder(&self, id: &str) -> Store {
        self.folder(id).child("eval")
    }

    /// The version that a submission's file stands for.
    pub(crate) async fn current(&self, first: &str) -> Result<String> {
        let content = self.folder(first).read(CURRENT).await?;
        Ok(content.map_or_else(|| first.into(), |id| String::from_utf8_lossy(&id).into()))
    }

    pub(crate) async fn make_current(&self, record: &Record) -> Result<()> {
        let id = &record.submission_id;
        let first = record.version_of.as_ref().unwrap_or(id);
        if self.current(first).await? != *id {
            self.folder(first).update(CURRENT, |_| Ok::<_, Error>(id.clone().into_bytes())).await?;
        }
        Ok(())
    }

    /// Where a base's servers keep their votes.
    pub(crate) fn votes(&self, id: &str) -> Store {
        self.folder(id).child("battles")
    }

    /// Where a server that no command started keeps its votes. No submission can have this folder's name.
    pub fn votes_without_a_record(&self) -> Store {
        self.folder("_battles")
    }

    /// Tells a server so. The slash marks a folder that is not there yet.
    pub(crate) fn battle_log_variable(&self, id: &str) -> (&'static str, String) {
        ("MKML_BATTLE_LOG", format!("{}/", self.votes(id)))
    }

    pub fn root(&self) -> &Store {
        &self.store
    }

    pub(crate) async fn read(&self, id: &str) -> Result<Option<Record>> {
        match self.read_alone(id).await? {
            Some(record) => self.with_base(record).await.map(Some),
            None => Ok(None),
        }
    }

    async fn with_base(&self, mut record: Record) -> Result<Record> {
        if let Some(id) = record.base_id() {
            record.base = self.hosts(id).await?.into_iter().next().map(Box::new);
        }
        if let Some(home) = &record.home {
            record.fine_tunes = self.read_alone(home).await?.map(|home| home.fine_tunes).unwrap_or_default();
        }
        Ok(record)
    }

    /// A base and its heirs: those that are deployed first, and of those the newest.
    pub(crate) async fn hosts(&self, home: &str) -> Result<Vec<Record>> {
        let Some(home) = self.read_alone(home).await? else { return Ok(Vec::new()) };
        let mut hosts = Vec::new();
        for id in home.heirs.iter().rev() {
            let Some(mut heir) = self.read_alone(id).await? else { continue };
            heir.fine_tunes = home.fine_tunes.clone();
            hosts.push(heir);
        }
        hosts.push(home);
        hosts.sort_by_key(|host| (host.state() != Status::Deployed, host.is_gone()));
        Ok(hosts)
    }

    /// Tells a server where its names are.
    pub(crate) fn name_store_variable(&self, record: &Record) -> (&'static str, String) {
        ("MKML_NAME_STORE", self.folder(record.home()).to_string())
    }

    async fn read_alone(&self, id: &str) -> Result<Option<Record>> {
        let folder = self.folder(id);
        folder.read(FILE).await?.map(|content| Record::parse(&content, &folder)).transpose()
    }

    async fn write(&self, id: &str, change: impl Fn(Option<Record>) -> Result<Record>) -> Result<Record> {
        let (folder, mut written) = (self.folder(id), None);
        let rewrite = |content: Option<&[u8]>| {
            let mut record = change(content.map(|content| Record::parse(content, &folder)).transpose()?)?;
            if record.home.is_some() {
                // Only its home lists them.
                record.fine_tunes.clear();
            }
            Ok::<_, Error>(serde_json::to_vec_pretty(written.insert(record)).expect("plain data"))
        };
        folder.update(FILE, rewrite).await?;
        self.with_base(written.expect("it was written")).await
    }

    pub(crate) fn unknown(&self, id: &str) -> Error {
        Error::Other(format!("{} has no submission {id}. `mkml status` lists those that it has", self.store))
    }
}
