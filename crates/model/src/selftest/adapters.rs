//! Checks of products whose rows have different adapters.

use std::sync::Arc;
use std::thread;

use half::bf16;
use mkml_flywheel::{MatrixId, Projection, Role};

use super::harness::{Check, Pair, plain_step, relative_error};
use super::linear::with_second_pass;
use crate::{Adapter, Buffer, Device, Result, random};

/// Each slot's rank in each projection. Some are left out, and some end within a band.
const RANKS: [[usize; 7]; 3] = [[16; 7], [1, 0, 40, 0, 0, 17, 3], [0, 8, 0, 33, 20, 0, 0]];
const MAX_RANK: usize = 40;
/// Lengths and slots of the rows' runs, which repeat. They end within groups of tokens, and span several.
const RUNS: [(usize, Option<usize>); 6] =
    [(3, Some(1)), (2, None), (8, Some(0)), (1, Some(2)), (19, Some(1)), (7, Some(2))];
/// A device may round the inputs of A and B to bf16. The adapters' part is as large as the base's, so a slip is far above this.
const TOLERANCE: f32 = 2e-2;

pub(super) fn checks<D: Device>(pair: &mut Pair<D>, rows: usize) -> Result<Vec<Check>> {
    pair.device.allocate_adapters(RANKS.len(), MAX_RANK)?;
    pair.reference.allocate_adapters(RANKS.len(), MAX_RANK)?;
    for (slot, ranks) in RANKS.iter().enumerate() {
        let rank = |projection: Projection| ranks[projection as usize];
        let lora = random::lora(&mut pair.rng, &pair.shape, rank, 1.0);
        let adapter = Arc::new(Adapter::new(&lora, &pair.shape, |_, _| Ok(vec![1.0; pair.shape.hidden]))?);
        load(pair.device, slot, &adapter)?;
        load(&mut pair.reference, slot, &adapter)?;
    }
    let slots = Vec::from_iter(RUNS.iter().cycle().flat_map(|&(len, slot)| vec![slot; len]).take(rows));
    let mut checks = Vec::new();
    for role in Role::LAYER {
        checks.extend(compare(pair, role, &slots)?);
    }
    Ok(checks)
}

fn load(device: &mut impl Device, slot: usize, adapter: &Arc<Adapter>) -> Result<()> {
    let slots = device.adapter_slots().expect("they were allocated");
    slots.begin_load(slot, adapter)?;
    while !slots.is_loaded(slot)? {
        thread::yield_now();
    }
    Ok(())
}

fn compare<D: Device>(pair: &mut Pair<D>, role: Role, slots: &[Option<usize>]) -> Result<[Check; 2]> {
    let matrix = with_second_pass(pair, role);
    let ours = pair.device.load(&matrix)?;
    let theirs = pair.reference.load(&matrix)?;
    let columns = matrix.columns();
    let width = Buffer::output_of(role).width(&pair.shape);
    let mut input = random::floats(&mut pair.rng, slots.len() * columns, 2.0);
    input.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
    let product = Product { layer: pair.shape.layers - 1, role, width };

    let actual = product.run(pair.device, &ours, &input, slots)?;
    let expected = product.run(&mut pair.reference, &theirs, &input, slots)?;
    // Alone, the base's rows take the kernels that know nothing of adapters.
    let mut differences = 0;
    for row in [3, 7, slots.len() - 1].into_iter().filter(|&row| row < slots.len()) {
        let alone = product.run(pair.device, &ours, &input[row * columns..][..columns], &slots[row..=row])?;
        differences += alone.iter().zip(&actual[row * width..]).filter(|(a, b)| a.to_bits() != b.to_bits()).count();
    }
    let name = format!("{role} product with adapters");
    Ok([
        Check { name: format!("{name}, values that differ alone"), error: differences as f32, tolerance: 0.0 },
        Check { name, error: relative_error(&actual, &expected, width), tolerance: TOLERANCE },
    ])
}

struct Product {
    layer: usize,
    role: Role,
    width: usize,
}

impl Product {
    fn run<D: Device>(
        &self,
        device: &mut D,
        matrix: &D::Matrix,
        input: &[f32],
        slots: &[Option<usize>],
    ) -> Result<Vec<f32>> {
        let mut step = plain_step(&vec![0; slots.len()]);
        for (row, slot) in slots.iter().enumerate() {
            slot.iter().for_each(|&slot| step.push_adapter(row..row + 1, slot));
        }
        device.write(Buffer::input_of(self.role), input)?;
        device.write(Buffer::output_of(self.role), &vec![0.5; slots.len() * self.width])?;
        device.execute(&step, false, |device| device.linear(MatrixId::Layer(self.layer, self.role), matrix))?;
        device.read(Buffer::output_of(self.role), slots.len())
    }
}
