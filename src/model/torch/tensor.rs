//! Tensors as PyTorch saves them: a strided view of a storage.

use half::{bf16, f16};

use super::checkpoint::Checkpoint;
use super::container::Storage;
use super::value::Value;
use crate::error::{Error, Result};

/// PyTorch's own operations stop here too.
const MAX_DIMENSIONS: usize = 64;

/// An entry of a state dict. Its elements stay in the file until they are read.
pub(crate) struct Tensor<'a> {
    pub name: &'a str,
    /// The size of each dimension. The product of any of these fits a `usize`.
    pub shape: Vec<usize>,
    /// The strides count elements, as does `offset`.
    strides: Vec<usize>,
    offset: usize,
    storage: Storage<'a>,
    checkpoint: &'a Checkpoint,
}

impl Checkpoint {
    /// The tensors of `state_dict`, in order. Entries of other kinds are left out.
    pub fn tensors<'a>(&'a self, state_dict: Value<'a>) -> Result<Vec<Tensor<'a>>> {
        let entries = state_dict.entries().ok_or_else(|| Error::file(&self.path, "the weights are not in a dict"))?;
        entries.filter_map(|(name, value)| Tensor::new(self, name, value).transpose()).collect()
    }
}

impl<'a> Tensor<'a> {
    /// Returns `None` unless `value` is a dense tensor or a parameter that holds one.
    fn new(checkpoint: &'a Checkpoint, name: &'a str, value: Value<'a>) -> Result<Option<Tensor<'a>>> {
        let arguments_of = |value: Value<'a>, function: &str| {
            let (name, call) = value.call()?;
            name.starts_with(function).then(|| value.at(call.arguments))
        };
        // Each function has several versions, whose first arguments are the same.
        let parameter = arguments_of(value, "torch._utils._rebuild_parameter").and_then(|list| list.element(0));
        let Some(arguments) = arguments_of(parameter.unwrap_or(value), "torch._utils._rebuild_tensor") else {
            return Ok(None);
        };
        let sizes = |index| -> Option<Vec<usize>> {
            let list = arguments.element(index)?.as_list()?;
            if list.len() > MAX_DIMENSIONS {
                return None;
            }
            list.map(Value::as_int).collect()
        };
        let parse = || {
            let storage = Storage::new(arguments.element(0)?)?;
            let offset = arguments.element(1)?.as_int()?;
            let shape = sizes(2)?;
            let strides = sizes(3)?;
            // A shape whose product overflows is malformed.
            shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)))?;
            (shape.len() == strides.len()).then_some(Tensor { name, shape, strides, offset, storage, checkpoint })
        };
        parse().map(Some).ok_or_else(|| Error::file(&checkpoint.path, format!("tensor {name:?} is malformed")))
    }

    /// The elements, with the last dimension varying fastest.
    pub fn read(&self) -> Result<Vec<f32>> {
        match self.storage.class {
            "FloatStorage" => self.gather(f32::from_le_bytes),
            "HalfStorage" => self.gather(|bytes| f16::from_le_bytes(bytes).to_f32()),
            "BFloat16Storage" => self.gather(|bytes| bf16::from_le_bytes(bytes).to_f32()),
            other => Err(self.error(&format!("is in a {other}, and only f32, f16 and bf16 can be read"))),
        }
    }

    fn gather<const BYTES: usize>(&self, decode: impl Fn([u8; BYTES]) -> f32) -> Result<Vec<f32>> {
        let count: usize = self.shape.iter().product();
        if count == 0 {
            return Ok(Vec::new());
        }
        let Checkpoint { file, storages, .. } = self.checkpoint;
        // Strides of zero let a few bytes stand for any number of elements.
        if count > file.len() {
            return Err(self.error("has more elements than the file has bytes"));
        }
        let range = storages.get(self.storage.key).ok_or_else(|| self.error("has no data in the file"))?;
        let (elements, _) = file[range.clone()].as_chunks::<BYTES>();
        let elements = self.span().and_then(|span| elements.get(span));
        let elements = elements.ok_or_else(|| self.error("reaches past the end of its data"))?;

        let mut dimensions = self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|(size, _)| *size > 1);
        let (columns, column_stride) = dimensions.next_back().unwrap_or((1, 1));
        let outer: Vec<_> = dimensions.rev().collect();
        let mut values = Vec::with_capacity(count);
        for row in 0..count / columns {
            // The row's number has one digit for each outer dimension, innermost first.
            let mut digits = row;
            let mut start = 0;
            for (size, stride) in &outer {
                start += digits % size * stride;
                digits /= size;
            }
            values.extend((0..columns).map(|column| decode(elements[start + column * column_stride])));
        }
        Ok(values)
    }

    /// The first and last element of the storage that a tensor that is not empty covers, unless that overflows.
    fn span(&self) -> Option<std::ops::RangeInclusive<usize>> {
        let first = self.storage.offset.checked_add(self.offset)?;
        let mut last = first;
        for (size, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (size - 1).checked_mul(stride)?;
            last = last.checked_add(reach)?;
        }
        Some(first..=last)
    }

    fn error(&self, problem: &str) -> Error {
        Error::file(&self.checkpoint.path, format!("tensor {:?} {problem}", self.name))
    }
}
