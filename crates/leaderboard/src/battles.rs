//! Who beat whom, and how often.

use std::collections::{BTreeMap, HashMap};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    /// With whether the reward model preferred the winner too, if it preferred either.
    Win { reward_agrees: Option<bool> },
    /// Half a win for each.
    Tie,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub wins: u64,
    pub losses: u64,
    pub ties: u64,
    pub agreement: Agreement,
}

impl Totals {
    pub fn battles(self) -> u64 {
        self.wins + self.losses + self.ties
    }
}

/// Of the battles in which both the voter and the reward model preferred a reply, those in which it was the same.
#[derive(Clone, Copy, Debug, Default)]
pub struct Agreement {
    pub agreed: u64,
    pub compared: u64,
}

impl Agreement {
    fn add(&mut self, outcome: Outcome, count: u64) {
        if let Outcome::Win { reward_agrees: Some(agrees) } = outcome {
            self.agreed += count * u64::from(agrees);
            self.compared += count;
        }
    }

    pub fn share(self) -> Option<f64> {
        (self.compared > 0).then(|| self.agreed as f64 / self.compared as f64)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Battles {
    pub(crate) names: Vec<String>,
    indices: HashMap<String, usize>,
    /// By winner and loser.
    counts: BTreeMap<([usize; 2], Outcome), u64>,
    /// Battles of a model with itself, which say nothing and are left out.
    pub mirrored: u64,
}

impl Battles {
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Models that get the same name become one.
    pub fn renamed(&self, rename: impl Fn(&str) -> String) -> Self {
        let names: Vec<_> = self.names.iter().map(|name| rename(name)).collect();
        let mut renamed = Self { mirrored: self.mirrored, ..Self::default() };
        for (&(pair, outcome), &count) in &self.counts {
            renamed.add(pair.map(|model| &*names[model]), outcome, count);
        }
        renamed
    }

    pub fn agreement(&self) -> Agreement {
        let mut agreement = Agreement::default();
        self.counts.iter().for_each(|(&(_, outcome), &count)| agreement.add(outcome, count));
        agreement
    }

    pub(crate) fn add(&mut self, [winner, loser]: [&str; 2], outcome: Outcome, count: u64) {
        if winner == loser {
            self.mirrored += count;
        } else {
            let pair = [winner, loser].map(|name| self.index(name));
            *self.counts.entry((pair, outcome)).or_default() += count;
        }
    }

    /// Takes back a battle that was added.
    pub(crate) fn remove(&mut self, [winner, loser]: [&str; 2], outcome: Outcome) {
        if winner == loser {
            self.mirrored -= 1;
            return;
        }
        let key = ([winner, loser].map(|name| self.index(name)), outcome);
        if let Some(count @ 2..) = self.counts.remove(&key) {
            self.counts.insert(key, count - 1);
        }
    }

    /// By winner and loser, with the halves that ties give.
    pub(crate) fn wins(&self) -> BTreeMap<[usize; 2], f64> {
        let mut wins = BTreeMap::new();
        for (&([winner, loser], outcome), &count) in &self.counts {
            let mut credit = |pair, share: f64| *wins.entry(pair).or_default() += share * count as f64;
            match outcome {
                Outcome::Win { .. } => credit([winner, loser], 1.0),
                Outcome::Tie => [[winner, loser], [loser, winner]].into_iter().for_each(|pair| credit(pair, 0.5)),
            }
        }
        wins
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.indices.get(name).copied()
    }

    fn index(&mut self, name: &str) -> usize {
        self.find(name).unwrap_or_else(|| {
            self.indices.insert(name.into(), self.names.len());
            self.names.push(name.into());
            self.names.len() - 1
        })
    }

    /// By model.
    pub(crate) fn totals(&self) -> Vec<Totals> {
        let mut totals = vec![Totals::default(); self.names.len()];
        for (&(pair @ [winner, loser], outcome), &count) in &self.counts {
            if outcome == Outcome::Tie {
                pair.into_iter().for_each(|model| totals[model].ties += count);
            } else {
                totals[winner].wins += count;
                totals[loser].losses += count;
                pair.into_iter().for_each(|model| totals[model].agreement.add(outcome, count));
            }
        }
        totals
    }

    /// The strongly connected components: sets of models that all reach one another by chains of wins.
    /// Only within one are the likeliest ratings finite.
    pub(crate) fn leagues(&self) -> Vec<Vec<usize>> {
        let graph =
            DiGraph::<(), (), usize>::from_edges(self.wins().into_keys().map(|[winner, loser]| (winner, loser)));
        // Tarjan's is recursive, and a long chain of wins would overflow the stack.
        let components = kosaraju_scc(&graph);
        components.into_iter().map(|league| league.into_iter().map(NodeIndex::index).collect()).collect()
    }
}
