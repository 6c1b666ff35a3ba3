//! The encoder in f32, on candle-transformers.

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::{Activation, VarBuilder};
use candle_transformers::models::bert::{BertModel, HiddenAct};
use candle_transformers::models::xlm_roberta::XLMRobertaModel;
use candle_transformers::models::{bert, xlm_roberta};
use mkml_loader::{Pair, TextEncoder};

use super::Bert;
use crate::classifier::Classifier;
use crate::{Context, Error, Result};

pub(crate) struct FloatBert {
    pub bert: Bert,
    encoder: Encoder,
}

enum Encoder {
    /// DistilBERT too, which is a BERT without token types. candle's own DistilBERT has the tanh form of GELU, where
    /// the checkpoints were trained with the exact one.
    Bert(Box<BertModel>),
    Roberta(Box<XLMRobertaModel>),
}

impl FloatBert {
    pub fn new(bert: Bert) -> Result<Self> {
        let config = &bert.config;
        let weights = VarBuilder::from_tensors(bert.tensors.clone(), DType::F32, &Device::Cpu);
        if config.is_roberta() {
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
                vocab_size: config.vocab_size,
                max_position_embeddings: config.max_position_embeddings,
                type_vocab_size: bert.types(),
                pad_token_id: config.first_position() as u32 - 1,
            };
            return Ok(Self { encoder: Encoder::Roberta(XLMRobertaModel::new(&config, weights)?.into()), bert });
        }
        let hidden_act = match config.hidden_act {
            Activation::Gelu => HiddenAct::Gelu,
            Activation::NewGelu | Activation::GeluPytorchTanh => HiddenAct::GeluApproximate,
            Activation::Relu => HiddenAct::Relu,
            other => return Err(Error::Unsupported(format!("hidden_act {other:?} is not supported"))),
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
        Ok(Self { encoder: Encoder::Bert(BertModel::load(weights, &config)?.into()), bert })
    }

    pub fn forward(&self, pair: &Pair) -> candle_core::Result<Vec<f32>> {
        let ids = Tensor::new(&*pair.ids, &Device::Cpu)?.unsqueeze(0)?;
        let types = Tensor::new(self.bert.type_ids(pair), &Device::Cpu)?.unsqueeze(0)?;
        let states = match &self.encoder {
            Encoder::Bert(model) => model.forward(&ids, &types, None)?,
            Encoder::Roberta(model) => model.forward(&ids, &ids.ones_like()?, &types, None, None, None)?,
        };
        self.bert.classify(&states.i((0, ..1))?)
    }
}

impl Classifier for FloatBert {
    fn max_tokens(&self) -> usize {
        self.bert.max_tokens()
    }

    fn logits(&mut self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>> {
        self.bert.pairs(encoder, context, replies)?.iter().map(|pair| Ok(self.forward(pair)?)).collect()
    }
}
