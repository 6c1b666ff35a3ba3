//! The plain data of one forward pass. It is flat and `repr(C)`, so a GPU can take it as it is.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::span::{Span, TokenId};
use crate::{LogitBias, SampleParams};

/// Tokens in a KV block.
pub const BLOCK_TOKENS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct BlockId(pub u32);

/// One token going through the model.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    pub token: TokenId,
    pub position: u32,
    /// Where its key and value go: block × [`BLOCK_TOKENS`] + offset.
    pub slot: u32,
    /// A candidate's own blocks. They start at the prompt's end, so a prompt's last block is never copied.
    pub tail: Span,
}

impl Row {
    /// On a device that runs ahead, a token with this bit stands for the result of one of the previous step's draws. Its
    /// other bits are that draw's index.
    pub const DRAWN: TokenId = 1 << 31;
}

/// Consecutive rows that share a prompt: a chunk of that prompt, or the next tokens of its candidates.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    pub rows: Span,
    pub prompt: Span,
    pub prompt_tokens: u32,
}

impl Group {
    /// The keys that a row sees: indices into the prompt, and into its tail.
    #[inline]
    pub fn visible(&self, row: &Row, window: Option<usize>) -> [Range<usize>; 2] {
        let (end, split) = (row.position as usize + 1, self.prompt_tokens as usize);
        let start = window.map_or(0, |window| end.saturating_sub(window));
        [start.min(split)..end.min(split), start.saturating_sub(split)..end.saturating_sub(split)]
    }
}

/// Consecutive rows of a step that use the adapter in one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct AdapterRun {
    pub rows: Span,
    pub slot: u32,
}

impl AdapterRun {
    /// What is left of it once only the step's outputs are kept. It may be empty.
    pub fn among_outputs(self, step: &Step) -> Self {
        let kept_before = |end: u32| step.outputs.partition_point(|&row| row < end) as u32;
        Self { rows: Span { start: kept_before(self.rows.start), end: kept_before(self.rows.end) }, ..self }
    }

    /// Cuts it into runs of at most `rows`.
    pub fn pieces(self, rows: usize) -> impl Iterator<Item = Self> {
        let piece = move |start| Self { rows: Span { start, end: self.rows.end.min(start + rows as u32) }, ..self };
        (self.rows.start..self.rows.end).step_by(rows).map(piece)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Step {
    pub rows: Vec<Row>,
    pub groups: Vec<Group>,
    /// Every block table, end to end.
    pub blocks: Vec<BlockId>,
    /// The rows whose logits are needed, in rising order.
    pub outputs: Vec<u32>,
    pub draws: Vec<SampleParams>,
    pub biases: Vec<LogitBias>,
    /// The prompts and replies that penalties count.
    pub penalized: Vec<TokenId>,
    /// Sets of tokens, with a bit for each.
    pub masks: Vec<u32>,
    /// In rising order of rows. Other rows are the base's.
    pub adapters: Vec<AdapterRun>,
}

impl Step {
    /// Keeps the allocations.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.groups.clear();
        self.blocks.clear();
        self.outputs.clear();
        self.draws.clear();
        self.biases.clear();
        self.penalized.clear();
        self.masks.clear();
        self.adapters.clear();
    }

    /// Adds `prompt[chunk]`, whose keys and values go to `table`. Returns the rows.
    pub fn push_prefill(&mut self, prompt: &[TokenId], chunk: Range<usize>, table: &[BlockId]) -> Range<usize> {
        let row =
            |at: usize| Row { token: prompt[at], position: at as u32, slot: slot(table, at), tail: Span::default() };
        let rows = Span::append(&mut self.rows, chunk.map(row));
        self.push_group(rows, prompt.len(), table)
    }

    /// Adds a row for each reply so far, whose last token is the input, with its tail's blocks. The rows of one candidate
    /// follow each other.
    pub fn push_decode<'a>(
        &mut self,
        prompt_tokens: usize,
        table: &[BlockId],
        candidates: impl IntoIterator<Item = (&'a [TokenId], &'a [BlockId])>,
    ) -> Range<usize> {
        let row = |(reply, tail): (&[TokenId], &[BlockId])| Row {
            token: reply[reply.len() - 1],
            position: (prompt_tokens + reply.len() - 1) as u32,
            slot: slot(tail, reply.len() - 1),
            tail: Span::append(&mut self.blocks, tail[..reply.len().div_ceil(BLOCK_TOKENS)].iter().copied()),
        };
        let rows = Span::append(&mut self.rows, candidates.into_iter().map(row));
        self.push_group(rows, prompt_tokens, table)
    }

