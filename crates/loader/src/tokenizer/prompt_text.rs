//! Text in which users' words are marked, so that they cannot spell a special token.

use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct PromptText {
    text: String,
    /// In rising order.
    literal: Vec<Range<usize>>,
}

impl PromptText {
    /// Special tokens spelled in it are special.
    pub fn template(text: impl Into<String>) -> Self {
        Self { text: text.into(), literal: Vec::new() }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The memory that it holds.
    pub fn size_bytes(&self) -> usize {
        self.text.capacity() + self.literal.capacity() * size_of::<Range<usize>>()
    }

    pub fn push_template(&mut self, text: &str) {
        self.text.push_str(text);
    }

    pub fn push_literal(&mut self, text: &str) {
        self.literal.extend((!text.is_empty()).then_some(self.text.len()..self.text.len() + text.len()));
        self.text.push_str(text);
    }

    /// The rest of it, from a character's boundary on.
    pub fn from(&self, start: usize) -> Self {
        let kept = self.literal.iter().filter(|range| range.end > start);
        let literal = kept.map(|range| range.start.saturating_sub(start)..range.end - start).collect();
        Self { text: self.text[start..].into(), literal }
    }

    pub(crate) fn touches_literal(&self, span: &Range<usize>) -> bool {
        let next = self.literal.partition_point(|range| range.end <= span.start);
        self.literal.get(next).is_some_and(|range| range.start < span.end)
    }
}
