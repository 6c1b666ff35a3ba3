//! Quantizes a whole checkpoint. While one matrix is encoded, the next is read from disk and the last is written.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::mpsc;
use std::thread;

use mkml_flywheel::{Linear, MatrixId, Profile, Role, Shape, Writer};
use mkml_loader::Checkpoint;
use mkml_model::Device;
use mkml_model::encode::Encoder;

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
    /// What its device must be built for, with [`CAPACITY`](crate::CAPACITY). All layers take turns in one.
    pub fn device_shape(&self) -> Shape {
        Shape { layers: 1, ..self.checkpoint.shape.clone() }
    }

    pub fn run<D: Device>(self, device: D, encoder: Box<dyn Encoder<D>>) -> Result<()> {
        let Self { checkpoint, profile, calibration, writer, finished } = self;
        let Checkpoint { shape, tokenizer, weights, .. } = checkpoint;
        writer.describe(&checkpoint.architecture());
        writer.identify(weights.digest());
        let step = Windows::for_quantizing(shape).cut(calibration, tokenizer, shape)?;
        let mut calibrator =
            Calibrator::new(device, encoder, shape, step, |row, out| weights.embedding.read(row.token as usize, out))?;
        calibrator.chooser = Chooser::new(shape, profile);
        thread::scope(|scope| {
            let (encoded, to_write) = mpsc::sync_channel(0);
            let written =
                scope.spawn(|| to_write.into_iter().try_for_each(|(id, linear)| writer.add_linear(id, &linear)));
            calibrator.encode_all(checkpoint, profile, MatrixId::all(shape).collect(), move |id, linear| {
                finished(id);
                // A send fails only once writing has.
                if encoded.send((id, linear)).is_ok() { Continue(()) } else { Break(()) }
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
        mut encoded: impl FnMut(MatrixId, Linear<'static>) -> ControlFlow<()>,
    ) -> Result<()> {
        let Checkpoint { shape, weights, .. } = checkpoint;
        let architecture = &checkpoint.architecture();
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
                let mut linear = encode(self, shape, profile, id, &rows)?;
                if let MatrixId::Layer(layer, role) = id {
                    if role == Role::Qkv {
                        self.begin_layer(architecture, layer, linear.qk_norm.clone())?;
                    }
                    self.advance(role, &linear.matrix)?;
                }
                if self.wants_second_pass(id, &linear.matrix)? {
                    linear.second_pass = Some(second_pass::encode(&rows, &linear.matrix));
                }
                drop(rows);
                if !id.is_table(shape) {
                    linear.matrix.lookup_gains = Default::default();
                }
                if encoded(id, linear).is_break() {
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
) -> Result<Linear<'static>> {
    let norm = rows.norm()?;
    let mut linear = match calibrator.encode(id, rows, &norm, four_bit_rows(shape, profile, id.role())) {
        Err(Error::UnfitWeights(_)) => return Err(rows.blame()),
        result => Linear::from(result?),
    };
    linear.matrix.biases = rows.biases()?.into();
    linear.qk_norm = rows.qk_norm()?;
    if id != MatrixId::Embedding && id.role().is_normed() {
        linear.input_norm = norm.into();
    }
    Ok(linear)
}
