//! Operations on the memory of PyTorch's tensors. `gcnn.torch` has checked every size that arrives here.

use gcnn::operation::{self, Borrowed, Call, Cluster, Element};
use gcnn::{Gate, Precision};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::interpreter::compute;

/// An address, and the index of its numbers' type in `ELEMENTS`.
type Tensor = (u64, usize);
const ELEMENTS: [Element; 3] = [Element::F32, Element::Bf16, Element::F16];

/// The fields of a [`Call`].
#[derive(FromPyObject)]
pub struct Arguments(usize, usize, Option<u64>, Option<u64>, i64, [Option<Tensor>; 5], Vec<Tensor>, Vec<Tensor>);

impl From<Arguments> for Call {
    fn from(arguments: Arguments) -> Call {
        let Arguments(tokens, sequences, starts, targets, ignored_target, ports, parameters, gradients) = arguments;
        let borrow = |(address, element): Tensor| Borrowed { address, element: ELEMENTS[element] };
        let [input, output, kept, output_gradient, input_gradient] = ports.map(|port| port.map(borrow));
        let [parameters, gradients] = [parameters, gradients].map(|all| all.into_iter().map(borrow).collect());
        Call {
            tokens,
            sequences,
            starts,
            targets,
            ignored_target,
            input,
            output,
            kept,
            output_gradient,
            input_gradient,
            parameters,
            gradients,
        }
    }
}

fn named<T: clap::ValueEnum>(name: &str) -> PyResult<T> {
    T::from_str(name, false).map_err(PyValueError::new_err)
}

#[pyclass(frozen, module = "gcnn._native")]
pub struct Operation(operation::Operation);

#[pymethods]
impl Operation {
    #[staticmethod]
    fn convolution(inputs: usize, width: usize, taps: usize, gate: &str, biased: bool) -> PyResult<Operation> {
        operation::Operation::convolution(inputs, width, taps, named::<Gate>(gate)?, biased)
            .map(Operation)
            .map_err(exception)
    }

    #[staticmethod]
    fn scan(width: usize, gate: &str) -> PyResult<Operation> {
        operation::Operation::scan(width, named::<Gate>(gate)?).map(Operation).map_err(exception)
    }

    /// The first of the `clusters` is the head.
    #[staticmethod]
    fn softmax(inputs: usize, clusters: Vec<(usize, Option<usize>, bool)>) -> PyResult<Operation> {
        let clusters: Vec<_> =
            clusters.into_iter().map(|(words, projected, biased)| Cluster { words, projected, biased }).collect();
        let (head, tails) = clusters.split_first().ok_or_else(|| PyValueError::new_err("a softmax needs a head"))?;
        operation::Operation::softmax(inputs, *head, tails).map(Operation).map_err(exception)
    }

    fn run_on_cpu(&self, py: Python, arguments: Arguments, threads: usize, precision: &str) -> PyResult<()> {
        let precision = named::<Precision>(precision)?;
        // SAFETY: the caller holds tensors of the right sizes until this returns, and has just made those written.
        compute(py, || unsafe { self.0.run_on_cpu(&arguments.into(), threads, precision) })
    }

    fn workspace_bytes(&self, py: Python, arguments: Arguments, device: usize) -> PyResult<usize> {
        compute(py, || self.0.workspace_bytes(&arguments.into(), device))
    }

    fn enqueue(&self, py: Python, arguments: Arguments, device: usize, stream: u64, workspace: u64) -> PyResult<()> {
        // SAFETY: as on the CPU, and PyTorch reuses a tensor's memory only for later work on the same stream.
        compute(py, || unsafe { self.0.enqueue(&arguments.into(), device, stream, workspace) })
    }
}
