//! Finds the submissions that a user names, by id or by file, among those that the command's flags leave in view.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use mkml_store::Promotions;

use crate::record::{check_id, id_for, id_stem};
use crate::registry::READS_AT_ONCE;
use crate::{Error, Kind, Record, Registry, Result, Status, fail};

pub struct Lookup {
    pub registry: Registry,
    /// Hides the submissions on other targets.
    pub target: Option<Kind>,
    /// Hides those in other namespaces.
    pub namespace: Option<String>,
    /// Hides all but the fine-tunes of the submission with this id.
    pub base: Option<String>,
}

impl Lookup {
    /// Hides nothing.
    pub fn new(registry: Registry) -> Self {
        Self { registry, target: None, namespace: None, base: None }
    }

    pub async fn all(&self) -> Result<Vec<Record>> {
        Ok(self.with_names(self.registry.all().await?.into_iter().filter(|record| self.shows(record)).collect()).await)
    }

    async fn with_names(&self, mut records: Vec<Record>) -> Vec<Record> {
        let living = records.iter().filter(|record| !record.is_gone());
        let homes = BTreeSet::from_iter(living.map(|record| record.names_home().to_owned()));
        let read = async |home: String| {
            let promotions = Promotions::read(&self.registry.folder(&home)).await;
            (home, Arc::new(promotions.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default()))
        };
        let promotions: HashMap<_, _> = stream::iter(homes).map(read).buffered(READS_AT_ONCE).collect().await;
        for record in records.iter_mut().filter(|record| !record.is_gone()) {
            record.promotions = promotions[record.names_home()].clone();
        }
        records
    }

    /// By its id, or by its file, which stands for the version that was submitted last.
    pub async fn find(&self, name: &str) -> Result<Record> {
        let is_file = name.contains(['.', '/']) || Path::new(name).is_file();
        let id = if is_file { self.id_of_file(name).await? } else { name.into() };
        check_id(&id)?;
        let record = self.registry.get(&id).await?;
        if let Some(base) = self.base.as_deref().filter(|&base| record.base_id() != Some(base)) {
            return fail(format!("{id} was not submitted onto {base}"));
        }
        if !self.shows(&record) {
            return fail(format!("{id} is not in that --target and --namespace"));
        }
        Ok(self.with_names(vec![record]).await.remove(0))
    }

    /// As [`find`](Self::find), for a name that may as well be a model's, or a file that was never submitted.
    pub async fn find_if_any(&self, name: &str) -> Result<Option<Record>> {
        let id = if Path::new(name).is_file() { self.id_of_file(name).await? } else { name.into() };
        if check_id(&id).is_err() || Path::new(name).is_dir() {
            return Ok(None);
        }
        self.registry.read(&id).await
    }

    /// A file may have been submitted whole, and onto any number of bases. What has failed or gone gives way.
    async fn id_of_file(&self, file: &str) -> Result<String> {
        let submission = Record::for_file(file.as_ref(), None, None)?.submission;
        let first = id_for(&submission, self.base.as_deref());
        if self.base.is_some() {
            return self.registry.current(&first).await;
        }
        let mut firsts = self.registry.root().children().await?;
        let stem = id_stem(&submission);
        firsts.retain(|id| id.starts_with(&stem) && id.len() == first.len() && *id != first);
        firsts.sort();
        let mut found = Vec::from_iter(self.registry.read(&self.registry.current(&first).await?).await?);
        for id in firsts {
            let record = match self.registry.read(&id).await {
                // A damaged record hides no other.
                Err(Error::Unreadable(_)) => None,
                record => record?,
            };
            if record.is_some_and(|record| record.is_fine_tune() && id == id_for(&submission, record.base_id())) {
                found.extend(self.registry.read(&self.registry.current(&id).await?).await?);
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
}
