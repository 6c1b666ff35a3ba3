//! Holds the buffers, and hands each operation to its kernel.

use bytemuck::Zeroable;
use mkml_flywheel::{Architecture, Matrix, MatrixId, Role};
use mkml_model::{AdapterSlots, AttentionParams, Buffer, Capacity, Device, Epilogue, Result, Sample, Step};

use crate::attention::Attention;
use crate::gemm::kernel::Kernel;
use crate::gemm::{AdapterSite, Adapters, Addend, CpuMatrix, Gemm};
use crate::memory::{Disjoint, Pages};
use crate::pool::Pool;
use crate::sampling::Sampler;
use crate::simd::{Isa, Simd, vectorized};

pub struct Cpu {
    isa: Isa,
    architecture: Architecture,
    pool: Pool,
    max_rows: usize,
    rows: usize,
    /// Indexed by [`Buffer`].
    buffers: Vec<Pages<f32>>,
    /// Products that wait for a second pass before their activation. Most models never touch it.
    first_pass: Pages<f32>,
    gemm: Gemm,
    adapters: Adapters,
    attention: Attention,
    samplers: Vec<Sampler>,
    samples: Vec<Sample>,
}

impl Cpu {
    pub fn new(architecture: &Architecture, capacity: Capacity, isa: Isa, threads: usize) -> Result<Self> {
        Self::with_kernel(architecture, capacity, isa, threads, Kernel::fastest(isa))
    }

    fn with_kernel(
        architecture: &Architecture,
        capacity: Capacity,
        isa: Isa,
        threads: usize,
        kernel: Kernel,
    ) -> Result<Self> {
        let shape = architecture.shape();
        let pool = Pool::new(threads)?;
        let threads = pool.threads();
        let max_columns = shape.hidden.max(shape.intermediate).max(shape.query_width());
        Ok(Self {
            isa,
            architecture: architecture.clone(),
            pool,
            max_rows: capacity.rows,
            rows: 0,
            buffers: Buffer::ALL
                .iter()
                .map(|buffer| Pages::zeroed(buffer.len(shape, capacity)))
                .collect::<Result<_>>()?,
            first_pass: Pages::zeroed(capacity.rows * shape.rows(Role::GateUp))?,
            gemm: Gemm::new(isa, kernel, threads, capacity.rows, max_columns)?,
            adapters: Adapters::default(),
            attention: Attention::new(isa, architecture, capacity, threads)?,
            samplers: (0..threads).map(|_| Sampler::new(Buffer::Logits.width(shape))).collect::<Result<_>>()?,
            samples: Vec::with_capacity(capacity.outputs),
        })
    }
}

impl Device for Cpu {
    type Matrix = CpuMatrix;

    fn describe(&self) -> String {
        format!("CPU, {}, {} threads", self.isa, self.pool.threads())
    }

    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn load(&mut self, matrix: &Matrix) -> Result<CpuMatrix> {
        self.gemm.load(matrix)
    }

