//! The submissions in a store: a folder each, with its record and its weights.

use std::path::Path;

use futures_util::{StreamExt, stream};
use mkml_flywheel::Manifest;
use mkml_store::Store;

use crate::record::{Shared, check_id, id_for, id_stem};
use crate::{Error, Kind, Record, Result, Status, fail};

const FILE: &str = "record.json";
/// Beside the first version's record, once there are more: the id of the one that was submitted last.
const CURRENT: &str = "current";
const READS_AT_ONCE: usize = 32;

pub struct Registry {
    store: Store,
    target: Option<Kind>,
    namespace: Option<String>,
    base: Option<String>,
}

impl Registry {
    pub fn open(location: &Path) -> Result<Self> {
        Ok(Self { store: Store::open(location)?, target: None, namespace: None, base: None })
    }

    /// Hides the submissions that are on another target, or in another namespace.
    pub fn within(self, target: Option<Kind>, namespace: Option<String>) -> Self {
        Self { target, namespace, ..self }
    }

    /// Hides all but the fine-tunes of `base`.
    pub fn onto(self, base: &Record) -> Self {
        Self { base: Some(base.submission_id.clone()), ..self }
    }

    pub async fn all(&self) -> Result<Vec<Record>> {
        let mut ids = self.store.children().await?;
        ids.sort();
        let records: Vec<_> = stream::iter(&ids).map(|id| self.read(id)).buffered(READS_AT_ONCE).collect().await;
        let readable = |record: Result<Option<Record>>| match record {
            Err(Error::Unreadable(damage)) => {
                tracing::warn!("{damage}. It is left out");
                None
            }
            record => record.map(|record| record.filter(|record| self.shows(record))).transpose(),
        };
        records.into_iter().filter_map(readable).collect()
    }

    /// By its id, or by its file, which stands for the version that was submitted last.
    pub async fn find(&self, name: &str) -> Result<Record> {
        let is_file = name.contains(['.', '/']) || Path::new(name).is_file();
        let id = if is_file { self.id_of_file(name).await? } else { name.into() };
        check_id(&id)?;
        let record = self.read(&id).await?.ok_or_else(|| self.unknown(&id))?;
        if let Some(base) = self.base.as_deref().filter(|&base| record.base_id() != Some(base)) {
            return fail(format!("{id} was not submitted onto {base}"));
        }
        if self.shows(&record) { Ok(record) } else { fail(format!("{id} is not in that --target and --namespace")) }
    }

    /// As [`find`](Self::find), for a name that may as well be a model's, or a file that was never submitted.
    pub async fn find_if_any(&self, name: &str) -> Result<Option<Record>> {
        let id = if Path::new(name).is_file() { self.id_of_file(name).await? } else { name.into() };
        if check_id(&id).is_err() || Path::new(name).is_dir() {
            return Ok(None);
        }
        self.read(&id).await
    }

    /// A file may have been submitted whole, and onto any number of bases. What has failed or gone gives way.
    async fn id_of_file(&self, file: &str) -> Result<String> {
        let submission = Record::for_file(file.as_ref(), None, None)?.submission;
        let first = id_for(&submission, self.base.as_deref());
        if self.base.is_some() {
            return self.current(&first).await;
        }
        let mut firsts = self.store.children().await?;
        let stem = id_stem(&submission);
        firsts.retain(|id| id.starts_with(&stem) && id.len() == first.len() && *id != first);
        firsts.sort();
        let mut found = Vec::from_iter(self.read(&self.current(&first).await?).await?);
        for id in firsts {
            let record = match self.read(&id).await {
                // A damaged record hides no other.
                Err(Error::Unreadable(_)) => None,
                record => record?,
            };
            if record.is_some_and(|record| record.is_fine_tune() && id == id_for(&submission, record.base_id())) {
                found.extend(self.read(&self.current(&id).await?).await?);
            }
        }
        let standing = |record: &Record| match record.state() {
            _ if !self.shows(record) => 0,
            Status::Torndown => 1,
            Status::Failed => 2,
            _ => 3,
        };
        let best = found.iter().map(standing).max();
        found.retain(|record| Some(standing(record)) == best);
        if found.len() > 1 && self.shows(&found[0]) && found[0].state() != Status::Torndown {
            let describe = |record: &Record| match record.base_id() {
                Some(base) => format!("{} onto {base}", record.submission_id),
                None => format!("{} whole", record.submission_id),
            };
            let all: Vec<_> = found.iter().map(describe).collect();
            return fail(format!("{file} stands for several: {}. Give an id, or --onto", all.join(", ")));
        }
        Ok(found.first().map_or(first, |record| record.submission_id.clone()))
    }

    fn shows(&self, record: &Record) -> bool {
        let is_on_base = self.base.is_none() || record.base_id() == self.base.as_deref();
        is_on_base && !record.is_outside(self.target, self.namespace.as_deref())
    }

    /// Returns the stored record, if these settings have one already.
    pub(crate) async fn enter(&self, fresh: &Record) -> Result<Record> {
        self.check_is_ours(&fresh.submission_id).await?;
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

    /// A folder that has things in it and no record is somebody else's, and a submission would write among those.
    async fn check_is_ours(&self, id: &str) -> Result<()> {
        let folder = self.folder(id);
        let files = folder.files().await?.unwrap_or_default().into_iter().map(|file| file.name);
        let mut names = Vec::from_iter(files.chain(folder.children().await?));
        // Another command may be writing the record now. It is read after the listing, since it is written first.
        names.retain(|name| *name != format!("{FILE}.partial"));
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

    pub(crate) fn root(&self) -> &Store {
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
            record.base = self.read_alone(id).await?.map(Box::new);
        }
        Ok(record)
    }

    async fn read_alone(&self, id: &str) -> Result<Option<Record>> {
        let folder = self.folder(id);
        folder.read(FILE).await?.map(|content| Record::parse(&content, &folder)).transpose()
    }

    async fn write(&self, id: &str, change: impl Fn(Option<Record>) -> Result<Record>) -> Result<Record> {
        let (folder, mut written) = (self.folder(id), None);
        let rewrite = |content: Option<&[u8]>| {
            let record = change(content.map(|content| Record::parse(content, &folder)).transpose()?)?;
            Ok::<_, Error>(serde_json::to_vec_pretty(written.insert(record)).expect("plain data"))
        };
        folder.update(FILE, rewrite).await?;
        self.with_base(written.expect("it was written")).await
    }

    pub(crate) fn unknown(&self, id: &str) -> Error {
        Error::Other(format!("{} has no submission {id}. `mkml status` lists those that it has", self.store))
    }
}
