//! Where a checkpoint's files come from.

use std::fs;
use std::path::{Path, PathBuf};

use crate::hub::Repo;
use crate::{Error, Result};

pub struct Source {
    name: String,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Hub(Repo),
}

impl Source {
    /// A folder if one has this name, and otherwise a hub repo, pinned to the commit that `revision` names now.
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::Source { name: name.into(), problem: problem.into() });
        let path = Path::new(name);
        if path.is_dir() {
            if revision.is_some() {
                return refuse("--revision applies to hub repos, and this is a folder");
            }
            let folder = fs::canonicalize(path).map_err(Error::io(path))?;
            let name = folder.file_name().map_or(name.into(), |last| last.to_string_lossy().into());
            return Ok(Self { name, place: Place::Folder(folder) });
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
        Ok(Self { name: name.into(), place: Place::Hub(Repo::open(name, revision)?) })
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

    /// Changes whenever the files may have: a commit, or a folder's names, sizes and times.
    pub fn fingerprint(&self) -> Result<String> {
        let folder = match &self.place {
            Place::Folder(folder) => folder,
            Place::Hub(repo) => return Ok(repo.commit().into()),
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
    pub fn shape(&self) -> Result<mkml_flywheel::Shape> {
        crate::config::read(&self.require("config.json")?)
    }

    /// Downloads the file if need be. All of a source's files end up in one folder.
    pub(crate) fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Place::Hub(repo) => repo.fetch(file),
        }
    }

    pub(crate) fn require(&self, file: &str) -> Result<PathBuf> {
        self.fetch(file)?.ok_or_else(|| self.error(format!("it has no {file}")))
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::Source { name: self.name.clone(), problem }
    }
}
