//! Opens a fine-tune for a base that is quantized already.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mkml_flywheel::{AdapterFolder, Base, Lora, Manifest};
use mkml_loader::{FineTuneSource, SourceOptions, TokenizerFiles};
use mkml_store::Store;

use crate::cache::locks;
use crate::jobs::lineage;
use crate::runtime::block_on;
use crate::sources::{fetch, is_url};

pub(crate) struct OpenedAdapter {
    /// It fits the base's shape. It is empty for a fine-tune that changes only its template or settings.
    pub lora: Lora,
    /// The fine-tune's own chat template, EOS and so on, and the base's where it has none. `tokenizer.json` is the base's.
    pub tokenizer_files: TokenizerFiles,
}

impl OpenedAdapter {
    /// `source` is an adapter folder or a PEFT adapter: a folder, an `s3://` prefix or a repo. It blocks.
    pub(crate) fn open(source: &str, base: &Base) -> Result<Self> {
        base.manifest().check_takes_adapters()?;
        locks::hold(Path::new(source));
        if let Some(stored) = stored_adapter(source)? {
            return Self::of_stored(source, stored, base);
        }
        if let Store::Bucket(bucket) = Store::open(Path::new(source))? {
            // Before a whole model is downloaded for nothing.
            ensure!(
                block_on(|| bucket.holds_peft_adapter())?,
                "{bucket} holds no adapter. Write one with `mkml quantize SOURCE --onto BASE --out {bucket}`"
            );
        }
        // Its copy in the cache is needed only until it has been read.
        let _delay = is_url(source).then(locks::delay_pruning);
        Self::of_peft(&open_fine_tune(source, &SourceOptions::default())?, base, None)
    }

    /// `name` is for errors.
    pub(crate) fn of_stored(name: &str, stored: AdapterFolder, base: &Base) -> Result<Self> {
        let AdapterFolder { manifest, lora, small_files, .. } = stored;
        ensure!(
            manifest.base.is_same_as(&base.id()),
            "{name} is an adapter for another base: {}, and this base is {}. Use it with its own base",
            manifest.base,
            base.id()
        );
        lora.validate(base.architecture().shape()).map_err(|problem| anyhow!("{name}: {problem}"))?;
        Ok(Self { lora, tokenizer_files: TokenizerFiles::of_adapter(Path::new(name), small_files, base)? })
    }

    /// `stated_base` replaces the base that the adapter names. A merged checkpoint is refused.
    pub(crate) fn of_peft(fine_tune: &FineTuneSource, base: &Base, stated_base: Option<&str>) -> Result<Self> {
        if let Some(named) = fine_tune.named_base() {
            lineage::check(fine_tune.source().name(), &named, stated_base, &base.id())?;
        }
        let lora = fine_tune.lora(base)?;
        Ok(Self { lora, tokenizer_files: fine_tune.tokenizer_files(base)? })
    }
}

/// Reads and verifies an adapter folder or `s3://` prefix. `None` for a source of any other kind.
pub fn stored_adapter(source: &str) -> Result<Option<AdapterFolder>> {
    let store = Store::open(Path::new(source))?;
    Ok(block_on(|| store.adapter())?)
}

pub(crate) fn open_fine_tune(name: &str, options: &SourceOptions) -> Result<FineTuneSource> {
    ensure!(options.revision.is_none() || !is_url(name), "--revision applies to hub repos, and this is an S3 prefix");
    if Path::new(name).join(Manifest::FILE).exists() {
        bail!("{name} is a quantized model. Give the PEFT adapter or the checkpoint that it was made from");
    }
    Ok(FineTuneSource::open(&fetch(name)?, options)?)
}

/// A flywheel folder or `s3://` prefix, without its shards.
pub(crate) fn open_base(name: &str) -> Result<Base> {
    let base = match Store::open(Path::new(name))? {
        Store::Bucket(bucket) => {
            let cache = crate::folders::models()?;
            block_on(|| bucket.download_base(&cache))?
        }
        Store::Folder(folder) if folder.join(Manifest::FILE).exists() => {
            Base::open(&folder).context("cannot use the base")?
        }
        Store::Folder(_) => {
            bail!("the base {name} has no {}. Quantize it first, and give the --out of that run", Manifest::FILE)
        }
    };
    base.manifest().check_takes_adapters()?;
    Ok(base)
}
