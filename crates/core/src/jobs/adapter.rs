//! Makes an adapter folder of a fine-tune, unless it is there already.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mkml_flywheel::{AdapterFolder, Base, Origin, Staging};
use mkml_loader::{DecoderTensors, FineTuneSource, SourceOptions};
use mkml_quantizer::Extraction;
use mkml_store::Store;

use crate::adapter::{OpenedAdapter, open_base, open_fine_tune, stored_adapter};
use crate::progress::progress;
use crate::runtime::block_on;
use crate::sources::open_source;

/// What `mkml quantize SOURCE --onto BASE` does.
#[non_exhaustive]
pub struct AdapterJob<'a> {
    /// A PEFT adapter, a merged checkpoint or an adapter folder: a repo, a folder or an `s3://` prefix.
    pub source: &'a str,
    /// A flywheel folder or `s3://` prefix. Its shards are not read.
    pub onto: &'a str,
    /// Its `base` replaces the base that a PEFT adapter names. For a merged checkpoint, it has the base's original weights.
    pub options: SourceOptions,
    /// A folder or an `s3://` prefix. The cache, if absent.
    pub out: Option<&'a Path>,
    pub max_rank: NonZeroU16,
    pub force: bool,
}

#[non_exhaustive]
pub struct MadeAdapter {
    pub place: Store,
    pub adapter: AdapterFolder,
}

enum Input {
    Stored(Box<AdapterFolder>),
    Published(Box<FineTuneSource>),
}

impl<'a> AdapterJob<'a> {
    pub const DEFAULT_MAX_RANK: NonZeroU16 = NonZeroU16::new(64).unwrap();

    /// Into the cache.
    pub fn new(source: &'a str, onto: &'a str) -> Self {
        let options = SourceOptions::default();
        Self { source, onto, options, out: None, max_rank: Self::DEFAULT_MAX_RANK, force: false }
    }

    /// It blocks.
    pub fn run(&self) -> Result<MadeAdapter> {
        let out = self.out.map(Store::open).transpose()?;
        let _delay = crate::cache::locks::delay_pruning();
        let base = open_base(self.onto)?;
        let input = match stored_adapter(self.source)? {
            Some(stored) => Input::Stored(stored.into()),
            None => Input::Published(open_fine_tune(self.source, &self.options)?.into()),
        };
        let origin = self.origin(&input, &base)?;

        if let Some(place) = &out
            && let Some(adapter) = self.finished_in(place, &origin)
        {
            return Ok(MadeAdapter { place: place.clone(), adapter });
        }
        if let Some(Store::Bucket(bucket)) = &out {
            block_on(|| bucket.check_vacant_for_adapter(self.force))?;
        }
        let folder = match &out {
            Some(Store::Folder(folder)) => folder.clone(),
            _ => cached(&origin)?,
        };
        let replace = self.force || !matches!(out, Some(Store::Folder(_)));
        let adapter = self.write(input, &base, origin, &folder, replace)?;
        if let Some(Store::Bucket(bucket)) = &out {
            let start = Instant::now();
            block_on(|| bucket.upload_adapter(&folder, self.force))?;
            tracing::info!("uploaded to {bucket} in {:.1?}", start.elapsed());
        }
        Ok(MadeAdapter { place: out.unwrap_or(Store::Folder(folder)), adapter })
    }

    fn origin(&self, input: &Input, base: &Base) -> Result<Origin> {
        let recipe = |source: &str| mkml_quantizer::adapter_recipe(source, &base.fingerprint(), self.max_rank.get());
        Ok(match input {
            Input::Stored(stored) => {
                Origin { recipe: recipe(&stored.manifest.fingerprint()), ..stored.manifest.source.clone() }
            }
            Input::Published(fine_tune) => {
                let source = fine_tune.source();
                let recipe = recipe(&source.fingerprint()?);
                Origin { name: source.name().into(), commit: source.commit().map(Into::into), recipe }
            }
        })
    }

