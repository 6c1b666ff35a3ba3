//! The stage between sampling and the answer: trim, judge, score and sort.

use std::time::{Duration, Instant};

use indexmap::IndexSet;
use mkml_engine::{Finish, Reply};
use mkml_loader::Tokenizer;
use mkml_scorer::{Context, Scorer};

use crate::safety::SafetyModel;
use crate::sentences::whole_sentences;

/// What a request says of replies that were cut short.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum CutReplies {
    /// They count as any other.
    #[default]
    Stand,
    /// Each goes back to its last whole sentence. One that has none stays as it is, and loses to the others.
    AreTrimmed,
    /// They do not fit their grammar.
    Lose,
}

/// From the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Whole,
    Incomplete,
    /// Before a blank reply, so that an answer with no text says why.
    Flagged,
    Blank,
}

pub struct Ranked {
    /// The reward model's, or else the mean log-probability of the reply's tokens.
    pub score: f32,
    pub reply: Reply,
}

pub struct Ranking {
    /// Best first.
    pub candidates: Vec<Ranked>,
    pub time: Duration,
}

/// A request's ranked candidates, and what they cost.
pub struct Answer {
    /// Best first.
    pub candidates: Vec<Ranked>,
    pub prompt_tokens: usize,
    /// Those of the prompt's tokens that came from the cache.
    pub cached_tokens: usize,
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub decode_time: Duration,
    pub ranking_time: Duration,
}

pub(crate) struct Selection<'a> {
    pub cut_replies: CutReplies,
    pub tokenizer: &'a Tokenizer,
    /// Without a reward model and its context, a reply's score is its mean log-probability.
    pub reward: Option<(&'a Scorer, Context)>,
    pub safety: Option<&'a SafetyModel>,
}

impl Selection<'_> {
    pub async fn rank(self, replies: Vec<Reply>) -> Result<Ranking, mkml_scorer::Error> {
        let start = Instant::now();
        let mut judged = self.judge(replies).await?;
        judged.sort_by(|(a, first), (b, second)| a.cmp(b).then(second.score.total_cmp(&first.score)));
        Ok(Ranking { candidates: judged.into_iter().map(|(_, ranked)| ranked).collect(), time: start.elapsed() })
    }

    /// Keeps their order.
    pub async fn finish(self, replies: Vec<Reply>) -> Result<Vec<Reply>, mkml_scorer::Error> {
        Ok(self.judge(replies).await?.into_iter().map(|(_, ranked)| ranked.reply).collect())
    }

    async fn judge(self, mut replies: Vec<Reply>) -> Result<Vec<(Standing, Ranked)>, mkml_scorer::Error> {
        let standings = Vec::from_iter(replies.iter_mut().map(|reply| trim(reply, self.cut_replies, self.tokenizer)));
        // Equal candidates are read once.
        let mut distinct = IndexSet::new();
        let places = Vec::from_iter(replies.iter().map(|reply| distinct.insert_full(reply.text.trim()).0));
        let texts = || distinct.iter().map(|&text| text.into()).collect();
        let scoring = async {
            let Some((scorer, context)) = self.reward else { return Ok(None) };
            scorer.score(context, texts()).await.map(Some)
        };
        let flagging = async {
            let Some(safety) = self.safety else { return Ok(vec![false; distinct.len()]) };
            safety.flags(texts()).await
        };
        let (rewards, flags) = tokio::try_join!(scoring, flagging)?;

        let judged = replies.into_iter().zip(standings).zip(places).map(|((mut reply, standing), place)| {
            let score = rewards.as_ref().map_or_else(|| reply.mean_logprob(), |rewards| rewards[place]);
            // A blank reply has nothing to withhold.
            let is_flagged = flags[place] && standing != Standing::Blank;
            if is_flagged {
                withhold(&mut reply);
            }
            (if is_flagged { Standing::Flagged } else { standing }, Ranked { score, reply })
        });
        Ok(judged.collect())
    }
}

fn trim(reply: &mut Reply, cut_replies: CutReplies, tokenizer: &Tokenizer) -> Standing {
    match cut_replies {
        _ if reply.text.trim().is_empty() => Standing::Blank,
        _ if reply.finish != Finish::Length => Standing::Whole,
        CutReplies::Stand => Standing::Whole,
        CutReplies::Lose => Standing::Incomplete,
        CutReplies::AreTrimmed => whole_sentences(&reply.text).map_or(Standing::Incomplete, |whole| {
            let kept = reply.text.bytes().zip(whole.bytes()).take_while(|(cut, whole)| cut == whole).count();
            drop_tokens(reply, reply.text.len() - kept, tokenizer);
            reply.text = whole;
            Standing::Whole
        }),
    }
}

/// Takes off the tokens that spell its last `bytes`, which no judge is going to read.
fn drop_tokens(reply: &mut Reply, mut bytes: usize, tokenizer: &Tokenizer) {
    let has_more = |&&token: &&u32| {
        let left = bytes.saturating_sub(tokenizer.piece(token).map_or(0, <[u8]>::len));
        std::mem::replace(&mut bytes, left) > 0
    };
    let dropped = reply.scores.tokens.iter().rev().take_while(has_more).count();
    reply.scores.truncate(reply.scores.tokens.len() - dropped);
}

/// Its tokens would spell it too.
fn withhold(reply: &mut Reply) {
    reply.text.clear();
    reply.scores.truncate(0);
    reply.finish = Finish::Flagged;
}
