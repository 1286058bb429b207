//! The paper's model: residual blocks of gated causal convolutions.

use std::f32::consts::FRAC_1_SQRT_2;

use super::layer::Layer;
use crate::error::Result;
use crate::tape::{Gate, Tape};
use crate::tensor::Tensor;

/// Records `layers`, which have been checked, on top of the embedded `words`.
pub(super) fn record(tape: &mut Tape, words: Tensor, layers: &[Layer], gate: Gate) -> Result<Tensor> {
    let mut x = tape.linear("decoder.fc1", words, layers[0].width)?;
    // Each layer that ends a residual block has here the skip that is added to it.
    let mut skips = vec![None; layers.len()];
    for (index, layer) in layers.iter().enumerate() {
        // A skip is recorded where its block starts, so that the block's layers run one after another.
        for (last, end) in layers.iter().enumerate().skip(index) {
            let starts_here = index + end.back == last + 1;
            if !starts_here {
                continue;
            }
            let mut skip = x;
            if x.width() != end.width {
                skip = tape.linear(&format!("decoder.projections.{last}"), x, end.width)?;
            }
            skips[last] = Some(skip);
        }
        x = tape.dropout(x)?;
        x = tape.conv(&format!("decoder.convolutions.{index}"), x, layer.width, layer.taps, gate)?;
        if let Some(skip) = skips[index] {
            x = tape.residual(x, skip, FRAC_1_SQRT_2)?;
        }
    }
    Ok(x)
}
