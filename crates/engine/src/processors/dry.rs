//! DRY: penalizes a token that would make the context's end repeat more of an earlier part.

use std::sync::Arc;

use mkml_model::{LogitBias, TokenId};

use super::{Edits, Processor};
use crate::Request;
use crate::tokens::Tokens;

/// What a request's candidates share.
pub(super) struct DryPrompt {
    multiplier: f32,
    base: f32,
    allowed_length: usize,
    window: usize,
    breakers: Vec<String>,
    breaker_tokens: Vec<TokenId>,
    /// Whether any breaker ends in each byte.
    ends_a_breaker: [bool; 256],
    tokens: Arc<Tokens>,
    /// As much of its end as the window holds.
    prompt: Vec<TokenId>,
    /// The prompt's positions, by token and then from the last.
    positions: Vec<u32>,
}

impl DryPrompt {
    pub fn new(request: &Request, tokens: Arc<Tokens>) -> Self {
        let sampling = &request.sampling;
        let window = sampling.dry_penalty_last_n.try_into().unwrap_or(usize::MAX);
        let prompt = request.prompt[request.prompt.len().saturating_sub(window)..].to_vec();
        let mut positions = Vec::from_iter((0..prompt.len() as u32).rev());
        positions.sort_by_key(|&position| prompt[position as usize]);
        let breakers = sampling.dry_sequence_breakers.clone();
        Self {
            multiplier: sampling.dry_multiplier,
            base: sampling.dry_base,
            allowed_length: sampling.dry_allowed_length as usize,
            window,
            ends_a_breaker: std::array::from_fn(|byte| {
                breakers.iter().any(|it| it.as_bytes().ends_with(&[byte as u8]))
            }),
            breakers,
            breaker_tokens: request.breaker_tokens.clone(),
            tokens,
            prompt,
            positions,
        }
    }

    /// Whether a breaker ends within `token`. It may begin in the tokens before, which come from the nearest on.
    fn breaks_in(&self, token: TokenId, before: impl Iterator<Item = TokenId> + Clone) -> bool {
        let piece = self.tokens.piece(token);
        let breaks_at = |end: usize| {
            let earlier = before.clone().flat_map(|token| self.tokens.piece(token).iter().rev());
            let backwards = piece[..=end].iter().rev().chain(earlier);
            self.breakers
                .iter()
                .any(|breaker| breaker.as_bytes().iter().rev().eq(backwards.clone().take(breaker.len())))
        };
        let mut ends = (0..piece.len()).filter(|&end| self.ends_a_breaker[usize::from(piece[end])]);
        self.breaker_tokens.contains(&token) || ends.any(breaks_at)
    }
}

pub(super) struct Dry {
    shared: Arc<DryPrompt>,
    /// For each earlier occurrence of the last token, nearest first: how far back it is, and how long a repeat ends there.
    repeats: Vec<(usize, usize)>,
}

/// The window, read from its end.
struct Context<'a> {
    prompt: &'a [TokenId],
    reply: &'a [TokenId],
    length: usize,
}

impl Context<'_> {
    fn back(&self, distance: usize) -> TokenId {
        match distance.checked_sub(self.reply.len()) {
            None => self.reply[self.reply.len() - 1 - distance],
            Some(rest) => self.prompt[self.prompt.len() - 1 - rest],
        }
    }
}

impl Dry {
    pub fn new(shared: Arc<DryPrompt>) -> Self {
        Self { shared, repeats: Vec::new() }
    }

    /// The Z algorithm, on the occurrences of the last token alone, since no repeat ends anywhere else.
    fn find_repeats(&mut self, context: &Context) {
        let DryPrompt { prompt, positions, .. } = &*self.shared;
        let last = context.back(0);
        let in_reply = (0..context.reply.len()).filter(|&distance| context.back(distance) == last);
        let later = &positions[positions.partition_point(|&position| prompt[position as usize] < last)..];
        let in_prompt =
            later.iter().map(|&position| position as usize).take_while(|&position| prompt[position] == last);
        let in_prompt = in_prompt.map(|position| context.reply.len() + prompt.len() - 1 - position);

        self.repeats.clear();
        // The repeat that reaches furthest back, and the distance just past its start.
        let mut furthest = 0;
        let mut reach = 0;
        for distance in in_reply.chain(in_prompt).skip(1).take_while(|&distance| distance < context.length) {
            let index = self.repeats.len();
            // Within that repeat, occurrences mirror those from the end on.
            let mut length =
                if distance < reach { self.repeats[index - furthest - 1].1.min(reach - distance) } else { 0 };
            while distance + length < context.length && context.back(length) == context.back(distance + length) {
                length += 1;
            }
            if distance + length > reach {
                furthest = index;
                reach = distance + length;
            }
            self.repeats.push((distance, length));
        }
    }
}

impl Processor for Dry {
    fn edit(&mut self, reply: &[TokenId], edits: &mut Edits) {
        let shared = self.shared.clone();
        let context =
            Context { prompt: &shared.prompt, reply, length: shared.window.min(shared.prompt.len() + reply.len()) };
        self.find_repeats(&context);
        let longest = self.repeats.iter().map(|&(_, length)| length).fold(0, usize::max);
        let before = |distance: usize| (distance + 1..context.length).map(|distance| context.back(distance));
        let unbroken = (0..longest).find(|&distance| shared.breaks_in(context.back(distance), before(distance)));

        // With no length allowed, even a repeat of nothing counts.
        let empty = (1..if shared.allowed_length == 0 { context.length } else { 0 }).map(|distance| (distance, 0));
        for (distance, length) in self.repeats.iter().copied().chain(empty) {
            let Some(excess) = length.min(unbroken.unwrap_or(length)).checked_sub(shared.allowed_length) else {
                continue;
            };
            let token = context.back(distance - 1);
            if !shared.breaks_in(token, std::iter::empty()) {
                let penalty = shared.multiplier * shared.base.powi(excess as i32);
                edits.biases.push(LogitBias { token, bias: -penalty.min(1e30) });
            }
        }
    }
}
