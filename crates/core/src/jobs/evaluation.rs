//! Measures a quantized model, or a fine-tune on it, against its checkpoint.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mkml_chat::{Assembly, Conversation, Submission, TokenCounts};
use mkml_eval::{Figures, Precision, Predictor, Prefill, Reference, S0Reference, Sequence, compare, perplexity};
use mkml_flywheel::Shape;
use mkml_loader::{Checkpoint, Source, SourceOptions};
use mkml_model::{Capacity, ModelRunner};

use crate::adapter::{OpenedAdapter, open_fine_tune};
use crate::backend::{Quantizes, with_device};
use crate::limits::AdapterRoom;
use crate::{LimitOptions, QuantizedModel, open_source, progress, stored_adapter};

/// The s0 reference takes all its tokens in one step.
const MOST_S0_TOKENS: usize = 32_768;

#[non_exhaustive]
pub enum Corpus<'a> {
    Text(&'a str),
    /// Through the submission's formatter.
    Conversations(&'a [Conversation], &'a Submission),
}

#[non_exhaustive]
pub struct Evaluation<'a> {
    pub weights: &'a QuantizedModel,
    pub corpus: Corpus<'a>,
    /// How much of the corpus is taken, in windows of 512 tokens.
    pub windows: usize,
    /// A fine-tune to run on the weights, as [`Model::fine_tune`](crate::Model::fine_tune) takes it.
    pub adapter: Option<&'a str>,
    /// The checkpoint. Without one there is only the perplexity.
    pub reference: Option<(&'a str, SourceOptions)>,
    pub precision: Precision,
}

impl<'a> Evaluation<'a> {
    pub fn new(weights: &'a QuantizedModel, corpus: Corpus<'a>) -> Self {
        Self { weights, corpus, windows: 8, adapter: None, reference: None, precision: Precision::F32 }
    }

    pub fn run(&self) -> Result<Figures> {
        let sequences = self.sequences()?;
        let source = self.open_reference()?;
        let reference = source.as_ref().map(Checkpoint::open).transpose()?;
        if let Some(reference) = &reference {
            let [own, theirs] = [self.shape().vocabulary, reference.shape().vocabulary];
            ensure!(own == theirs, "the model has {own} tokens and the reference {theirs}, so they cannot be compared");
        }
        let capacity = self.capacity()?;
        let mut runner = self.load(capacity)?;

        let mut model = Prefill::new(&mut *runner, capacity, self.adapter.map(|_| 0));
        let mut figures = match &reference {
            Some(reference) => {
                compare(&sequences, &mut model, &mut *self.run_checkpoint(reference, &sequences)?, self.precision)?
            }
            None => {
                let (perplexity, scored_tokens) = perplexity(&sequences, &mut model)?;
                Figures::alone(perplexity, scored_tokens)
            }
        };
        if self.adapter.is_some() {
            figures.base_perplexity = Some(perplexity(&sequences, &mut Prefill::new(&mut *runner, capacity, None))?.0);
        } else if let Some(base) = source.as_ref().and_then(Source::base) {
            let base = Checkpoint::open(base)?;
            // The adapter may have added tokens.
            if has_tokens(base.shape(), &sequences) {
                figures.base_perplexity =
                    Some(perplexity(&sequences, &mut *self.run_checkpoint(&base, &sequences)?)?.0);
            }
        }
        Ok(figures)
    }

    fn shape(&self) -> &Shape {
        self.weights.matrices.shape()
    }

