//! Submissions that run as adapters on the servers of another, their base.
//!
//! The base's servers watch a folder in the store (`mkml serve --lora-store`), so a fine-tune is deployed by writing a
//! file there. Before that, it claims its name in the base's record. As that is one update, no two fine-tunes get one
//! name, and no base stops between a fine-tune's check that it runs and the claim that keeps it running.

mod base;
mod capacity;
mod dry_run;
mod entry;
mod making;
mod replicas;
mod waiting;

pub(crate) use self::base::{ServingBase, is_same_source, is_within_reach};
pub use self::dry_run::DryRun;
pub(crate) use self::entry::{relocate_entries, remove_entries};
pub(crate) use self::replicas::{Servers, ask_each};
pub(crate) use self::waiting::{Waiting, check_fine_tunes};
