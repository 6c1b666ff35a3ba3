//! The encoder in f32, on candle-transformers.

use std::collections::HashMap;

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::{Activation, VarBuilder};
use candle_transformers::models::bert::{BertModel, HiddenAct};
use candle_transformers::models::xlm_roberta::XLMRobertaModel;
use candle_transformers::models::{bert, xlm_roberta};
use mkml_loader::{Pair, TextEncoder};

use super::{Bert, Encoder};
use crate::classifier::Classifier;
use crate::{Context, Result};

pub(crate) struct FloatBert {
    pub bert: Bert,
    model: Model,
}

enum Model {
    /// DistilBERT too, which is a BERT without token types. candle's own DistilBERT has the tanh form of GELU, where
    /// the checkpoints were trained with the exact one.
    Bert(Box<BertModel>),
    Roberta(Box<XLMRobertaModel>),
    /// A BERT with an activation that only candle's RoBERTa has. That counts positions from 1 and skips id 0, so both
    /// tables get a first row, and the ids move up.
    ShiftedBert(Box<XLMRobertaModel>),
}

fn weights(tensors: HashMap<String, Tensor>) -> VarBuilder<'static> {
    VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu)
}

fn roberta(bert: &Bert, added_rows: usize) -> Result<Box<XLMRobertaModel>> {
    let mut tensors = bert.tensors.clone();
    for table in ["embeddings.word_embeddings.weight", "embeddings.position_embeddings.weight"] {
        tensors.insert(table.into(), bert.tensors[table].pad_with_zeros(0, added_rows, 0)?);
    }
    let config = &bert.config;
    let config = xlm_roberta::Config {
        hidden_size: config.hidden_size,
        layer_norm_eps: config.norm_epsilon(),
        attention_probs_dropout_prob: 0.0,
        hidden_dropout_prob: 0.0,
        num_attention_heads: config.num_attention_heads,
        position_embedding_type: "absolute".into(),
        intermediate_size: config.intermediate_size,
        hidden_act: config.hidden_act,
        num_hidden_layers: config.num_hidden_layers,
        vocab_size: config.vocab_size + added_rows,
        max_position_embeddings: config.max_position_embeddings + added_rows,
        type_vocab_size: bert.types(),
        pad_token_id: (config.first_position() + added_rows) as u32 - 1,
    };
    Ok(XLMRobertaModel::new(&config, weights(tensors))?.into())
}

impl FloatBert {
    pub fn new(bert: Bert) -> Result<Self> {
        let config = &bert.config;
        let hidden_act = match config.hidden_act {
            _ if config.is_roberta() => return Ok(Self { model: Model::Roberta(roberta(&bert, 0)?), bert }),
            Activation::Gelu => HiddenAct::Gelu,
            Activation::NewGelu | Activation::GeluPytorchTanh => HiddenAct::GeluApproximate,
            Activation::Relu => HiddenAct::Relu,
            _ => return Ok(Self { model: Model::ShiftedBert(roberta(&bert, 1)?), bert }),
        };
        let config = bert::Config {
            vocab_size: config.vocab_size,
            hidden_size: config.hidden_size,
            num_hidden_layers: config.num_hidden_layers,
            num_attention_heads: config.num_attention_heads,
            intermediate_size: config.intermediate_size,
            hidden_act,
            max_position_embeddings: config.max_position_embeddings,
            type_vocab_size: bert.types(),
            layer_norm_eps: config.norm_epsilon(),
            ..bert::Config::default()
        };
        Ok(Self { model: Model::Bert(BertModel::load(weights(bert.tensors.clone()), &config)?.into()), bert })
    }

    pub fn forward(&self, pair: &Pair) -> candle_core::Result<Vec<f32>> {
        let ids = Tensor::new(&*pair.ids, &Device::Cpu)?.unsqueeze(0)?;
        let types = Tensor::new(self.bert.type_ids(pair), &Device::Cpu)?.unsqueeze(0)?;
        let states = match &self.model {
            Model::Bert(model) => model.forward(&ids, &types, None)?,
            Model::Roberta(model) => model.forward(&ids, &ids.ones_like()?, &types, None, None, None)?,
            Model::ShiftedBert(model) => {
                let ones = ids.ones_like()?;
                model.forward(&(&ids + &ones)?, &ones, &types, None, None, None)?
            }
        };
        self.bert.classify(&states.i((0, ..1))?)
    }
}

impl Classifier for FloatBert {
    fn max_tokens(&self) -> usize {
        self.bert.max_tokens()
    }

    fn logits(&mut self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>> {
        let pairs = self.bert.pairs(encoder, context, replies)?;
        self.classify(&pairs)
    }
}

impl Encoder for FloatBert {
    fn classify(&mut self, pairs: &[Pair]) -> Result<Vec<Vec<f32>>> {
        pairs.iter().map(|pair| Ok(self.forward(pair)?)).collect()
    }
}
