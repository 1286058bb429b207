//! The output layer that the GCNN and the LSTM share.

use super::Config;
use crate::error::{Error, Result};
use crate::tape::{Network, Tape};
use crate::tensor::Tensor;

/// Ends the tape with an adaptive softmax or, without cutoffs, with a full one that is as wide as `embedded`.
pub(super) fn record(mut tape: Tape, embedded: Tensor, hidden: Tensor, config: &Config) -> Result<Network> {
    if !config.cutoffs.is_empty() {
        if config.tied {
            return Err(Error::inapplicable("making a model", "cutoffs", "tied embeddings need a full softmax"));
        }
        return tape.adaptive_softmax("decoder.adaptive_softmax", hidden, &config.cutoffs);
    }
    let x = tape.linear("decoder.fc2", hidden, embedded.width())?;
    let x = tape.dropout(x)?;
    if config.tied { tape.tied_softmax(embedded, x) } else { tape.softmax("decoder.fc3", x) }
}
