//! From a model's name to a running engine.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use mkml_engine::{Drafter, Engine, Limits};
use mkml_flywheel::{Architecture, Flywheel, Manifest, Profile};
use mkml_loader::{Source, SourceOptions, Tokenizer};
use mkml_model::{BLOCK_TOKENS, Capacity, Device, ModelRunner, kv_block_bytes};
use mkml_scorer::Scorer;
use mkml_store::{Bucket, Store};

use crate::adapter_base::AdapterBase;
use crate::backend::{Backend, BackendOptions, with_device};
use crate::cache::locks;
use crate::drafter::{DraftOptions, check_tokens};
use crate::jobs::quantization::Quantization;
use crate::limits::{AdapterRoom, LimitOptions};
use crate::matrices::Matrices;
use crate::model::Model;
use crate::runtime::block_on;
use crate::safety::SafetyOptions;
use crate::sources::open_source;
use crate::start_up::{Phases, StartUp, check_fit};
use crate::{folders, reward};

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// A flywheel folder of another profile is refused.
    pub profile: Option<Profile>,
    /// For a checkpoint, if there is no `profile`.
    pub default_profile: Profile,
    pub source: SourceOptions,
    /// Reads only the config, and makes the weights up: for timing.
    pub random_weights: bool,
    /// Makes s0's random weights without second passes, to time what those cost.
    pub no_second_passes: bool,
}

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct StartOptions {
    /// Its source's by default.
    pub name: Option<String>,
    /// A sequence classifier that ranks the candidates: a repo, or a checkpoint's folder or prefix.
    pub reward_model: Option<String>,
    pub reward_revision: Option<String>,
    pub safety: SafetyOptions,
    pub draft: DraftOptions,
    pub limits: LimitOptions,
}

/// A quantized model, and the back end that is to run it.
pub struct QuantizedModel {
    pub(crate) matrices: Matrices,
    pub(crate) backend: Backend,
}

/// Who makes a decoder's steps. Only the engine needs to know what they cost.
#[derive(Clone, Copy, PartialEq)]
enum Steps {
    Scheduled,
    Given,
}

impl Model {
    /// With every default. [`QuantizedModel::open`] and [`QuantizedModel::start`] take options. It blocks.
    pub fn load(name: &str) -> Result<Self> {
        let backend = Backend::choose(&BackendOptions::default())?;
        QuantizedModel::open(name, &OpenOptions::default(), backend)?.start(&StartOptions::default())
    }
}

fn open_flywheel(name: &str, source: &SourceOptions, profile: Profile, backend: &Backend) -> Result<Flywheel> {
    let folder = Path::new(name);
    if let Some(bucket) = flywheel_prefix(folder)? {
        let mut phases = Phases::start();
        let flywheel = download(&bucket)?;
        phases.end(&format!("fetched {bucket}"));
        return Ok(flywheel);
    }
    if folder.join(Manifest::FILE).exists() {
        locks::hold(folder);
        return Ok(Flywheel::open(folder)?);
    }
    if folder.join("flywheel_model.0.safetensors").exists() {
        bail!(
            "{name} has no {}. It is incomplete, or was written by MK1's MKML, whose format is closed",
            Manifest::FILE
        );
    }
    Quantization::new(&open_source(name, source)?, profile).run(backend)
}

/// Copies a flywheel prefix into the cache, unless it is there. It blocks.
pub fn download(bucket: &Bucket) -> Result<Flywheel> {
    let cache = folders::models()?;
    let _delay = locks::delay_pruning();
    Ok(block_on(|| bucket.download(&cache)).inspect(|flywheel| locks::hold(flywheel.folder()))?)
}

/// `None` for a folder, a repo, or a checkpoint in S3.
fn flywheel_prefix(location: &Path) -> Result<Option<Bucket>> {
    let Store::Bucket(bucket) = Store::open(location)? else { return Ok(None) };
    let is_checkpoint = block_on(|| bucket.holds_checkpoint())?;
    Ok(Some(bucket).filter(|_| !is_checkpoint))
}

/// A source's name and architecture. A bare name is also looked for in `models/`.
pub fn architecture_of(name: &str, options: &SourceOptions) -> Result<(String, Architecture)> {
    let listed = format!("models/{name}");
    let is_listed = !Path::new(name).exists() && Path::new(&listed).is_dir();
    let source = Source::open(if is_listed { &listed } else { name }, options)?;
    Ok((source.name().into(), source.architecture()?))
}

