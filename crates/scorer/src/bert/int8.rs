//! The same encoders on the CPU's int8 kernels, with the candidates in one batch. The embeddings and the head stay in f32.

use std::ops::Range;

use candle_core::{Device, Tensor};
use candle_nn::{Activation, LayerNorm, Linear};
use mkml_cpu::{Bidirectional, CpuMatrix, Isa};
use mkml_loader::{Pair, PromptText, TextEncoder};
use mkml_model::Epilogue;
use mkml_model::encode::FloatRows;
use mkml_quantizer::HostQuantizer;

use super::{BERT_LAYER, Bert, Config, Encoder};
use crate::classifier::Classifier;
use crate::{Context, Result};

/// A batch takes no more, unless one sequence is longer.
const BATCH_ROWS: usize = 4096;
const CALIBRATION_PAIRS: usize = 6;
const CALIBRATION_TOKENS: usize = 192;

/// A layer's matrices, in the order of use.
#[derive(Clone, Copy)]
enum Product {
    Qkv,
    AttentionOut,
    Up,
    Down,
}

struct Norm {
    weights: Vec<f32>,
    biases: Vec<f32>,
}

impl Norm {
    fn of(norm: &LayerNorm) -> Result<Self> {
        Ok(Self { weights: norm.weight().to_vec1()?, biases: norm.bias().expect("it was read with one").to_vec1()? })
    }
}

/// Several linear layers that take the same input, as one.
struct Stacked {
    rows: Vec<Vec<f32>>,
    biases: Vec<f32>,
}

impl Stacked {
    fn of(linears: &[Linear]) -> Result<Self> {
        let mut stacked = Self { rows: Vec::new(), biases: Vec::new() };
        for linear in linears {
            stacked.rows.extend(linear.weight().to_vec2()?);
            stacked.biases.extend(linear.bias().expect("it was read with one").to_vec1::<f32>()?);
        }
        Ok(stacked)
    }
}

impl FloatRows for Stacked {
    fn rows(&self) -> usize {
        self.rows.len()
    }

    fn columns(&self) -> usize {
        self.rows[0].len()
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.rows[row]);
    }
}

struct Int8Layer {
    /// By [`Product`].
    matrices: Vec<CpuMatrix>,
    norms: [Norm; 2],
}

/// The activations of some sequences, a row for each token.
#[derive(Default)]
struct Batch {
    sequences: Vec<Range<usize>>,
    state: Vec<f32>,
    qkv: Vec<f32>,
    attended: Vec<f32>,
    expanded: Vec<f32>,
}

fn embed(bert: &Bert, pair: &Pair) -> candle_core::Result<Tensor> {
    let tensor = |name: &str| &bert.tensors[&format!("embeddings.{name}")];
    let look_up = |name: &str, ids: &[u32]| tensor(name).index_select(&Tensor::new(ids, &Device::Cpu)?, 0);
    let positions = tensor("position_embeddings.weight").narrow(0, bert.config.first_position(), pair.ids.len())?;
    let state = (look_up("word_embeddings.weight", &pair.ids)? + positions)?;
    let state = (state + look_up("token_type_embeddings.weight", &bert.type_ids(pair))?)?;
    let [weight, bias] = ["LayerNorm.weight", "LayerNorm.bias"].map(|name| tensor(name).clone());
    state.apply(&LayerNorm::new(weight, bias, bert.config.norm_epsilon()))
}

impl Batch {
    fn embed(&mut self, bert: &Bert, pairs: &[Pair]) -> Result<()> {
        self.sequences.clear();
        self.state.clear();
        for pair in pairs {
            let first = self.state.len() / bert.config.hidden_size;
            self.sequences.push(first..first + pair.ids.len());
            self.state.extend(embed(bert, pair)?.flatten_all()?.to_vec1::<f32>()?);
        }
        Ok(())
    }

    /// The last layer leaves only each sequence's first token, since the head reads no other.
    fn run_layer(
        &mut self,
        kernels: &mut Bidirectional,
        config: &Config,
        [attention_norm, mlp_norm]: &[Norm; 2],
        is_last: bool,
        mut multiply: impl FnMut(&mut Bidirectional, Product, &[f32], Epilogue, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let Self { sequences, state, qkv, attended, expanded } = self;
        let hidden = config.hidden_size;
        let epsilon = config.norm_epsilon() as f32;
        qkv.resize(3 * state.len(), 0.0);
        attended.resize(state.len(), 0.0);
        multiply(kernels, Product::Qkv, state, Epilogue::Store, qkv)?;
        kernels.attend(qkv, sequences, config.num_attention_heads, if is_last { 1 } else { usize::MAX }, attended);
        if is_last {
            for rows in [&mut *state, &mut *attended] {
                *rows = sequences.iter().flat_map(|own| &rows[own.start * hidden..][..hidden]).copied().collect();
            }
        }
        multiply(kernels, Product::AttentionOut, attended, Epilogue::Add, state)?;
        kernels.layer_norm(state, &attention_norm.weights, &attention_norm.biases, epsilon);

        let values = state.len() / hidden * config.intermediate_size;
        expanded.resize(values.max(expanded.len()), 0.0);
        let expanded = &mut expanded[..values];
        multiply(kernels, Product::Up, state, Epilogue::Store, expanded)?;
        kernels.gelu(expanded, config.intermediate_size);
        multiply(kernels, Product::Down, expanded, Epilogue::Add, state)?;
        kernels.layer_norm(state, &mlp_norm.weights, &mlp_norm.biases, epsilon);
        Ok(())
    }
}

pub(crate) struct Int8Bert {
    /// Without its layers.
    bert: Bert,
    layers: Vec<Int8Layer>,
    kernels: Bidirectional,
    batch: Batch,
}

impl Int8Bert {
    pub fn suits(Bert { config, .. }: &Bert) -> bool {
        let has_widths = Bidirectional::suits(config.hidden_size, config.intermediate_size, config.num_attention_heads);
        has_widths && config.hidden_act == Activation::Gelu && config.num_hidden_layers > 0
    }

