//! Quantizes a whole checkpoint. While one matrix is encoded, the next is read from disk and the last is written.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::mpsc;
use std::thread;

use mkml_flywheel::{Matrix, MatrixId, Profile, Role, Shape, Writer};
use mkml_loader::Checkpoint;
use mkml_model::Device;
use mkml_model::encode::MatrixQuantizer;

use crate::second_pass::{self, Chooser};
use crate::{Calibrator, Error, Result, Rows, Windows, four_bit_rows};

pub struct Job<'a> {
    pub checkpoint: &'a Checkpoint,
    pub profile: Profile,
    pub calibration: &'a str,
    pub writer: &'a mut Writer,
    /// Is told of each matrix.
    pub finished: &'a dyn Fn(MatrixId),
}

impl Job<'_> {
    /// The device must be built for one layer of the checkpoint, with [`CAPACITY`](crate::CAPACITY).
    pub fn run<D: Device>(self, device: D, encoder: Box<dyn MatrixQuantizer<D>>) -> Result<()> {
        let Self { checkpoint, profile, calibration, writer, finished } = self;
        let Checkpoint { tokenizer, weights, .. } = checkpoint;
        let shape = checkpoint.shape();
        let step = Windows::for_quantizing(shape).cut(calibration, tokenizer, shape)?;
        let mut calibrator =
            Calibrator::new(device, encoder, shape, step, |row, out| weights.embedding.read(row.token as usize, out))?;
        calibrator.chooser = Chooser::new(shape, profile);
        thread::scope(|scope| {
            let (encoded, to_write) = mpsc::sync_channel(0);
            let written =
                scope.spawn(|| to_write.into_iter().try_for_each(|(id, matrix)| writer.add_matrix(id, &matrix)));
            calibrator.encode_all(checkpoint, profile, MatrixId::all(shape).collect(), move |id, matrix| {
                finished(id);
                // A send fails only once writing has.
                if encoded.send((id, matrix)).is_ok() { Continue(()) } else { Break(()) }
            })?;
            Ok(written.join().expect("writing does not panic")?)
        })
    }
}

impl<D: Device> Calibrator<D> {
    /// Encodes these of a checkpoint's matrices in turn, takes the tokens through each, and hands it to `encoded`.
    pub fn encode_all(
        &mut self,
        checkpoint: &Checkpoint,
        profile: Profile,
        ids: Vec<MatrixId>,
        mut encoded: impl FnMut(MatrixId, Matrix<'static>) -> ControlFlow<()>,
    ) -> Result<()> {
        let weights = &checkpoint.weights;
        let shape = checkpoint.shape();
        thread::scope(|scope| {
            let (reader, read) = mpsc::sync_channel(0);
            scope.spawn(move || {
                for id in ids {
                    // A send fails only once the run has.
                    if reader.send((id, Rows::new(shape, weights, id).fetched())).is_err() {
                        break;
                    }
                }
            });
            for (id, rows) in read {
                let mut matrix = encode(self, shape, profile, id, &rows)?;
                if let MatrixId::Layer(layer, role) = id {
                    if role == Role::Qkv {
                        self.begin_layer(&checkpoint.architecture().layers()[layer], matrix.qk_norm.clone())?;
                    }
                    self.advance(role, &matrix)?;
                }
                if self.wants_second_pass(id, &matrix)? {
                    matrix.second_pass = Some(second_pass::encode(&rows, &matrix));
                }
                drop(rows);
                if !id.is_table(shape) {
                    matrix.lookup_gains = Default::default();
                }
                if encoded(id, matrix).is_break() {
                    break;
                }
            }
            Ok(())
        })
    }
}

fn encode<D: Device>(
    calibrator: &mut Calibrator<D>,
    shape: &Shape,
    profile: Profile,
    id: MatrixId,
    rows: &Rows,
) -> Result<Matrix<'static>> {
    let norm = rows.norm()?;
    let mut matrix = match calibrator.encode(id, rows, &norm, four_bit_rows(shape, profile, id.role())) {
        Err(Error::UnfitWeights(_)) => return Err(rows.blame()),
        result => result?,
    };
    matrix.biases = rows.biases()?.into();
    matrix.qk_norm = rows.qk_norm()?;
    if id != MatrixId::Embedding && id.role().is_normed() {
        matrix.input_norm = norm.into();
    }
    Ok(matrix)
}
