//! The output layer that the GCNN and the LSTM share.

use super::Config;
use crate::error::Result;
use crate::tape::{Network, Tape};
use crate::tensor::Tensor;

/// Ends the tape with the softmax. Any but an adaptive one with its own word vectors is as wide as `embedded`.
pub(super) fn record(mut tape: Tape, embedded: Tensor, hidden: Tensor, config: &Config) -> Result<Network> {
    if !config.cutoffs.is_empty() && !config.tied {
        return tape.adaptive_softmax("decoder.adaptive_softmax", hidden, &config.cutoffs);
    }
    let x = tape.linear("decoder.fc2", hidden, embedded.width())?;
    let x = tape.dropout(x)?;
    if config.tied { tape.tied_adaptive_softmax(embedded, x, &config.cutoffs) } else { tape.softmax("decoder.fc3", x) }
}
