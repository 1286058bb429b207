//! The paper's model, residual blocks of gated causal convolutions; and projected blocks of the same convolutions, which
//! may remember.

use std::f32::consts::FRAC_1_SQRT_2;

use super::Config;
use super::layer::Layer;
use crate::error::Result;
use crate::tape::Tape;
use crate::tensor::Tensor;

/// Records `layers`, which have been checked, on top of the embedded `words`.
pub(super) fn record(tape: &mut Tape, words: Tensor, layers: &[Layer], config: &Config) -> Result<Tensor> {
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
        let name = format!("decoder.convolutions.{index}");
        let scale = match layer.inner {
            None => {
                x = tape.conv(&name, x, layer.width, layer.taps, config.gate)?;
                FRAC_1_SQRT_2
            }
            Some(inner) => {
                // A block that starts as the identity needs neither normalising nor scaling.
                tape.set_weight_norm(false);
                let conv = if layer.remembers { Tape::scanned_conv } else { Tape::conv };
                x = conv(tape, &name, x, inner, layer.taps, config.gate)?;
                tape.set_weight_norm(config.weight_norm);
                x = tape.linear_from_zero(&format!("decoder.outputs.{index}"), x, layer.width)?;
                1.0
            }
        };
        if let Some(skip) = skips[index] {
            x = tape.residual(x, skip, scale)?;
        }
    }
    Ok(x)
}