    /// Quantizes each matrix from the calibration tokens that reach it.
    pub fn new(mut bert: Bert, encoder: &TextEncoder, isa: Isa, threads: usize) -> Result<Self> {
        let widest = bert.config.intermediate_size.max(bert.config.hidden_size);
        let mut kernels = Bidirectional::new(isa, threads, BATCH_ROWS.max(bert.max_tokens()), widest)?;
        let mut batch = Batch::default();
        batch.embed(&bert, &calibration_pairs(&bert, encoder)?)?;
        let mut layers = Vec::new();
        for layer in 0..bert.config.num_hidden_layers {
            // Each layer's floats go once the layer is quantized.
            let take = |name| {
                ["weight", "bias"].map(|part| {
                    bert.tensors.remove(&format!("encoder.layer.{layer}.{name}.{part}")).expect("it was read")
                })
            };
            let [query, key, value, attention_out, attention_norm, up, down, mlp_norm] = BERT_LAYER.map(take);
            let linear = |[weight, bias]: [Tensor; 2]| Linear::new(weight, Some(bias));
            let projections = [query, key, value].map(linear);
            let [attention_out, up, down] = [attention_out, up, down].map(linear);
            let [attention_norm, mlp_norm] = [attention_norm, mlp_norm]
                .map(|[weight, bias]| LayerNorm::new(weight, bias, bert.config.norm_epsilon()));
            let linears: [&[Linear]; 4] = [&projections, &[attention_out], &[up], &[down]];
            let norms = [Norm::of(&attention_norm)?, Norm::of(&mlp_norm)?];
            let mut matrices = Vec::new();
            batch.run_layer(&mut kernels, &bert.config, &norms, false, |kernels, product, input, epilogue, out| {
                let floats = Stacked::of(linears[product as usize])?;
                let mut matrix = HostQuantizer::encode_bytes(&floats, input);
                matrix.biases = floats.biases.into();
                matrices.push(kernels.load(&matrix)?);
                kernels.linear(input, &matrices[product as usize], epilogue, out);
                Ok(())
            })?;
            layers.push(Int8Layer { matrices, norms });
        }
        Ok(Self { bert, layers, kernels, batch })
    }

    fn forward(&mut self, pairs: &[Pair]) -> Result<Vec<Vec<f32>>> {
        let Self { bert, layers, kernels, batch } = self;
        batch.embed(bert, pairs)?;
        for (index, layer) in layers.iter().enumerate() {
            let is_last = index + 1 == layers.len();
            batch.run_layer(
                kernels,
                &bert.config,
                &layer.norms,
                is_last,
                |kernels, product, input, epilogue, out| {
                    kernels.linear(input, &layer.matrices[product as usize], epilogue, out);
                    Ok(())
                },
            )?;
        }
        // One at a time, so that a score does not depend on the batch.
        let classify =
            |token: &[f32]| Ok(bert.classify(&Tensor::from_slice(token, (1, token.len()), &Device::Cpu)?)?);
        batch.state.chunks(bert.config.hidden_size).map(classify).collect()
    }
}

/// They are spread over the text, and the last quarter of each stands for a reply.
fn calibration_pairs(bert: &Bert, encoder: &TextEncoder) -> Result<Vec<Pair>> {
    let mut ids = encoder.encode(&PromptText::template(mkml_quantizer::TEXT), false)?;
    ids.retain(|&id| (id as usize) < bert.config.vocab_size);
    let pair = |section: &[u32]| {
        let window = &section[..section.len().min(CALIBRATION_TOKENS).min(bert.max_tokens() / 2)];
        let (context, reply) = window.split_at(window.len() * 3 / 4);
        Ok(encoder.arrange(context, Some(reply))?)
    };
    ids.chunks(ids.len().div_ceil(CALIBRATION_PAIRS).max(1)).map(pair).collect()
}

impl Classifier for Int8Bert {
    fn max_tokens(&self) -> usize {
        self.bert.max_tokens()
    }

    fn logits(&mut self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>> {
        let pairs = self.bert.pairs(encoder, context, replies)?;
        self.classify(&pairs)
    }
}

impl Encoder for Int8Bert {
    fn classify(&mut self, pairs: &[Pair]) -> Result<Vec<Vec<f32>>> {
        let mut logits = Vec::new();
        let longest = pairs.iter().map(|pair| pair.ids.len()).fold(1, usize::max);
        for pairs in pairs.chunks((BATCH_ROWS / longest).max(1)) {
            logits.extend(self.forward(pairs)?);
        }
        Ok(logits)
    }
}
