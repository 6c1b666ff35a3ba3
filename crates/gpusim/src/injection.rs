//! Faults that are planted in chosen launches, as a faulty compiler, driver or card would plant them.

use crate::Geometry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The driver refuses the launch, and the context lives on.
    Error,
    /// The launch stores wrong values, and reports success.
    Wrong,
    /// The launch never finishes.
    Hang,
    /// The launch fails, and so does every later call.
    Trap,
}

/// A fault, and the launches that get it. A launch must meet every condition.
#[derive(Clone, Debug)]
pub(crate) struct Injection {
    fault: Fault,
    ptx_words: Vec<String>,
    needs_overlap: bool,
    least_shared_kb: u32,
    least_blocks: usize,
}

impl Injection {
    /// Reads `FAULT@CONDITION+CONDITION…`.
    pub fn parse(text: &str) -> Option<Self> {
        let (fault, conditions) = text.split_once('@')?;
        let fault = match fault {
            "error" => Fault::Error,
            "wrong" => Fault::Wrong,
            "hang" => Fault::Hang,
            "trap" => Fault::Trap,
            _ => return None,
        };
        let mut injection =
            Self { fault, ptx_words: Vec::new(), needs_overlap: false, least_shared_kb: 0, least_blocks: 0 };
        for condition in conditions.split('+') {
            match condition.split_once(':') {
                Some(("shared", kb)) => injection.least_shared_kb = kb.parse().ok()?,
                Some(("blocks", count)) => injection.least_blocks = count.parse().ok()?,
                Some(_) => return None,
                None if condition == "overlap" => injection.needs_overlap = true,
                None => injection.ptx_words.push(condition.into()),
            }
        }
        Some(injection)
    }

    pub fn targets_module(&self, ptx: &str) -> bool {
        self.ptx_words.iter().all(|word| ptx.contains(word))
    }

    /// The fault of a launch from a targeted module.
    pub fn fault_of(&self, geometry: Geometry, overlaps: bool) -> Option<Fault> {
        let is_large =
            geometry.dynamic_shared_bytes >> 10 >= self.least_shared_kb && geometry.blocks() >= self.least_blocks;
        (is_large && (overlaps || !self.needs_overlap)).then_some(self.fault)
    }
}
