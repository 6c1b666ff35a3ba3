//! LoRA adapters as PEFT saves them, merged onto their base a row at a time.

use std::path::Path;
use std::sync::{Arc, Mutex};

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{EMBEDDING, HEAD, Tensor, Tensors};
use crate::text::read_json;
use crate::{Error, Result};

/// Variants that a plain merge would get wrong. Each is off unless it has a value.
const UNSUPPORTED: [&str; 7] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
];
/// These train against a changed base.
const UNSUPPORTED_STARTS: [&str; 4] = ["pissa", "olora", "corda", "loftq"];

#[derive(Deserialize)]
pub(crate) struct Adapter {
    pub base_model_name_or_path: Option<String>,
    pub revision: Option<String>,
    lora_alpha: Option<f32>,
    use_rslora: Option<bool>,
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Adapter {
    pub const FILE: &str = "adapter_config.json";

    pub fn read(path: &Path) -> Result<Self> {
        let adapter: Self = read_json(path)?;
        let is_refused = |(key, value): &(&String, &Value)| match (key.as_str(), value.as_str()) {
            ("peft_type", Some(kind)) => kind != "LORA",
            ("init_lora_weights", Some(start)) => UNSUPPORTED_STARTS.iter().any(|name| start.starts_with(name)),
            (key, _) => UNSUPPORTED.contains(&key) && !matches!(value, Value::Null | Value::Bool(false)),
        };
        match adapter.others.iter().find(is_refused) {
            Some((key, value)) => Err(Error::invalid(
                path,
                format!("{key} {value} is not supported. Merge the adapter with PEFT's merge_and_unload first"),
            )),
            None => Ok(adapter),
        }
    }

    pub(super) fn merge(&self, Tensors { source, by_name: mut own }: Tensors, base: &mut Tensors) -> Result<()> {
        // An adapter changes a tied head and its embedding apart.
        let touches = |module: &str| own.keys().any(|name| name.starts_with(module));
        if (touches("lm_head.") || touches("embed_tokens.")) && base.get(HEAD).is_none() && source.shape()?.tied_head {
            base.by_name.extend(base.get(EMBEDDING).cloned().map(|table| (HEAD.into(), table)));
        }
        for (name, tensor) in own.extract_if(.., |name, _| !name.contains(".lora_")) {
            base.by_name.insert(name.replace(".base_layer.", "."), tensor);
        }
        while let Some((name, a)) = own.pop_first() {
            let unfit = |what: &str| {
                source.error(format!("tensor {} {what}. Check the adapter's base, or pass --base", a.name()))
            };
            let (module, is_table) = match (name.strip_suffix(".lora_A.weight"), name.strip_suffix(".lora_embedding_A"))
            {
                (Some(module), _) => (module, false),
                (_, Some(module)) => (module, true),
                _ => return Err(unfit("is not half of a LoRA pair")),
            };
            let b = own
                .remove(&format!("{module}{}", name[module.len()..].replace("_A", "_B")))
                .ok_or_else(|| unfit("has no B half"))?;
            let target =
                base.by_name.get_mut(&format!("{module}.weight")).ok_or_else(|| unfit("adapts nothing in the base"))?;
            let rank = match (a.dims(), b.dims(), target.dims()) {
                (&[rank, inputs], &[outputs, inner], dims)
                    if rank == inner
                        && rank > 0
                        && dims == if is_table { [inputs, outputs] } else { [outputs, inputs] } =>
                {
                    rank
                }
                _ => return Err(unfit("does not fit the base's dimensions")),
            };
            a.check_readable().and(b.check_readable()).map_err(|problem| source.error(problem))?;
            let divisor = if self.use_rslora == Some(true) { (rank as f32).sqrt() } else { rank as f32 };
            let scale = self.alpha(&a.name()[..a.name().len() - (name.len() - module.len())]) / divisor;
            target.update = Some(Update { a, b, rank, scale, is_table, factors: Mutex::default() }.into());
        }
        Ok(())
    }

    /// PEFT matches each key of `alpha_pattern` as a regular expression, against the end of a module's name.
    fn alpha(&self, module: &str) -> f32 {
        let module = module.trim_start_matches("base_model.model.");
        let matches =
            |pattern: &str| Regex::new(&format!(r"^(.*\.)?({pattern})$")).is_ok_and(|regex| regex.is_match(module));
        let specific = self.alpha_pattern.iter().flatten().find(|(pattern, _)| matches(pattern));
        specific.and_then(|(_, alpha)| alpha.as_f64()).map_or(self.lora_alpha.unwrap_or(8.0), |alpha| alpha as f32)
    }
}

/// Adds scale × B A, or for an embedding table its transpose.
pub(super) struct Update {
    a: Tensor,
    b: Tensor,
    rank: usize,
    scale: f32,
    is_table: bool,
    /// The left and right factors in f32, while the tensor is in use.
    factors: Mutex<Option<Arc<[Vec<f32>; 2]>>>,
}

impl Update {
    pub fn apply(&self, row: usize, out: &mut [f32]) {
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

    pub fn release(&self) {
        *self.factors.lock().expect("loading does not panic") = None;
        self.a.release();
        self.b.release();
    }
}

fn transposed(tensor: &Tensor) -> Vec<f32> {
    let (values, columns) = (tensor.to_vec(), tensor.dims()[1]);
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}
