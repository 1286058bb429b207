//! Reads what `torch.save` writes, in the zip or the legacy format, as data. Nothing in the file is run, and objects
//! of unknown classes are opaque.

mod checkpoint;
mod container;
mod pickle;
mod tensor;
#[cfg(test)]
mod tests;
mod value;

pub(crate) use checkpoint::Checkpoint;
pub(crate) use tensor::Tensor;
pub(crate) use value::Value;
