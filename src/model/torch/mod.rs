//! Reads what `torch.save` writes, in the zip or the legacy format, as data. Nothing in the file is run, and objects
//! of unknown classes are opaque.

mod container;
mod pickle;
mod tensor;
#[cfg(test)]
mod tests;
mod value;

use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::error::{Error, Result};
pub(crate) use tensor::Tensor;
pub(crate) use value::Value;

/// A memory-mapped checkpoint.
pub(crate) struct Checkpoint {
    path: PathBuf,
    file: Mmap,
    nodes: Vec<pickle::Node>,
    root: pickle::Id,
    storages: container::Storages,
}

impl Checkpoint {
    /// Parses the objects, and reads no tensor.
    pub fn open(path: &Path) -> Result<Checkpoint> {
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::file(path, "not a PyTorch checkpoint, which is a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        // SAFETY: the map is only read. As with any mapped file, another process must not change it meanwhile.
        Checkpoint::parse(path, unsafe { Mmap::map(&file) }.map_err(Error::io(path))?)
    }

    fn parse(path: &Path, file: Mmap) -> Result<Checkpoint> {
        let mut nodes = Vec::new();
        let (root, storages) = container::parse(&file, &mut nodes).map_err(|problem| Error::file(path, problem))?;
        Ok(Checkpoint { path: path.to_owned(), file, nodes, root, storages })
    }

    /// The object that was saved.
    pub fn root(&self) -> Value<'_> {
        Value::new(&self.nodes, self.root).without_omegaconf()
    }

    /// The tensors of `state_dict`, in order. Entries of other kinds are left out.
    pub fn tensors<'a>(&'a self, state_dict: Value<'a>) -> Result<Vec<Tensor<'a>>> {
        let entries = state_dict.entries().ok_or_else(|| Error::file(&self.path, "the weights are not in a dict"))?;
        entries.filter_map(|(name, value)| Tensor::new(self, name, value).transpose()).collect()
    }
}
