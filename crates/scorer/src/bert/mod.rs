//! BERT, DistilBERT and RoBERTa cross-encoders. They differ in little but their names, so all are read under BERT's.

mod float;
#[cfg(target_arch = "x86_64")]
mod int8;

use std::collections::HashMap;

use candle_core::{Device, Module, Tensor};
use candle_nn::{Activation, Linear};
use mkml_loader::{Pair, PromptText, Source, Tensors, TextEncoder};
use serde::Deserialize;

use self::float::FloatBert;
#[cfg(target_arch = "x86_64")]
use self::int8::Int8Bert;
use crate::classifier::Classifier;
use crate::classifier::label_count;
use crate::{Context, Error, Result};

#[derive(Deserialize)]
struct Config {
    model_type: String,
    #[serde(alias = "dim")]
    hidden_size: usize,
    #[serde(alias = "hidden_dim")]
    intermediate_size: usize,
    #[serde(alias = "n_layers")]
    num_hidden_layers: usize,
    #[serde(alias = "n_heads")]
    num_attention_heads: usize,
    #[serde(alias = "activation")]
    hidden_act: Activation,
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: Option<usize>,
    layer_norm_eps: Option<f64>,
    pad_token_id: Option<usize>,
    position_embedding_type: Option<String>,
}

impl Config {
    fn norm_epsilon(&self) -> f64 {
        self.layer_norm_eps.unwrap_or(1e-12)
    }

    fn is_roberta(&self) -> bool {
        self.model_type.ends_with("roberta")
    }

    /// RoBERTa counts positions from after its padding token's id.
    fn first_position(&self) -> usize {
        if self.is_roberta() { self.pad_token_id.unwrap_or(1) + 1 } else { 0 }
    }
}

/// A layer's query, key, value, attention output, first norm, MLP input, MLP output and second norm.
#[rustfmt::skip]
const BERT_LAYER: [&str; 8] = [
    "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense",
    "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm",
];
#[rustfmt::skip]
const DISTILBERT_LAYER: [&str; 8] = [
    "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin",
    "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm",
];

/// A checkpoint in f32, and all that does not depend on how its encoder is run.
pub(crate) struct Bert {
    config: Config,
    /// The embeddings' and the layers'.
    tensors: HashMap<String, Tensor>,
    pooler: Linear,
    classifier: Linear,
}

fn read(file: &mut Tensors, name: &str, dims: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_vec(file.take(name, dims)?.to_vec(), dims, &Device::Cpu)?)
}

/// A matrix's or a norm's weight, and its bias.
fn read_module(file: &mut Tensors, name: &str, dims: &[usize]) -> Result<[Tensor; 2]> {
    // Checkpoints that came from TensorFlow keep its names.
    let [weight, bias] =
        if file.get(&format!("{name}.gamma")).is_some() { ["gamma", "beta"] } else { ["weight", "bias"] };
    Ok([read(file, &format!("{name}.{weight}"), dims)?, read(file, &format!("{name}.{bias}"), &dims[..1])?])
}

/// An instruction set, and a number of threads.
#[cfg(target_arch = "x86_64")]
pub type CpuKernels = (mkml_cpu::Isa, usize);

#[cfg(not(target_arch = "x86_64"))]
pub type CpuKernels = std::convert::Infallible;

/// A [`Bert`] that can run.
pub(crate) trait Encoder: Classifier {
    /// For each sequence, a logit for each label.
    fn classify(&mut self, pairs: &[Pair]) -> Result<Vec<Vec<f32>>>;
}

impl Bert {
    /// With `kernels`, in int8 on those. Without them, in f32.
    pub fn into_encoder(self, tokenizer: &TextEncoder, kernels: Option<CpuKernels>) -> Result<Box<dyn Encoder>> {
        #[cfg(target_arch = "x86_64")]
        if let Some((isa, threads)) = kernels.filter(|_| Int8Bert::suits(&self)) {
            return Ok(Box::new(Int8Bert::new(self, tokenizer, isa, threads)?));
        }
        if kernels.is_some() {
            tracing::warn!(
                "the classifier runs in f32, which is slower: the int8 kernels lack its widths or activation"
            );
        }
        Ok(Box::new(FloatBert::new(self)?))
    }

    pub const TYPES: [&str; 4] = ["bert", "distilbert", "roberta", "xlm-roberta"];

