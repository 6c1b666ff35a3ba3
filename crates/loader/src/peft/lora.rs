//! LoRA adapters as PEFT saves them: merged onto their base a row at a time, or read as factors.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use half::bf16;
use mkml_flywheel::{Lora, LowRank, Projection, Shape};

use super::config::{PeftConfig, not_low_rank};
use super::trained_tokens;
use crate::tensors::{EMBEDDING, HEAD, Tensor, Tensors, shards};
use crate::{Error, Result, Source};

/// What PEFT puts between a module's name and its weight's.
const WRAPPERS: [&str; 5] = ["base_layer", "original_module", "modules_to_save", "token_adapter", "default"];

/// DeepSpeed's ZeRO-3 can save a file with none, which would give the base under the fine-tune's name.
fn check_has_tensors(source: &Source, own: &BTreeMap<String, Tensor>) -> Result<()> {
    if own.is_empty() {
        return Err(source.error("it has no factors for the language model. Check how it was saved".into()));
    }
    Ok(())
}

/// A module's A and B.
struct Pair {
    /// Without its prefixes.
    module: String,
    update: Update,
}

impl PeftConfig {
    pub(crate) fn merge(&self, Tensors { source, by_name: mut own }: Tensors, base: &mut Tensors) -> Result<()> {
        check_has_tensors(source, &own)?;
        self.replace_trained(&mut own, base)?;
        for Pair { module, update } in self.pairs(source, own)? {
            let Some(target) = base.by_name.get_mut(&format!("{module}.weight")) else {
                return Err(unfit(source, &update.a, "adapts nothing in the base"));
            };
            if target.dims() != update.dims() {
                return Err(unfit(source, &update.a, "does not fit the base's dimensions"));
            }
            target.update = Some(Arc::new(update));
        }
        Ok(())
    }

    /// Its factors, unmerged. Anything else that it holds is refused.
    pub(crate) fn factors(&self, source: &Source, shape: &Shape) -> Result<Lora> {
        let own = Tensors::of(source, shards::adapter(source)?).by_name;
        let is_of_a_projection = |name: &str| {
            let module = name.strip_suffix(".lora_A.weight").or(name.strip_suffix(".lora_B.weight"));
            module.and_then(Projection::locate).is_some()
        };
        if let Some((_, tensor)) = own.iter().find(|(name, _)| !is_of_a_projection(name)) {
            return Err(source.error(not_low_rank(&format!("it has tensor {}", tensor.name()))));
        }
        check_has_tensors(source, &own)?;
        let mut lora = Lora::default();
        for Pair { module, update } in self.pairs(source, own)? {
            let (layer, projection) = Projection::locate(&module).expect("the others were refused");
            if layer >= shape.layers || update.dims() != [projection.rows(shape), projection.columns(shape)] {
                return Err(unfit(source, &update.a, "does not fit the base's dimensions"));
            }
            let a = rounded(&update.a, 1.0);
            let b = rounded(&update.b, update.scale);
            lora.insert(layer, projection, LowRank::new(update.rank, a, b));
        }
        lora.validate(shape).map_err(|problem| source.error(format!("{problem}. Check the training run")))?;
        Ok(lora)
    }

    fn pairs(&self, source: &Source, mut own: BTreeMap<String, Tensor>) -> Result<Vec<Pair>> {
        let mut pairs = Vec::new();
        while let Some((name, a)) = own.pop_first() {
            let (module, is_table) = match (name.strip_suffix(".lora_A.weight"), name.strip_suffix(".lora_embedding_A"))
            {
                (Some(module), _) => (module, false),
                (_, Some(module)) => (module, true),
                _ => return Err(unfit(source, &a, "is not half of a LoRA pair")),
            };
            let b = own
                .remove(&format!("{module}{}", name[module.len()..].replace("_A", "_B")))
                .ok_or_else(|| unfit(source, &a, "has no B half"))?;
            let rank = match (a.dims(), b.dims()) {
                (&[rank, _], &[_, inner]) if rank == inner && rank > 0 => rank,
                _ => return Err(unfit(source, &a, "does not fit the base's dimensions")),
            };
            a.check_readable().and(b.check_readable()).map_err(|problem| source.error(problem))?;
            let divisor = if self.use_rslora == Some(true) { (rank as f32).sqrt() } else { rank as f32 };
            let scale = self.alpha(&a.name()[..a.name().len() - (name.len() - module.len())]) / divisor;
            let update = Update { a, b, rank, scale, is_table, factors: Mutex::default() };
            pairs.push(Pair { module: module.into(), update });
        }
        Ok(pairs)
    }