    fn configure_attention(&mut self, layer: usize, params: &AttentionParams) -> Result<()> {
        self.attention.configure(layer, params);
        Ok(())
    }

    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.attention.allocate_kv(blocks)
    }

    fn allocate_adapters(&mut self, slots: usize, max_rank: usize) -> Result<()> {
        self.adapters = Adapters::new(self.isa, slots, max_rank, self.max_rows)?;
        Ok(())
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        if self.adapters.slots.count() > 0 { Some(&mut self.adapters.slots) } else { None }
    }

    fn execute(&mut self, step: &Step, _: bool, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.rows = step.rows.len();
        self.adapters.slots.begin_step(step);
        self.attention.plan(step);
        operations(self)
    }

    fn embed(&mut self, step: &Step, table: &CpuMatrix) -> Result<()> {
        let residual = Disjoint::new(&mut self.buffers[Buffer::Residual as usize]);
        let width = self.architecture.shape().hidden;
        // SAFETY: each row belongs to one task.
        self.pool
            .run(self.rows, |row| table.look_up(step.rows[row].token, unsafe { residual.part(row * width, width) }));
        Ok(())
    }

    fn linear(&mut self, id: MatrixId, matrix: &CpuMatrix) -> Result<()> {
        let role = id.role();
        let Self { architecture, pool, rows, buffers, first_pass, gemm, adapters, .. } = self;
        let shape = architecture.shape();
        if *rows == 0 {
            return Ok(());
        }
        let from = Buffer::input_of(role);
        let [input, out] = buffers
            .get_disjoint_mut([from as usize, Buffer::output_of(role) as usize])
            .expect("no matrix writes to its own input");
        let input = &input[..*rows * from.width(shape)];
        let epsilon = role.is_normed().then_some(shape.norm_epsilon);
        gemm.quantize(pool, input, matrix, epsilon);
        let expansion =
            id.layer().and_then(|layer| adapters.shrink(gemm, pool, AdapterSite { shape, layer, role }, input));
        let (addend, epilogue) = (expansion.as_ref().map(Addend::Adapters), Epilogue::of(role, shape));
        let Some(second) = matrix.second_pass() else {
            gemm.multiply(pool, matrix, addend, epilogue, out);
            return Ok(());
        };
        let is_activated = role == Role::GateUp;
        let (first_epilogue, first_out) =
            if is_activated { (Epilogue::Store, &mut *first_pass) } else { (epilogue, &mut *out) };
        gemm.multiply(pool, matrix, addend, first_epilogue, first_out);
        gemm.quantize(pool, input, second, epsilon);
        match is_activated {
            true => gemm.multiply(pool, second, Some(Addend::Products(first_pass)), epilogue, out),
            false => gemm.multiply(pool, second, None, Epilogue::Add, out),
        }
        Ok(())
    }

    fn attend(&mut self, step: &Step, layer: usize) -> Result<()> {
        let (before, after) = self.buffers.split_at_mut(Buffer::Attended as usize);
        self.attention.attend(&mut self.pool, step, layer, &before[Buffer::Qkv as usize], &mut after[0]);
        Ok(())
    }

    fn keep_outputs(&mut self, step: &Step) -> Result<()> {
        for buffer in [Buffer::Residual, Buffer::Attended] {
            let values = &mut self.buffers[buffer as usize];
            let width = buffer.width(self.architecture.shape());
            for (to, from) in step.outputs.iter().map(|&row| row as usize).enumerate().filter(|(to, from)| to != from) {
                values.copy_within(from * width..(from + 1) * width, to * width);
            }
        }
        self.rows = step.outputs.len();
        self.adapters.slots.keep_outputs(step);
        Ok(())
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        self.samples.resize(step.draws.len(), Sample::zeroed());
        let logits = &*self.buffers[Buffer::Logits as usize];
        let width = Buffer::Logits.width(self.architecture.shape());
        let samples = Disjoint::new(&mut self.samples);
        self.pool.run_with(&mut self.samplers, step.draws.len(), |index, sampler| {
            let draw = &step.draws[index];
            let logits = &logits[draw.output as usize * width..][..self.architecture.shape().vocabulary];
            // SAFETY: each draw belongs to one task.
            let sample = unsafe { &mut samples.part(index, 1)[0] };
            *sample = vectorized!(self.isa, |simd| sampler.sample(simd, logits, draw, step));
        });
        Ok(())
    }

    fn samples(&mut self) -> Result<&[Sample]> {
        Ok(&self.samples)
    }

    fn read_into(&mut self, buffer: Buffer, rows: usize, out: &mut Vec<f32>) -> Result<()> {
        self.buffers[buffer as usize][..rows * buffer.width(self.architecture.shape())].clone_into(out);
        Ok(())
    }

    fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        self.buffers[buffer as usize][..values.len()].copy_from_slice(values);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mkml_flywheel::Shape;
    use mkml_model::selftest;

    use super::*;
    use crate::gemm::low_rank::Arithmetic;
    use crate::simd::AmxUses;
    use crate::simd::amx::Amx;

    /// Without VNNI, that kernel runs on an exact emulation of the instruction.
    #[test]
    fn both_kernels_match_the_scalar_reference_on_every_instruction_set() {
        assert!(Isa::available().next().is_some(), "these tests need AVX2");
        for isa in Isa::available() {
            for (kernel, threads) in [(Kernel::Vnni, 2), (Kernel::Pmadd, 3)] {
                for model in selftest::models() {
                    let mut cpu = Cpu::with_kernel(&model, selftest::CAPACITY, isa, threads, kernel).unwrap();
                    for check in selftest::run(&mut cpu, selftest::Depth::Thorough).unwrap() {
                        assert!(check.passed(), "{} {kernel:?}: {check:?} on {model:?}", isa.name());
                    }
                }
            }
        }
    }

    /// On the processor's own tiles if it has any, and on a model of them.
    #[test]
    fn so_do_the_tile_kernels() {
        let [narrow, _, wide, _] = selftest::models().try_into().unwrap();
        let wide = wide.resized(|shape| Shape { intermediate: 128, heads: 4, kv_heads: 2, ..shape });
        for amx in Amx::model_and_own() {
            let isa = Isa { amx: AmxUses::all(amx), ..Isa::available().next().unwrap() };
            for model in [&narrow, &wide] {
                let mut cpu = Cpu::new(model, selftest::CAPACITY, isa, 2).unwrap();
                for check in selftest::run(&mut cpu, selftest::Depth::Thorough).unwrap() {
                    assert!(check.passed(), "{amx:?}: {check:?} on {model:?}");
                }
            }
        }
    }

    #[test]
    fn long_prompts_and_tails_match_the_scalar_reference_on_vectors_and_on_tiles() {
        let on_tiles = Isa { amx: AmxUses::all(Amx::MODEL), ..Isa::available().next().unwrap() };
        for isa in Isa::available().chain([on_tiles]) {
            let mut cpu = Cpu::new(&selftest::long_model(), selftest::LONG_CAPACITY, isa, 2).unwrap();
            for check in selftest::long_attention(&mut cpu).unwrap() {
                assert!(check.passed(), "{isa}: {check:?}");
            }
        }
    }

    #[test]
    fn adapters_match_the_scalar_reference_with_every_kernel_on_every_instruction_set() {
        let model = selftest::adapter_model();
        let on_tiles = Isa { amx: AmxUses::all(Amx::MODEL), ..Isa::available().next().unwrap() };
        for isa in Isa::available().chain([on_tiles]) {
            let tiles = Kernel::Amx(Amx::MODEL);
            for (kernel, rows) in
                [(Kernel::Vnni, 14), (Kernel::Vnni, 77), (Kernel::Pmadd, 77), (tiles, 14), (tiles, 77)]
            {
                let mut cpu = Cpu::with_kernel(&model, selftest::CAPACITY, isa, 2, kernel).unwrap();
                // The checks' tokens are bf16 already, so only the rounding of B's input shows.
                let bound = if matches!(Arithmetic::of(isa), Arithmetic::Bf16(_)) { 5e-3 } else { 2e-5 };
                for check in selftest::adapters(&mut cpu, rows).unwrap() {
                    assert!(check.passed() && check.error < bound, "{} {kernel:?}: {check:?}", isa.name());
                }
            }
        }
    }

    #[test]
    fn every_option_of_a_layer_matches_the_scalar_reference_on_every_instruction_set() {
        for isa in Isa::available() {
            for model in selftest::layer_models() {
                let mut cpu = Cpu::new(&model, selftest::CAPACITY, isa, 2).unwrap();
                let layers = selftest::varied_layers(&model);
                for check in selftest::layers(&mut cpu, &layers, selftest::Depth::Thorough).unwrap() {
                    assert!(check.passed(), "{}: {check:?} on {model:?}", isa.name());
                }
            }
        }
    }
}