    fn sequences(&self) -> Result<Vec<Sequence>> {
        let (tokenizer, _) = self.weights.matrices.tokenizer_and_config()?;
        let sequences = match self.corpus {
            Corpus::Text(text) => Sequence::windows(&tokenizer, text, self.windows)?,
            Corpus::Conversations(conversations, Submission { formatter, generation_params, .. }) => {
                let counts = TokenCounts::default();
                let prompts = (1..).zip(conversations).map(|(number, conversation)| {
                    let assembly = Assembly {
                        conversation,
                        notes: &conversation.notes,
                        formatter,
                        encoder: &tokenizer,
                        counts: &counts,
                        budget: generation_params.max_input_tokens.min(self.shape().max_positions),
                        budget_field: "generation_params.max_input_tokens",
                    };
                    assembly.prompt().map(|prompt| prompt.ids).with_context(|| format!("conversation {number}"))
                });
                Sequence::prompts(prompts, self.windows)?
            }
        };
        ensure!(!sequences.is_empty(), "the formatter leaves nothing of the conversations to score");
        ensure!(has_tokens(self.shape(), &sequences), "the text has a token that the model lacks");
        Ok(sequences)
    }

    fn open_reference(&self) -> Result<Option<Source>> {
        let Some((name, mut options)) = self.reference.clone() else { return Ok(None) };
        if self.adapter.is_none() {
            return open_source(name, &options).map(Some);
        }
        if stored_adapter(name)?.is_some() {
            tracing::warn!("{name} is an adapter folder, and no checkpoint to measure a divergence from");
            return Ok(None);
        }
        // A merged checkpoint has its base in it.
        let base = options.base.take();
        if open_fine_tune(name, &options)?.named_base().is_some() {
            options.base = base;
        }
        let source = open_source(name, &options)?;
        let origin = &self.weights.flywheel()?.manifest().source;
        let has_moved = |base: &Source| base.name() == origin.name && base.commit() != origin.commit.as_deref();
        ensure!(!source.base().is_some_and(has_moved), "{} has changed since the base was quantized", origin.name);
        Ok(Some(source))
    }

    /// A server's, so that a GPU finds the kernels and tilings that it has.
    fn capacity(&self) -> Result<Capacity> {
        let usual = LimitOptions::default().before_loading(self.shape(), &self.weights.backend)?.capacity();
        Ok(Capacity { context: usual.context.max(mkml_eval::CAPACITY.context), ..usual })
    }

    /// With the adapter in the first slot.
    fn load(&self, capacity: Capacity) -> Result<Box<dyn ModelRunner>> {
        let flywheel = self.weights.flywheel()?;
        let Some(source) = self.adapter else { return self.weights.load(capacity) };
        let lora = OpenedAdapter::open(source, &flywheel.into())?.lora;
        let room = AdapterRoom { slots: 1, max_rank: lora.max_rank().max(1) };
        let mut runner = self.weights.load_with(capacity, Some(room))?;
        let slots = runner.adapter_slots().context("the device has no room for a fine-tune")?;
        slots.begin_load(0, &self.weights.matrices.lay_out(&lora)?.into())?;
        while !slots.is_loaded(0)? {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(runner)
    }

    fn run_checkpoint(&self, checkpoint: &Checkpoint, sequences: &[Sequence]) -> Result<Box<dyn Predictor>> {
        let bar = progress("running the reference", checkpoint.shape().layers);
        let finished_layer = || bar.inc(1);
        if self.precision == Precision::F32 {
            let tokens = Vec::from_iter(sequences.iter().map(Sequence::tokens));
            let reference = Reference::run(checkpoint, &tokens, finished_layer).map_err(mkml_eval::Error::from)?;
            return Ok(Box::new(reference));
        }
        let capacity = Sequence::capacity_for_all(sequences);
        ensure!(
            capacity.rows <= MOST_S0_TOKENS,
            "an s0 reference takes up to {MOST_S0_TOKENS} tokens. Lower --windows"
        );
        with_device!(self.weights.backend, &checkpoint.architecture().with_one_layer(), capacity, |device| {
            let encoder = device.encoder()?;
            Ok(Box::new(S0Reference::run(device, encoder, checkpoint, sequences, finished_layer)?))
        })
    }
}

fn has_tokens(shape: &Shape, sequences: &[Sequence]) -> bool {
    sequences.iter().flat_map(Sequence::tokens).all(|&token| (token as usize) < shape.vocabulary)
}