impl QuantizedModel {
    /// `name` is a flywheel folder or `s3://` prefix, or a Hugging Face repo or checkpoint to quantize once and cache.
    pub fn open(name: &str, options: &OpenOptions, backend: Backend) -> Result<Self> {
        let profile = options.profile.unwrap_or(options.default_profile);
        if options.random_weights {
            let (name, architecture) = architecture_of(name, &options.source)?;
            let has_second_passes = !options.no_second_passes;
            return Ok(Self { matrices: Matrices::Random { name, architecture, profile, has_second_passes }, backend });
        }
        let flywheel = open_flywheel(name, &options.source, profile, &backend)?;
        let stored = flywheel.manifest().profile;
        ensure!(options.profile.is_none_or(|asked| asked == stored), "{name} is already {stored}. Leave --profile out");
        Ok(Self::stored(flywheel, backend))
    }

    pub fn stored(flywheel: Flywheel, backend: Backend) -> Self {
        if let Some((gpu, tilings)) = backend.gpu().zip(fs::read(flywheel.folder().join(Manifest::TILINGS_FILE)).ok()) {
            gpu.adopt_tilings(&tilings);
        }
        Self { matrices: Matrices::Stored(flywheel.into()), backend }
    }

    /// Loads it as `serve` would by default, and keeps the tilings that this chose beside the weights.
    pub fn save_tilings(&self) -> Result<()> {
        let Some(gpu) = self.backend.gpu() else {
            tracing::info!("the CPU has no tilings to tune");
            return Ok(());
        };
        let capacity = LimitOptions::default().before_loading(self.matrices.shape(), &self.backend)?.capacity();
        self.backend.falling_back(None, || self.try_loading(capacity, None, Steps::Scheduled))?;
        let path = self.flywheel()?.folder().join(Manifest::TILINGS_FILE);
        fs::write(&path, gpu.tilings_json()).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn flywheel(&self) -> Result<&Flywheel> {
        let Matrices::Stored(flywheel) = &self.matrices else {
            bail!("this needs real weights. Leave --random-weights out")
        };
        Ok(flywheel)
    }

    pub fn is_on_gpu(&self) -> bool {
        self.backend.gpu().is_some()
    }

    /// The decoder alone, for a caller that makes its own steps.
    pub fn load(&self, capacity: Capacity) -> Result<Box<dyn ModelRunner>> {
        self.load_with(capacity, None)
    }

    pub(crate) fn load_with(&self, capacity: Capacity, adapters: Option<AdapterRoom>) -> Result<Box<dyn ModelRunner>> {
        self.backend.falling_back(None, || self.try_loading(capacity, adapters, Steps::Given))
    }

    fn try_loading(
        &self,
        capacity: Capacity,
        adapters: Option<AdapterRoom>,
        steps: Steps,
    ) -> Result<Box<dyn ModelRunner>> {
        let mut phases = Phases::start();
        let weight_bytes = self.matrices.size_bytes();
        self.backend.gpu().map(|gpu| check_fit(gpu, weight_bytes)).transpose()?;
        with_device!(self.backend, self.matrices.architecture(), capacity, |device| {
            phases.end(&format!("prepared the device ({})", device.describe()));
            device.check_kernels(weight_bytes, &mut phases)?;
            let mut decoder = self.matrices.load(device)?;
            phases.end(&format!("loaded {} of weights", ByteSize(weight_bytes).display().si()));
            StartUp::tune_decoder(&mut decoder, &mut phases)?;
            if steps == Steps::Scheduled {
                decoder.costs = StartUp::step_costs(&mut decoder, capacity, weight_bytes)?;
                tracing::debug!("{:?}", decoder.costs);
                phases.end("found what steps cost");
            }
            if let Some(AdapterRoom { slots, max_rank }) = adapters {
                decoder.allocate_adapters(slots, max_rank)?;
                decoder.device_mut().check_adapter_kernels()?;
                phases.end(&format!("made room for {slots} fine-tunes of up to rank {max_rank}"));
            }
            Ok(Box::new(decoder))
        })
    }

    pub fn start(self, options: &StartOptions) -> Result<Model> {
        let shape = self.matrices.shape();
        let (tokenizer, config) = self.matrices.tokenizer_and_config()?;
        let limits = options.limits.before_loading(shape, &self.backend)?;
        let adapters = options.limits.adapter_room();
        if let (Some(_), Matrices::Stored(flywheel)) = (adapters, &self.matrices) {
            flywheel.manifest().check_takes_adapters()?;
        }

        let safety = options.safety.load(&self.backend)?;
        let drafter = self.open_drafter(&options.draft, &tokenizer)?;

        // The smaller models first, so that a mistake in one shows soon. All come before the KV cache, which takes the rest.
        // They are loaded in one attempt, so that none keeps an optimization that fails in another.
        let (scorer, drafting, runner) = self.backend.falling_back(options.limits.step_timeout, || {
            let scorer = self.load_reward_model(options)?.map(|scorer| scorer.with_timeout(limits.step_timeout));
            let drafting = drafter.as_ref().map(|drafter| drafter.load_as_drafter(&options.draft, limits.capacity()));
            Ok((scorer, drafting.transpose()?, self.try_loading(limits.capacity(), adapters, Steps::Scheduled)?))
        })?;
        let host_blocks = options.limits.host_cache_blocks(shape, &self.backend);
        if let Some(gpu) = self.backend.gpu().filter(|_| host_blocks > 0) {
            mkml_cuda::checks::before_serving_host_cache(gpu, shape)?;
        }

        let mut phases = Phases::start();
        let models = || drafter.iter().chain([&self]).map(|model| &model.matrices);
        let weight_bytes = models().map(Matrices::size_bytes).sum();
        let block_bytes = models().map(|matrices| kv_block_bytes(matrices.shape()) as u64).sum();
        let limits = options.limits.with_kv_cache(limits, &self.backend, weight_bytes, block_bytes)?;
        let vocabulary = Model::vocabulary(&tokenizer, shape.vocabulary);
        let engine = Engine::start(runner, drafting, vocabulary, Limits { host_blocks, ..limits })?;
        let mut caches = format!("a KV cache of {} tokens", limits.kv_blocks * BLOCK_TOKENS);
        if host_blocks > 0 {
            caches += &format!(" and a host cache of {}", host_blocks * BLOCK_TOKENS);
        }
        phases.end(&format!("made {caches}, for contexts of up to {},", limits.context_tokens));
        let name = options.name.clone().unwrap_or_else(|| self.matrices.name().into());
        let mut model = Model::new(name, tokenizer, config, engine, scorer);
        model.safety = safety.map(Into::into);
        model.base =
            adapters.map(|room| AdapterBase::new(&self.matrices, room.max_rank).map(Into::into)).transpose()?;
        Ok(model)
    }

    fn has_random_weights(&self) -> bool {
        matches!(self.matrices, Matrices::Random { .. })
    }

    fn open_drafter(&self, options: &DraftOptions, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let random_weights = self.has_random_weights();
        options.check(random_weights)?;
        let Some(name) = &options.model else { return Ok(None) };
        let opened = Self::open(name, &OpenOptions { random_weights, ..OpenOptions::default() }, self.backend.clone());
        let checked = opened.and_then(|drafter| check_tokens(&drafter.matrices, tokenizer).map(|()| Some(drafter)));
        checked.with_context(|| format!("cannot use the draft model {name}"))
    }

    fn load_as_drafter(&self, options: &DraftOptions, capacity: Capacity) -> Result<Drafter> {
        let runner = self.try_loading(capacity, None, Steps::Scheduled);
        let runner = runner.with_context(|| format!("cannot load the draft model {}", self.matrices.name()))?;
        Ok(options.drafter(&self.matrices, runner))
    }

    fn load_reward_model(&self, options: &StartOptions) -> Result<Option<Scorer>> {
        let Some(name) = &options.reward_model else { return Ok(None) };
        let mut phases = Phases::start();
        let random_vocabulary = self.has_random_weights().then_some(self.matrices.shape().vocabulary);
        let scorer = reward::load(name, options.reward_revision.clone(), &self.backend, random_vocabulary)?;
        phases.end("loaded the reward model");
        Ok(Some(scorer))
    }
}
