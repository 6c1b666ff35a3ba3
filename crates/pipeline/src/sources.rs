//! What a submission is made from: its model, its reward model and their bases, each at a commit or by content.

use std::path::Path;

use mkml_flywheel::Manifest;
use mkml_loader::{Source, SourceOptions};
use mkml_store::Store;
use mkml_store::redact;
use serde_json::Value;

use crate::record::{Pin, SourceRole, Sources};
use crate::{Error, Kind, Record, Result, Target, cannot, digest, fail};

impl Pin {
    async fn of(name: &str, revision: Option<String>) -> Result<Self> {
        if is_url(name) {
            return Self::of_files(name).await;
        }
        let owned = name.to_owned();
        let place = off_the_runtime(move || Ok(Place::of(&Source::locate(&owned, revision.as_deref())?))).await?;
        // Under the name that was given, since a link may come to lead elsewhere.
        Ok(Self { name: name.into(), ..place.pin().await? })
    }

    async fn of_files(name: &str) -> Result<Self> {
        let snapshot = Store::open(Path::new(name))?.snapshot().await?;
        Ok(Self { name: name.into(), commit: None, content: Some(snapshot.digest), modified: Some(snapshot.modified) })
    }
}

/// The names that quantizing and serving will go by.
pub(crate) struct Names {
    pub model: String,
    pub revision: Option<String>,
    pub base: Option<String>,
    pub pattern: Option<String>,
    pub reward_model: Option<String>,
    pub reward_revision: Option<String>,
    pub safety_model: Option<String>,
    /// It changes no reply, so it is not pinned.
    pub draft_model: Option<String>,
    /// A fine-tune pins only its model. Its base's record pins the rest.
    is_fine_tune: bool,
}

impl Names {
    pub fn of(record: &Record, target: &Target) -> Result<Self> {
        Self::under(record, Some(target))
    }

    /// With the commit and the base that the record has pinned.
    pub fn pinned(record: &Record, target: Option<&Target>) -> Result<Self> {
        let names = Self::under(record, target)?;
        // A variable that named the base may be gone. A repo at a commit is one that the adapter names itself.
        let base = record.sources.get(&SourceRole::Base).filter(|pin| pin.commit.is_none()).map(|pin| pin.name.clone());
        let revision = record.commit(SourceRole::Model).map(Into::into).or(names.revision.clone());
        Ok(Self { revision, base: names.base.clone().or(base), ..names })
    }

    fn under(record: &Record, target: Option<&Target>) -> Result<Self> {
        let variables = target.map(Target::variables).transpose()?.unwrap_or_default();
        let is_local = target.is_none_or(|target| target.kind == Kind::Local);
        let inherited = |name: &str| std::env::var(name).ok().filter(|_| is_local);
        let variable = |name: &str| variables.get(name).cloned().or_else(|| inherited(name));
        let key = |name: &str| record.submission[name].as_str().map(String::from);
        Ok(Self {
            model: record.repo().into(),
            revision: key("revision").or_else(|| variable("MKML_REVISION")),
            base: key("base").or_else(|| variable("MKML_BASE")),
            pattern: key("tokenizer_pattern").or_else(|| variable("MKML_TOKENIZER_PATTERN")),
            reward_model: variable("MKML_REWARD_MODEL").or_else(|| key("reward_repo")),
            reward_revision: variable("MKML_REWARD_REVISION"),
            safety_model: variable("MKML_SAFETY_MODEL").or_else(|| key("safety_repo")),
            draft_model: variable("MKML_DRAFT_MODEL").or_else(|| key("draft_repo")),
            is_fine_tune: record.is_fine_tune(),
        })
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.companions().chain([&self.model]).chain(&self.base).map(String::as_str)
    }

    /// Those that a server reads at every start.
    pub fn companions(&self) -> impl Iterator<Item = &String> {
        [&self.reward_model, &self.safety_model, &self.draft_model].into_iter().flatten()
    }

    /// What they stand for now. A pod may read what this command cannot, so a failure is only a warning.
    pub async fn resolve(&self) -> Sources {
        let mut sources = self.resolve_model().await;
        if let Some(name) = self.reward_model.as_ref().filter(|_| !self.is_fine_tune) {
            let options = SourceOptions { revision: self.reward_revision.clone(), ..SourceOptions::default() };
            sources.extend(resolve(name, options, SourceRole::RewardModel, Some(SourceRole::RewardBase)).await);
        }
        sources
    }

    async fn resolve_model(&self) -> Sources {
        let options = SourceOptions { revision: self.revision.clone(), base: self.base.clone(), pattern: None };
        resolve(&self.model, options, SourceRole::Model, (!self.is_fine_tune).then_some(SourceRole::Base)).await
    }
}

/// The pin would overrule such a variable.
pub(crate) fn check_variables(record: &Record, target: &Target) -> Result<()> {
    let Some(pin) = record.sources.get(&SourceRole::RewardModel) else { return Ok(()) };
    if target.variables()?.get("MKML_REWARD_MODEL").is_some_and(|given| *given != pin.name) {
        let id = &record.submission_id;
        return fail(format!("{id} pins MKML_REWARD_MODEL to {}. Submit the file, for a new version", pin.name));
    }
    Ok(())
}

