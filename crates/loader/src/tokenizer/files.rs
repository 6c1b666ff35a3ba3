//! The config and tokenizer files, which a flywheel folder carries along as plain UTF-8.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use mkml_flywheel::Base;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::families::difference::config_difference;
use crate::names::{
    CONFIG, GENERATION_CONFIG, SETTINGS, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON, TOKENIZER, TOKENIZER_FILES,
};
use crate::text::{parse_json, read_text};
use crate::{Error, Result, families};

#[derive(Clone)]
pub(crate) struct File {
    pub path: PathBuf,
    pub text: String,
}

pub struct TokenizerFiles(pub(crate) BTreeMap<&'static str, File>);

impl TokenizerFiles {
    pub const NAMES: &[&str] = &TOKENIZER_FILES;

    pub fn in_folder(folder: &Path) -> Result<Self> {
        Self::gather(|name| Ok(Some(folder.join(name)).filter(|path| name == TOKENIZER || path.exists())))
    }

    /// An adapter folder's small files, by name, with its base's tokenizer. `place` is for errors.
    pub fn of_adapter(place: &Path, mut texts: BTreeMap<String, String>, base: &Base) -> Result<Self> {
        let mut files = BTreeMap::new();
        for name in TOKENIZER_FILES {
            if let Some(text) = texts.remove(name) {
                files.insert(name, File { path: place.join(name), text });
            }
        }
        let tokenizer_files = Self(files);
        // The same weights may come with another rope, for a longer context.
        if let Some(mut keys) = tokenizer_files.parsed::<Map<String, Value>>(CONFIG)? {
            keys.remove("quantization_config");
            let own = families::read(keys, &place.join(CONFIG))?;
            if let Some(difference) = config_difference(&own, base.architecture()) {
                return Err(tokenizer_files.invalid(CONFIG, format!("it is an adapter for another base: {difference}")));
            }
        }
        Ok(tokenizer_files.with_tokenizer_of(&Self::in_folder(base.folder())?))
    }

    pub(crate) fn with_tokenizer_of(mut self, base: &Self) -> Self {
        self.0.insert(TOKENIZER, base.tokenizer().clone());
        self
    }

    pub(crate) fn gather(find: impl Fn(&str) -> Result<Option<PathBuf>>) -> Result<Self> {
        let mut files = BTreeMap::new();
        for name in TOKENIZER_FILES {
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

    /// What an adapter folder holds of them.
    pub fn without_tokenizer(&self) -> impl Iterator<Item = (&str, &str)> {
        self.iter().filter(|&(name, _)| name != TOKENIZER)
    }

    /// Of several named templates, the default.
    pub fn chat_template(&self) -> Result<Option<String>> {
        if let Some(file) = self.0.get(TEMPLATE) {
            return Ok(Some(file.text.clone()));
        }
        let files = [self.json(SETTINGS)?, self.json(TEMPLATE_JSON)?];
        let template = files.iter().find_map(|file| match &file["chat_template"] {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
            other => other.as_str().or(other["default"].as_str()),
        });
        Ok(template.map(String::from))
    }

    /// Null if the model has no `generation_config.json`.
    pub fn generation_config(&self) -> Result<Value> {
        self.json(GENERATION_CONFIG)
    }

    /// Spellings, by keys such as `bos_token`.
    pub fn named_tokens(&self) -> Result<BTreeMap<String, String>> {
        let files = self.naming_files()?;
        let entries =
            files.iter().rev().filter_map(Value::as_object).flatten().filter(|(key, _)| key.ends_with("_token"));
        Ok(entries.filter_map(|(key, value)| Some((key.clone(), spelling(value)?.into()))).collect())
    }

    /// The files that name tokens, with the one that transformers believes first.
    fn naming_files(&self) -> Result<[Value; 2]> {
        let settings = self.json(SETTINGS)?;
        let map = self.json(SPECIAL_TOKENS)?;
        Ok(if settings["added_tokens_decoder"].is_object() { [settings, map] } else { [map, settings] })
    }

    /// Every id that any of the files gives a key such as `eos_token`.
    pub(crate) fn declared_ids(&self, key: &str, tokenizer: &tokenizers::Tokenizer) -> Result<Vec<u32>> {
        let config = self.json(CONFIG)?;
        let id_key = format!("{key}_id");
        let settings = self.naming_files()?;
        let configs = [config["text_config"].clone(), config, self.json(GENERATION_CONFIG)?];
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
        Ok(self.parsed(name)?.unwrap_or_default())
    }

    pub(crate) fn parsed<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.0.get(name).map(|file| parse_json(&file.text, &file.path)).transpose()
    }

    pub(crate) fn invalid(&self, name: &str, problem: String) -> Error {
        Error::invalid(self.0.get(name).map_or(Path::new(name), |file| &file.path), problem)
    }
}

pub(crate) fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
