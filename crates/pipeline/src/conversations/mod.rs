//! The conversations that checks and benchmarks send, as `/chat` bodies.

mod formats;
mod reading;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use mkml_profiler::Recording;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use crate::{Result, cannot, fail};

const BUILT_IN: &str = include_str!("../conversations.jsonl");

/// There is always one. A log may be larger than memory, and may be a pipe, so its bodies wait in a temporary file.
#[derive(Clone)]
pub struct Conversations {
    bodies: Arc<Bodies>,
    /// Of the bodies, as one JSON array.
    hash: u64,
}

enum Bodies {
    BuiltIn(Vec<Value>),
    /// With the place at which each body starts, and the last one ends.
    Spooled(File, Vec<u64>),
}

impl Conversations {
    pub fn built_in() -> Self {
        let bodies = Self::built_in_bodies();
        let hash = xxhash_rust::xxh3::xxh3_64(mkml_loader::canonical_json(bodies.clone().into()).as_bytes());
        Self { bodies: Bodies::BuiltIn(bodies).into(), hash }
    }

    pub fn built_in_bodies() -> Vec<Value> {
        BUILT_IN.lines().map(|line| serde_json::from_str(line).expect("they are tested")).collect()
    }

    /// Takes up to `most` from the start of JSON Lines or of one array, in any of the [`formats`].
    pub fn read(path: &Path, most: usize) -> Result<Self> {
        let spooling = "write a temporary file";
        let file = tempfile::tempfile().map_err(cannot(spooling))?;
        let mut spool = BufWriter::new(&file);
        let mut places = vec![0];
        let mut hash = Xxh3::new();
        let mut without_turns = 0;
        let keep = |logged: Value| {
            if let Some(key) = formats::foreign_key(&logged).filter(|_| places.len() == 1) {
                tracing::info!(
                    "reading the turns of {} from {key}, with system messages as the memory",
                    path.display()
                );
            }
            let body = formats::chat_body(logged)?;
            without_turns += usize::from(body["chat_history"].as_array().is_none_or(Vec::is_empty));
            hash.update(if places.len() == 1 { b"[" } else { b"," });
            hash.update(mkml_loader::canonical_json(body.clone()).as_bytes());
            let body = body.to_string();
            places.push(places[places.len() - 1] + body.len() as u64);
            spool.write_all(body.as_bytes()).map_err(|error| format!("cannot {spooling}: {error}"))
        };
        if let Err(problem) = reading::for_each(mkml_loader::open_text(path)?, most, keep) {
            return fail(format!("{}, {problem}", path.display()));
        }
        spool.flush().map_err(cannot(spooling))?;
        drop(spool);
        if places.len() == 1 {
            return fail(format!("{} holds no conversation", path.display()));
        }
        if without_turns > 0 {
            tracing::warn!("{without_turns} conversations of {} have no turn, so the model opens them", path.display());
        }
        hash.update(b"]");
        Ok(Self { bodies: Bodies::Spooled(file, places).into(), hash: hash.digest() })
    }
}

impl Recording for Conversations {
    fn count(&self) -> usize {
        match &*self.bodies {
            Bodies::BuiltIn(bodies) => bodies.len(),
            Bodies::Spooled(_, places) => places.len() - 1,
        }
    }

    fn body(&self, index: usize) -> Value {
        match &*self.bodies {
            Bodies::BuiltIn(bodies) => bodies[index].clone(),
            Bodies::Spooled(file, places) => {
                let mut json = vec![0; (places[index + 1] - places[index]) as usize];
                file.read_exact_at(&mut json, places[index]).expect("no other program has the file");
                serde_json::from_slice(&json).expect("it was written as JSON")
            }
        }
    }

    fn hash(&self) -> u64 {
        self.hash
    }
}
