//! An opened checkpoint: its objects, and where its storages lie.

use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::container;
use super::value::Value;
use crate::error::{Error, Result};
use crate::pickle;

/// A memory-mapped checkpoint.
pub(crate) struct Checkpoint {
    pub(super) path: PathBuf,
    pub(super) file: Mmap,
    nodes: Vec<pickle::Node>,
    root: pickle::Id,
    pub(super) storages: container::Storages,
}

impl Checkpoint {
    /// Parses the objects, and reads no tensor.
    pub fn open(path: &Path) -> Result<Checkpoint> {
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::file(path, "not a PyTorch checkpoint, which is a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        // SAFETY: the map is only read. As with any mapped file, another process must not change it meanwhile.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
        Checkpoint::parse(path, map)
    }

    pub(super) fn parse(path: &Path, file: Mmap) -> Result<Checkpoint> {
        let mut nodes = Vec::new();
        let (root, storages) = container::parse(&file, &mut nodes).map_err(|problem| Error::file(path, problem))?;
        Ok(Checkpoint { path: path.to_owned(), file, nodes, root, storages })
    }

    /// The object that was saved.
    pub fn root(&self) -> Value<'_> {
        Value::new(&self.nodes, self.root).without_omegaconf()
    }
}
