//! Where a checkpoint's files come from.

use std::fs;
use std::path::{Path, PathBuf};

use mkml_flywheel::Architecture;
use rayon::prelude::*;

use crate::hub::Repo;
use crate::peft::config::PeftConfig;
use crate::text::read_json;
use crate::{Error, Pattern, Result, families, names};

#[derive(Clone, Debug, Default)]
pub struct SourceOptions {
    /// A branch, tag or commit of a repo.
    pub revision: Option<String>,
    /// Replaces the base that an adapter names.
    pub base: Option<String>,
    pub pattern: Option<Pattern>,
}

pub struct Source {
    name: String,
    place: Place,
    pattern: Option<Pattern>,
    /// With its base.
    adapter: Option<Box<(PeftConfig, Source)>>,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<Repo>),
}

impl Source {
    /// A folder if one has this name, and otherwise a hub repo, pinned to the commit that its revision names now.
    pub fn open(name: &str, options: &SourceOptions) -> Result<Self> {
        let source = Self::locate(name, options.revision.as_deref())?.with_pattern(options.pattern);
        let adapter = match source.adapter_config()? {
            Some(path) => PeftConfig::read(&path)?,
            _ if options.base.is_some() => {
                return Err(source.error("--base applies to LoRA adapters, and this is none".into()));
            }
            _ => return Ok(source),
        };
        let base = match (&options.base, &adapter.base_model_name_or_path) {
            (Some(base), _) => Self::locate(base, None),
            (None, Some(base)) => Self::locate(base, adapter.revision.as_deref().filter(|_| !Path::new(base).exists())),
            (None, None) => Err(source.error("it is not named".into())),
        };
        let unusable =
            |error| source.error(format!("cannot use this adapter's base ({error}). Name another with --base"));
        let base = base.and_then(|base| base.architecture().map(|_| base)).map_err(unusable)?;
        Ok(Self { adapter: Some(Box::new((adapter, base))), ..source })
    }

