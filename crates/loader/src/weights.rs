//! A decoder's tensors, each in its place.

use mkml_flywheel::{Architecture, Layer, MatrixId, Role, Shape};
use xxhash_rust::xxh3::Xxh3;

use crate::tensors::{EMBEDDING, HEAD};
use crate::{Result, Source, Tensor, Tensors};

/// How many rows of each matrix go into a digest.
const SAMPLED_ROWS: usize = 8;

/// The tensors that every decoder layer has.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    AttentionOut,
    MlpNorm,
    Gate,
    Up,
    Down,
}

/// The tensors that make one flywheel matrix, and the norms around it.
#[derive(Clone)]
pub struct LinearTensors {
    /// In the order of the matrix's [`Role`].
    pub weights: Vec<Tensor>,
    /// One for each of the weights, or none.
    pub biases: Vec<Tensor>,
    pub input_norm: Option<Tensor>,
    pub qk_norm: Option<QkNormTensors>,
}

#[derive(Clone)]
pub struct QkNormTensors {
    pub query: Tensor,
    pub key: Tensor,
}

impl LinearTensors {
    /// All but the weights: the biases, and then the norms.
    pub fn vectors(&self) -> impl Iterator<Item = &Tensor> {
        let qk_norms = self.qk_norm.iter().flat_map(|norm| [&norm.query, &norm.key]);
        self.biases.iter().chain(&self.input_norm).chain(qk_norms)
    }

    fn table(weights: &Tensor, input_norm: Option<&Tensor>) -> Self {
        Self { weights: vec![weights.clone()], biases: Vec::new(), input_norm: input_norm.cloned(), qk_norm: None }
    }

    fn take(tensors: &mut Tensors, shape: &Shape, index: usize, layer: &Layer, role: Role) -> Result<Self> {
        let mut take = |name: &str, dims: &[usize]| tensors.take(&format!("model.layers.{index}.{name}"), dims);
        let mut linear = Self { weights: Vec::new(), biases: Vec::new(), input_norm: None, qk_norm: None };
        if role.is_normed() {
            let norm = if role == Role::Qkv { "input_layernorm" } else { "post_attention_layernorm" };
            linear.input_norm = Some(take(&format!("{norm}.weight"), &[shape.hidden])?);
        }
        for (module, rows) in projections(shape, role) {
            linear.weights.push(take(&format!("{module}.weight"), &[rows, shape.columns(role)])?);
            if layer.has_bias(role) {
                linear.biases.push(take(&format!("{module}.bias"), &[rows])?);
            }
        }
        if role == Role::Qkv && layer.qk_norm {
            let query = take("self_attn.q_norm.weight", &[shape.head_dim])?;
            let key = take("self_attn.k_norm.weight", &[shape.head_dim])?;
            linear.qk_norm = Some(QkNormTensors { query, key });
        }
        Ok(linear)
    }
}

/// The modules that a role fuses, and their rows.
fn projections(shape: &Shape, role: Role) -> Vec<(&'static str, usize)> {
    match role {
        Role::Qkv => vec![
            ("self_attn.q_proj", shape.query_width()),
            ("self_attn.k_proj", shape.kv_width()),
            ("self_attn.v_proj", shape.kv_width()),
        ],
        Role::AttentionOut => vec![("self_attn.o_proj", shape.hidden)],
        Role::GateUp => vec![("mlp.gate_proj", shape.intermediate), ("mlp.up_proj", shape.intermediate)],
        Role::Down => vec![("mlp.down_proj", shape.hidden)],
        Role::Head => Vec::new(),
    }
}

pub struct DecoderTensors {
    pub embedding: Tensor,
    pub final_norm: Tensor,
    /// The embedding again, if the head is tied.
    pub head: Tensor,
    architecture: Architecture,
    /// For each layer, in the order of [`Role::LAYER`].
    layers: Vec<Vec<LinearTensors>>,
}

impl DecoderTensors {
    /// Without the source's tokenizer.
    pub fn of(source: &Source) -> Result<Self> {
        let declared = source.architecture()?;
        Self::new(Tensors::open(source)?, &declared, None)
    }

