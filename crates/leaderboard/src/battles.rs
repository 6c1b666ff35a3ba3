//! Who beat whom, and how often.

use std::collections::{BTreeMap, HashMap};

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
    pub(crate) fn add(&mut self, winner: &str, loser: &str) {
        if winner == loser {
            self.mirrored += 1;
        } else {
            let pair = [winner, loser].map(|name| self.index(name));
            *self.wins.entry(pair).or_default() += 1;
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

    /// Each model's wins and losses.
    pub(crate) fn totals(&self) -> Vec<[u64; 2]> {
        let mut totals = vec![[0; 2]; self.names.len()];
        for (&[winner, loser], count) in &self.wins {
            totals[winner][0] += count;
            totals[loser][1] += count;
        }
        totals
    }

    /// The sets of models that all reach one another by chains of wins, by Kosaraju's method.
    /// Only within such a set are the likeliest ratings finite.
    pub(crate) fn leagues(&self) -> Vec<Vec<usize>> {
        let [mut beaten, mut beaten_by] = [(); 2].map(|()| vec![Vec::new(); self.names.len()]);
        for &[winner, loser] in self.wins.keys() {
            beaten[winner].push(loser);
            beaten_by[loser].push(winner);
        }
        let mut seen = vec![false; self.names.len()];
        let order: Vec<_> = (0..self.names.len()).flat_map(|model| explore(model, &mut beaten, &mut seen)).collect();
        seen.fill(false);
        let leagues = order.into_iter().rev().map(|model| explore(model, &mut beaten_by, &mut seen));
        leagues.filter(|league| !league.is_empty()).collect()
    }
}

/// The unseen models that `start` reaches, in the order that a depth-first search finishes with them.
fn explore(start: usize, edges: &mut [Vec<usize>], seen: &mut [bool]) -> Vec<usize> {
    let mut is_new = |model: usize| !std::mem::replace(&mut seen[model], true);
    let (mut path, mut finished) = (Vec::from_iter(is_new(start).then_some(start)), Vec::new());
    while let Some(&model) = path.last() {
        match edges[model].pop() {
            Some(next) => path.extend(is_new(next).then_some(next)),
            None => finished.extend(path.pop()),
        }
    }
    finished
}
