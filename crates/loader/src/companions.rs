//! The config and tokenizer files, which a flywheel folder carries along as plain UTF-8.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::text::{parse_json, read_text};
use crate::{Result, Source, tekken};

pub(crate) const TOKENIZER: &str = "tokenizer.json";

const NAMES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

pub(crate) struct File {
    pub path: PathBuf,
    pub text: String,
}

pub struct Companions(BTreeMap<&'static str, File>);

impl Companions {
    pub(crate) fn in_folder(folder: &Path) -> Result<Self> {
        Self::gather(|name| Ok(Some(folder.join(name)).filter(|path| name == TOKENIZER || path.exists())))
    }

    /// `tekken.json` stands in for a missing `tokenizer.json`, so that serving has one format to read.
    pub(crate) fn of(source: &Source) -> Result<Self> {
        let mut companions = Self::gather(|name| source.fetch_inherited(name))?;
        let tokenizer = match (companions.0.remove(TOKENIZER), source.fetch_inherited("tekken.json")?) {
            (Some(tokenizer), None) => tokenizer,
            (Some(tokenizer), Some(tekken)) => tekken::reconcile(tokenizer, &tekken, source.pattern())?,
            (None, Some(path)) => File { text: tekken::convert(&path)?, path },
            (None, None) => {
                let remedy = "Load its tokenizer with transformers, and call save_pretrained";
                return Err(source.error(format!("it has no {TOKENIZER} or tekken.json. {remedy}")));
            }
        };
        companions.0.insert(TOKENIZER, tokenizer);
        Ok(companions)
    }

    fn gather(find: impl Fn(&str) -> Result<Option<PathBuf>>) -> Result<Self> {
        let mut files = BTreeMap::new();
        for name in NAMES {
            if let Some(path) = find(name)? {
                files.insert(name, File { text: read_text(&path)?, path });
            }
        }
        Ok(Self(files))
    }

    /// Names and contents.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, file)| (*name, &*file.text))
    }

    pub(crate) fn tokenizer(&self) -> &File {
        &self.0[TOKENIZER]
    }

    /// Null if the file is absent.
    pub(crate) fn json(&self, name: &str) -> Result<Value> {
        self.0.get(name).map_or(Ok(Value::Null), |file| parse_json(&file.text, &file.path))
    }
}
