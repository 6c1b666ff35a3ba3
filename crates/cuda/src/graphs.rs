//! The graphs of decode steps. One is launched only while every matrix that it points at is alive.

use std::collections::HashMap;
use std::mem;
use std::sync::Weak;

use crate::driver::{Graph, Memory};
use crate::weights::GpuMatrix;

/// The steps that one graph serves.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StepKind {
    pub rows: usize,
    pub has_adapters: bool,
    pub has_drafts: bool,
}

struct Captured {
    graph: Graph,
    weights: Vec<Weak<Memory>>,
}

#[derive(Default)]
pub(crate) struct Graphs {
    by_kind: HashMap<StepKind, Captured>,
    /// The matrices of the capture under way.
    used: Vec<Weak<Memory>>,
}

impl Graphs {
    /// For when one of the device's own buffers moves, or its plans change.
    pub fn clear(&mut self) {
        self.by_kind.clear();
        self.used.clear();
    }

    pub fn note_use(&mut self, weights: &GpuMatrix) {
        self.used.push(weights.watch());
    }

    pub fn insert(&mut self, kind: StepKind, graph: Graph) {
        self.by_kind.insert(kind, Captured { graph, weights: mem::take(&mut self.used) });
    }

    pub fn get(&self, kind: StepKind) -> Option<&Graph> {
        let captured = self.by_kind.get(&kind)?;
        captured.weights.iter().all(|weights| weights.strong_count() > 0).then_some(&captured.graph)
    }
}
