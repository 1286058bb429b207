//! Reads what `torch.save` writes, in the zip or the legacy format, as data. Nothing in the file is run, and objects
//! of unknown classes are opaque. It also writes the zip format.

mod checkpoint;
mod container;
mod tensor;
#[cfg(test)]
mod tests;
mod value;
mod writer;

pub(crate) use checkpoint::Checkpoint;
pub(crate) use tensor::Tensor;
pub(crate) use value::Value;
pub(crate) use writer::{CheckpointWriter, Object};