    /// Checks every tensor's name, type and dimensions. The tensors have the last word on vocabulary and tying.
    ///
    /// A classifier brings its own head.
    pub fn new(mut tensors: Tensors, declared: &Architecture, head: Option<Tensor>) -> Result<Self> {
        let mut shape = declared.shape().clone();
        shape.tied_head &=
            tensors.get(HEAD).is_none_or(|head| tensors.get(EMBEDDING).is_some_and(|table| table.is_same_as(head)));
        if let Some(&rows) = tensors.get(EMBEDDING).and_then(|tensor| tensor.dims().first()) {
            shape.vocabulary = rows;
        }
        shape.validate().map_err(|problem| tensors.source.error(problem))?;
        let architecture = declared.resized(|_| shape.clone());

        let table = [shape.vocabulary, shape.hidden];
        let embedding = tensors.take(&format!("model.{EMBEDDING}"), &table)?;
        let head = match head {
            Some(own) => own,
            None if shape.tied_head => embedding.clone(),
            None => tensors.take(HEAD, &table)?,
        };
        let final_norm = tensors.take("model.norm.weight", &[shape.hidden])?;
        let mut layers = Vec::new();
        for (index, layer) in architecture.layers().iter().enumerate() {
            let linears = Role::LAYER.iter().map(|&role| LinearTensors::take(&mut tensors, &shape, index, layer, role));
            layers.push(linears.collect::<Result<_>>()?);
        }
        // Older checkpoints store rope's frequencies.
        tensors.finish(|name| name == HEAD || name.ends_with("inv_freq"))?;
        Ok(Self { embedding, final_norm, head, architecture, layers })
    }

    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Tells a checkpoint from its fine-tunes, in any files and of any type. Training moves every row of a matrix, so
    /// a few rows are enough. Stored folders hold this value: it must never change.
    pub fn digest(&self) -> String {
        let layers = (0..self.layers.len()).flat_map(|layer| Role::LAYER.map(|role| MatrixId::Layer(layer, role)));
        let mut hash = Xxh3::new();
        for id in [MatrixId::Embedding].into_iter().chain(layers).chain([MatrixId::Head]) {
            let linear = self.linear(id);
            for matrix in &linear.weights {
                let rows = matrix.dims()[0];
                let mut values = vec![0.0; matrix.dims()[1]];
                for sample in 0..SAMPLED_ROWS {
                    matrix.read(sample * (rows - 1) / (SAMPLED_ROWS - 1), &mut values);
                    hash.update(bytemuck::cast_slice(&values));
                }
                matrix.release();
            }
            linear.vectors().for_each(|vector| hash.update(bytemuck::cast_slice(&vector.to_vec())));
        }
        format!("{:032x}", hash.digest128())
    }

    pub fn linear(&self, id: MatrixId) -> LinearTensors {
        match id {
            MatrixId::Embedding => LinearTensors::table(&self.embedding, None),
            MatrixId::Head | MatrixId::Layer(_, Role::Head) => LinearTensors::table(&self.head, Some(&self.final_norm)),
            MatrixId::Layer(layer, role) => self.layers[layer][role as usize].clone(),
        }
    }

    pub fn part(&self, layer: usize, part: Part) -> &Tensor {
        let of = |role: Role| &self.layers[layer][role as usize];
        let norm_before = |role| of(role).input_norm.as_ref().expect("the role is normed");
        match part {
            Part::AttentionNorm => norm_before(Role::Qkv),
            Part::Query => &of(Role::Qkv).weights[0],
            Part::Key => &of(Role::Qkv).weights[1],
            Part::Value => &of(Role::Qkv).weights[2],
            Part::AttentionOut => &of(Role::AttentionOut).weights[0],
            Part::MlpNorm => norm_before(Role::GateUp),
            Part::Gate => &of(Role::GateUp).weights[0],
            Part::Up => &of(Role::GateUp).weights[1],
            Part::Down => &of(Role::Down).weights[0],
        }
    }
}
