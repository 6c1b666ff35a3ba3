//! The token counts that answers and the log give.

use std::ops::AddAssign;

use mkml_engine::Completion;
use serde::Serialize;
use utoipa::ToSchema;

/// As at OpenAI, the candidates that lost count too.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub(crate) struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    total_tokens: usize,
    #[schema(inline)]
    pub prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub(crate) struct PromptDetails {
    pub cached_tokens: usize,
}

impl Usage {
    pub fn of<'a>(completions: impl IntoIterator<Item = &'a Completion>) -> Self {
        let mut usage = Self::default();
        completions.into_iter().for_each(|completion| usage.add(completion));
        usage
    }

    pub fn add(&mut self, completion: &Completion) {
        let completion_tokens = completion.generated_tokens();
        *self += Self {
            prompt_tokens: completion.prompt_tokens,
            completion_tokens,
            total_tokens: completion.prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens: completion.cached_tokens },
        };
    }

    /// Of a stream that is under way.
    pub fn so_far(prompt_tokens: usize, completion_tokens: usize) -> Self {
        Self { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens, ..Self::default() }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt_tokens += other.prompt_tokens;
        self.completion_tokens += other.completion_tokens;
        self.total_tokens += other.total_tokens;
        self.prompt_tokens_details.cached_tokens += other.prompt_tokens_details.cached_tokens;
    }
}
