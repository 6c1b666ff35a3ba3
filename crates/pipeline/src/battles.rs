//! Gathers battles from files, standard input and the store, and finds the submissions that they name.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt, stream};
use mkml_leaderboard::{Battles, Preferences, Reader};
use mkml_store::Store;

use crate::registry::READS_AT_ONCE;
use crate::{Error, Lookup, Record, Result, cannot, fail};

/// A warning lists no more names.
const LISTED_NAMES: usize = 10;

/// The battles of one or more logs.
pub struct BattleLogs(Reader);

impl BattleLogs {
    /// Each place is a file, `-`, or a folder or `s3://` prefix of `.jsonl` files. With none, it takes the store's votes.
    pub async fn read(places: &[PathBuf], lookup: &Lookup) -> Result<Self> {
        Self::read_by(Reader::default(), places, lookup).await
    }

    /// The pairs of replies between which voters chose, in the same places.
    pub async fn preferences(places: &[PathBuf], lookup: &Lookup) -> Result<Preferences> {
        match Self::read_by(Reader::with_texts(), places, lookup).await?.0.preferences() {
            Some(preferences) => Ok(preferences),
            None => {
                fail("these battles have no text. Servers keep that with --battle-log-text, or MKML_BATTLE_LOG_TEXT=1")
            }
        }
    }

    async fn read_by(reader: Reader, places: &[PathBuf], lookup: &Lookup) -> Result<Self> {
        let registry = &lookup.registry;
        let mut logs = Self(reader);
        for place in places {
            match Store::open(place)? {
                _ if place == Path::new("-") => {
                    let mut bytes = Vec::new();
                    io::stdin().read_to_end(&mut bytes).map_err(cannot("read standard input"))?;
                    logs.add(&bytes, Path::new("standard input"))?;
                }
                Store::Folder(file) if !file.is_dir() => logs.add_file(place)?,
                store => logs.add_store(&store).await?,
            }
        }
        if places.is_empty() {
            logs.add_store(&registry.votes_without_a_record()).await?;
            // A fine-tune's votes are with its base.
            let records = lookup.all().await?;
            let mut ids = BTreeSet::new();
            for record in &records {
                ids.insert(record.base_id().unwrap_or(&record.submission_id).to_owned());
            }
            if let Some(base) = &lookup.base {
                ids.extend(registry.get(base).await?.heirs);
            }
            for id in &ids {
                logs.add_store(&registry.votes(id)).await?;
            }
        }
        if logs.0.repeats() > 0 {
            tracing::info!("{} repeats of a battle_id are left out", logs.0.repeats());
        }
        match places {
            _ if !logs.0.battles().names().is_empty() => Ok(logs),
            [] => fail("the store has no battles. Give a file of them, or - for standard input"),
            _ => fail(format!("there are no battles in {}", list(places.iter().map(|place| place.display())))),
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        self.add(&fs::read(path).map_err(cannot(format_args!("read {}", path.display())))?, path)
    }

    async fn add_store(&mut self, store: &Store) -> Result<()> {
        let files = store.files().await?.unwrap_or_default().into_iter();
        let mut names: Vec<_> = files.map(|file| file.name).filter(|name| name.ends_with(".jsonl")).collect();
        names.sort();
        let read = async |name: String| store.read(&name).await.map(|content| (name, content));
        let mut contents = stream::iter(names).map(read).buffered(READS_AT_ONCE);
        while let Some((name, content)) = contents.try_next().await? {
            self.add(&content.unwrap_or_default(), Path::new(&format!("{store}/{name}")))?;
        }
        Ok(())
    }

    fn add(&mut self, bytes: &[u8], path: &Path) -> Result<()> {
        // JSON that has these bytes is UTF-8, and damage to one line must not make all of it pass for another encoding.
        let is_json = bytes.windows(9).any(|window| window == br#""winner":"#);
        let text = if is_json {
            String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').into()
        } else {
            mkml_loader::spreadsheet_text(bytes, path)?
        };
        let damage = self.0.read(&text).map_err(|error| Error::Other(format!("{}: {error}", path.display())))?;
        if !damage.is_empty() {
            tracing::warn!("{} is half-written or damaged, so some is left out: {}", path.display(), list(damage));
        }
        Ok(())
    }

    /// With ids in place of the models' names, and the same for the anchor.
    pub(crate) fn identified(&self, records: &[Record], anchor: Option<&str>) -> (Battles, Option<String>) {
        let ids: HashSet<_> = records.iter().map(|record| record.submission_id.as_str()).collect();
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for record in records.iter().filter(|record| !ids.contains(record.model_name())) {
            holders.entry(record.model_name()).or_default().push(record.submission_id.as_str());
        }
        let mut unknown = Vec::new();
        for name in self.0.battles().names().iter().filter(|name| !ids.contains(name.as_str())) {
            match holders.get(name.as_str()).map(Vec::as_slice) {
                None => unknown.push(format!("{name:?}")),
                Some([_]) => {}
                Some(several) => tracing::warn!("{name:?} gets no record, since it names several: {}", list(several)),
            }
        }
        if !unknown.is_empty() {
            tracing::warn!("these match no record in the store: {}", list(unknown));
        }
        let id_of = |name: &str| match holders.get(name).map(Vec::as_slice) {
            Some([id]) => id.to_string(),
            _ => name.into(),
        };
        (self.0.battles().renamed(id_of), anchor.map(id_of))
    }
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > LISTED_NAMES {
        let more = items.split_off(LISTED_NAMES).len();
        items.push(format!("and {more} more"));
    }
    items.join(", ")
}
