//! What `mkml eval` prints and a record keeps: figures, sample replies, and what is wrong with them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A fine-tune on other text raises the perplexity by tens of percent, and one that diverged by far more.
const FAR_ABOVE: f64 = 2.0;
/// In characters. Few tokens are longer.
const LONGEST_PERIOD: usize = 24;

/// How the checkpoint is run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// On the CPU.
    F32,
    /// On the model's device.
    S0,
}

impl FromStr for Precision {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "f32" => Ok(Self::F32),
            "s0" => Ok(Self::S0),
            _ => Err("expected f32 or s0"),
        }
    }
}

/// How well a model predicts the sequences. The optional figures need a checkpoint, or a base.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    /// Mean KL divergence of the model from the reference, in nats.
    pub kld: Option<f64>,
    pub perplexity: f64,
    pub reference_perplexity: Option<f64>,
    /// The share of positions at which both find the same token likeliest.
    pub same_top: Option<f64>,
    pub scored_tokens: usize,
    pub reference_precision: Option<Precision>,
    /// That of the model that an adapter was trained on.
    pub base_perplexity: Option<f64>,
}

impl Figures {
    pub fn alone(perplexity: f64, scored_tokens: usize) -> Self {
        Self { perplexity, scored_tokens, ..Self::default() }
    }

    /// In one line.
    pub fn verdict(&self) -> String {
        let divergence = self.kld.map(|kld| format!("KL divergence {} from {}, ", brief(kld, 5), self.reference()));
        format!("{}perplexity {}", divergence.unwrap_or_default(), self.perplexities())
    }

    fn reference(&self) -> &str {
        if self.reference_precision == Some(Precision::S0) { "the checkpoint in s0" } else { "the checkpoint in f32" }
    }

    fn others(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let others = [("reference", self.reference_perplexity), ("base", self.base_perplexity)];
        others.into_iter().filter_map(|(name, perplexity)| Some((name, perplexity?)))
    }

    fn perplexities(&self) -> String {
        let others = self.others().map(|(name, perplexity)| format!(" ({name} {})", brief(perplexity, 3)));
        brief(self.perplexity, 3) + &others.collect::<String>()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// The conversation's last.
    pub message: String,
    pub reply: String,
}

impl Sample {
    pub fn new(message: String, reply: String) -> Self {
        Self { message, reply }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quality {
    #[serde(flatten)]
    pub figures: Figures,
    pub samples: Vec<Sample>,
    /// The signs of a degenerate model.
    pub warnings: Vec<String>,
}

impl Quality {
    pub fn new(figures: Figures, samples: Vec<Sample>) -> Self {
        let mut warnings = Vec::new();
        let count_of = |has_fault: fn(&str) -> bool| samples.iter().filter(|sample| has_fault(&sample.reply)).count();
        for (fault, count) in [("blank", count_of(is_blank)), ("one token repeated", count_of(is_repetition))] {
            if count > 0 {
                warnings.push(format!("{count} of {} sample replies are degenerate: {fault}", samples.len()));
            }
        }
        for (name, other) in figures.others().filter(|&(_, other)| figures.perplexity > FAR_ABOVE * other) {
            let [own, other] = [figures.perplexity, other].map(|perplexity| brief(perplexity, 1));
            warnings.push(format!("its perplexity, {own}, is far above the {name}'s, {other}"));
        }
        Self { figures, samples, warnings }
    }

    /// The first of the reference's and the base's perplexities that the model's is over `ratio` times, in words.
    pub fn perplexity_excess(&self, ratio: f64) -> Option<String> {
        let own = self.figures.perplexity;
        let (name, other) = self.figures.others().find(|&(_, other)| own.is_nan() || own > ratio * other)?;
        Some(format!("its perplexity, {}, is over {ratio} times the {name}'s, {}", brief(own, 1), brief(other, 1)))
    }

    pub fn is_every_sample_degenerate(&self) -> bool {
        let is_degenerate = |sample: &Sample| is_blank(&sample.reply) || is_repetition(&sample.reply);
        !self.samples.is_empty() && self.samples.iter().all(is_degenerate)
    }
}

fn is_blank(reply: &str) -> bool {
    reply.trim().is_empty()
}

/// Whether most of it is one short piece, three times or more.
fn is_repetition(reply: &str) -> bool {
    let text: Vec<_> = reply.trim().chars().collect();
    let has_period = |period: usize| {
        let repeats = text.iter().zip(&text[period..]).filter(|(earlier, later)| earlier == later).count();
        5 * repeats >= 4 * (text.len() - period)
    };
    // An ellipsis is a reply.
    text.len() >= 8 && (1..=LONGEST_PERIOD.min((text.len() + 1) / 3)).any(has_period)
}

fn brief(figure: f64, digits: usize) -> String {
    if figure < 1e9 { format!("{figure:.digits$}") } else { format!("{figure:.1e}") }
}

/// Escaped, since a model's text must not drive the terminal.
impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} → {:?}", self.message, self.reply)
    }
}

impl fmt::Display for Quality {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let figures = &self.figures;
        if let Some(kld) = figures.kld {
            writeln!(f, "KL divergence  {}", brief(kld, 5))?;
        }
        write!(f, "perplexity     {}", figures.perplexities())?;
        if let Some(same_top) = figures.same_top {
            write!(f, "\nsame top token {:.1}% of {} positions", 100.0 * same_top, figures.scored_tokens)?;
            write!(f, "\nreference      {}", figures.reference())?;
        }
        self.samples.iter().try_for_each(|sample| write!(f, "\nsample         {sample}"))?;
        self.warnings.iter().try_for_each(|warning| write!(f, "\nwarning        {warning}"))
    }
}
