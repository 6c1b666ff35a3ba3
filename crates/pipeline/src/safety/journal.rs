//! The verdicts of an unfinished run, a line each.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::{Result, cannot};

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    pub verdicts: BTreeMap<usize, Verdict>,
}

impl Journal {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let (path, mut content) = (folder.join(name).with_extension("jsonl"), Vec::new());
        let mut open = || {
            fs::create_dir_all(folder)?;
            let mut file = File::options().read(true).append(true).create(true).open(&path)?;
            file.try_lock().map_err(|_| io::Error::other("another run of the same scoring holds it"))?;
            file.read_to_end(&mut content).map(|_| file)
        };
        let file = open().map_err(cannot(format_args!("open {}", path.display())))?;
        // A line that was cut short is no verdict, so its request is sent again.
        let verdicts =
            content.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice::<Verdict>(line).ok());
        Ok(Self { verdicts: verdicts.map(|verdict| (verdict.request, verdict)).collect(), path, file })
    }

    pub fn add(&mut self, verdict: Verdict) -> Result<()> {
        // The newline comes first, to end any line that was cut short.
        let line = format!("\n{}", serde_json::json!(verdict));
        self.verdicts.insert(verdict.request, verdict);
        self.file.write_all(line.as_bytes()).map_err(cannot(format_args!("write {}", self.path.display())))
    }

    pub fn discard(&self) {
        if let Err(error) = fs::remove_file(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub request: usize,
    /// Its place among the conversations, from 1.
    pub conversation: usize,
    pub reply: String,
    pub unsafe_probability: f32,
}