    /// As [`open`](Self::open), but an adapter's base is not looked for.
    pub fn locate(name: &str, revision: Option<&str>) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Source { name: name.into(), problem: problem.into() });
        let path = Path::new(name);
        if path.is_dir() {
            if revision.is_some() {
                return refuse("--revision applies to hub repos, and this is a folder");
            }
            return Ok(Self::in_folder(&fs::canonicalize(path).map_err(Error::io(path))?));
        }
        if path.exists() {
            return refuse("this is a file. Give the folder that holds config.json");
        }
        let is_word = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if name.split('/').count() > 2 || !name.split('/').all(is_word) {
            return refuse("there is no such folder, and it is not a hub repo's name (owner/model)");
        }
        Ok(Self {
            name: name.into(),
            place: Place::Hub(Repo::open(name, revision)?.into()),
            pattern: None,
            adapter: None,
        })
    }

    pub(crate) fn in_folder(folder: &Path) -> Self {
        let name = folder.file_name().unwrap_or(folder.as_os_str()).to_string_lossy().into();
        Self { name, place: Place::Folder(folder.into()), pattern: None, adapter: None }
    }

    pub(crate) fn with_pattern(self, pattern: Option<Pattern>) -> Self {
        Self { pattern, ..self }
    }

    /// `None` for a whole model, which may have its adapter's files left beside it.
    pub(crate) fn adapter_config(&self) -> Result<Option<PathBuf>> {
        // A hub that is out of reach need not stop a model that is cached. If one is needed, that shows later.
        match self.fetch(names::ADAPTER_CONFIG).ok().flatten() {
            Some(path) if self.first_of(&names::MODEL_FILES)?.is_none() => Ok(Some(path)),
            _ => Ok(None),
        }
    }

    /// The repo, or the folder's last component.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn commit(&self) -> Option<&str> {
        match &self.place {
            Place::Folder(_) => None,
            Place::Hub(repo) => Some(repo.commit()),
        }
    }

    /// `None` for a repo.
    pub fn folder(&self) -> Option<&Path> {
        match &self.place {
            Place::Folder(folder) => Some(folder),
            Place::Hub(_) => None,
        }
    }

    /// What an adapter is merged onto.
    pub fn base(&self) -> Option<&Self> {
        self.adapter().map(|(_, base)| base)
    }

    /// Changes whenever what would be read may have.
    pub fn fingerprint(&self) -> Result<String> {
        self.fingerprint_with(&names::TOKENIZER_FILES)
    }

    /// As in the recipes of flywheel format 1, for which `added_tokens.json` was not read.
    pub fn format_1_fingerprint(&self) -> Result<String> {
        self.fingerprint_with(&Vec::from_iter(
            names::TOKENIZER_FILES.into_iter().filter(|&name| name != names::ADDED_TOKENS),
        ))
    }

    fn fingerprint_with(&self, tokenizer_files: &[&str]) -> Result<String> {
        let base = self.adapter().map(|(_, base)| base.version(tokenizer_files)).transpose()?;
        // Stored recipes hash this text, so its spelling is fixed.
        let pattern = match self.pattern {
            None => "None",
            Some(Pattern::TokenizerJson) => "Some(TokenizerJson)",
            Some(Pattern::TekkenJson) => "Some(TekkenJson)",
        };
        Ok(format!("{} {base:?} {pattern}", self.version(tokenizer_files)?))
    }

    /// A commit, or a folder's names, sizes and times.
    fn version(&self, tokenizer_files: &[&str]) -> Result<String> {
        let folder = match &self.place {
            Place::Folder(folder) => folder,
            // Offline, a file that was never downloaded looks absent. What is made without it must not pass for whole.
            Place::Hub(repo) => {
                let is_present = |name: &&str| repo.fetch(name).is_ok_and(|found| found.is_some());
                let present: Vec<_> = tokenizer_files.par_iter().with_max_len(1).map(is_present).collect();
                return Ok(format!("{} {present:?}", repo.commit()));
            }
        };
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).map_err(Error::io(folder))? {
            let path = entry.map_err(Error::io(folder))?.path();
            if let Some(metadata) = fs::metadata(&path).ok().filter(fs::Metadata::is_file) {
                files.push(format!("{path:?} {} {:?}", metadata.len(), metadata.modified().ok()));
            }
        }
        files.sort();
        Ok(files.join("\n"))
    }

    /// Reads only `config.json`.
    pub fn architecture(&self) -> Result<Architecture> {
        families::read(self.config()?, &self.config_path()?)
    }

    /// The decoder under a classifier's head.
    pub fn classifier_architecture(&self) -> Result<Architecture> {
        let mut keys: serde_json::Map<_, _> = self.config()?;
        keys.remove("architectures");
        families::read(keys, &self.config_path()?)
    }

    pub fn config<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        read_json(&self.config_path()?)
    }

    fn config_path(&self) -> Result<PathBuf> {
        self.adapter().map_or(self, |(_, base)| base).require(names::CONFIG)
    }

    /// Downloads the file if need be. All of a source's files end up in one folder.
    pub(crate) fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Place::Hub(repo) => repo.fetch(file),
        }
    }

    pub(crate) fn first_of(&self, files: &[&str]) -> Result<Option<PathBuf>> {
        files.iter().find_map(|file| self.fetch(file).transpose()).transpose()
    }

    /// An adapter takes what it lacks from its base.
    pub(crate) fn fetch_inherited(&self, file: &str) -> Result<Option<PathBuf>> {
        match (self.fetch(file)?, self.adapter()) {
            (None, Some((_, base))) => base.fetch(file),
            (found, _) => Ok(found),
        }
    }

    pub(crate) fn adapter(&self) -> Option<(&PeftConfig, &Self)> {
        self.adapter.as_deref().map(|(adapter, base)| (adapter, base))
    }

    pub(crate) fn pattern(&self) -> Option<Pattern> {
        self.pattern
    }

    pub(crate) fn require(&self, file: &str) -> Result<PathBuf> {
        let remedy = match &self.place {
            Place::Hub(repo) if repo.is_offline() => "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, to download it",
            _ => "Check that the whole checkpoint was saved and copied",
        };
        let found = match &self.place {
            Place::Hub(repo) => repo.fetch_needed(file)?,
            Place::Folder(_) => self.fetch(file)?,
        };
        found.ok_or_else(|| self.error(format!("it has no {file}. {remedy}")))
    }

    /// Downloads two files at a time, whatever the cores, so that one's last ranges leave no connection idle for long.
    pub(crate) fn require_all(&self, files: &[String]) -> Result<Vec<PathBuf>> {
        let downloaders = rayon::ThreadPoolBuilder::new().num_threads(2).build();
        let downloaders = downloaders.map_err(|error| self.error(format!("cannot start a thread: {error}")))?;
        downloaders.install(|| files.par_iter().with_max_len(1).map(|file| self.require(file)).collect())
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::Source { name: self.name.clone(), problem }
    }
}