    /// Moves what was trained in full onto the base, and leaves the LoRA pairs in `own`.
    fn replace_trained(&self, own: &mut BTreeMap<String, Tensor>, base: &mut Tensors) -> Result<()> {
        let token_rows: Vec<_> = own.extract_if(.., |name, _| name.ends_with(trained_tokens::SUFFIX)).collect();
        let mut whole: Vec<_> = own
            .extract_if(.., |name, _| !name.contains(".lora_"))
            .map(|(name, tensor)| self.place(&name, tensor))
            .collect();
        // PEFT may save several copies of a module. The trained one goes in last.
        whole.sort_by_key(|saved| saved.stage);
        let trained = whole.split_off(whole.partition_point(|saved| saved.stage == Stage::Frozen));

        let is_tied = base.get(HEAD).is_none_or(|head| base.get(EMBEDDING).is_some_and(|table| table.is_same_as(head)))
            && base.source.architecture()?.shape().tied_head;
        if is_tied {
            base.by_name.remove(HEAD);
        }
        base.by_name.extend(whole.into_iter().map(|saved| (saved.name, saved.tensor)));
        // An adapter changes a tied head and its embedding apart.
        let mut changed =
            own.keys().chain(trained.iter().map(|saved| &saved.name)).chain(token_rows.iter().map(|(name, _)| name));
        let touches_a_table = changed.any(|name| name.starts_with("lm_head.") || name.starts_with("embed_tokens."));
        if is_tied && touches_a_table && base.get(HEAD).is_none() {
            base.by_name.extend(base.get(EMBEDDING).cloned().map(|table| (HEAD.into(), table)));
        }
        base.by_name.extend(trained.into_iter().map(|saved| (saved.name, saved.tensor)));
        trained_tokens::attach(self.trainable_token_indices.as_ref(), token_rows, is_tied, base)?;
        check_vocabulary(base)
    }

    /// Takes PEFT's wrappers out of a whole tensor's name.
    fn place(&self, name: &str, tensor: Tensor) -> Whole {
        let name_in_base = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".");
        let module = name.rsplit_once('.').map_or(name, |(module, _)| module);
        let is_listed =
            self.modules_to_save.iter().flatten().any(|listed| module.ends_with(crate::tensors::bare(listed)));
        let stage = if name.contains(".modules_to_save.") {
            Stage::Wrapped
        } else if is_listed {
            Stage::Listed
        } else {
            Stage::Frozen
        };
        Whole { name: name_in_base, stage, tensor }
    }
}

fn unfit(source: &Source, tensor: &Tensor, what: &str) -> Error {
    source.error(format!("tensor {} {what}. Check the adapter's base, or pass --base", tensor.name()))
}

fn rounded(tensor: &Tensor, scale: f32) -> Vec<bf16> {
    tensor.to_vec().into_iter().map(|value| bf16::from_f32(value * scale)).collect()
}

/// A tensor that takes the place of the base's.
struct Whole {
    name: String,
    stage: Stage,
    tensor: Tensor,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The base's own, saved because its vocabulary was resized.
    Frozen,
    /// Trained, as the config's `modules_to_save` says.
    Listed,
    /// Trained, as its own name says.
    Wrapped,
}

fn check_vocabulary(tensors: &Tensors) -> Result<()> {
    let rows = |name| tensors.get(name).and_then(|table| table.dims().first());
    match (rows(EMBEDDING), rows(HEAD)) {
        (Some(embedding), Some(head)) if embedding != head => Err(tensors.source.error(format!(
            "with the adapter, embed_tokens has {embedding} rows and lm_head has {head}. \
             Save it with save_embedding_layers=True, so that it holds both"
        ))),
        _ => Ok(()),
    }
}

/// Adds scale × B A, or for an embedding table its transpose.
struct Update {
    a: Tensor,
    b: Tensor,
    rank: usize,
    scale: f32,
    is_table: bool,
    /// The left and right factors in f32, while the tensor is in use.
    factors: Mutex<Option<Arc<[Vec<f32>; 2]>>>,
}

impl Update {
    /// Those of the tensor that it is added to.
    fn dims(&self) -> [usize; 2] {
        let inputs = self.a.dims()[1];
        let outputs = self.b.dims()[0];
        if self.is_table { [inputs, outputs] } else { [outputs, inputs] }
    }
}

impl crate::tensors::tensor::RowEdit for Update {
    fn apply(&self, row: usize, out: &mut [f32]) {
        let load = || {
            Arc::new(if self.is_table {
                [transposed(&self.a), transposed(&self.b)]
            } else {
                [self.b.to_vec(), self.a.to_vec()]
            })
        };
        let factors = self.factors.lock().expect("loading does not panic").get_or_insert_with(load).clone();
        let [left, right] = &*factors;
        for (weight, direction) in left[row * self.rank..].iter().zip(right.chunks(out.len())) {
            let weight = weight * self.scale;
            out.iter_mut().zip(direction).for_each(|(out, value)| *out += weight * value);
        }
    }

    fn release(&self) {
        *self.factors.lock().expect("loading does not panic") = None;
        self.a.release();
        self.b.release();
    }
}

fn transposed(tensor: &Tensor) -> Vec<f32> {
    let (values, columns) = (tensor.to_vec(), tensor.dims()[1]);
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}
