//! Where a model's matrices come from: a flywheel folder, or a random generator.

use std::sync::mpsc;
use std::{mem, thread};

use anyhow::Result;
use fastrand::Rng;
use mkml_flywheel::{Architecture, Flywheel, Lora, Matrix, MatrixId, Profile, Shape};
use mkml_loader::{Tokenizer, TokenizerFiles};
use mkml_model::{Adapter, Decoder, Device, random};
use mkml_quantizer::{expects_second_pass, four_bit_rows};
use rayon::prelude::*;

use crate::prompt_config::PromptConfig;

/// How many matrices are read and verified at once, while those before them go to the device.
const READ_AHEAD: usize = 8;

pub(crate) enum Matrices {
    Stored(Box<Flywheel>),
    Random { name: String, architecture: Architecture, profile: Profile, has_second_passes: bool },
}

impl Matrices {
    pub fn name(&self) -> &str {
        match self {
            Self::Stored(flywheel) => &flywheel.manifest().source.name,
            Self::Random { name, .. } => name,
        }
    }

    pub fn architecture(&self) -> &Architecture {
        match self {
            Self::Stored(flywheel) => flywheel.architecture(),
            Self::Random { architecture, .. } => architecture,
        }
    }

    pub fn shape(&self) -> &Shape {
        self.architecture().shape()
    }

    pub fn size_bytes(&self) -> u64 {
        match self {
            Self::Stored(flywheel) => flywheel.size_bytes() as u64,
            Self::Random { profile, .. } => mkml_quantizer::expected_bytes(self.shape(), *profile),
        }
    }

    pub fn tokenizer_and_config(&self) -> Result<(Tokenizer, PromptConfig)> {
        let Self::Stored(flywheel) = self else {
            return Ok((Tokenizer::placeholder(self.shape().vocabulary)?, PromptConfig::absent()));
        };
        let tokenizer_files = TokenizerFiles::in_folder(flywheel.folder())?;
        let tokenizer = Tokenizer::new(&tokenizer_files)?;
        let config = PromptConfig::of(&tokenizer_files, &tokenizer)?;
        Ok((tokenizer, config))
    }

    pub fn load<D: Device>(&self, device: D) -> Result<Decoder<D>> {
        let ids: Vec<_> = (0..).zip(MatrixId::all(self.shape())).collect();
        thread::scope(|scope| {
            let (sender, matrices) = mpsc::sync_channel(1);
            scope.spawn(move || {
                let read = |ids: &[_]| ids.par_iter().map(|&(seed, id)| self.matrix(id, seed)).collect::<Vec<_>>();
                // A send fails only once loading has.
                let _ = ids.chunks(READ_AHEAD).try_for_each(|ids| sender.send(read(ids)));
            });
            let (mut matrices, mut loaded) = (matrices.into_iter().flatten(), None);
            let mut moved_on = |next| {
                if let (Self::Stored(flywheel), Some(id)) = (self, mem::replace(&mut loaded, next)) {
                    flywheel.release(id);
                }
            };
            let decoder = Decoder::load(device, |id| {
                moved_on(Some(id));
                matrices.next().expect("a matrix for each id")
            });
            moved_on(None);
            Ok(decoder?)
        })
    }

    pub fn lay_out(&self, lora: &Lora) -> Result<Adapter> {
        Ok(Adapter::new(lora, self.shape(), |layer, role| self.input_norm(MatrixId::Layer(layer, role)))?)
    }

    pub fn input_norm(&self, id: MatrixId) -> mkml_model::Result<Vec<f32>> {
        Ok(match self {
            Self::Stored(flywheel) => flywheel.input_norm(id)?.into(),
            Self::Random { .. } => vec![1.0; self.shape().hidden],
        })
    }

    fn matrix(&self, id: MatrixId, seed: u64) -> mkml_model::Result<Matrix<'_>> {
        Ok(match self {
            Self::Stored(flywheel) => flywheel.matrix(id)?,
            Self::Random { architecture, profile, has_second_passes, .. } => {
                let four_bit_rows = four_bit_rows(self.shape(), *profile, id.role());
                let mut rng = Rng::with_seed(seed);
                let mut matrix = random::model_matrix(&mut rng, architecture, id, four_bit_rows);
                if *has_second_passes && expects_second_pass(self.shape(), *profile, id) {
                    matrix.second_pass = Some(random::second_pass(&mut rng, &matrix));
                }
                matrix
            }
        })
    }
}
