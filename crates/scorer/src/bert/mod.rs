//! BERT, DistilBERT and RoBERTa cross-encoders, in f32 on candle. They differ in little but their names.

#[cfg(target_arch = "x86_64")]
mod int8;

use candle_core::{Device, Module, Tensor};
use candle_nn::ops::softmax_last_dim;
use candle_nn::{Activation, LayerNorm, Linear};
use mkml_loader::{Marked, Pair, Source, Tensors, TextEncoder};
use serde::Deserialize;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::int8::Int8Bert;
use crate::{Classifier, Context, Error, Result, label_count};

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

struct Layer {
    projections: [Linear; 3],
    attention_out: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    mlp_norm: LayerNorm,
}

pub(crate) struct Bert {
    config: Config,
    words: Tensor,
    /// From the first that is used.
    positions: Tensor,
    types: Option<Tensor>,
    norm: LayerNorm,
    layers: Vec<Layer>,
    pooler: Linear,
    classifier: Linear,
}

struct Reader<'a>(Tensors<'a>, &'a Config);

impl Reader<'_> {
    fn tensor(&mut self, name: &str, dims: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.0.take(name, dims)?.to_vec(), dims, &Device::Cpu)?)
    }

    fn linear(&mut self, name: &str, rows: usize, columns: usize) -> Result<Linear> {
        Ok(Linear::new(
            self.tensor(&format!("{name}.weight"), &[rows, columns])?,
            Some(self.tensor(&format!("{name}.bias"), &[rows])?),
        ))
    }

    fn norm(&mut self, name: &str) -> Result<LayerNorm> {
        // Checkpoints that came from TensorFlow keep its names.
        let parts = if self.0.get(&format!("{name}.gamma")).is_some() { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [weight, bias] = parts.map(|part| self.tensor(&format!("{name}.{part}"), &[self.1.hidden_size]));
        Ok(LayerNorm::new(weight?, bias?, self.1.norm_epsilon()))
    }

    fn layer(&mut self, names: [String; 8]) -> Result<Layer> {
        let Config { hidden_size: hidden, intermediate_size: intermediate, .. } = *self.1;
        let [query, key, value, out] = [0, 1, 2, 3].map(|index| self.linear(&names[index], hidden, hidden));
        Ok(Layer {
            projections: [query?, key?, value?],
            attention_out: out?,
            attention_norm: self.norm(&names[4])?,
            up: self.linear(&names[5], intermediate, hidden)?,
            down: self.linear(&names[6], hidden, intermediate)?,
            mlp_norm: self.norm(&names[7])?,
        })
    }
}

impl Bert {
    pub const TYPES: [&str; 4] = ["bert", "distilbert", "roberta", "xlm-roberta"];

    pub fn open(source: &Source, most_labels: usize) -> Result<Self> {
        let config: Config = source.config()?;
        if let Some(kind) = config.position_embedding_type.as_deref().filter(|&kind| kind != "absolute") {
            return Err(Error::Unsupported(format!("position_embedding_type {kind} is not supported")));
        }
        let (root, stack, names, [pooler, classifier], first_position) = match &*config.model_type {
            "bert" => ("bert", "encoder", BERT_LAYER, ["bert.pooler.dense", "classifier"], 0),
            "distilbert" => ("distilbert", "transformer", DISTILBERT_LAYER, ["pre_classifier", "classifier"], 0),
            _ => (
                "roberta",
                "encoder",
                BERT_LAYER,
                ["classifier.dense", "classifier.out_proj"],
                config.pad_token_id.unwrap_or(1) + 1,
            ),
        };
        let (mut reader, hidden, head) =
            (Reader(Tensors::open(source)?, &config), config.hidden_size, format!("{classifier}.weight"));
        let labels = label_count(reader.0.get(&head), &head, most_labels)?;
        let mut table =
            |name: &str, rows| reader.tensor(&format!("{root}.embeddings.{name}_embeddings.weight"), &[rows, hidden]);
        let (words, positions) =
            (table("word", config.vocab_size)?, table("position", config.max_position_embeddings)?);
        let types = config
            .type_vocab_size
            .filter(|_| root != "distilbert")
            .map(|count| table("token_type", count))
            .transpose()?;
        let layer = |index| reader.layer(names.map(|name| format!("{root}.{stack}.layer.{index}.{name}")));
        Ok(Self {
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            words,
            positions: positions.narrow(
                0,
                first_position,
                config.max_position_embeddings.saturating_sub(first_position),
            )?,
            types,
            norm: reader.norm(&format!("{root}.embeddings.LayerNorm"))?,
            pooler: reader.linear(pooler, hidden, hidden)?,
            classifier: reader.linear(classifier, labels, hidden)?,
            config,
        })
    }

    pub fn labels(&self) -> usize {
        self.classifier.weight().dims()[0]
    }

    fn embed(&self, Pair { ids, type_ids }: &Pair) -> candle_core::Result<Tensor> {
        let look_up = |table: &Tensor, ids: &[u32]| table.index_select(&Tensor::new(ids, &Device::Cpu)?, 0);
        let mut state = (look_up(&self.words, ids)? + self.positions.narrow(0, 0, ids.len())?)?;
        if let Some(types) = &self.types {
            let last = types.dim(0)? as u32 - 1;
            state = (state + look_up(types, &type_ids.iter().map(|&id| id.min(last)).collect::<Vec<_>>())?)?;
        }
        self.norm.forward(&state)
    }

    pub fn forward(&self, pair: &Pair) -> candle_core::Result<Vec<f32>> {
        let mut state = self.embed(pair)?;
        for layer in &self.layers {
            let heads = |projection: &Linear| {
                projection
                    .forward(&state)?
                    .reshape((pair.ids.len(), self.config.num_attention_heads, ()))?
                    .transpose(0, 1)?
                    .contiguous()
            };
            let [queries, keys, values] = layer.projections.each_ref().map(heads);
            let queries = queries?;
            let scores = (&queries / (queries.dim(2)? as f64).sqrt())?.matmul(&keys?.t()?)?;
            let attended = softmax_last_dim(&scores)?.matmul(&values?)?.transpose(0, 1)?.reshape(state.shape())?;
            state = layer.attention_norm.forward(&(layer.attention_out.forward(&attended)? + state)?)?;
            let expanded = self.config.hidden_act.forward(&layer.up.forward(&state)?)?;
            state = layer.mlp_norm.forward(&(layer.down.forward(&expanded)? + state)?)?;
        }
        self.classify(&state.narrow(0, 0, 1)?)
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
            let mut text = Marked::default();
            text.push_literal(reply.trim());
            let mut reply = encoder.encode(&text, false)?;
            reply.truncate(room - context.len().min(room / 2));
            let context = &context[context.len().saturating_sub(room - reply.len())..];
            Ok(encoder.arrange(context, Some(&reply))?)
        };
        replies.iter().map(pair).collect()
    }
}

impl Classifier for Bert {
    fn max_tokens(&self) -> usize {
        self.positions.dims()[0]
    }

    fn logits(&mut self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>> {
        self.pairs(encoder, context, replies)?.iter().map(|pair| Ok(self.forward(pair)?)).collect()
    }
}
