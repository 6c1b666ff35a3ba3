//! Stable names for a base and its fine-tunes, with their history. Commands write the file, and servers follow it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Store};

/// Each submission's part of a name's traffic, by id. The parts add up to 1.
pub type Shares = BTreeMap<String, f64>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Promotions {
    format_version: u32,
    /// The id that stands for the base, in whichever version a server runs.
    pub base: String,
    /// Each name's changes, oldest first.
    pub names: BTreeMap<String, Vec<Promotion>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Promotion {
    /// Seconds since 1970.
    pub time: u64,
    /// Empty if the name was removed.
    pub shares: Shares,
    /// When it was rolled back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undone: Option<u64>,
}

impl Promotions {
    pub const FILE: &str = "names.json";
    const VERSION: u32 = 1;

    pub async fn read(folder: &Store) -> Result<Self> {
        let Some(content) = folder.read(Self::FILE).await? else { return Ok(Self::default()) };
        let refuse = |problem: String| Error::Names { place: format!("{folder}/{}", Self::FILE), problem };
        match serde_json::from_slice::<Self>(&content).map_err(|error| refuse(error.to_string()))? {
            Self { format_version: ..=Self::VERSION, base, names } => Ok(Self { base, names, ..Self::default() }),
            Self { format_version, .. } => Err(refuse(format!("it has format version {format_version}. Upgrade mkml"))),
        }
    }

    /// The caller sees to it that no other writes meanwhile.
    pub async fn write(&mut self, folder: &Store) -> Result<()> {
        self.format_version = Self::VERSION;
        let content = serde_json::to_vec_pretty(self).expect("plain data");
        folder.update(Self::FILE, |_| Ok(content.clone())).await
    }

    /// `None` for a name that points at nothing.
    pub fn shares(&self, name: &str) -> Option<&Shares> {
        let last = self.names.get(name)?.iter().rfind(|promotion| promotion.undone.is_none())?;
        Some(&last.shares).filter(|shares| !shares.is_empty())
    }

    pub fn current(&self) -> impl Iterator<Item = (&String, &Shares)> {
        self.names.keys().filter_map(|name| Some((name, self.shares(name)?)))
    }
}
