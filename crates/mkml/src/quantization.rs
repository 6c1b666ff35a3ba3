//! Runs the quantizer, unless its output is there already.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use mkml_flywheel::{Flywheel, MatrixId, Origin, Profile, Writer};
use mkml_loader::{Checkpoint, Source};

use crate::backend::{Backend, with_device};
use crate::output::progress;

pub const DEFAULT_MAX_SHARD_BYTES: u64 = 10_000_000_000;

pub struct Quantization<'a> {
    pub source: &'a Source,
    pub profile: Profile,
    pub calibration: &'a str,
    /// The cache, if absent.
    pub out: Option<&'a Path>,
    pub max_shard_bytes: u64,
    pub force: bool,
}

impl Quantization<'_> {
    pub fn run(&self, backend: &Backend) -> Result<Flywheel> {
        let (name, profile) = (self.source.name(), self.profile);
        let recipe = mkml_quantizer::recipe(&self.source.fingerprint()?, profile, self.calibration);
        let folder = match self.out {
            Some(folder) => folder.into(),
            None => {
                crate::cache::folder()?.join("models").join(format!("{}-{profile}-{recipe}", name.replace('/', "--")))
            }
        };
        let finished = Flywheel::open(&folder).ok().filter(|flywheel| flywheel.manifest().source.recipe == recipe);
        if let Some(flywheel) = finished.filter(|_| !self.force) {
            tracing::info!("{name} is already quantized to {profile}, in {}", folder.display());
            return Ok(flywheel);
        }

        let checkpoint = Checkpoint::open(self.source)?;
        let (shape, start) = (&checkpoint.shape, Instant::now());
        let origin = Origin { name: name.into(), commit: self.source.commit().map(Into::into), recipe };
        let writer = Writer::create(&folder, self.force || self.out.is_none(), shape.clone(), profile, origin)?;
        let mut writer = writer.with_max_shard_bytes(self.max_shard_bytes);
        checkpoint.companions.iter().try_for_each(|(name, content)| writer.add_file(name, content))?;

        tracing::info!("quantizing {name} to {profile}");
        let bar = progress("quantizing", MatrixId::all(shape).count());
        with_device!(backend, &mkml_quantizer::device_shape(shape), mkml_quantizer::CAPACITY, |device| {
            mkml_quantizer::quantize(device, &checkpoint, profile, self.calibration, &mut writer, |_| bar.inc(1))?;
        });
        drop(bar);
        writer.finish()?;
        tracing::info!("wrote {} in {:.1?}", folder.display(), start.elapsed());
        Ok(Flywheel::open(&folder)?)
    }
}
