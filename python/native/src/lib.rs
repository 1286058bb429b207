//! The module `gcnn._native`: the library's calls, in Python's types. `python/gcnn` gives them their public form and
//! their documentation.

#[path = "../../../src/cli/mod.rs"]
mod cli;
mod decoding;
mod errors;
mod interpreter;
mod model;
mod operation;
mod settings;
mod training;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::decoding::{Prefix, WordScorer};
    #[pymodule_export]
    use crate::model::{Model, State, read_parameters, write_parameters};
    #[pymodule_export]
    use crate::operation::Operation;
    #[pymodule_export]
    use crate::training::{compare, plan, prepare, train};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        crate::interpreter::watch_for_forks();
        Ok(())
    }

    /// Runs the `gcnn` command, and returns its exit status.
    #[pyfunction]
    fn run_command(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| crate::cli::run(arguments))
    }
}
