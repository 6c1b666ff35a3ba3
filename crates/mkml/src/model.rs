//! From a MODEL argument to a running engine.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use mkml_engine::Engine;
use mkml_flywheel::{Flywheel, Manifest, Profile};
use mkml_loader::{Source, Tokenizer};
use mkml_model::{BLOCK_TOKENS, Capacity, Decoder, Device, Runner};
use mkml_server::Service;

use crate::backend::{Backend, BackendArgs, with_device};
use crate::limits::LimitArgs;
use crate::memory;
use crate::quantization::{DEFAULT_MAX_SHARD_BYTES, Quantization};

pub const MODEL_HELP: &str =
    "A flywheel folder, or a Hugging Face repo or checkpoint folder to quantize once and cache";

#[derive(Clone, clap::Args)]
pub struct ModelArgs {
    /// How to quantize MODEL, unless it is a flywheel folder: q4 or s0 [default: q4]
    #[arg(long, env = "MKML_PROFILE")]
    profile: Option<Profile>,
    /// A branch, tag or commit of the repo
    #[arg(long, env = "MKML_REVISION")]
    revision: Option<String>,
    #[command(flatten)]
    backend: BackendArgs,
}

pub struct Model {
    pub flywheel: Flywheel,
    backend: Backend,
}

impl ModelArgs {
    pub fn open(&self, name: &str) -> Result<Model> {
        let (backend, folder) = (self.backend.choose()?, Path::new(name));
        let flywheel = if folder.join(Manifest::FILE).exists() {
            let flywheel = Flywheel::open(folder)?;
            let stored = flywheel.manifest().profile;
            ensure!(
                self.profile.is_none_or(|asked| asked == stored),
                "{name} is already {stored}. Leave --profile out"
            );
            flywheel
        } else if folder.join("flywheel_model.0.safetensors").exists() {
            bail!(
                "{name} has no {}. It is incomplete, or was written by MK1's MKML, whose format is closed",
                Manifest::FILE
            );
        } else {
            let quantization = Quantization {
                source: &Source::open(name, self.revision.as_deref())?,
                profile: self.profile.unwrap_or(Profile::Q4),
                calibration: mkml_quantizer::TEXT,
                out: None,
                max_shard_bytes: DEFAULT_MAX_SHARD_BYTES,
                force: false,
            };
            quantization.run(&backend)?
        };
        Ok(Model { flywheel, backend })
    }
}

impl Model {
    pub fn load(&self, capacity: Capacity) -> Result<Box<dyn Runner>> {
        let (shape, start) = (&self.flywheel.manifest().shape, Instant::now());
        with_device!(&self.backend, shape, capacity, |device| {
            let decoder = Decoder::load(device, shape, |id| Ok(self.flywheel.matrix(id)?))?;
            tracing::info!("loaded in {:.1?} on {}", start.elapsed(), decoder.device().describe());
            Ok(Box::new(decoder))
        })
    }

    pub fn start(self, name: Option<String>, flags: &LimitArgs) -> Result<Arc<Service>> {
        let Manifest { shape, source, .. } = self.flywheel.manifest();
        let limits = flags.before_loading(shape)?;
        let tokenizer = Tokenizer::open(self.flywheel.folder())?;
        let runner = self.load(limits.capacity())?;
        let spare_bytes =
            memory::host_bytes().map_or(4 << 30, |bytes| bytes.saturating_sub(self.flywheel.size_bytes() as u64) / 2);
        let limits = flags.with_kv_cache(limits, shape, spare_bytes)?;
        tracing::info!(
            "the KV cache holds {} tokens, and a context {}",
            limits.kv_blocks * BLOCK_TOKENS,
            limits.context_tokens
        );
        let engine = Engine::start(runner, Service::vocabulary(&tokenizer, shape.vocabulary), limits)?;
        Ok(Service::new(name.unwrap_or_else(|| source.name.clone()), tokenizer, engine))
    }
}
