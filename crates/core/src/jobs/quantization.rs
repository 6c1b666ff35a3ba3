//! Runs the quantizer, unless its output is there already.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use mkml_flywheel::{Flywheel, Manifest, MatrixId, Origin, Profile, Staging, Writer};
use mkml_loader::{Checkpoint, Source};
use mkml_quantizer::{CAPACITY, Job};

use crate::backend::{Backend, Quantizes, with_device};
use crate::cache::locks;
use crate::progress::progress;

const DEFAULT_MAX_SHARD_BYTES: u64 = 10_000_000_000;

#[non_exhaustive]
pub struct Quantization<'a> {
    pub source: &'a Source,
    pub profile: Profile,
    pub calibration: &'a str,
    /// The cache, if absent.
    pub out: Option<&'a Path>,
    pub max_shard_bytes: u64,
    pub force: bool,
}

impl<'a> Quantization<'a> {
    /// Into the cache, with the built-in calibration text.
    pub fn new(source: &'a Source, profile: Profile) -> Self {
        let calibration = mkml_quantizer::TEXT;
        Self { source, profile, calibration, out: None, max_shard_bytes: DEFAULT_MAX_SHARD_BYTES, force: false }
    }

    /// Names all that decides the output.
    fn recipe(&self) -> Result<String> {
        let inputs = format!("{} {}", self.source.fingerprint()?, self.max_shard_bytes);
        Ok(mkml_quantizer::recipe(&inputs, self.profile, self.calibration))
    }

    /// Whether an output was made from the same source and settings, and may stay. An earlier release's gets a warning.
    pub fn is_met_by(&self, manifest: &Manifest) -> Result<bool> {
        if self.force {
            return Ok(false);
        }
        let inputs = format!("{} {}", self.source.format_1_fingerprint()?, self.max_shard_bytes);
        if manifest.source.recipe == mkml_quantizer::format_1_recipe(&inputs, self.profile, self.calibration) {
            tracing::warn!(
                "an earlier release made this output, and may have read its tokenizer otherwise. --force makes it again"
            );
            return Ok(true);
        }
        Ok(manifest.source.recipe == self.recipe()?)
    }

    fn finished_in(&self, folder: &Path) -> Result<Option<Flywheel>> {
        let Ok(flywheel) = Flywheel::open(folder) else { return Ok(None) };
        if !self.is_met_by(flywheel.manifest())? {
            return Ok(None);
        }
        tracing::info!("{} is already quantized to {}, in {}", self.source.name(), self.profile, folder.display());
        Ok(Some(flywheel))
    }

    pub fn run(&self, backend: &Backend) -> Result<Flywheel> {
        let _delay = self.out.is_none().then(locks::delay_pruning);
        self.find_or_make(backend).inspect(|flywheel| locks::hold(flywheel.folder()))
    }

    fn find_or_make(&self, backend: &Backend) -> Result<Flywheel> {
        let name = self.source.name();
        let profile = self.profile;
        let recipe = self.recipe()?;
        let folder = match self.out {
            Some(folder) => folder.into(),
            None => crate::folders::models()?.join(format!("{}-{profile}-{recipe}", name.replace('/', "--"))),
        };
        if let Some(flywheel) = self.finished_in(&folder)? {
            return Ok(flywheel);
        }
        let staging = Staging::claim(&folder, self.force || self.out.is_none())?;
        // The run that we waited for may have done the work.
        if let Some(flywheel) = self.finished_in(&folder)? {
            return Ok(flywheel);
        }
        staging.check_room(mkml_quantizer::most_bytes(self.source.architecture()?.shape(), profile))?;

        let checkpoint = Checkpoint::open(self.source)?;
        let shape = checkpoint.shape();
        let start = Instant::now();
        // Again, since the download may have taken the room.
        staging.check_room(mkml_quantizer::most_bytes(shape, profile))?;
        let origin = Origin { name: name.into(), commit: self.source.commit().map(Into::into), recipe };
        let digest = checkpoint.weights.digest();
        let mut writer = Writer::new(staging, checkpoint.architecture(), profile, origin, digest, self.max_shard_bytes);
        checkpoint.tokenizer_files.iter().try_for_each(|(name, content)| writer.add_file(name, content.as_bytes()))?;

        tracing::info!("quantizing {name} to {profile}");
        let bar = progress("quantizing", MatrixId::all(shape).count());
        let finished = &|id| {
            tracing::debug!("encoded {id} at {:.2?}", start.elapsed());
            bar.inc(1);
        };
        let job =
            Job { checkpoint: &checkpoint, profile, calibration: self.calibration, writer: &mut writer, finished };
        with_device!(backend, &checkpoint.architecture().with_one_layer(), CAPACITY, |device| {
            let encoder = device.encoder()?;
            job.run(device, encoder)?;
        });
        drop(bar);
        writer.finish()?;
        tracing::info!("wrote {} in {:.1?}", folder.display(), start.elapsed());
        Ok(Flywheel::open(&folder)?)
    }
}
