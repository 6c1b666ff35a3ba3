//! What `MKML_CACHE` holds, and who is using it.

mod entries;
pub(crate) mod locks;

pub use self::entries::{Entry, Kind, Survey};
