//! The config and tokenizer files, which a flywheel folder carries along as plain UTF-8.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::text::{parse_json, read_text};
use crate::{Result, Source, tekken, vocab_files};

pub(crate) const TOKENIZER: &str = "tokenizer.json";

pub(crate) const NAMES: [&str; 7] = [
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
    pub fn in_folder(folder: &Path) -> Result<Self> {
        Self::gather(|name| Ok(Some(folder.join(name)).filter(|path| name == TOKENIZER || path.exists())))
    }

    /// `tekken.json` or a vocabulary file stands in for a missing `tokenizer.json`, so that serving has one format to read.
    pub fn of(source: &Source) -> Result<Self> {
        let mut companions = Self::gather(|name| source.fetch_inherited(name))?;
        let tokenizer = match (companions.0.remove(TOKENIZER), source.fetch_inherited("tekken.json")?) {
            (Some(tokenizer), None) => tokenizer,
            (Some(tokenizer), Some(tekken)) => tekken::reconcile(tokenizer, &tekken, source.pattern())?,
            (None, Some(path)) => File { text: tekken::convert(&path)?, path },
            (None, None) => {
                vocab_files::convert(source, &companions.json("tokenizer_config.json")?)?.ok_or_else(|| {
                    let remedy = "Load its tokenizer with transformers, and call save_pretrained";
                    source.error(format!("it has no {TOKENIZER} or tekken.json. {remedy}"))
                })?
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

    /// Of several named templates, the default.
    pub fn chat_template(&self) -> Result<Option<String>> {
        if let Some(file) = self.0.get("chat_template.jinja") {
            return Ok(Some(file.text.clone()));
        }
        let files = [self.json("tokenizer_config.json")?, self.json("chat_template.json")?];
        let template = files.iter().find_map(|file| match &file["chat_template"] {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
            other => other.as_str().or(other["default"].as_str()),
        });
        Ok(template.map(String::from))
    }

    /// Spellings, by keys such as `bos_token`.
    pub fn named_tokens(&self) -> Result<BTreeMap<String, String>> {
        let files = [self.json("special_tokens_map.json")?, self.json("tokenizer_config.json")?];
        let entries = files.iter().filter_map(Value::as_object).flatten().filter(|(key, _)| key.ends_with("_token"));
        Ok(entries.filter_map(|(key, value)| Some((key.clone(), spelling(value)?.into()))).collect())
    }

    /// Every id that any of the files gives a key such as `eos_token`.
    pub(crate) fn declared_ids(&self, key: &str, tokenizer: &tokenizers::Tokenizer) -> Result<Vec<u32>> {
        let (config, id_key) = (self.json("config.json")?, format!("{key}_id"));
        let settings = [self.json("tokenizer_config.json")?, self.json("special_tokens_map.json")?];
        let configs = [config["text_config"].clone(), config, self.json("generation_config.json")?];
        let named = settings.iter().filter_map(|file| tokenizer.token_to_id(spelling(&file[key])?));
        let numbers = configs
            .iter()
            .flat_map(|file| file[&id_key].as_array().map_or(std::slice::from_ref(&file[&id_key]), |ids| ids));
        Ok(named.chain(numbers.filter_map(|id| u32::try_from(id.as_u64()?).ok())).collect())
    }

    pub(crate) fn tokenizer(&self) -> &File {
        &self.0[TOKENIZER]
    }

    /// Null if the file is absent.
    pub(crate) fn json(&self, name: &str) -> Result<Value> {
        self.0.get(name).map_or(Ok(Value::Null), |file| parse_json(&file.text, &file.path))
    }
}

fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