    fn finished_in(&self, place: &Store, origin: &Origin) -> Option<AdapterFolder> {
        if self.force {
            return None;
        }
        let adapter = block_on(|| place.adapter()).ok()??;
        if adapter.manifest.source != *origin {
            return None;
        }
        tracing::info!("{} is already an adapter, in {place}", origin.name);
        Some(adapter)
    }

    fn write(&self, input: Input, base: &Base, origin: Origin, folder: &Path, replace: bool) -> Result<AdapterFolder> {
        let staging = Staging::claim_for_adapter(folder, replace)?;
        // The cache may have it, or the run that we waited for may have done the work.
        if let Some(adapter) = self.finished_in(&Store::Folder(folder.into()), &origin) {
            return Ok(adapter);
        }
        staging.check_room(0)?;

        let start = Instant::now();
        let OpenedAdapter { lora, tokenizer_files } = match input {
            Input::Stored(stored) => OpenedAdapter::of_stored(self.source, *stored, base)?,
            Input::Published(peft) if peft.named_base().is_some() => {
                OpenedAdapter::of_peft(&peft, base, self.options.base.as_deref())?
            }
            Input::Published(merged) => self.extract(&merged, base)?,
        };
        let rank = lora.max_rank();
        ensure!(
            rank <= self.max_rank.get().into(),
            "{} has rank {rank}, and --max-lora-rank is {}. Raise that here and in `mkml serve`, or quantize it whole",
            origin.name,
            self.max_rank
        );
        AdapterFolder::write(staging, origin, base.id(), &lora, tokenizer_files.without_tokenizer())?;
        drop(lora);
        tracing::info!("wrote {} in {:.1?}", folder.display(), start.elapsed());
        Ok(AdapterFolder::open(folder)?)
    }

    fn extract(&self, merged: &FineTuneSource, base: &Base) -> Result<OpenedAdapter> {
        let name = merged.source().name();
        // The small files first, so that a refusal comes before any weights are downloaded.
        let tokenizer_files = merged.tokenizer_files(base)?;
        let original = self.original_weights(base)?;
        let weights = DecoderTensors::of(merged.source())?;

        tracing::info!("looking for low-rank changes in {name}");
        let bar = progress("extracting", base.architecture().shape().layers);
        let max_rank = self.max_rank.get().into();
        let extraction = Extraction { merged: &weights, original: &original, max_rank, finished: &|_| bar.inc(1) };
        let lora = extraction.run().with_context(|| format!("cannot make an adapter of {name}"))?;
        if lora.max_rank() == 0 {
            tracing::warn!("{name} has the base's own weights, so its adapter holds only its template and settings");
        }
        Ok(OpenedAdapter { lora, tokenizer_files })
    }

    /// The checkpoint that the base was quantized from.
    fn original_weights(&self, base: &Base) -> Result<DecoderTensors> {
        let id = base.id();
        let Some(digest) = &id.weights_digest else {
            bail!("{} does not say which weights it was made from. Quantize {} again, with --force", self.onto, id.name)
        };
        let remedy = "Name the checkpoint that it was quantized from with --base";
        let source = match (&self.options.base, &id.commit) {
            (Some(name), _) => open_source(name, &SourceOptions::default()),
            (None, Some(commit)) => {
                open_source(&id.name, &SourceOptions { revision: Some(commit.clone()), ..SourceOptions::default() })
            }
            (None, None) => bail!(
                "a merged checkpoint is compared with its base's original weights, and {} was made from a folder, {}. \
                 {remedy}",
                self.onto,
                id.name
            ),
        };
        let weights = source
            .and_then(|source| Ok(DecoderTensors::of(&source)?))
            .map_err(|error| anyhow!("cannot read the original weights of {} ({error:#}). {remedy}", self.onto))?;
        ensure!(
            weights.digest() == *digest,
            "{} was not made from the weights in {}, but from {id}. {remedy}",
            self.onto,
            self.options.base.as_ref().unwrap_or(&id.name)
        );
        Ok(weights)
    }
}

fn cached(origin: &Origin) -> Result<PathBuf> {
    Ok(crate::folders::models()?.join(format!("{}-adapter-{}", origin.name.replace('/', "--"), origin.recipe)))
}
