//! The library's errors as ordinary Python exceptions.

use std::io;

use gcnn::Error;
use pyo3::PyErr;
use pyo3::exceptions::{PyFileExistsError, PyMemoryError, PyRuntimeError, PyValueError};

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        // Its kind picks the subclass of `OSError`.
        Error::Io { cause, .. } => io::Error::new(cause.kind(), message).into(),
        Error::Occupied { .. } => PyFileExistsError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        Error::Device(_) | Error::Diverged { .. } | Error::NotFinite | Error::ReportedByParent(_) => {
            PyRuntimeError::new_err(message)
        }
        Error::RateForNesterov { .. } => PyValueError::new_err(format!(
            "{message}; add preset='small' for the paper's layers and optimiser, or name an optimizer"
        )),
        _ => PyValueError::new_err(message),
    }
}
