//! Quantizes a whole checkpoint. While one matrix is encoded, the next is read from disk and the last is written.

use std::sync::mpsc;
use std::thread;

use mkml_flywheel::{MatrixId, Profile, Shape, Writer};
use mkml_loader::Checkpoint;
use mkml_model::Device;
use mkml_model::encode::Encoder;

use crate::calibration::WINDOWS;
use crate::{Calibrator, Error, Result, Rows, four_bit_rows};

pub struct Job<'a> {
    pub checkpoint: &'a Checkpoint,
    pub profile: Profile,
    pub calibration: &'a str,
    pub writer: &'a mut Writer,
    /// Is told of each matrix.
    pub finished: &'a dyn Fn(MatrixId),
}

impl Job<'_> {
    /// What its device must be built for, with [`CAPACITY`](crate::CAPACITY). All layers take turns in one.
    pub fn device_shape(&self) -> Shape {
        Shape { layers: 1, ..self.checkpoint.shape.clone() }
    }

    pub fn run<D: Device>(self, device: D, encoder: Box<dyn Encoder<D>>) -> Result<()> {
        let Self { checkpoint: Checkpoint { shape, tokenizer, weights, .. }, profile, calibration, writer, finished } =
            self;
        let step = WINDOWS.cut(calibration, tokenizer, shape)?;
        let mut calibrator =
            Calibrator::new(device, encoder, shape, step, |row, out| weights.embedding.read(row.token as usize, out))?;
        thread::scope(|scope| {
            let ((reader, read), (encoded, to_write)) = (mpsc::sync_channel(0), mpsc::sync_channel(0));
            scope.spawn(move || {
                let mut matrices = MatrixId::all(shape).map(|id| (id, Rows::new(shape, weights, id)));
                // A send fails only once the run has.
                let _ = matrices.try_for_each(|(id, rows)| reader.send((id, rows.fetched())));
            });
            let written =
                scope.spawn(|| to_write.into_iter().try_for_each(|(id, matrix)| writer.add_matrix(id, &matrix)));

            for (id, rows) in read {
                let matrix = calibrator.encode(id, &rows, &rows.norm()?, four_bit_rows(shape, profile, id.role()));
                let mut matrix = matrix
                    .map_err(|error| if matches!(error, Error::UnfitWeights(_)) { rows.blame() } else { error })?;
                drop(rows);
                if !id.is_table(shape) {
                    matrix.lookup_gains = Default::default();
                }
                if let MatrixId::Layer(_, role) = id {
                    calibrator.advance(role, &matrix)?;
                }
                if encoded.send((id, matrix)).is_err() {
                    break;
                }
                finished(id);
            }
            drop(encoded);
            Ok(written.join().expect("writing does not panic")?)
        })
    }
}