    pub fn open(source: &Source, most_labels: usize) -> Result<Self> {
        let config: Config = source.config()?;
        if let Some(kind) = config.position_embedding_type.as_deref().filter(|&kind| kind != "absolute") {
            return Err(Error::Unsupported(format!("position_embedding_type {kind} is not supported")));
        }
        let (root, stack, names, [pooler, classifier]) = match &*config.model_type {
            "bert" => ("bert", "encoder", BERT_LAYER, ["bert.pooler.dense", "classifier"]),
            "distilbert" => ("distilbert", "transformer", DISTILBERT_LAYER, ["pre_classifier", "classifier"]),
            _ => ("roberta", "encoder", BERT_LAYER, ["classifier.dense", "classifier.out_proj"]),
        };
        let file = &mut Tensors::open(source)?;
        let head = format!("{classifier}.weight");
        let labels = label_count(file.get(&head), &head, most_labels)?;
        let Config { hidden_size: hidden, intermediate_size: intermediate, .. } = config;

        let mut tensors = HashMap::new();
        let types = config.type_vocab_size.filter(|_| root != "distilbert");
        let tables = [
            ("word", Some(config.vocab_size)),
            ("position", Some(config.max_position_embeddings)),
            ("token_type", types),
        ];
        for (name, rows) in tables {
            let name = format!("embeddings.{name}_embeddings.weight");
            let table = match rows {
                Some(rows) => read(file, &format!("{root}.{name}"), &[rows, hidden])?,
                None => Tensor::zeros((1, hidden), candle_core::DType::F32, &Device::Cpu)?,
            };
            tensors.insert(name, table);
        }
        let mut add = |ours: String, theirs: String, dims: &[usize]| {
            let module = read_module(file, &format!("{root}.{theirs}"), dims)?;
            tensors.extend(["weight", "bias"].map(|part| format!("{ours}.{part}")).into_iter().zip(module));
            Result::Ok(())
        };
        add("embeddings.LayerNorm".into(), "embeddings.LayerNorm".into(), &[hidden])?;
        let square = &[hidden, hidden][..];
        let dims =
            [square, square, square, square, &[hidden], &[intermediate, hidden], &[hidden, intermediate], &[hidden]];
        for layer in 0..config.num_hidden_layers {
            for ((ours, theirs), dims) in BERT_LAYER.into_iter().zip(names).zip(dims) {
                add(format!("encoder.layer.{layer}.{ours}"), format!("{stack}.layer.{layer}.{theirs}"), dims)?;
            }
        }
        let linear = |[weight, bias]: [Tensor; 2]| Linear::new(weight, Some(bias));
        let pooler = linear(read_module(file, pooler, square)?);
        Ok(Self { tensors, pooler, classifier: linear(read_module(file, classifier, &[labels, hidden])?), config })
    }

    pub fn labels(&self) -> usize {
        self.classifier.weight().dims()[0]
    }

    pub fn max_tokens(&self) -> usize {
        self.config.max_position_embeddings.saturating_sub(self.config.first_position())
    }

    /// A model that has one type takes both texts as that type.
    fn type_ids(&self, pair: &Pair) -> Vec<u32> {
        pair.type_ids.iter().map(|&id| id.min(self.types() as u32 - 1)).collect()
    }

    fn types(&self) -> usize {
        self.tensors["embeddings.token_type_embeddings.weight"].dims()[0].max(1)
    }

    fn classify(&self, first_token: &Tensor) -> candle_core::Result<Vec<f32>> {
        let pooled = self.pooler.forward(first_token)?;
        let pooled = if self.config.model_type == "distilbert" { pooled.relu()? } else { pooled.tanh()? };
        self.classifier.forward(&pooled)?.flatten_all()?.to_vec1()
    }

    /// Of a text and a reply, what does not fit comes off the text's start, down to half the room, and then off the
    /// reply's end. A chat is one sequence.
    fn pairs(&self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Pair>> {
        let context = match context {
            Context::Text(text) => encoder.encode(text, false)?,
            Context::Chat(chat) => {
                let whole = |ids: Vec<u32>| Pair { type_ids: vec![0; ids.len()], ids };
                return replies.iter().map(|reply| Ok(whole(chat.ids(encoder, reply, self.max_tokens())?))).collect();
            }
        };
        let room = self.max_tokens().saturating_sub(encoder.arrange(&[], Some(&[]))?.ids.len());
        let pair = |reply: &String| {
            let mut text = PromptText::default();
            text.push_literal(reply.trim());
            let mut reply = encoder.encode(&text, false)?;
            reply.truncate(room - context.len().min(room / 2));
            let context = &context[context.len().saturating_sub(room - reply.len())..];
            Ok(encoder.arrange(context, Some(&reply))?)
        };
        replies.iter().map(pair).collect()
    }
}
