//! Scores that a device may still be working on.

use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result};

/// One batch's log-probabilities, once [`Engine::finish_scoring`](super::Engine::finish_scoring) has waited for them.
/// The backend keeps a clone to deliver them through, so dropping this one abandons the batch and harms nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct PendingScores(Arc<OnceLock<Vec<f32>>>);

impl PendingScores {
    pub fn ready(logprobs: Vec<f32>) -> PendingScores {
        PendingScores(Arc::new(logprobs.into()))
    }

    pub fn is_ready(&self) -> bool {
        self.0.get().is_some()
    }

    pub(super) fn set(&self, logprobs: Vec<f32>) {
        self.0.set(logprobs).expect("scores are delivered once");
    }

    pub(super) fn logprobs(&self) -> &[f32] {
        self.0.get().expect("they have been waited for")
    }
}

/// This has no early exit, so that the compiler can take several scores at a time.
pub(super) fn check_finite(logprobs: &[f32]) -> Result<()> {
    if logprobs.iter().fold(true, |finite, logprob| finite & logprob.is_finite()) {
        Ok(())
    } else {
        Err(Error::NotFinite)
    }
}
