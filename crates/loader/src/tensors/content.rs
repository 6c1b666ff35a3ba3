//! The bytes of a file of tensors: mapped, or read into memory.

use std::fs::File;
use std::io::Read;
use std::ops::{Deref, Range};
use std::path::Path;

use memmap2::{Advice, Mmap, UncheckedAdvice};

use crate::{Error, Result};

pub(super) enum Content {
    /// For a whole model, which may be larger than memory. The process dies if the file is cut short meanwhile.
    Mapped(Mmap),
    /// For what a running server reads, since its user may be writing the file.
    Read(Vec<u8>),
}

impl Content {
    pub fn map(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io(path))?;
        // SAFETY: as with any mapped file, nobody may rewrite the checkpoint in place while it is being read.
        Ok(Self::Mapped(unsafe { Mmap::map(&file) }.map_err(Error::io(path))?))
    }

    /// Fails if the file is written meanwhile, since the bytes might then be of two versions.
    pub fn read(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(Error::io(path))?;
        let version = |file: &File| file.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?)));
        let before = version(&file).map_err(Error::io(path))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(Error::io(path))?;
        if version(&file).map_err(Error::io(path))? != before {
            return Err(Error::invalid(path, "it changed while it was being read. Try again once it is written"));
        }
        Ok(Self::Read(bytes))
    }

    /// Reads a range in from disk ahead of its use.
    pub fn fetch(&self, range: Range<usize>) {
        let Self::Mapped(map) = self else { return };
        let _ = map.advise_range(Advice::WillNeed, range.start, range.len());
        std::hint::black_box(map[range].iter().step_by(4096).fold(0, |seen, byte| seen | byte));
    }

    /// Stops holding a mapped range in memory. It can still be read.
    pub fn release(&self, range: Range<usize>) {
        let Self::Mapped(map) = self else { return };
        // SAFETY: the map is a read-only view of a file, so dropped pages come back the same.
        let _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
    }
}

impl Deref for Content {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Read(bytes) => bytes,
        }
    }
}
