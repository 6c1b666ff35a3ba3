//! Who beat whom, and how often.

use std::collections::{BTreeMap, HashMap};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub wins: u64,
    pub losses: u64,
}

impl Totals {
    pub fn battles(self) -> u64 {
        self.wins + self.losses
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Battles {
    pub(crate) names: Vec<String>,
    indices: HashMap<String, usize>,
    /// By winner and loser.
    pub(crate) wins: BTreeMap<[usize; 2], u64>,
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
        for (&[winner, loser], &count) in &self.wins {
            renamed.add_several(&names[winner], &names[loser], count);
        }
        renamed
    }

    pub(crate) fn add(&mut self, winner: &str, loser: &str) {
        self.add_several(winner, loser, 1);
    }

    /// Takes back a battle that was added.
    pub(crate) fn remove(&mut self, winner: &str, loser: &str) {
        if winner == loser {
            self.mirrored -= 1;
            return;
        }
        let pair = [winner, loser].map(|name| self.index(name));
        if let Some(count @ 2..) = self.wins.remove(&pair) {
            self.wins.insert(pair, count - 1);
        }
    }

    fn add_several(&mut self, winner: &str, loser: &str, count: u64) {
        if winner == loser {
            self.mirrored += count;
        } else {
            let pair = [winner, loser].map(|name| self.index(name));
            *self.wins.entry(pair).or_default() += count;
        }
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
        for (&[winner, loser], count) in &self.wins {
            totals[winner].wins += count;
            totals[loser].losses += count;
        }
        totals
    }

    /// The strongly connected components: sets of models that all reach one another by chains of wins.
    /// Only within one are the likeliest ratings finite.
    pub(crate) fn leagues(&self) -> Vec<Vec<usize>> {
        let graph = DiGraph::<(), (), usize>::from_edges(self.wins.keys().map(|&[winner, loser]| (winner, loser)));
        // Tarjan's is recursive, and a long chain of wins would overflow the stack.
        let components = kosaraju_scc(&graph);
        components.into_iter().map(|league| league.into_iter().map(NodeIndex::index).collect()).collect()
    }
}