    /// Gives rows an adapter. They must come after all the rows that have one.
    pub fn push_adapter(&mut self, rows: Range<usize>, slot: usize) {
        let run = AdapterRun { rows: Span { start: rows.start as u32, end: rows.end as u32 }, slot: slot as u32 };
        match self.adapters.last_mut() {
            _ if rows.is_empty() => {}
            Some(last) if last.slot == run.slot && last.rows.end == run.rows.start => last.rows.end = run.rows.end,
            _ => self.adapters.push(run),
        }
    }

    /// Asks for a row's logits. Returns the index by which a [`SampleParams`] names them.
    pub fn push_output(&mut self, row: usize) -> u32 {
        self.outputs.push(row as u32);
        self.outputs.len() as u32 - 1
    }

    pub fn push_biases(&mut self, biases: &[LogitBias]) -> Span {
        Span::append(&mut self.biases, biases.iter().copied())
    }

    pub fn push_penalized(&mut self, tokens: &[TokenId]) -> Span {
        Span::append(&mut self.penalized, tokens.iter().copied())
    }

    pub fn push_mask(&mut self, words: &[u32]) -> Span {
        Span::append(&mut self.masks, words.iter().copied())
    }

    pub fn mask_has(&self, mask: Span, token: TokenId) -> bool {
        self.masks[mask.range()].get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 != 0)
    }

    /// The tokens of the prompt, and of the reply, that a draw penalizes.
    pub fn penalized_by(&self, draw: &SampleParams) -> [&[TokenId]; 2] {
        [draw.penalties.prompt, draw.penalties.reply].map(|span| &self.penalized[span.range()])
    }

    /// For a model that has only the ids below `end`: others are read as its first, and have no bias.
    pub fn confine_to(&mut self, end: TokenId) {
        let tokens = self.rows.iter_mut().map(|row| &mut row.token).chain(&mut self.penalized);
        tokens.filter(|token| **token >= end).for_each(|token| *token = 0);
        for Span { start, end: last } in self.draws.iter_mut().flat_map(|draw| [&mut draw.biases, &mut draw.edits]) {
            *last =
                *start + self.biases[*start as usize..*last as usize].partition_point(|bias| bias.token < end) as u32;
        }
    }

    /// Whether there is such a row, and it follows another of its own candidate, whose key it then needs.
    pub fn continues_a_candidate(&self, row: usize) -> bool {
        let first_block = |row: usize| self.blocks[self.rows.get(row)?.tail.range()].first();
        row > 0 && first_block(row).is_some_and(|block| first_block(row - 1) == Some(block))
    }

    pub fn is_decode(&self, group: &Group) -> bool {
        self.rows[group.rows.start as usize].position >= group.prompt_tokens
    }

    fn push_group(&mut self, rows: Span, prompt_tokens: usize, table: &[BlockId]) -> Range<usize> {
        if rows.start < rows.end {
            let prompt = Span::append(&mut self.blocks, table.iter().copied());
            self.groups.push(Group { rows, prompt, prompt_tokens: prompt_tokens as u32 });
        }
        rows.range()
    }
}

fn slot(table: &[BlockId], index: usize) -> u32 {
    table[index / BLOCK_TOKENS].0 * BLOCK_TOKENS as u32 + (index % BLOCK_TOKENS) as u32
}
