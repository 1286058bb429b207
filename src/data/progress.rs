//! What a caller hears while text is read, and how it stops that.

use std::ops::ControlFlow;

use crate::error::{Error, Result};

/// How much of the text has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes read so far, over all files.
    pub bytes: u64,
    /// What `bytes` will reach. It is unknown if there is a pipe among the files.
    pub total_bytes: Option<u64>,
}

/// What a callback for [`Progress`] returns: nothing, or a `ControlFlow` or a `Result` that can break the work off.
pub trait Flow {
    /// Returns [`Error::Interrupted`] if the work is to stop.
    fn into_result(self) -> Result<()>;
}

impl Flow for () {
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl Flow for ControlFlow<()> {
    fn into_result(self) -> Result<()> {
        if self.is_break() { Err(Error::Interrupted) } else { Ok(()) }
    }
}

impl Flow for Result<()> {
    fn into_result(self) -> Result<()> {
        self
    }
}

/// It is told how many bytes have been read.
pub(super) type Report<'a> = &'a mut dyn FnMut(u64) -> Result<()>;