/// Whether its model or its base is a folder.
pub(crate) fn is_from_a_folder(record: &Record) -> bool {
    let mut pins = [SourceRole::Model, SourceRole::Base].into_iter().filter_map(|role| record.sources.get(&role));
    pins.any(|pin| pin.content.is_some() && !is_url(&pin.name))
}

/// Only a repo can be asked for an earlier version. The rest is checked.
pub(crate) async fn check_model(record: &Record, target: &Target) -> Result<()> {
    check_sources(
        record,
        &Names { revision: record.commit(SourceRole::Model).map(Into::into), ..Names::of(record, target)? },
    )
    .await
}

pub(crate) async fn check_sources(record: &Record, names: &Names) -> Result<()> {
    if !record.sources.contains_key(&SourceRole::Model) {
        return Ok(());
    }
    record.check(&names.resolve_model().await)
}

/// Weights outside the store may have been replaced.
pub(crate) async fn check_finished_weights(record: &Record, location: &str) -> Result<()> {
    record.check(&resolve(location, SourceOptions::default(), SourceRole::Model, None).await)
}

pub(crate) async fn check_reward_model(record: &Record) -> Result<()> {
    let Some(pin) = record.sources.get(&SourceRole::RewardModel) else { return Ok(()) };
    let options = SourceOptions { revision: pin.commit.clone(), ..SourceOptions::default() };
    record.check(&resolve(&pin.name, options, SourceRole::RewardModel, Some(SourceRole::RewardBase)).await)
}

/// Downloads no weights. Without `base_role`, an adapter's base is not looked for.
async fn resolve(name: &str, options: SourceOptions, role: SourceRole, base_role: Option<SourceRole>) -> Sources {
    let mut sources = Sources::new();
    let pinning = async {
        if let Some(manifest) = finished_at(name).await? {
            // It has every file's checksum.
            let content = Some(digest(&String::from_utf8_lossy(&manifest), 32));
            sources.insert(role, Pin { name: name.into(), commit: None, content, modified: None });
            return Ok(());
        }
        let model = Pin::of(name, options.revision).await?;
        let revision = model.commit.clone();
        sources.insert(role, model);
        let Some(base_role) = base_role else { return Ok(()) };
        let base = match &options.base {
            Some(base) => Some(Pin::of(base, None).await?),
            None if is_url(name) => base_in_s3(name).await?,
            None => base_of(name, revision).await?,
        };
        sources.extend(base.map(|base| (base_role, base)));
        Ok::<_, Error>(())
    };
    if let Err(error) = pinning.await {
        let unknown = base_role.filter(|_| !sources.is_empty()).unwrap_or(role);
        tracing::warn!("cannot tell whether the {} has changed: {}", unknown.noun(), redact(&error.to_string()));
    }
    sources
}

/// The manifest's bytes, if `name` is a flywheel folder or prefix.
pub(crate) async fn finished_at(name: &str) -> Result<Option<Vec<u8>>> {
    let store = Store::open(Path::new(name))?;
    if matches!(&store, Store::Folder(path) if !path.is_dir()) {
        return Ok(None);
    }
    Ok(store.read(Manifest::FILE).await?)
}

pub(crate) fn is_url(name: &str) -> bool {
    name.contains("://")
}

/// The base that it names, if it is an adapter.
async fn base_of(name: &str, revision: Option<String>) -> Result<Option<Pin>> {
    let name = name.to_owned();
    let place = off_the_runtime(move || {
        let source = Source::open(&name, &SourceOptions { revision, ..SourceOptions::default() })?;
        Ok(source.base().map(Place::of))
    });
    let Some(place) = place.await? else { return Ok(None) };
    place.pin().await.map(Some)
}

async fn base_in_s3(url: &str) -> Result<Option<Pin>> {
    let store = Store::open(Path::new(url))?;
    let Some(content) = store.read("adapter_config.json").await? else { return Ok(None) };
    let config: Value =
        serde_json::from_slice(&content).map_err(cannot(format!("read {store}/adapter_config.json")))?;
    let Some(base) = config["base_model_name_or_path"].as_str() else { return Ok(None) };
    let revision = config["revision"].as_str().filter(|_| !Path::new(base).exists());
    Pin::of(base, revision.map(Into::into)).await.map(Some)
}

/// What is kept of a [`Source`], which stays on the thread that opened it.
enum Place {
    Folder(String),
    Repo { name: String, commit: Option<String> },
}

impl Place {
    fn of(source: &Source) -> Self {
        match source.folder() {
            Some(folder) => Self::Folder(folder.to_string_lossy().into()),
            None => Self::Repo { name: source.name().into(), commit: source.commit().map(Into::into) },
        }
    }

    async fn pin(self) -> Result<Pin> {
        match self {
            Self::Folder(name) => Pin::of_files(&name).await,
            Self::Repo { name, commit } => Ok(Pin { name, commit, content: None, modified: None }),
        }
    }
}

/// The hub's client blocks.
pub(crate) async fn off_the_runtime<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(cannot("open a source"))?
}
