//! Makes one tokenizer and one chat template of all that a checkpoint's files say, and an adapter's base's.

use serde_json::Value;

use super::files::{File, TokenizerFiles};
use super::{added_tokens, llama, split_pattern, tekken, tekken_template, vocab_files};
use crate::names::{ADDED_TOKENS, CONFIG, SETTINGS, SPECIAL_TOKENS, TEKKEN, TEMPLATE, TOKENIZER};
use crate::text::{parse_json, read_json};
use crate::{Pattern, Result, Source};

impl TokenizerFiles {
    /// Settles what the source's files say among them, so that serving has one `tokenizer.json` and one template to read.
    pub fn of(source: &Source) -> Result<Self> {
        Self::settled(source, source.base())
    }

    /// What the source lacks comes from `origin`.
    pub(crate) fn settled(source: &Source, origin: Option<&Source>) -> Result<Self> {
        let own = Self::gather(|name| source.fetch(name))?;
        let base = Self::gather(|name| origin.map_or(Ok(None), |base| base.fetch(name)))?;
        let mut tokenizer_files = own.over(&base)?;
        let tekken = source.fetch_inherited(TEKKEN)?.map(|path| read_json::<tekken::Head>(&path)).transpose()?;

        let own_tokenizer = own.stored_tokenizer(source)?;
        // The base's declarations are about the base's tokenizer.
        let declaring = if own_tokenizer.is_some() { vec![&own] } else { vec![&base, &own] };
        let stored = match (own_tokenizer, origin) {
            (None, Some(origin)) => base.stored_tokenizer(origin)?,
            (found, _) => found,
        };
        let settings = tokenizer_files.json(SETTINGS)?;
        let config = tokenizer_files.json(CONFIG)?;
        let mut file = match stored {
            Some(file) => file,
            None => vocab_files::convert(source, &settings)?.ok_or_else(|| {
                let remedy = "Load its tokenizer with transformers, and call save_pretrained";
                source.error(format!("it has no {TOKENIZER} or {TEKKEN}. {remedy}"))
            })?,
        };
        let mut tokenizer = Value::Object(parse_json(&file.text, &file.path)?);
        let is_fix_asked_for = split_pattern::is_fix_asked_for(&settings, &config);
        let choice = source.pattern().or(is_fix_asked_for.then_some(Pattern::TekkenJson));
        let beside = tekken.as_ref().map(|head| head.config.pattern.as_str());
        let mut is_changed = split_pattern::settle(&mut tokenizer, beside, choice);
        is_changed |= llama::settle(&mut tokenizer, &settings, &config);
        for files in declaring {
            is_changed |= added_tokens::add(&mut tokenizer, files, &file.path)?;
        }
        if is_changed {
            file.text = crate::canonical_json(tokenizer);
        }

        let stated = own.chat_template()?.or(base.chat_template()?);
        if let Some(text) = stated.or_else(|| tekken_template::of(tekken.as_ref()?))
            && tokenizer_files.chat_template()?.as_ref() != Some(&text)
        {
            tokenizer_files.0.insert(TEMPLATE, File { path: file.path.with_file_name(TEMPLATE), text });
        }
        tokenizer_files.0.remove(ADDED_TOKENS);
        tokenizer_files.0.insert(TOKENIZER, file);
        Ok(tokenizer_files)
    }

    /// `tokenizer.json`, or else the equivalent of `tekken.json`.
    fn stored_tokenizer(&self, source: &Source) -> Result<Option<File>> {
        if let Some(file) = self.0.get(TOKENIZER) {
            return Ok(Some(file.clone()));
        }
        let Some(path) = source.fetch(TEKKEN)? else { return Ok(None) };
        Ok(Some(File { text: tekken::convert(&path)?, path }))
    }

    /// An adapter's files, and those of its base that it lacks.
    fn over(&self, base: &Self) -> Result<Self> {
        let mut files = base.0.clone();
        // Both files name tokens, and the base's one must not outvote the adapter's other.
        for (inherited, other) in [(SETTINGS, SPECIAL_TOKENS), (SPECIAL_TOKENS, SETTINGS)] {
            if !self.0.contains_key(inherited)
                && let Some(file) = files.get_mut(inherited)
                && let Value::Object(stated) = self.json(other)?
                && let Value::Object(mut keys) = base.json(inherited)?
            {
                keys.retain(|key, _| !stated.contains_key(key));
                file.text = crate::canonical_json(keys.into());
            }
        }
        files.extend(self.0.clone());
        Ok(Self(files))
    }
}
