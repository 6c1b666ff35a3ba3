//! A fine-tune that is to run on a base that is quantized already.

use mkml_flywheel::{Architecture, Base, Lora};
use serde_json::{Map, Value};

use super::config::{PeftConfig, not_low_rank};
use crate::families::difference::config_difference;
use crate::names::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG};
use crate::text::read_json;
use crate::tokenizer::comparison;
use crate::{Error, Result, Source, SourceOptions, TokenizerFiles, families};

/// A PEFT adapter or a merged checkpoint. Its base's original weights are not looked for.
pub struct FineTuneSource {
    source: Source,
    peft: Option<PeftConfig>,
}

/// What a PEFT adapter says that it was trained on.
pub struct NamedBase<'a> {
    pub name: Option<&'a str>,
    pub revision: Option<&'a str>,
}

impl FineTuneSource {
    /// `options.base` is left to the caller.
    pub fn open(name: &str, options: &SourceOptions) -> Result<Self> {
        let source = Source::locate(name, options.revision.as_deref())?.with_pattern(options.pattern);
        let peft = match source.adapter_config()? {
            Some(path) => Some(PeftConfig::read_unmerged(&path)?),
            None if source.fetch(CONFIG)?.is_some() => None,
            None => {
                let problem = format!("it has neither {ADAPTER_CONFIG} nor {CONFIG}. Give the folder that holds one");
                return Err(source.error(problem));
            }
        };
        Ok(Self { source, peft })
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// `None` for a merged checkpoint.
    pub fn named_base(&self) -> Option<NamedBase<'_>> {
        let peft = self.peft.as_ref()?;
        let name = peft.base_model_name_or_path.as_deref().filter(|name| !name.is_empty());
        Some(NamedBase { name, revision: peft.revision.as_deref() })
    }

    /// Its own small files, over the base's. It fails unless its config and tokenizer are as good as the base's.
    pub fn tokenizer_files(&self, base: &Base) -> Result<TokenizerFiles> {
        self.check_config(base.architecture())?;
        let inherited = TokenizerFiles::in_folder(base.folder())?;
        let mut own = TokenizerFiles::settled(&self.source, Some(&Source::in_folder(base.folder())))?;
        // A merged checkpoint ends a reply where it would if it were quantized whole.
        if self.peft.is_none() && self.source.fetch(GENERATION_CONFIG)?.is_none() {
            own.0.remove(GENERATION_CONFIG);
        }
        if let Some(difference) = comparison::difference(&own, &inherited, self.source.name())? {
            return Err(self.refuse(&format!("its tokenizer is not the base's: {difference}")));
        }
        Ok(own.with_tokenizer_of(&inherited))
    }

    /// A PEFT adapter's factors.
    pub fn lora(&self, base: &Base) -> Result<Lora> {
        let Some(peft) = &self.peft else {
            let remedy = "Make an adapter of it with `mkml quantize SOURCE --onto BASE --out FOLDER`";
            return Err(self.source.error(format!("it is a whole checkpoint, and no adapter. {remedy}")));
        };
        peft.factors(&self.source, base.architecture().shape())
    }

    /// Some trainers save a config beside an adapter too.
    fn check_config(&self, base: &Architecture) -> Result<()> {
        let Some(path) = self.source.fetch(CONFIG)? else { return Ok(()) };
        let mut keys: Map<String, Value> = read_json(&path)?;
        if self.peft.is_some() {
            // It tells how QLoRA held the base in training.
            keys.remove("quantization_config");
        }
        match config_difference(&families::read(keys, &path)?, base) {
            Some(difference) => Err(self.refuse(&format!("its {CONFIG} is not the base's: {difference}"))),
            None => Ok(()),
        }
    }

    fn refuse(&self, problem: &str) -> Error {
        self.source.error(not_low_rank(problem))
    }
}
